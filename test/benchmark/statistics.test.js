const {
  interquartileMean,
  marginOfError,
  mean,
  median,
  pairedRatios,
  shuffled,
} = require('../../build/benchmark/statistics')

/** Numbers from 0 to 1, the same on every run. */
function seeded() {
  let state = 1
  return () => {
    state = (state * 48_271) % 2_147_483_647
    return state / 2_147_483_647
  }
}

/** Two apps' costs on a machine whose speed swings by half from round to round. One turn in ten has a long pause. */
function rounds(random, extra) {
  const speeds = Array.from({ length: 300 }, () => 1 + random() / 2)
  const turn = (cost) => cost * (0.95 + random() / 10) + (random() < 0.1 ? 500 : 0)
  return [speeds.map((speed) => turn(100 * speed * (1 + extra))), speeds.map((speed) => turn(100 * speed))]
}

test('the median is the middle value, or the mean of the middle two', () => {
  expect([median([7]), median([100, 9, 20]), median([100, 9, 20, 10])]).toEqual([7, 20, 15])
})

test('the interquartile mean leaves out the lowest and the highest quarter', () => {
  expect(interquartileMean([1000, 4, 0, 10, 1, 3, 200, 7])).toBe(6)
  expect(interquartileMean([5])).toBe(5)
})

test('paired ratios find 2% under noise that hides it from the means', () => {
  const random = seeded()
  const runs = Array.from({ length: 50 }, () => rounds(random, 0.02))
  const worst = (estimate) => Math.max(...runs.map(([slower, base]) => Math.abs(estimate(slower, base) - 1.02)))
  expect(worst((slower, base) => interquartileMean(pairedRatios(slower, base)))).toBeLessThan(0.012)
  expect(worst((slower, base) => mean(slower) / mean(base))).toBeGreaterThan(0.05)
})

test('the margin of error holds the true ratio in about 19 runs of 20', () => {
  const random = seeded()
  const runs = Array.from({ length: 1000 }, () => pairedRatios(...rounds(random, 0)))
  const held = runs.filter((ratios) => Math.abs(interquartileMean(ratios) - 1) <= marginOfError(ratios)).length
  expect(held).toBeGreaterThan(925)
  expect(held).toBeLessThan(975)
})

test('a shuffle gives every order', () => {
  const orders = new Set(Array.from({ length: 500 }, () => shuffled(['a', 'b', 'c']).join('')))
  expect([...orders].sort()).toEqual(['abc', 'acb', 'bac', 'bca', 'cab', 'cba'])
})
