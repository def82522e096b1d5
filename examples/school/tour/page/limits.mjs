import { byId, call, element, onUse, show, sleep } from './helpers.mjs'

const ALGORITHMS = ['sliding-log', 'fixed-window', 'sliding-counter', 'token-bucket']
const MIN_SPAN_MS = 4000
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

/** Rejects if the request failed, because a failure is neither a pass nor a denial by the algorithm. */
async function ask(algorithm, key) {
  const { body } = await call(`/tour/${algorithm}/${key}`).catch((error) => {
    if (error.body?.passed === false) return error
    throw error
  })
  return body
}

/** Each dot stands at the time of the server's decision, which on a busy machine is later than planned. */
function draw(answers) {
  const times = answers.map(({ time }) => time)
  const first = Math.min(...times)
  const span = Math.max(MIN_SPAN_MS, Math.ceil((Math.max(...times) - first) / 1000) * 1000)
  show('axis-middle', `${span / 2000} s`)
  show('axis-end', `${span / 1000} s`)
  for (const { algorithm, caption, timeline } of rows) {
    const own = answers.filter((answer) => answer.algorithm === algorithm)
    const dots = own.map(({ passed, time, height }) => {
      const dot = element('span')
      dot.className = passed ? 'dot passed' : 'dot'
      Object.assign(dot.style, { left: `${(100 * (time - first)) / span}%`, bottom: `${1 + height * 9}px` })
      return dot
    })
    timeline.replaceChildren(...dots)
    const passes = own.filter(({ passed }) => passed).length
    caption.textContent = own.length ? `${algorithm}: ${passes} of ${own.length} passed` : algorithm
  }
}

async function sendWave(algorithm, key, count) {
  const answers = await Promise.all(Array.from({ length: count }, () => ask(algorithm, key)))
  return answers.sort((a, b) => b.passed - a.passed).map((answer, height) => ({ ...answer, algorithm, height }))
}

onUse(
  'burst',
  'burst-result',
  () => 'The burst stopped.',
  async () => {
    const [key, start, answers] = [crypto.randomUUID(), performance.now(), []]
    draw(answers)
    for (const [time, count] of WAVES) {
      await sleep(start + time - performance.now())
      const waves = await Promise.all(ALGORITHMS.map((algorithm) => sendWave(algorithm, key, count)))
      answers.push(...waves.flat())
      draw(answers)
    }
  },
)
