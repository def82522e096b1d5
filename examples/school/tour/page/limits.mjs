import { byId, call, element, onUse, sleep } from './helpers.mjs'

const ALGORITHMS = ['fixed-window', 'sliding-log', 'sliding-counter', 'token-bucket']
const SPAN = 4000
/** When to send, and how many: one opens a window, and two crowds straddle its end. */
const WAVES = [
  [0, 1],
  [1400, 6],
  [1600, 6],
  [2300, 6],
  [2500, 6],
  [3000, 3],
  [3400, 4],
  [3800, 4],
]

const rows = ALGORITHMS.map((algorithm) => {
  const [caption, timeline] = [element('figcaption', algorithm), element('div')]
  timeline.className = 'timeline'
  byId('chart').append(element('figure', caption, timeline))
  return { algorithm, caption, timeline }
})

async function burst({ algorithm, caption, timeline }, key) {
  timeline.replaceChildren()
  const wave = async ([time, count]) => {
    await sleep(time)
    const answers = await Promise.all(Array.from({ length: count }, () => call(`/tour/${algorithm}/${key}`)))
    for (const [height, status] of answers
      .map((answer) => answer.status)
      .sort()
      .entries()) {
      const dot = element('span')
      dot.className = status === 200 ? 'dot passed' : 'dot'
      Object.assign(dot.style, { left: `${(100 * time) / SPAN}%`, bottom: `${1 + height * 9}px` })
      timeline.append(dot)
    }
    caption.textContent = `${algorithm}: ${timeline.querySelectorAll('.passed').length} of ${timeline.children.length} passed`
  }
  await Promise.all(WAVES.map(wave))
}

onUse('burst', () => Promise.all(rows.map((row) => burst(row, crypto.randomUUID()))))
