const { signIn: storeSession } = require('express-redis-kit/testing')
const { Browser, call, codes, startApp, startRedis, startStoreApp, until, useRedis } = require('../support')

const world = useRedis(startRedis)
const indexes = { sid: (data) => data.oidc?.sid, tenant: (data) => data.tenant }
const indexKey = (value, name = 'tenant') => `${world.prefix}si1:{${value}}{${name}}`
const reads = (...browsers) => Promise.all(browsers.map((browser) => browser.read()))

describe.each([
  ['session()', startApp],
  ['RedisStore', startStoreApp],
])('under %s', (_name, startPlain) => {
  const start = (options) => startPlain(world.redis, { prefix: world.prefix, indexes, ...options })

  describe.each([
    ['signed in', { userId: 1 }],
    ['anonymous', {}],
  ])('for sessions that are %s', (_, user) => {
    const open = (app, fields) => new Browser(app).write({ ...user, ...fields })

    test('logoutBy ends and counts those with the value, on every instance', async () => {
      const [app, other] = [await start(), await start()]
      const [first, second] = [await open(app, { tenant: 7, oidc: { sid: 'a' } }), await open(other, { tenant: '7' })]
      const [kept, left] = [await open(app, { tenant: 8, oidc: { sid: '7' } }), await open(app, { tenant: 7 })]
      await left.visit(call('destroy'))

      expect([await app.sessions.logoutBy('sid', 'a'), await first.read()]).toEqual([1, {}])
      expect([await app.sessions.logoutBy('tenant', 7), await app.sessions.logoutBy('tenant', 7)]).toEqual([1, 0])
      expect(await reads(second, kept)).toEqual([{}, { ...user, tenant: 8, oidc: { sid: '7' } }])
      expect(await (await open(app, { tenant: 7 })).read()).toEqual({ ...user, tenant: 7 })
    })

    test('a session follows its values', async () => {
      const app = await start()
      const browser = await (await open(app, { tenant: 'a' })).write({ tenant: ['b', 'c'] })
      await browser.visit((req) => req.session.update((data) => data.tenant.shift()))
      expect([await app.sessions.logoutBy('tenant', 'a'), await app.sessions.logoutBy('tenant', 'b')]).toEqual([0, 0])
      expect(await browser.read()).toEqual({ ...user, tenant: ['c'] })
      expect([await app.sessions.logoutBy('tenant', 'c'), await browser.read()]).toEqual([1, {}])
    })

    test.each([
      ['moves to another value', { tenant: 'b' }],
      ['drops its value', { tenant: undefined }],
      ['signs a user in', { userId: 2 }],
      ['signs out', { userId: undefined, a: 1 }],
    ])('a request in flight that %s revives nothing', async (_, fields) => {
      const app = await start()
      const browser = await open(app, { tenant: 'a', secret: 1 })
      const finish = await browser.begin((req) => Object.assign(req.session, fields))
      await app.sessions.logoutBy('tenant', 'a')
      await finish()
      expect([await browser.read(), await browser.read({ app: await start() })]).toEqual([{}, {}])
    })

    test('losing any one key does not hide a session from logoutBy', async () => {
      for (let lost = 0, count = 1; lost < count; lost++) {
        const app = await start({ prefix: `${world.prefix}${lost}:` })
        const browser = await open(app, { tenant: 'a' })
        const keys = (await world.redis.keys(`${app.prefix}*`)).sort()
        count = keys.length
        await world.redis.del(keys[lost])
        await new Browser(app).write({ userId: 2, tenant: 'a' })
        await app.sessions.logoutBy('tenant', 'a')
        expect([keys[lost], await browser.read()]).toEqual([keys[lost], {}])
      }
    })

    test('a new index reaches the sessions from before it, whether or not they have been used since', async () => {
      const before = await start({ indexes: undefined })
      const [used, unused, kept] = await Promise.all(['a', 'a', 'b'].map((tenant) => open(before, { tenant })))
      const app = await start()
      await used.read({ app })
      // An instance without the index leaves the entry alone.
      await used.write({ a: 1 })
      expect(await app.sessions.logoutBy('tenant', 'a')).toBe(1)
      expect(await reads(used, unused.copy(app), kept.copy(app))).toEqual([{}, {}, { ...user, tenant: 'b' }])
    })
  })

  test('a sign-in and a sign-out keep a session in its index, and an ended one leaves the list', async () => {
    const app = await start()
    const [entered, left] = [
      await new Browser(app).write({ tenant: 'a' }),
      await new Browser(app).write({ tenant: 'a', userId: 2 }),
    ]
    await Promise.all([entered.write({ userId: 1 }), left.write({ userId: undefined })])
    expect(await world.redis.hlen(indexKey('a'))).toBe(2)
    expect([await app.sessions.logoutBy('tenant', 'a'), await reads(entered, left)]).toEqual([2, [{}, {}]])
    expect(await app.sessions.list(1)).toEqual([])
  })
})

const start = (options) => startApp(world.redis, { prefix: world.prefix, indexes, ...options })

test('parallel changes of a value sign nobody out, and leave one entry', async () => {
  const apps = [await start(), await start()]
  const browser = await new Browser(apps[0]).write({ userId: 1, tenant: 'a' })
  const visit = async (n) =>
    (await browser.visit((req) => Object.assign(req.session, { tenant: 'ab'[n % 2], n }), { app: apps[(n >> 1) % 2] }))
      .body.userId
  expect(await Promise.all(Array.from({ length: 40 }, (_, n) => visit(n)))).toEqual(Array(40).fill(1))
  const { tenant } = await browser.read({ app: await start() })
  expect(await world.keys('si1')).toEqual([indexKey(tenant)])
})

test('reads keep a session in its index for longer than one idle timeout', async () => {
  const app = await start({ idleTimeout: '2s' })
  const browser = await new Browser(app).write({ userId: 1, tenant: 'a' })
  const firstExpiry = Date.now() + 2100
  await until(async () => (await browser.read()) && Date.now() > firstExpiry)
  expect(await world.redis.pttl(indexKey('a'))).toBeGreaterThan(6000)
  expect(await app.sessions.logoutBy('tenant', 'a')).toBe(1)
})

test("the logout of an index that has been there a while leaves other users' reads as cheap as they were", async () => {
  const app = await start()
  const [ended] = await Promise.all([1, 2].map((n) => new Browser(app).write({ userId: n, tenant: n })))
  const [[field, entry]] = Object.entries(await world.redis.hgetall(indexKey(1)))
  await world.redis.hset(
    indexKey(1),
    field,
    entry.replace(/^\d+/, (createdAt) => createdAt - 60_000),
  )
  await app.sessions.logoutBy('tenant', 1)
  expect([(await world.keys('sv1')).length, await ended.read()]).toEqual([1, {}])
})

test('logoutBy ends thousands of sessions in small steps', async () => {
  const app = await start()
  const headers = await Promise.all(
    Array.from({ length: 3000 }, (_, n) => storeSession(app.sessions, { userId: n % 1500, tenant: 'a' })),
  )
  const monitor = await world.redis.monitor()
  let [longestRun, run] = [0, 0]
  const finished = new Promise((resolve) =>
    monitor.on('monitor', (_time, [command], source) => {
      run = source === 'lua' ? run + 1 : 0
      longestRun = Math.max(longestRun, run)
      if (command === 'echo') resolve()
    }),
  )
  expect(await app.sessions.logoutBy('tenant', 'a')).toBe(3000)
  await Promise.all([world.redis.echo('end'), finished])
  monitor.disconnect()

  expect(longestRun).toBeLessThan(1000)
  expect(await new Browser(app).read({ headers: headers[0] })).toEqual({})
  expect([await world.keys('u1'), await world.keys('si1')]).toEqual([[], []])
})

test.each([
  [{ tenant: { id: 1 } }, 'ERK_BAD_INDEX_VALUE'],
  [{ tenant: Array.from({ length: 101 }, (_, n) => n) }, 'ERK_BAD_INDEX_VALUE'],
])('a value that no index can hold fails its save: %#', async (fields, code) => {
  const browser = await new Browser(await start()).write({ userId: 1 })
  const { status } = await browser.visit((req) => Object.assign(req.session, fields))
  expect([status, codes(browser.app), await browser.read()]).toEqual([500, [code], { userId: 1 }])
})

test('logoutBy refuses an unknown index and a missing value, and no value reaches another', async () => {
  const app = await start()
  await expect(app.sessions.logoutBy('tenants', 1)).rejects.toThrow('one of the indexes: sid, tenant')
  await expect(app.sessions.logoutBy('toString', 1)).rejects.toThrow('one of the indexes')
  for (const value of [undefined, '', {}])
    await expect(app.sessions.logoutBy('sid', value)).rejects.toMatchObject({ code: 'ERK_BAD_INDEX_VALUE' })

  const tenant = 'a}{sid\n"'
  const browser = await new Browser(app).write({ userId: 'x\ny', tenant })
  expect([await app.sessions.logoutBy('sid', 'a'), await app.sessions.logoutAll(tenant)]).toEqual([0, 0])
  expect([await app.sessions.logoutBy('tenant', tenant), await browser.read()]).toEqual([1, {}])
})

test('a logout is remembered for as long as a session from before the index can stay away', async () => {
  const rememberMe = (req) =>
    Object.assign(Object.assign(req.session, { tenant: 'a' }).cookie, { maxAge: 365 * 86_400_000 })
  await new Browser(await start({ indexes: undefined })).visit(rememberMe)
  await (await start()).sessions.logoutBy('tenant', 'a')
  const [[record], [mark]] = [await world.keys('s1'), await world.keys('sx1')]
  expect(await world.redis.pttl(mark)).toBeGreaterThan(await world.redis.pttl(record))
})
