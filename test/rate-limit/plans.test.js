const { setTimeout: sleep } = require('node:timers/promises')
const { rateLimit } = require('express-redis-kit')
const { ALGORITHMS, repeat, serveLimiter, statuses, useLimiters } = require('../support')
const { quotaAt } = require('./clock')

const kit = useLimiters()
const HOUR = 3_600_000
const byTenant = { name: 'plans', keyGenerator: (req) => req.query.tenant ?? 'a' }
const limitHeaders = ({ headers }) => Object.entries(headers).filter(([name]) => name.includes('ratelimit'))

describe('calendar windows', () => {
  test.each([
    ['calendar-day', 'UTC', '2027-03-01T00:00Z', '2027-03-02T00:00Z'],
    ['calendar-day', 'Europe/Paris', '2027-03-27T23:00Z', '2027-03-28T22:00Z'],
    ['calendar-day', 'Europe/Paris', '2027-10-30T22:00Z', '2027-10-31T23:00Z'],
    // This day has no midnight.
    ['calendar-day', 'America/Santiago', '2024-09-08T04:00Z', '2024-09-09T03:00Z'],
    ['calendar-day', 'Asia/Kathmandu', '2027-06-01T18:15Z', '2027-06-02T18:15Z'],
    ['calendar-week', 'UTC', '2026-12-28T00:00Z', '2027-01-04T00:00Z'],
    ['calendar-week', 'Europe/Paris', '2027-03-21T23:00Z', '2027-03-28T22:00Z'],
    ['calendar-month', 'UTC', '2028-02-01T00:00Z', '2028-03-01T00:00Z'],
    ['calendar-month', 'America/New_York', '2027-03-01T05:00Z', '2027-04-01T04:00Z'],
    ['calendar-month', 'Pacific/Kiritimati', '2027-11-30T10:00Z', '2027-12-31T10:00Z'],
  ])("a %s in %s runs from %s to %s on Redis's clock", async (window, timeZone, ...edges) => {
    const [start, end] = edges.map(Date.parse)
    const quota = quotaAt(kit.redis, 'key', { limit: 2, window, timeZone })
    await quota.consume(start - 1, 2)
    const first = await quota.consume(start)
    expect(first).toMatchObject({ used: 1, resetMs: end - start })
    expect(first.expiresIn).toBeGreaterThan(end - start - 10_000)
    await quota.refund(start + 1, 2, start - 1)
    expect(await quota.consume(end - HOUR, 2)).toMatchObject({ allowed: false, used: 1, retryAfterMs: HOUR })
    expect(await quota.consume(end - 1, 2)).toMatchObject({ allowed: false, retryAfterMs: 1 })
    expect(await quota.consume(end, 2)).toMatchObject({ allowed: true, used: 2 })
  })

  test.each([
    [15, 'UTC', '2027-12-15T00:00Z', '2028-01-15T00:00Z'],
    [29, 'UTC', '2027-01-29T00:00Z', '2027-02-28T00:00Z'],
    [29, 'UTC', '2027-02-28T00:00Z', '2027-03-29T00:00Z'],
    [30, 'UTC', '2028-01-30T00:00Z', '2028-02-29T00:00Z'],
    [31, 'UTC', '2028-02-29T00:00Z', '2028-03-31T00:00Z'],
    [31, 'Asia/Tokyo', '2027-03-30T15:00Z', '2027-04-29T15:00Z'],
  ])('a month from day %d in %s runs from %s to %s', async (resetDay, timeZone, ...edges) => {
    const [start, end] = edges.map(Date.parse)
    const quota = quotaAt(kit.redis, 'key', { limit: 2, window: 'calendar-month', timeZone, resetDay })
    await quota.consume(start - 1, 2)
    expect(await quota.consume(start)).toMatchObject({ used: 1, resetMs: end - start })
    expect(await quota.consume(end - 1, 2)).toMatchObject({ allowed: false, retryAfterMs: 1 })
    expect(await quota.consume(end, 2)).toMatchObject({ allowed: true, used: 2 })
  })

  test("follow each client's billing day, also in inspect, and a new day gives nothing back", async () => {
    const limits = [{ limit: 9 }, { name: 'month', limit: 2, window: 'calendar-month' }]
    const limiter = kit.middleware({ ...byTenant, limits, resetDay: async (req) => req.query.day })
    const app = await serveLimiter(limiter)
    const dayOf = (time) => new Date(time + 60_000).getUTCDate()
    const answers = await repeat(3, (index) => app.get(`/?day=${[7, 20, 13][index]}`))
    expect(answers.map(({ status, headers }) => [status, dayOf(headers['x-ratelimit-reset'] * 1000)])).toEqual([
      [200, 7],
      [200, 20],
      [429, 13],
    ])
    expect(dayOf(Date.now() + (await limiter.inspect({ month: 'a' }))[0].resetMs)).toBe(13)
    expect((await app.get('/?day=32')).body.message).toContain('the result of rateLimit() option resetDay')
  })

  test('give a true Retry-After beside a limit of another algorithm', async () => {
    const limits = [{ limit: 9 }, { limit: 1, window: ' Calendar Month' }]
    const app = await kit.serve({ algorithm: 'sliding-log', limits, standardHeaders: 'draft-8' })
    const [, { status, headers }] = await repeat(2, () => app.get('/'))
    const today = new Date()
    const nextMonth = Date.UTC(today.getUTCFullYear(), today.getUTCMonth() + 1)
    expect(status).toBe(429)
    expect(Math.abs(headers['retry-after'] - (nextMonth - today) / 1000)).toBeLessThan(20)
    expect(headers.ratelimit).toContain('"1-in-calendar-month";r=0')
  })
})

describe('plans', () => {
  test('window and burst may be functions, and `handler` gets their results', async () => {
    const app = await kit.serve({
      ...byTenant,
      algorithm: 'token-bucket',
      limit: 1,
      window: async (req) => req.query.window,
      burst: (req) => req.query.burst,
      handler: (_req, res, _next, { window, windowMs, burst }) => res.status(429).json({ window, windowMs, burst }),
    })
    expect(await statuses(4, () => app.get('/?window=1h&burst=3'))).toEqual([200, 200, 200, 429])
    expect((await app.get('/?window=1h&burst=2')).body).toEqual({ window: HOUR, windowMs: HOUR, burst: 2 })
    expect(await statuses(2, () => app.get('/?window=calendar-day&burst=3'))).toEqual([200, 429])
    expect((await app.get('/?window=soon&burst=1')).body.message).toContain('the result of rateLimit() option window')
  })

  test.each(ALGORITHMS)('%s keeps its count up to 10^12', async (algorithm) => {
    const [limit, cost] = ['limit', 'cost'].map((name) => (req) => req.query[name])
    const app = await kit.serve({ ...byTenant, algorithm, window: '1y', limit, cost })
    await app.get('/?limit=100000&cost=100000')
    expect((await app.get('/?limit=5000000&cost=1')).body.used).toBeGreaterThan(99_000)
    expect(await statuses(2, () => app.get('/?limit=1000000000000&cost=600000000000'))).toEqual([200, 429])
  })

  test.each(ALGORITHMS)('under %s, Infinity is unlimited and has no headers', async (algorithm) => {
    const limiter = kit.limiter({ algorithm, limit: ' infinity' })
    const reservation = await limiter.reserve('a', 5000)
    await reservation.settle(9000)
    expect(reservation).toMatchObject({ allowed: true, limit: Infinity, remaining: Infinity, retryAfterMs: 0 })
    expect(await kit.redis.dbsize()).toBe(0)

    const options = { algorithm, standardHeaders: 'draft-8', window: '1h' }
    expect(limitHeaders(await (await kit.serve({ ...options, limit: () => Infinity })).get('/'))).toEqual([])
    const app = await kit.serve({ ...options, limits: [{ limit: Infinity }, { name: 'b', limit: 1 }] })
    expect((await app.get('/')).headers['ratelimit-policy']).toBe('"b";q=1;w=3600')
    expect((await app.get('/')).status).toBe(429)
  })
})

describe('inspect and reset', () => {
  const limits = [
    { name: 'user', limit: 2, blockFor: '1d' },
    { name: 'ip', limit: 5 },
  ]

  test.each(ALGORITHMS)('%s: they take keys by name, and touch only those limits', async (algorithm) => {
    const limiter = kit.limiter({ algorithm, window: '1h', limits })
    await repeat(3, () => limiter.consume({ user: 'x', ip: 'x' }))
    const [user, ip] = await limiter.inspect({ user: 'x', ip: 'x' })
    expect(user).toMatchObject({ name: 'user', limit: 2, used: 2, remaining: 0 })
    expect(Math.round(user.blockedMs / HOUR)).toBe(24)
    expect(ip).toEqual({ name: 'ip', limit: 5, used: 2, remaining: 3, resetMs: expect.any(Number), blockedMs: 0 })

    await limiter.reset({ user: 'x' })
    expect(await limiter.inspect('x')).toMatchObject([{ used: 0, blockedMs: 0 }, { used: 2 }])
    expect(await limiter.inspect({ ip: 'x' })).toHaveLength(1)
    for (const keys of [{ usr: 'x', ip: 'x' }, { user: undefined }, {}])
      await expect(limiter.reset(keys)).rejects.toMatchObject({ code: 'ERK_BAD_OPTION' })
  })

  test("a user who is named like an address does not clear the address's count", async () => {
    const limiter = kit.middleware({
      window: '1h',
      limits: [{ ...limits[0], keyGenerator: (req) => req.query.user }, limits[1]],
    })
    const app = await serveLimiter(limiter)
    const answers = await statuses(7, async (user) => {
      await limiter.resetKey({ user: '127.0.0.1' })
      return app.get(`/?user=${user}`)
    })
    expect(answers).toEqual([200, 200, 200, 200, 200, 429, 429])
  })

  test("they follow the plans of a client's requests, from any instance", async () => {
    const options = { ...byTenant, limit: (req) => req.query.limit, window: (req) => req.query.window }
    const [app, support] = [await kit.serve(options), kit.middleware(options)]
    const unseen = { name: 'plans', limit: undefined, used: 0, remaining: undefined, resetMs: 0, blockedMs: 0 }
    expect(await support.inspect('a')).toEqual([unseen])
    const queries = ['/?limit=1&window=1h', '/?limit=1&window=calendar-month']
    for (const query of queries) await app.get(query)
    await app.get('/?limit=7&window=calendar-month')
    expect(await support.inspect({ plans: 'a' })).toMatchObject([{ limit: 7, used: 2, remaining: 5 }])
    await support.resetKey('a')
    expect(await statuses(2, (index) => app.get(queries[index]))).toEqual([200, 200])
    for (const key of await kit.redis.keys('*')) expect(await kit.redis.pttl(key)).toBeGreaterThan(0)
  })

  test.each([
    ['an eviction', () => kit.redis.flushall()],
    ["the test helper's reset", () => kit.server.reset()],
  ])("they know a client's plan again after %s", async (_, empty) => {
    const limiter = kit.middleware({ ...byTenant, limit: () => 2, window: () => '1h' })
    const app = await serveLimiter(limiter)
    await app.get('/')
    await empty()
    await repeat(2, () => app.get('/'))
    expect(await limiter.inspect('a')).toMatchObject([{ limit: 2, used: 2 }])
    await limiter.resetKey('a')
    expect(await limiter.inspect('a')).toMatchObject([{ limit: 2, used: 0, remaining: 2 }])
    await app.get('/').expect(200)
  })

  test('they show the plan of the last request, even if that was denied or unlimited', async () => {
    const limiter = kit.middleware({ ...byTenant, limit: (req) => req.query.limit, window: (req) => req.query.window })
    const app = await serveLimiter(limiter)
    const plans = ['5&window=1h', '6&window=2h', '5&window=1h', '1&window=2h', 'Infinity', '0&window=3h', '5&window=1h']
    const seen = await repeat(plans.length, async (index) => {
      await app.get(`/?limit=${plans[index]}`)
      const [{ limit, used }] = await limiter.inspect('a')
      return `${used}/${limit}`
    })
    expect(seen).toEqual(['1/5', '1/6', '2/5', '1/1', '0/Infinity', '0/0', '3/5'])
  })

  test("a window that changes with every request does not grow a client's key, or push another limit out", async () => {
    const limits = [
      { name: 'month', limit: 500, window: 'calendar-month' },
      { name: 'odd', limit: 5, window: (req) => HOUR + Number(req.query.n) },
    ]
    const limiter = kit.middleware({ ...byTenant, limits })
    const app = await serveLimiter(limiter)
    await repeat(100, (n) => app.get(`/?n=${n}`))
    expect(await kit.redis.strlen((await kit.clientKeys())[0])).toBeLessThan(3000)
    expect(await limiter.inspect('a')).toMatchObject([{ used: 100 }, { used: 1 }])
  })

  test('a limit without a name is named as in the headers', async () => {
    const limiter = kit.middleware({ name: undefined, limit: 9, window: '15m' })
    const app = await serveLimiter([limiter, (req, res) => res.send(req.rateLimit.name)])
    expect([(await app.get('/')).text, (await limiter.inspect('a'))[0].name]).toEqual(['9-in-15min', '9-in-15min'])
  })
})

describe.each([false, 'draft-6', 'draft-7', 'draft-8'])('with the standard headers %s', (standardHeaders) => {
  const withoutTimes = (response) => limitHeaders(response).filter(([name]) => name !== 'x-ratelimit-reset')
  const common = { algorithm: 'fixed-window', window: '1h', standardHeaders }

  test.each([
    ['named', 'before', 'live'],
    ['named', 'after', 'live'],
    ['unnamed', 'before', undefined],
  ])('a dry run of a %s limiter, %s it, changes nothing of it', async (_, order, name) => {
    const live = { ...kit.options(common), prefix: kit.prefix, name, limit: 5, blockFor: '1h' }
    const dry = () => rateLimit({ ...live, limit: name ? 2 : 5, cost: 2, dryRun: true })
    const app = await serveLimiter(order === 'before' ? [dry(), rateLimit(live)] : [rateLimit(live), dry()])
    const alone = await serveLimiter(rateLimit({ ...live, prefix: `alone-${kit.prefix}` }))
    for (let used = 1; used <= 5; used++) {
      const [response, expected] = [await app.get('/'), await alone.get('/')]
      expect(response).toMatchObject({ status: 200, body: { limit: 5, used } })
      expect(JSON.stringify(withoutTimes(response)).replace(/3[56]\d\d/g, '')).toBe(
        JSON.stringify(withoutTimes(expected)).replace(/3[56]\d\d/g, ''),
      )
    }
    const [liveKey] = await kit.redis.keys('alone-*rq1*')
    expect([await kit.redis.exists(liveKey.slice('alone-'.length)), kit.errors]).toEqual([1, []])
  })

  test.each([
    [2, 100],
    [100, 2],
  ])('a limiter of %d in front of one of %d shows the tightest', async (...limits) => {
    const app = await serveLimiter(limits.map((limit) => kit.middleware({ ...common, limit })))
    const { headers } = await app.get('/')
    expect(headers).toMatchObject({ 'x-ratelimit-limit': '2', 'x-ratelimit-remaining': '1' })
    if (standardHeaders) expect(headers['ratelimit-remaining'] ?? headers.ratelimit).toMatch(/^1$|remaining=1,|;r=1;/)
  })
})

test('awaiting the middleware waits until it has passed or answered', async () => {
  const limiter = kit.middleware({ limit: 1, window: '1h', message: () => sleep(10, 'no') })
  const outcomes = []
  const app = await serveLimiter(async (req, res, next) => {
    let passed = false
    await limiter(req, res, () => {
      passed = true
    })
    outcomes.push([passed, res.headersSent])
    if (passed) next()
  })
  await repeat(2, () => app.get('/'))
  expect(outcomes).toEqual([
    [true, false],
    [false, true],
  ])
})
