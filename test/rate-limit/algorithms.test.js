const fc = require('fast-check')
const { quotaAt } = require('./clock')
const models = require('./models')
const { ALGORITHMS, repeat, useLimiters } = require('../support')

const kit = useLimiters()
const START = 1_800_000_000_123
const MINUTE = 60_000
const at = (policy) => quotaAt(kit.redis, 'key', { window: MINUTE, ...policy })
const passing = async (quota, time, requests) =>
  (await repeat(requests, () => quota.consume(time))).filter(({ allowed }) => allowed).length

const scenarios = fc.record({
  limit: fc.integer({ min: 1, max: 12 }),
  burst: fc.integer({ min: 1, max: 15 }),
  window: fc.oneof(fc.integer({ min: 1, max: 60 }), fc.integer({ min: 61, max: 400 })),
  hasNeighbour: fc.boolean(),
  steps: fc.array(
    fc.record({
      action: fc.constantFrom('consume', 'consume', 'consume', 'consume', 'peek', 'refund', 'settle'),
      pause: fc.oneof({ arbitrary: fc.nat(3), weight: 5 }, fc.nat(25), fc.nat(130)),
      cost: fc.oneof({ arbitrary: fc.constant(1), weight: 2 }, fc.nat(6)),
      pick: fc.nat(3),
      realCost: fc.nat(9),
    }),
    { minLength: 30, maxLength: 50 },
  ),
})

describe.each(ALGORITHMS)('%s', (algorithm) => {
  test('answers as its model does, and every wait is the shortest that is enough', async () => {
    const property = fc.asyncProperty(scenarios, async ({ limit, window, steps, hasNeighbour, ...scenario }) => {
      const hasBurst = algorithm === 'token-bucket'
      const burst = hasBurst ? scenario.burst : limit
      const model = models[algorithm]({ limit, window, burst })
      const quota = at({ algorithm, limit, window, hasNeighbour, burst: hasBurst ? burst : undefined })
      const charges = []
      let time = START
      const waitUntil = (used) => {
        let wait = 0
        while (model.used(time + wait) > used) wait++
        return wait
      }
      await kit.redis.del('key')

      for (const { action, pause, cost, pick, realCost } of steps) {
        time += pause
        model.advance(time)
        if (action === 'refund' || action === 'settle') {
          for (const charge of charges.splice(-1 - pick, 1)) {
            const excess = (action === 'settle' ? realCost : 0) - charge.cost
            if (excess > 0) model.consume(time, excess)
            if (excess < 0) model.refund(-excess, charge.time, time)
            if (excess) await (excess > 0 ? quota.overcharge(time, excess) : quota.refund(time, -excess, charge.time))
          }
          continue
        }
        const retryAfterMs = cost > burst ? Infinity : waitUntil(burst - cost)
        if (action === 'consume' && retryAfterMs === 0 && cost > 0) {
          model.consume(time, cost)
          charges.push({ cost, time })
        }
        const used = model.used(time)
        const resetMs = used && waitUntil(Math.min(used, burst) - 1)
        expect(await quota[action](time, cost)).toMatchObject({ used, resetMs, retryAfterMs, corrupt: 0 })
      }
    })
    await fc.assert(property, { seed: 4, numRuns: 120 })
  })

  test('keeps a key for as long as it counts, and two windows at most', async () => {
    const quota = at({ algorithm, limit: 10 })
    const first = await quota.consume(START, 3)
    const second = await quota.consume(START + 9000, 7)
    // A count that is changed in place keeps the expiry that it had.
    const expiresIn = second.expiresIn === -1 ? first.expiresIn - 9000 : second.expiresIn
    expect(expiresIn).toBeLessThanOrEqual(2 * MINUTE)
    expect(expiresIn).toBeGreaterThan((await quota.peek(START + 9000, 10)).retryAfterMs - 1000)
  })

  test('gives nothing away when the clock steps back', async () => {
    const quota = at({ algorithm, limit: 2 })
    await quota.consume(START, 2)
    const { retryAfterMs } = await quota.consume(START - 5000)
    expect(retryAfterMs).toBe((await quota.peek(START)).retryAfterMs + 5000)
  })

  test('holds a lowered limit against what is already spent', async () => {
    await at({ algorithm, limit: 10 }).consume(START, 8)
    const quota = at({ algorithm, limit: 2 })
    const { allowed, retryAfterMs, resetMs } = await quota.consume(START)
    expect({ allowed, resetMs }).toEqual({ allowed: false, resetMs: retryAfterMs })
    expect((await quota.consume(START + retryAfterMs - 1)).allowed).toBe(false)
    expect((await quota.consume(START + retryAfterMs)).allowed).toBe(true)
  })
})

test.each([
  ['fixed-window', 99],
  ['sliding-log', 50],
  ['sliding-counter', 50],
  ['token-bucket', 50],
])('around the edge of a window, %s passes %d on a limit of 50', async (algorithm, expected) => {
  const quota = at({ algorithm, limit: 50 })
  await quota.consume(START)
  const before = await passing(quota, START + MINUTE - 10, 60)
  expect(before + (await passing(quota, START + MINUTE + 10, 60))).toBe(expected)
})

test.each(ALGORITHMS)('%s is exact at its largest limit', async (algorithm) => {
  const limit = 999_999_999_999_999
  const quota = at({ algorithm, limit })
  expect(await quota.consume(START, limit - 1)).toMatchObject({ allowed: true, used: limit - 1 })
  expect(await quota.consume(START, 2)).toMatchObject({ allowed: false, used: limit - 1 })
  expect(await quota.consume(START, 1)).toMatchObject({ allowed: true, used: limit })
})

describe('a limit of about 10^12 over a year is exact to the unit and the millisecond', () => {
  const YEAR = 31_557_600_000
  const ceilDivide = (a, b) => (a + b - 1n) / b
  /** The units still in use, some time after `spent` were consumed at once. */
  const usedAfter = {
    'sliding-counter': (spent, _limit, elapsed, year) =>
      elapsed < year ? spent : spent - 1n - ((elapsed - year) * spent) / year,
    'token-bucket': (spent, limit, elapsed, year) => ceilDivide(spent * year - elapsed * limit, year),
  }
  const cases = fc.record({
    limit: fc.integer({ min: 0, max: 1e9 }).map((less) => 1e12 - less),
    unspent: fc.integer({ min: 0, max: 1e9 }),
    share: fc.integer({ min: 0, max: 990_000 }),
  })

  test.each(Object.keys(usedAfter))('%s', async (algorithm) => {
    const property = fc.asyncProperty(cases, async ({ limit, unspent, share }) => {
      const [quota, spent] = [at({ algorithm, limit, window: YEAR }), limit - unspent]
      const elapsed = Math.floor((share / 1e6) * YEAR) + (algorithm === 'sliding-counter' ? YEAR : 0)
      const expected = (time) => Number(usedAfter[algorithm](...[spent, limit, time, YEAR].map(BigInt)))
      await kit.redis.del('key')
      await quota.consume(START, spent)
      const cost = limit - expected(elapsed) + 1_000_003
      const { used, retryAfterMs } = await quota.consume(START + elapsed, cost)
      expect(used).toBe(expected(elapsed))
      expect(expected(elapsed + retryAfterMs)).toBeLessThanOrEqual(limit - cost)
      expect(expected(elapsed + retryAfterMs - 1)).toBeGreaterThan(limit - cost)
      expect(await quota.consume(START + elapsed, 7)).toMatchObject({ used: used + 7, corrupt: 0 })
      expect((await quota.peek(START + elapsed)).used).toBe(used + 7)
    })
    await fc.assert(property, { seed: 4, numRuns: 60 })
  })
})

test('the sliding log takes and refunds a cost of thousands', async () => {
  const quota = at({ algorithm: 'sliding-log', limit: 20_000 })
  await quota.consume(START, 10_000)
  await quota.consume(START + 1, 2001)
  await quota.refund(START + 2, 10_000, START)
  expect((await quota.peek(START + 2)).used).toBe(2001)
})

test('the sliding log never passes the limit in any window, and holds nobody back for over a sixtieth', async () => {
  const traffic = fc.record({
    limit: fc.integer({ min: 1, max: 400 }),
    window: fc.constantFrom(1000, 7777, MINUTE, 31_557_600_000),
    steps: fc.array(fc.tuple(fc.oneof(fc.nat(15), fc.nat(15), fc.nat(150)), fc.integer({ min: 1, max: 9 })), {
      minLength: 200,
      maxLength: 250,
    }),
  })
  const property = fc.asyncProperty(traffic, async ({ limit, window, steps }) => {
    const [quota, passed] = [at({ limit, window }), []]
    let time = START
    const spentIn = (length) => passed.reduce((sum, hit) => sum + (hit.time > time - length ? hit.cost : 0), 0)
    await kit.redis.del('key')
    for (const [thousandths, cost] of steps) {
      time += Math.round((thousandths * window) / 1000)
      const { allowed } = await quota.consume(time, cost)
      if (allowed) passed.push({ time, cost })
      expect(allowed ? spentIn(window) <= limit : spentIn(window + window / 60) + cost > limit).toBe(true)
    }
  })
  await fc.assert(property, { seed: 4, numRuns: 15 })
})

test.each([
  [100, MINUTE, 1, 400],
  [999_999_999_999_999, 31_557_600_000, 1e12, 1200],
])('a sliding log of %d over %d ms stays small, at %d a hit', async (limit, window, cost, bytes) => {
  const quota = at({ limit, window })
  await repeat(600, (index) => quota.consume(START + Math.round((index * window) / 99), cost))
  expect(await kit.redis.strlen('key')).toBeLessThan(bytes)
})
