// What test/release/stored-data.test.js cannot arrange: old counts of a given age, and the end of the upgrade.
const { setTimeout: sleep } = require('node:timers/promises')
const { countCommands, serveLimiter, useLimiters } = require('../support')

const kit = useLimiters()
const HOUR = 3_600_000
const doubles = (...numbers) => Buffer.from(new Float64Array(numbers).buffer)
const store = (kind, value, rest = `{a}{${HOUR}/api}`) => kit.redis.set(`erk:${kind}:${rest}`, value, 'PX', 2 * HOUR)
const limiterOf = (options) => kit.limiter({ name: 'api', limit: 100, window: '1h', ...options })
const minutesUntil = async (limiter, cost) => Math.round((await limiter.peek('a', cost)).retryAfterMs / 60_000)
const oldKeys = async () => (await kit.redis.keys('*')).filter((key) => !/^erk:r[qd]1/.test(key))

test.each([
  ['in its window', 30, [20, 60], 50, [30, 60]],
  ['after its window', 90, [80, 7], 40, [30, 30]],
])('a sliding counter %s becomes a log that gives nothing back early', async (_, minutes, counts, used, waits) => {
  await store('rc1', doubles(Date.now() - minutes * 60_000 + 5000, ...counts))
  const limiter = limiterOf()
  expect((await limiter.inspect('a'))[0].used).toBe(used)
  expect([await minutesUntil(limiter, 101 - used), await minutesUntil(limiter, 100)]).toEqual(waits)
  expect([await oldKeys(), kit.errors]).toEqual([[], []])
})

test('a long list of times becomes runs, without the times that have expired', async () => {
  const key = `erk:rl1:{a}{${HOUR}/api}`
  const start = Date.now()
  for (let minutes = 70.5; minutes > 0; minutes--)
    await kit.redis.rpush(key, Array(1000).fill(start - minutes * 60_000))
  await kit.redis.pexpire(key, HOUR)
  const limiter = limiterOf({ algorithm: 'sliding-log', limit: 60_000 })
  const counts = await countCommands(kit.redis, () => limiter.peek('a'))
  expect([(await limiter.inspect('a'))[0].used, counts.lindex < 1500]).toEqual([60_000, true])
  expect(Math.floor((await limiter.peek('a', 20_500)).retryAfterMs / 60_000)).toBe(20)
})

test('a count moves although Redis is full, and a damaged one starts again', async () => {
  await store('rc1', doubles(Date.now(), 100, 0))
  await store('rc1', 'nonsense', `{b}{${HOUR}/api}`)
  await kit.redis.config('SET', 'maxmemory', 1)
  const denial = await limiterOf()
    .consume('a')
    .finally(() => kit.redis.config('SET', 'maxmemory', 0))
  expect([denial.allowed, (await limiterOf().consume('b')).remaining, kit.errors]).toEqual([false, 99, []])
})

test("a client's plans open, for inspect and for a reset under each window", async () => {
  const plans = { last: '3600000 7 9', 3600000: '3600000 7 9', 'calendar-day@utc': 'calendar-day@utc 5 5' }
  await kit.redis.multi().hset('erk:rp1:{a}{api}{api}', plans).pexpire('erk:rp1:{a}{api}{api}', HOUR).exec()
  await store('rt1', doubles(Date.now(), 2 * HOUR, 7, Date.now()))
  await store('rf1', doubles(Date.now(), 5), '{a}{calendar-day@utc/api}')
  const functions = { limit: () => 5, window: () => 'calendar-day', burst: () => 1, keyGenerator: () => 'a' }
  const middleware = kit.middleware({ name: 'api', algorithm: 'token-bucket', ...functions })
  const app = await serveLimiter(middleware)
  expect(await middleware.inspect('a')).toMatchObject([{ limit: 9, used: 2 }])
  await app.get('/').expect(429)
  await middleware.resetKey('a')
  await app.get('/').expect(200)
  expect(await oldKeys()).toEqual([])
})

test('an overdrawn bucket keeps its debt, though its client stays away for several refills', async () => {
  const firstRunAt = Date.now() - 3 * HOUR
  await kit.redis.hset('erk:rd1:{limiters}', 'api', `${firstRunAt} ${Date.now() + HOUR} {}`)
  await store('rt1', doubles(firstRunAt, 0, 100, firstRunAt, 500))
  const limiter = limiterOf({ algorithm: 'token-bucket' })
  await limiter.consume('b')
  await limiter.inspect('b')
  expect(await minutesUntil(limiter, 100)).toBe(120)
})

test('a new client costs one call, and a window after the first run it looks nowhere else, in a new process too', async () => {
  const options = { name: 'api', window: '2s', limits: [{ limit: 5 }, { limit: 9 }] }
  const commandsOf = (limiter, client) => countCommands(kit.redis, () => limiter.consume(client))
  const first = kit.limiter(options)
  await first.consume('a')
  const early = await commandsOf(first, 'b')
  expect([early.evalsha - (early.hset ?? 0), early.exists > 0]).toEqual([1, true])

  await sleep(2010)
  jest.resetModules()
  const later = require('express-redis-kit').createLimiter(kit.options(options))
  await later.consume('c')
  await later.inspect('c')
  expect(await commandsOf(later, 'd')).not.toHaveProperty('exists')
})
