import { byId, call, element, onUse, show, sleep } from './helpers.mjs'

export async function showLesson() {
  const { body, cacheStatus } = await call('/lessons/1')
  show('lesson', body.title ?? body.error)
  show('lesson-status', `Cache-Status: ${cacheStatus}`)
  return body.title
}

export async function showCatalogue() {
  const { value } = byId('lessons')
  const { body } = await call('/lessons')
  byId('lessons').replaceChildren(...body.map(({ id, title }) => new Option(title, id, false, `${id}` === value)))
}

export async function showTopTen() {
  const { status, body } = await call('/top-ten')
  if (status !== 200) return
  const row = ({ title, seconds, visitors }) =>
    element('tr', element('th', title), element('td', Math.round(seconds / 60)), element('td', visitors))
  byId('top-ten').replaceChildren(...body.map(row))
}

onUse('edit', async () => {
  const title = byId('title').value
  show('edit-result', '')
  await call('/tour/title', { title })
  const start = performance.now()
  const elapsed = () => Math.round(performance.now() - start)
  while ((await showLesson()) !== title) {
    if (elapsed() > 5000) return show('edit-result', 'The change waits in the outbox until Redis is back.')
    await sleep(10)
  }
  show('edit-result', `The page showed it ${elapsed()} ms after the commit.`)
  await showCatalogue()
})

onUse('stampede', async () => {
  show('stampede-result', '')
  const { answered, queries } = (await call('/tour/stampede', {})).body
  show('stampede-result', `${answered} answers, ${queries} ${queries === 1 ? 'query' : 'queries'} to Postgres.`)
})

onUse('study', () => call('/study', { lesson: Number(byId('lessons').value), seconds: 300 }))
