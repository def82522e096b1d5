const { runCleanups } = require('../support')
const { BUGS } = require('./app/bugs')
const { describeViolation, soak } = require('./soak')

jest.setTimeout(300_000)
afterEach(runCleanups)

test('the rules hold through a short run with every fault and condition', async () => {
  const { violation, undisturbedRounds } = await soak({ topology: 'server', operations: 2000, roundSize: 400, seed: 1 })
  expect(violation && describeViolation(violation)).toBeUndefined()
  expect(undisturbedRounds).toBeGreaterThan(0)
})

// A round's opening meets most bugs. A machine that starves Redis excuses some for a while, and others need a race, so
// they get many rounds. A run ends at its first violation.
const OPENINGS = { only: [], operations: 10_000, roundSize: 0 }
const PLANS = {
  'long wait': { only: ['long freeze'], operations: 0, roundSize: 200 },
  'short wait': { only: ['latency'], operations: 20_000, roundSize: 200 },
  'selfish cache': { only: ['greedy cache'], operations: 20_000, roundSize: 100 },
  'forgotten logout': { only: ['cut off'], operations: 5000, roundSize: 100 },
  'forgotten invalidation': { only: ['cut off'], operations: 5000, roundSize: 100 },
}

test.each(Object.keys(BUGS))('the checker catches a planted bug: %s', async (bug) => {
  const { violation } = await soak({ topology: 'server', seed: 1, bug, ...(PLANS[bug] ?? OPENINGS) })
  expect(describeViolation(violation)).toMatch(new RegExp(`^Rule ${BUGS[bug].rule} broke.*seed 1.*\\n.*pid \\d+`))
})
