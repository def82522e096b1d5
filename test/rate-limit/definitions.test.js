const { listLimiters, openLimiter } = require('../../dist/rate-limit/operate')
const { connect, countCommands, repeat, serveLimiter, until, useLimiters } = require('../support')

const kit = useLimiters()
const RECORD = 'erk:rd1:{limiters}'
/** What the command has: a client of its own, and none of the app's settings. */
const tool = async () => ({ redis: await connect(kit.server.url), prefix: 'erk:', hashTag: 'first', timeout: 10_000 })
const names = async () => (await listLimiters(await tool())).map(({ name }) => name)
const limits = [
  { name: 'ip', limit: 5, window: '1h', algorithm: 'token-bucket', burst: 7 },
  {
    name: 'plan',
    limit: (req) => req.query.limit,
    window: 'calendar-month',
    timeZone: 'Asia/Tokyo',
    resetDay: () => 9,
    keyGenerator: (req) => req.query.user,
  },
]

test.each(['first', 'last'])(
  'a limiter with hashTag %s is rebuilt from its name, and can be scanned',
  async (hashTag) => {
    const middleware = kit.middleware({ name: 'a*[pi]', hashTag, limits })
    const app = await serveLimiter(middleware)
    const users = ['ann', 'zoë\n{#}', 'x'.repeat(300)]
    const get = (user) => app.get('/').query({ user, limit: 3 }).set('X-Forwarded-For', '2001:db8::1')
    await repeat(3, (index) => get(users[index]))
    await kit.limiter({ name: 'api', hashTag, limit: 1 }).consume('other')

    const limiter = await openLimiter(await tool(), 'a*[pi]')
    const keys = { ip: '2001:db8::2', plan: 'ann' }
    const withoutTimes = (statuses) =>
      statuses.map((status) => ({ ...status, resetMs: Math.round(status.resetMs / 1e7) }))
    expect(withoutTimes(await limiter.inspect(keys))).toEqual(withoutTimes(await middleware.inspect(keys)))

    await limiter.block({ plan: 'bob' }, '2d')
    await get('bob').expect(429)
    const clients = await Promise.all((await kit.redis.keys(limiter.keyPattern)).map(limiter.inspectScanned))
    expect(Object.fromEntries(clients.map(({ client, limits }) => [client, limits]))).toEqual({
      '2001:db8::/56': [expect.objectContaining({ name: 'ip', limit: 7, used: 3 })],
      ann: [expect.objectContaining({ name: 'plan', limit: 3, used: 1 })],
      [users[1]]: [expect.objectContaining({ limit: 3, used: 1 })],
      [`${'x'.repeat(256)}…`]: [expect.objectContaining({ limit: 3, used: 1 })],
      bob: [expect.objectContaining({ used: 0, remaining: 0 })],
    })
    await limiter.reset('bob')
    expect([(await middleware.inspect({ plan: 'bob' }))[0].blockedMs, kit.errors]).toEqual([0, []])
  },
)

test('limiters are listed once they have run, with all the limits of a name', async () => {
  await kit.limiter({ name: 'idle', limit: 1 }).peek('a')
  for (const window of ['1s', '1h']) await kit.limiter({ name: 'api', limit: 1, window }).consume('a')
  await (await kit.serve({ name: 'api', dryRun: true })).get('/')
  expect([await names(), await openLimiter(await tool(), 'idle')]).toEqual([['api', 'api (dry run)'], undefined])
  expect((await openLimiter(await tool(), 'api')).policies.map(({ window }) => window)).toEqual([1000, 3_600_000])
  expect(await kit.redis.pttl(RECORD)).toBeGreaterThan(0)
})

test.each([
  ['a flush', async () => {}],
  ['its key was overwritten', () => kit.redis.set(RECORD, 'nonsense')],
  ['its field was damaged', () => kit.redis.hset(RECORD, 'api', '1 99999999999999 {"limits":[{}]}')],
])('the record is there again after %s, and is not written with every request', async (_, damage) => {
  const limiter = kit.limiter({ name: 'api', limit: 100, window: '1h' })
  await limiter.consume('a')
  expect(await countCommands(kit.redis, () => repeat(20, () => limiter.consume('a')))).not.toHaveProperty('hset')
  await kit.redis.flushall()
  await damage()
  await limiter.consume('a')
  expect(await until(async () => (await names()).includes('api'))).toBe(true)
})

test('expired definitions go, and there are never more than 10,000', async () => {
  const fill = (count, expiresAt) =>
    kit.redis.hset(RECORD, Object.fromEntries(Array.from({ length: count }, (_, name) => [name, `1 ${expiresAt} {}`])))
  await fill(2, 1)
  await kit.limiter({ name: 'api', limit: 1 }).consume('a')
  expect(await kit.redis.hkeys(RECORD)).toEqual(['api'])
  await fill(9999, 1e14)
  await repeat(5, () => kit.limiter({ limit: 1 }).consume('a'))
  expect(await kit.redis.hlen(RECORD)).toBe(10_000)
})

describe("a script's limiter", () => {
  const script = async (create, options) =>
    kit[create]({ name: 'api', redis: await connect(kit.server.url), ...options })

  test.each([
    [{ limit: 9 }, {}],
    [{ limit: 9, window: '1h' }, { window: '1h' }],
    [{ limit: 9, window: '1h' }, {}],
    [{ limit: 9, window: 'calendar-day', timeZone: 'Asia/Tokyo' }, { window: 'calendar-day' }],
    [{ limit: 9, window: '1h', algorithm: 'token-bucket' }, { window: '1h' }],
    [{ limits: [{ name: 'hour', limit: 9, window: '1h' }] }, {}],
  ])('of %j takes from the record what %j leaves out', async (inApp, given) => {
    const limiter = kit.limiter({ name: 'api', ...inApp })
    await limiter.consume('a', 4)
    expect(await (await script('middleware', given)).inspect('a')).toMatchObject([{ limit: 9, used: 4 }])
    await (await script('limiter', { ...given, limit: 1 })).reset('a')
    expect([(await limiter.peek('a')).remaining, kit.errors]).toEqual([9, []])
  })

  test("that gives only the name uses the app's subnet, in the app's own process too", async () => {
    const app = await kit.serve({ name: 'api', limit: 1, ipv6Subnet: 64 })
    const get = () => app.get('/').set('X-Forwarded-For', '2001:db8:0:1::7')
    await get().expect(200)
    await kit.middleware({ name: 'api' }).resetKey('2001:db8:0:1::7')
    await get().expect(200)
  })

  test('says so if it contradicts the record, but not for another limit', async () => {
    await kit.limiter({ name: 'api', limit: 9, window: '1h' }).consume('a', 4)
    expect(await (await script('limiter', { limit: 8, window: '1h' })).inspect('a')).toMatchObject([
      { limit: 8, used: 4 },
    ])
    expect(kit.errors).toEqual([])
    await (await script('limiter', { limit: 9, window: '2h' })).inspect('a')
    expect(kit.codes()).toEqual(['ERK_LIMITER_DIFFERS'])
  })
})
