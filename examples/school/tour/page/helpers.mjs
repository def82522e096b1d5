const TIMEOUT_MS = 15_000
const POLL_MS = 1000

export const byId = (id) => document.getElementById(id)
export const sleep = (milliseconds) => new Promise((resolve) => setTimeout(resolve, milliseconds))
export const plural = (count, one, many = `${one}s`) => `${count} ${count === 1 ? one : many}`

/** Text among the children stays text. */
export function element(tag, ...children) {
  const node = document.createElement(tag)
  node.append(...children)
  return node
}

/** `tone` is 'good' or 'bad'. Text that has not changed is left alone, so that a screen reader does not repeat it. */
export function show(id, text, tone = '') {
  if (byId(id).textContent !== text) byId(id).textContent = text
  byId(id).className = tone
}

/** A GET, or with `body` a POST. A failure rejects with a message for the visitor, and the answer's `status` if any. */
export async function call(path, body) {
  const post = body && { method: 'POST', headers: { 'content-type': 'application/json' }, body: JSON.stringify(body) }
  // The browser's own cache would hide the server's.
  const options = { cache: 'no-store', redirect: 'manual', signal: AbortSignal.timeout(TIMEOUT_MS), ...post }
  const { response, json } = await fetchJson(path, options).catch(() => {
    throw new Error('The server did not answer.')
  })
  const { status, headers } = response
  if (status < 400) return { status, body: json, cacheStatus: headers.get('cache-status') }
  const reason = json.error ?? `The server answered ${status}.`
  throw Object.assign(new Error(reason + retryAdvice(Number(headers.get('retry-after')))), { status, body: json })
}

async function fetchJson(path, options) {
  const response = await fetch(path, options)
  return { response, json: response.headers.get('content-type')?.includes('json') ? await response.json() : {} }
}

function retryAdvice(seconds) {
  if (!seconds) return ''
  return ` Try again in ${seconds < 120 ? plural(seconds, 'second') : plural(Math.ceil(seconds / 60), 'minute')}.`
}

/** Whether the school says that it did nothing. After any other failure, or no answer, a request may still take effect. */
export const isRefusal = ({ status }) => status < 500 || status === 503

/** Describes a failure of `subject`, such as 'The UPDATE', and claims no more than is known. */
export const failureOf = (subject) => (error) =>
  isRefusal(error) ? `${subject} failed.` : `${subject} was not confirmed, and may still take effect.`

/**
 * Keeps a part of the page up to date: every second, `draw` gets what `read` resolves with. While either fails, the
 * element `errorId` shows `failure` and the reason. An action calls the function that this returns, which reads at
 * once and resolves with the result. A read that began before an action, or before the one on show, is never drawn.
 */
export function keepShowing({ read, draw, errorId, failure }) {
  let [reads, oldestWanted] = [0, 0]

  async function update() {
    const turn = ++reads
    const reading = read()
    await Promise.allSettled([reading])
    if (turn < oldestWanted) return reading
    oldestWanted = turn
    try {
      draw(await reading)
      show(errorId, '')
    } catch (error) {
      show(errorId, `${failure} ${error.message}`, 'bad')
    }
    return reading
  }

  const poll = () => Promise.allSettled([update()]).then(() => setTimeout(poll, POLL_MS))
  void poll()
  return () => {
    oldestWanted = reads + 1
    return update()
  }
}

/**
 * Runs `action` when a button is pressed or a form is sent, one run at a time. The button keeps the focus.
 * If `action` rejects, the element `resultId` shows what `describe` says of the error, and the reason.
 */
export function onUse(id, resultId, describe, action) {
  const target = byId(id)
  const button = target.querySelector('button') ?? target
  target.addEventListener(target === button ? 'click' : 'submit', async (event) => {
    event.preventDefault()
    if (button.ariaBusy === 'true') return
    button.ariaBusy = 'true'
    show(resultId, '')
    await action().catch((error) => show(resultId, `${describe(error)} ${error.message}`, 'bad'))
    button.ariaBusy = 'false'
  })
}
