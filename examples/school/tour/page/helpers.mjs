export const byId = (id) => document.getElementById(id)
export const sleep = (milliseconds) => new Promise((resolve) => setTimeout(resolve, milliseconds))

/** Text among the children stays text. */
export function element(tag, ...children) {
  const node = document.createElement(tag)
  node.append(...children)
  return node
}

/** Changes an element only when its text differs, so that a screen reader does not repeat it. */
export function show(id, text) {
  if (byId(id).textContent !== text) byId(id).textContent = text
}

/** A GET, or with `body` a POST. The browser's own cache would hide the server's. */
export async function call(path, body) {
  const post = body && { method: 'POST', headers: { 'content-type': 'application/json' }, body: JSON.stringify(body) }
  const start = performance.now()
  const response = await fetch(path, { cache: 'no-store', ...post })
  const isJson = response.headers.get('content-type')?.includes('json')
  return {
    status: response.status,
    body: isJson ? await response.json() : {},
    cacheStatus: response.headers.get('cache-status'),
    milliseconds: Math.round(performance.now() - start),
  }
}

/** Runs `action` when a button is pressed or a form is sent, one run at a time. The button keeps the focus. */
export function onUse(id, action) {
  const target = byId(id)
  const button = target.querySelector('button') ?? target
  target.addEventListener(target === button ? 'click' : 'submit', async (event) => {
    event.preventDefault()
    if (button.ariaBusy === 'true') return
    button.ariaBusy = 'true'
    await action().catch((error) => show('trouble', error.message))
    button.ariaBusy = 'false'
  })
}
