const { runCleanups } = require('../support')
const { BUGS } = require('./bugs')
const { describeViolation, soak } = require('./soak')

jest.setTimeout(180_000)
afterEach(runCleanups)

test('the promises hold through a short run with every fault', async () => {
  const { violation, calmRounds } = await soak({ topology: 'server', operations: 6000, seed: 1 })
  expect(violation && describeViolation(violation)).toBeUndefined()
  expect(calmRounds).toBeGreaterThan(0)
})

test.each(Object.keys(BUGS))('the checker catches a bug planted against promise %s', async (bug) => {
  const faults = [bug === '5' ? 'long freeze' : 'flushed scripts']
  const { violation } = await soak({ topology: 'server', operations: 90_000, seed: 1, bug, faults })
  expect(describeViolation(violation)).toMatch(new RegExp(`^Promise ${bug} broke.*seed 1.*\\n.*(GET|POST) /`))
})
