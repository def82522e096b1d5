import { call, show, sleep } from './helpers.mjs'
import { showCatalogue, showLesson, showTopTen } from './lessons.mjs'
import './limits.mjs'
import { showPolicies } from './outage.mjs'
import { showSessions } from './sessions.mjs'

async function showFigures() {
  const { body } = await call('/tour/figures')
  for (const cell of document.querySelectorAll('[data-channel]')) cell.textContent = body[cell.dataset.channel]
}

await showCatalogue()
for (;;) {
  await Promise.all([showFigures(), showSessions(), showLesson(), showTopTen(), showPolicies()]).then(
    () => show('trouble', ''),
    () => show('trouble', 'The demo does not answer. Is `npm start` still running?'),
  )
  await sleep(1000)
}
