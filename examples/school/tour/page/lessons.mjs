import { byId, call, failureOf, keepShowing, onUse, plural, show, sleep } from './helpers.mjs'

const EDIT_WAIT_MS = 5000

const refreshLesson = keepShowing({
  read: () => call('/lessons/1'),
  draw({ body, cacheStatus }) {
    show('lesson', body.title)
    show('lesson-status', `Cache-Status: ${cacheStatus}`)
  },
  errorId: 'lesson-error',
  failure: 'Could not refresh the lesson.',
})

/** Resolves with the milliseconds that the cached page took to show `title`. */
async function waitForTitle(title) {
  const start = performance.now()
  while ((await refreshLesson()).body.title !== title) {
    if (performance.now() - start > EDIT_WAIT_MS) throw new Error('It had another title after 5 seconds.')
    await sleep(20)
  }
  return Math.round(performance.now() - start)
}

onUse('edit', 'edit-result', failureOf('The UPDATE'), async () => {
  const { title } = (await call('/tour/title', { title: byId('title').value })).body
  await waitForTitle(title).then(
    (milliseconds) => show('edit-result', `The page showed it ${milliseconds} ms after the commit.`, 'good'),
    (error) => show('edit-result', `Committed, but the page did not show it. ${error.message}`, 'bad'),
  )
})

onUse('stampede', 'stampede-result', failureOf('Sending the crowd'), async () => {
  const { invalidated, answered, failures, queries } = (await call('/tour/stampede', {})).body
  const counts = `${plural(answered, 'answer')}, ${plural(queries, 'query', 'queries')} to Postgres.`
  const problems = Object.entries(failures).map(([status, count]) => `${count} failed (${status}).`)
  if (!invalidated)
    problems.push('Redis could not be reached, so the lesson is dropped from the cache only when it is back.')
  show('stampede-result', [counts, ...problems].join(' '), problems.length ? 'bad' : 'good')
})
