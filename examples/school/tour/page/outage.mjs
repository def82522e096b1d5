import { call, failureOf, keepShowing, onUse, show } from './helpers.mjs'

let isCut = false

function drawSwitch({ cut }) {
  isCut = cut
  show('link', cut ? 'Restore the link' : 'Cut the link')
}

async function probe(cell) {
  const start = performance.now()
  const { status = 'no answer', body, cacheStatus } = await call(cell.dataset.probe).catch((error) => error)
  const source = cacheStatus ? (/; ?hit/.test(cacheStatus) ? ' hit' : ' loaded') : ''
  const answer = body?.redis ?? status
  const text = `${answer}${source}, ${Math.round(performance.now() - start)}\u00a0ms`
  return { cell, text, tone: answer === 200 || answer === 'up' ? 'good' : 'bad' }
}

const refreshPolicies = keepShowing({
  async read() {
    const probes = []
    // One at a time, so that each shows its own time.
    for (const cell of document.querySelectorAll('[data-probe]')) probes.push(await probe(cell))
    return { probes, link: await call('/tour/link', {}).catch((error) => error) }
  },
  draw({ probes, link }) {
    for (const { cell, text, tone } of probes) Object.assign(cell, { textContent: text, className: tone })
    if (link instanceof Error) throw link
    drawSwitch(link.body)
  },
  errorId: 'policies-error',
  failure: 'Could not check the link.',
})

onUse('link', 'link-result', failureOf('The switch'), async () => {
  drawSwitch((await call('/tour/link', { cut: !isCut })).body)
  void refreshPolicies()
})
