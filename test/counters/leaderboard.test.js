const { leaderboard } = require('express-redis-kit/counters')
const fc = require('fast-check')
const { countCommands, startTestRedis, until } = require('../support')

let redis
const open = (options) => leaderboard({ redis, name: 'products', timeout: '10s', ...options })
beforeAll(async () => {
  redis = (await startTestRedis()).redis
})
beforeEach(() => redis.flushall())

test('scores add up, and the highest comes first', async () => {
  const board = open()
  expect(await board.add('tea')).toBe(1)
  expect(await board.add(42, 2.5)).toBe(2.5)
  expect(await board.add('42', -0.25)).toBe(2.25)
  expect(await board.top()).toEqual([
    { member: '42', score: 2.25 },
    { member: 'tea', score: 1 },
  ])
  expect(await Promise.all([42, 'tea', 'coffee'].map(board.rank))).toEqual([1, 2, null])
})

test('top and rank agree with a plain sum, ties in falling byte order', async () => {
  const score = fc.tuple(fc.constantFrom('', 'a', 'B', '10', '9', '{x}', '__proto__'), fc.integer({ min: -2, max: 2 }))
  const agrees = fc.asyncProperty(fc.array(score, { maxLength: 40 }), fc.nat(8), async (scores, n) => {
    await redis.flushall()
    const board = open()
    const sums = new Map()
    for (const [member, by] of scores) sums.set(member, (sums.get(member) ?? 0) + by)
    await Promise.all(scores.map(([member, by]) => board.add(member, by)))
    const ranked = [...sums]
      .map(([member, score]) => ({ member, score }))
      .sort((a, b) => b.score - a.score || (a.member < b.member ? 1 : -1))
    expect(await board.top(n)).toEqual(ranked.slice(0, n))
    expect(await Promise.all(ranked.map(({ member }) => board.rank(member)))).toEqual(ranked.map((_, at) => at + 1))
  })
  await fc.assert(agrees, { seed: 1, numRuns: 60 })
})

test('boards are told apart by name and prefix', async () => {
  await open().add('tea')
  expect(await open().rank('tea')).toBe(1)
  expect(await open({ name: 'users' }).top()).toEqual([])
  expect(await open({ prefix: 'other:' }).top()).toEqual([])
})

test('ttl runs from the first score, and without it a board is kept', async () => {
  await open().add('tea')
  const [key] = await redis.keys('*')
  expect(await redis.pttl(key)).toBe(-1)
  await open({ ttl: '1h' }).add('tea')
  await open({ ttl: '9h' }).add('tea')
  expect(await redis.ttl(key)).toBeGreaterThan(3500)
  expect(await redis.ttl(key)).toBeLessThanOrEqual(3600)

  const brief = open({ name: 'brief', ttl: '20ms' })
  await brief.add('tea', 5)
  await until(async () => (await brief.top()).length === 0)
  expect(await brief.add('tea')).toBe(1)
})

test('the scores of one turn share a script run', async () => {
  const board = open()
  await board.add('warm')
  const counts = await countCommands(redis, () => Promise.all([1, 2, 3].map((member) => board.add(member))))
  expect(counts).toEqual({ evalsha: 1, zincrby: 3 })
})

test.each([NaN, Infinity, -Infinity, 1e308, '5', null, 5n])('the score %p is refused', async (score) => {
  const refusal = { code: 'ERK_BAD_OPTION', message: expect.stringContaining('score must be a finite number') }
  await expect(open().add('tea', score)).rejects.toMatchObject(refusal)
  expect(await redis.dbsize()).toBe(0)
})

test.each([undefined, null, {}, NaN, true])('the member %p is refused', async (member) => {
  await expect(open().add(member)).rejects.toThrow('member must be text or a number')
  await expect(open().rank(member)).rejects.toThrow('member must be text or a number')
})

test.each([-1, 1.5, 10_001, 'ten'])('a top of %p is refused', async (n) => {
  await expect(open().top(n)).rejects.toThrow('top() length must be a whole number from 0 to 10000')
})

test('a bad or unknown option is refused by name', () => {
  expect(() => open({ name: undefined })).toThrow('leaderboard() option name')
  expect(() => open({ ttl: 'soon' })).toThrow('leaderboard() option ttl')
  expect(() => open({ ttl: '60' })).toThrow("'60s' or '60ms'")
  expect(() => open({ tll: '1h' })).toThrow('Did you mean ttl?')
})
