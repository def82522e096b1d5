const diagnostics = require('node:diagnostics_channel')
const { setTimeout: sleep } = require('node:timers/promises')
const { createLimiter } = require('express-redis-kit')
const { ALGORITHMS, connect, repeat, serveLimiter, startCluster, until, useLimiters } = require('../support')

const kit = useLimiters()
const HOUR = 3_600_000
const verdicts = (times, call) => repeat(times, async (index) => (await call(index)).allowed)

describe.each(ALGORITHMS)('%s', (algorithm) => {
  const limiterOf = (options) => kit.limiter({ algorithm, limit: 10, window: '1h', ...options })

  test('spends a cost, and nothing for a denial or a peek', async () => {
    const limiter = limiterOf()
    expect(await limiter.peek('a')).toEqual({ allowed: true, limit: 10, remaining: 10, resetMs: 0, retryAfterMs: 0 })
    expect(await kit.redis.dbsize()).toBe(0)
    expect(await limiter.consume('a', 7)).toMatchObject({ allowed: true, remaining: 3, retryAfterMs: 0 })
    expect(await limiter.consume('a', 4)).toMatchObject({ allowed: false, remaining: 3 })
    expect(await limiter.peek('a', 4)).toMatchObject({ allowed: false, remaining: 3 })
    expect(await limiter.consume('a', 3)).toMatchObject({ allowed: true, remaining: 0 })
    expect(await limiter.consume('a', 4)).toMatchObject({ allowed: false, remaining: 0 })
    expect(await limiter.consume('a', 0)).toMatchObject({ allowed: true, remaining: 0 })
    expect(await limiter.consume('b')).toMatchObject({ allowed: true, remaining: 9 })
  })

  test('an overdrawn limit denies a cost of 0, until it is back at the limit', async () => {
    const limiter = limiterOf()
    await (await limiter.reserve('a', 0)).settle(11)
    const denial = await limiter.reserve('a', 0)
    expect([denial.allowed, denial.retryAfterMs > 60_000]).toEqual([false, true])
    expect((await limiter.peek('a', 0)).allowed).toBe(false)
  })

  test('a reset frees one key at once', async () => {
    const limiter = limiterOf({ limit: 1 })
    await verdicts(4, (index) => limiter.consume(index % 2))
    await limiter.reset('0')
    expect(await verdicts(2, (key) => limiter.consume(key))).toEqual([true, false])
  })

  test('waiting for retryAfterMs is enough, also when a remembered denial gave it', async () => {
    const limiter = limiterOf({ limit: 2, window: '300ms' })
    const denied = async () => {
      const result = await limiter.consume('a', 2)
      return !result.allowed && result
    }
    await until(denied)
    await sleep(20)
    const { retryAfterMs } = await until(denied)
    const due = performance.now() + retryAfterMs
    expect(retryAfterMs).toBeLessThanOrEqual(450)
    while (performance.now() < due) await sleep(due - performance.now())
    expect((await limiter.consume('a', 2)).allowed).toBe(true)
  })

  test("ignores the process's clock", async () => {
    const limiter = limiterOf()
    await limiter.consume('a', 10)
    const clock = jest.spyOn(Date, 'now').mockReturnValue(Date.now() + 5 * HOUR)
    expect((await limiter.consume('a').finally(() => clock.mockRestore())).allowed).toBe(false)
  })

  test('a cost that can never pass says so once, and starts no block', async () => {
    const limiter = limiterOf({ blockFor: '1h' })
    for (const cost of [11, 12]) expect(await limiter.consume('a', cost)).toMatchObject({ retryAfterMs: Infinity })
    expect(kit.errors).toMatchObject([{ code: 'ERK_COST_TOO_HIGH', message: expect.stringMatching(/11.*10/) }])
    expect((await limiter.consume('a', 10)).allowed).toBe(true)
  })

  test('a limit of 0 denies everything', async () => {
    const result = await limiterOf({ limit: 0 }).consume('a')
    expect(result).toEqual({ allowed: false, limit: 0, remaining: 0, resetMs: 0, retryAfterMs: Infinity })
    expect(kit.errors).toEqual([])
  })
})

test('a token bucket holds burst and refills at limit', async () => {
  const limiter = kit.limiter({ algorithm: 'token-bucket', limit: 2, window: '2h', burst: 50 })
  expect(await limiter.consume('a', 50)).toMatchObject({ allowed: true, limit: 50, remaining: 0, resetMs: HOUR })
})

test("a key's text cannot reach another key", async () => {
  const limiter = kit.limiter({ limit: 1, window: '1h' })
  const keys = ['a', 'A', 'a ', 'a}{', '{a}', '\ud800', '\ud801', 'x'.repeat(1e5), `${'x'.repeat(1e5)}y`]
  expect(await verdicts(keys.length, (index) => limiter.consume(keys[index]))).not.toContain(false)
  for (const key of await kit.redis.keys('*')) expect(key.length).toBeLessThan(120)
})

describe('several limits', () => {
  const limits = [
    { name: 'email', limit: 3, algorithm: 'sliding-log' },
    { name: 'address', limit: 10, window: '1d' },
  ]

  test('are all charged or none, each under its own key, and the tightest answers', async () => {
    const limiter = kit.limiter({ window: '1h', limits })
    expect(await verdicts(10, () => limiter.consume({ email: 'a', address: 'x' }))).toEqual([
      ...Array(3).fill(true),
      ...Array(7).fill(false),
    ])
    await limiter.consume({ email: 'b', address: 'x' }, 3)
    await limiter.consume({ email: 'c', address: 'x' }, 3)
    expect(await limiter.peek({ email: 'd', address: 'x' })).toMatchObject({ limit: 10, remaining: 1 })
    await expect(limiter.consume({ email: 'a' })).rejects.toThrow(/key address must be/)
  })

  test('tell the longest wait', async () => {
    const limiter = kit.limiter({ limits: ['1h', '1d', '2h'].map((window) => ({ limit: 1, window })) })
    await limiter.consume('a')
    expect((await limiter.consume('a')).retryAfterMs).toBeGreaterThan(23 * HOUR)
  })

  test('work on Cluster, where every limiter spreads its keys', async () => {
    const cluster = await startCluster()
    const redis = await connect(cluster.place)
    const sizes = () => Promise.all(cluster.masters.map(({ admin }) => admin.dbsize()))
    const several = kit.limiter({ redis, window: '1h', blockFor: '1h', limits })
    const results = await Promise.all(Array.from({ length: 30 }, (_, email) => several.consume({ email, address: 1 })))
    expect(results.filter(({ allowed }) => allowed)).toHaveLength(10)
    expect(Math.min(...(await sizes()))).toBeGreaterThan(2)

    for (const algorithm of ALGORITHMS) {
      const single = kit.limiter({ redis, algorithm, limit: 1, window: '1h', blockFor: '1h' })
      const results = await Promise.all(Array.from({ length: 60 }, (_, index) => single.consume(index % 30)))
      expect(results.filter(({ allowed }) => allowed)).toHaveLength(30)
      await single.reset(7)
      expect((await single.consume(7)).allowed).toBe(true)
    }
    expect(Math.min(...(await sizes()))).toBeGreaterThan(20)
    expect(kit.errors).toEqual([])
  })
})

describe('blockFor', () => {
  test('outlasts the window, is not prolonged, and ends with a reset', async () => {
    const [limiter, other] = [1, 2].map(() => kit.limiter({ name: 'b', limit: 1, window: '200ms', blockFor: '1h' }))
    await until(async () => !(await limiter.consume('a')).allowed)
    await until(async () => (await limiter.inspect('a'))[0].used === 0)
    const result = await other.consume('a')
    expect(result).toMatchObject({ allowed: false, remaining: 0, resetMs: result.retryAfterMs })
    expect(result.retryAfterMs).toBeGreaterThan(HOUR - 60_000)
    expect(result.retryAfterMs).toBeLessThan(HOUR - 100)
    await other.reset('a')
    expect((await other.consume('a')).allowed).toBe(true)
  })

  test('ends by itself', async () => {
    const limiter = kit.limiter({ limit: 1, window: '100ms', blockFor: '300ms' })
    await until(async () => !(await limiter.consume('a')).allowed)
    expect(await until(async () => (await limiter.consume('a')).allowed)).toBe(true)
  })

  test('does not shorten the wait for the window', async () => {
    const limiter = kit.limiter({ limit: 1, window: '1h', blockFor: '1m' })
    await limiter.consume('a')
    expect((await limiter.consume('a')).retryAfterMs).toBeGreaterThan(HOUR - 60_000)
  })

  test("starts neither by a peek nor by another limit's denial", async () => {
    const limiter = kit.limiter({ window: '1h', limits: [{ limit: 1 }, { limit: 2, blockFor: '1d' }] })
    await verdicts(2, () => limiter.consume('a'))
    const single = kit.limiter({ limit: 1, blockFor: '1d' })
    await single.consume('a')
    await single.peek('a')
    const statuses = [...(await limiter.inspect('a')), ...(await single.inspect('a'))]
    expect(statuses.map(({ blockedMs }) => blockedMs)).toEqual([0, 0, 0])
  })
})

describe('block', () => {
  test.each(ALGORITHMS)(
    'denies one key in every process, keeps its count, and ends with a reset: %s',
    async (algorithm) => {
      const options = { name: 'api', algorithm, limit: 10, window: '1y' }
      const [limiter, other] = [kit.limiter(options), kit.limiter({ ...options, redis: await connect(kit.server.url) })]
      await limiter.consume('a', 3)
      await other.block('a', '1h')
      const denial = await limiter.consume('a')
      expect(denial).toMatchObject({ allowed: false, remaining: 0, resetMs: denial.retryAfterMs })
      expect(Math.round(denial.retryAfterMs / 60_000)).toBe(60)
      expect(await limiter.inspect('a')).toMatchObject([{ used: 3, remaining: 0 }])
      expect(await verdicts(2, (index) => limiter.consume(['a', 'b'][index], 0))).toEqual([false, true])
      await other.reset('a')
      expect((await limiter.consume('a')).remaining).toBe(9)
    },
  )

  test('ends by itself, and never shortens a block', async () => {
    const limiter = kit.limiter({ limit: 10, window: '1h' })
    await limiter.block('a', '200ms')
    await until(async () => (await limiter.consume('a')).allowed)
    for (const duration of ['1h', '3h', '2h']) await limiter.block('a', duration)
    expect(Math.round((await limiter.consume('a')).retryAfterMs / HOUR)).toBe(3)
  })

  test('takes keys by name, holds an unlimited client, and works when Redis is full', async () => {
    const limits = [
      { name: 'user', limit: Infinity },
      { name: 'team', limit: 5 },
    ]
    const limiter = kit.limiter({ limits })
    await kit.redis.config('SET', 'maxmemory', 1)
    await limiter.block({ user: 'x' }, '1h').finally(() => kit.redis.config('SET', 'maxmemory', 0))
    expect(await limiter.consume({ user: 'x', team: 'y' })).toMatchObject({ allowed: false, remaining: 0 })
    expect((await limiter.consume({ user: 'y', team: 'x' })).allowed).toBe(true)
  })

  test("holds a middleware's client under any spelling of its address, and whatever its window", async () => {
    const limiter = kit.middleware({ limit: () => 5, window: (req) => req.query.window })
    const app = await serveLimiter(limiter)
    await limiter.block('2001:DB8::7', '1h')
    for (const window of ['1s', 'calendar-day'])
      await app
        .get(`/?window=${window}`)
        .set('X-Forwarded-For', '2001:db8::8')
        .expect(429)
        .expect('Retry-After', /^3[56]\d\d$/)
    await limiter.resetKey('2001:db8::9')
    await app.get('/?window=1s').set('X-Forwarded-For', '2001:db8::8').expect(200)
  })

  test.each([undefined, 0, -1, 60, '1M', 'soon', Infinity])('refuses the duration %p by name', async (duration) => {
    await expect(kit.limiter({ limit: 1 }).block('a', duration)).rejects.toThrow('block() duration must be')
  })
})

describe('names', () => {
  const unnamed = (create, limit) => create({ redis: kit.redis, timeout: '10s', limit, window: '1h' })

  test('limiters with one name share their counts', async () => {
    await kit.limiter({ name: 'shared', limit: 5, window: '1h' }).consume('a', 4)
    expect((await kit.limiter({ name: 'shared', limit: 6, window: '1h' }).peek('a')).remaining).toBe(2)
  })

  test('unnamed ones never share in a process, and match after a deploy that adds another', async () => {
    const twins = [77, 77].map((limit) => unnamed(createLimiter, limit))
    await repeat(2, (index) => twins[index].consume('a', index + 1))
    jest.resetModules()
    const deployed = [78, 77, 77].map((limit) => unnamed(require('express-redis-kit').createLimiter, limit))
    expect(await repeat(3, async (index) => (await deployed[index].peek('a')).remaining)).toEqual([78, 76, 75])
  })
})

describe('a remembered denial', () => {
  const options = { name: 'remembered', algorithm: 'token-bucket', limit: 10, window: '10h' }

  test('answers for no other cost', async () => {
    const limiter = kit.limiter(options)
    await limiter.consume('a', 8)
    const hoursFor = async (cost) => Math.round((await limiter.consume('a', cost)).retryAfterMs / HOUR)
    expect(await repeat(4, (index) => hoursFor([5, 9, 3, 2][index]))).toEqual([3, 7, 1, 0])
  })

  test('gives way at once to a reset by a limiter of the same name in this process', async () => {
    const limiter = kit.limiter(options)
    await verdicts(2, () => limiter.consume('a', 10))
    await kit.limiter({ ...options, redis: await connect(kit.server.url) }).reset('a')
    expect((await limiter.consume('a', 10)).allowed).toBe(true)
  })

  test('gives way within a second to a reset made elsewhere', async () => {
    const limiter = kit.limiter(options)
    await verdicts(2, () => limiter.consume('a', 10))
    await kit.redis.flushall()
    await sleep(1005)
    expect((await limiter.consume('a', 10)).allowed).toBe(true)
  })

  test('answers for no other limit, and counts down', async () => {
    const app = await kit.serve({ ...options, limit: (req) => req.query.limit })
    const answers = await repeat(3, (index) => app.get(`/?limit=${[1, 1, 2][index]}`))
    expect(answers.map(({ status }) => status)).toEqual([200, 429, 200])

    const limiter = kit.limiter(options)
    const [, first] = await repeat(2, () => limiter.consume('a', 10))
    await sleep(50)
    expect((await limiter.consume('a', 10)).retryAfterMs).toBeLessThan(first.retryAfterMs - 40)
  })

  test('is not kept if a reset overtook it', async () => {
    const limiter = kit.limiter(options)
    await limiter.consume('a', 10)
    // Loads the script, so that the two calls below run in their order.
    await limiter.reset('other')
    const [denial] = await Promise.all([limiter.consume('a'), limiter.reset('a')])
    expect([denial.allowed, (await limiter.consume('a')).allowed]).toEqual([false, true])
  })
})

test('every denial is published, without its key', async () => {
  const messages = []
  const listener = (message) => messages.push(message)
  diagnostics.subscribe('express-redis-kit:rate-limit:denied', listener)
  const limiter = kit.limiter({ name: 'jobs', limits: [{ name: 'hourly', limit: 1, window: '1h' }] })
  await verdicts(3, () => limiter.consume('a'))
  diagnostics.unsubscribe('express-redis-kit:rate-limit:denied', listener)
  const message = { limiter: 'jobs', limit: 'hourly', retryAfterMs: expect.any(Number), dryRun: false }
  expect(messages).toEqual([message, message])
})

test('a block outlasts the renaming of its limit, until a reset', async () => {
  const withLimit = (name) => kit.limiter({ name: 'api', limits: [{ name, limit: 3 }] })
  await withLimit('minute').block('a', '1h')
  const renamed = withLimit('requests')
  const before = await renamed.consume('a')
  await renamed.reset('a')
  expect([before.allowed, (await renamed.consume('a')).allowed]).toEqual([false, true])
})
