// Study time waits in localStorage, so it outlasts a reload and a closed tab. Each press has a key of its own, so
// tabs never overwrite each other's. Its state goes from 'waiting' through 'sent' to 'counted', 'refused' or 'unconfirmed'.
import { call, isRefusal, show } from './helpers.mjs'

const MINUTES = 5
const PREFIX = 'study:'
const RETRY_MS = 1000
/** The school has counted nothing, and may do so later. */
const RETRY_STATUSES = [409, 429, 503]

let isSender = false
let isSending = false

/** The presses that are in one of `states`, oldest first. */
function presses(...states) {
  return Object.entries(localStorage)
    .filter(([key]) => key.startsWith(PREFIX))
    .map(([, text]) => JSON.parse(text))
    .filter(({ state }) => states.includes(state))
    .sort((a, b) => a.key.localeCompare(b.key))
}

function save(press, state, reason) {
  localStorage.setItem(press.key, JSON.stringify({ ...press, state, reason }))
  draw()
}

function forget(...states) {
  for (const { key } of presses(...states)) localStorage.removeItem(key)
}

function draw() {
  const say = (text, ...states) => presses(...states).length && `${presses(...states).length * MINUTES} minutes ${text}`
  const reasons = presses('waiting', 'sent', 'refused', 'unconfirmed').map(({ reason }) => reason)
  const sentences = [
    say('counted.', 'counted'),
    say('are not counted yet. This browser keeps them, and sends them while the page is open.', 'waiting', 'sent'),
    say('were refused.', 'refused'),
    say('were not confirmed, so check the top ten.', 'unconfirmed'),
    ...new Set(reasons),
  ]
  const tone = reasons.some(Boolean) ? 'bad' : reasons.length ? '' : 'good'
  show('study-result', sentences.filter(Boolean).join(' '), tone)
}

/** Resolves with whether the next press can follow at once. */
async function send(press) {
  // A request without an answer cannot be repeated, so none is risked on a school that is known to be out.
  const obstacle = await call('/health').then(
    ({ body }) => body.redis !== 'up' && `Redis is ${body.redis}.`,
    ({ message }) => message,
  )
  if (obstacle) return void save(press, 'waiting', obstacle)
  save(press, 'sent', press.reason)
  try {
    await call('/study', { lesson: press.lesson, seconds: MINUTES * 60 })
    save(press, 'counted')
    return true
  } catch (error) {
    if (RETRY_STATUSES.includes(error.status)) save(press, 'waiting', error.message)
    else save(press, isRefusal(error) ? 'refused' : 'unconfirmed', error.message)
  }
}

async function sendAll() {
  if (!isSender || isSending) return
  isSending = true
  try {
    while (presses('waiting').length && (await send(presses('waiting')[0])));
  } finally {
    isSending = false
  }
}

export function queueStudyTime(lesson) {
  if (!presses('waiting', 'sent').length) forget('counted', 'refused', 'unconfirmed')
  save({ key: `${PREFIX}${Date.now()}:${crypto.randomUUID()}`, lesson }, 'waiting')
  void sendAll()
}

// One tab sends for all, so nothing is sent twice. When it closes, the browser hands the lock to the next.
void navigator.locks.request('study', () => {
  isSender = true
  forget('counted')
  for (const press of presses('sent')) save(press, 'unconfirmed', 'The page closed before the answer came.')
  draw()
  setInterval(sendAll, RETRY_MS)
  return new Promise(() => {})
})
addEventListener('storage', () => {
  draw()
  void sendAll()
})
draw()
