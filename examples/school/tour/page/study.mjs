import { byId, call, element, keepShowing, onUse, show } from './helpers.mjs'
import { queueStudyTime } from './study-queue.mjs'

let catalogue

keepShowing({
  read: () => call('/lessons'),
  draw({ body }) {
    // Replacing the options would close the list while a visitor is choosing.
    if (JSON.stringify(body) === catalogue) return
    catalogue = JSON.stringify(body)
    const { value } = byId('lessons')
    byId('lessons').replaceChildren(...body.map(({ id, title }) => new Option(title, id, false, `${id}` === value)))
  },
  errorId: 'catalogue-error',
  failure: 'Could not refresh the list of lessons.',
})

keepShowing({
  read: () => call('/recent'),
  draw: ({ body }) =>
    show('recent', body.length ? `Lately in this session: ${body.map(({ title }) => title).join('; ')}` : ''),
  errorId: 'recent-error',
  failure: 'Could not refresh your recent lessons.',
})

keepShowing({
  read: () => call('/top-ten'),
  draw({ body }) {
    const row = ({ title, seconds, visitors }) =>
      element('tr', element('th', title), element('td', Math.round(seconds / 60)), element('td', visitors))
    byId('top-ten').replaceChildren(...body.map(row))
  },
  errorId: 'top-ten-error',
  failure: 'Could not refresh the top ten.',
})

const describe = () => 'The minutes were not counted.'
onUse('study', 'study-result', describe, async () => queueStudyTime(Number(byId('lessons').value)))
