const { promisify } = require('node:util')
const { copyRequest } = require('../../dist/http/detached-request')
const support = require('../support')
const { startSentinel } = require('../topologies/stand-ins')

const { Browser, call, codes, connect, plainClient, sessionKey, signIn, startApp, startProxy, startRedis, until } =
  support
const world = support.useRedis(startRedis)
const indexes = { tenant: ({ tenant }) => tenant }
const start = (options, redis = world.redis) => startApp(redis, { prefix: world.prefix, indexes, ...options })

async function startBehindProxy(options) {
  const proxy = await startProxy(world.server)
  return { proxy, app: await start(options, await connect(proxy.url)) }
}
const recovers = (app) => until(() => app.sessions.list('nobody'))

/** Each gets a session of user 1 in tenant 'a', and gives the function that logs it out. */
const LOGOUTS = {
  destroy: (browser) => browser.begin(call('destroy')),
  regenerate: (browser) => browser.begin(call('regenerate')),
  'a sign-out': (browser) => browser.begin((req) => delete req.session.userId),
  'a change of user': (browser) => browser.copy().begin((req) => Object.assign(req.session, { userId: 9 })),
  'sessionStore.destroy': ({ app, id }) =>
    new Browser(app).begin(({ sessionStore }) => promisify(sessionStore.destroy).call(sessionStore, id)),
  logoutAll:
    ({ app }) =>
    () =>
      app.sessions.logoutAll(1),
  logoutBy:
    ({ app }) =>
    () =>
      app.sessions.logoutBy('tenant', 'a'),
  async revoke({ app }) {
    const [{ handle }] = await app.sessions.list(1)
    return () => app.sessions.revoke(1, handle)
  },
}
/** These have nothing to end until Redis has answered once. */
const LATE_LOGOUTS = {
  rotate: (browser) => browser.copy().begin(call('rotate')),
  maxPerUser:
    ({ app }) =>
    () =>
      signIn(app, 1),
}
const member = { userId: 1, tenant: 'a' }

test.each(Object.keys(LOGOUTS))(
  '%s in an outage fails, takes effect afterwards, and spares a later sign-in',
  async (name) => {
    const [{ proxy, app }, other] = [await startBehindProxy(), await start()]
    const browser = await new Browser(app).write(member)
    await browser.read({ app: other })
    const logOut = await LOGOUTS[name](browser)
    proxy.cut()
    expect(await logOut().catch(({ code }) => ({ status: code === 'ERK_REDIS_UNAVAILABLE' && 503 }))).toMatchObject({
      status: 503,
    })
    const later = await new Browser(other).write(member)
    proxy.restore()

    expect((await until(async () => (await browser.visit()).status === 200 && browser.read())).userId).toBeUndefined()
    await until(async () => (await browser.read({ app: other })).userId === undefined)
    expect([await later.read(), await later.read({ app })]).toEqual([member, member])
  },
)

describe.each(Object.entries({ ...LOGOUTS, ...LATE_LOGOUTS }))('%s', (_, prepare) => {
  test('is repeated when Redis comes back without it, and spares a later sign-in', async () => {
    const [{ proxy, app }, other] = [await startBehindProxy({ maxPerUser: 1 }), await start()]
    const browser = await new Browser(app).write(member)
    const logOut = await prepare(browser)
    const keys = await world.redis.keys(`${world.prefix}*`)
    const dumps = await Promise.all(keys.map((key) => world.redis.dumpBuffer(key)))
    await logOut()
    proxy.cut()
    await world.redis.del(await world.redis.keys(`${world.prefix}*`))
    await Promise.all(keys.map((key, n) => world.redis.restore(key, 60_000, dumps[n])))
    const later = await new Browser(other).write(member)
    expect(await browser.read({ app: other })).toEqual(member)
    proxy.restore()

    expect(await until(async () => (await browser.visit()).status === 200 && browser.read())).toEqual({})
    await until(async () => (await browser.read({ app: other })).userId === undefined)
    expect([await later.read(), await later.read({ app })]).toEqual([member, member])
  })
})

test.each([
  ['was answered', () => {}],
  ['failed', (proxy) => proxy.cut()],
])('the repeat of a destroy that %s spares a later session with the same id', async (_, disturb) => {
  const genid = () => 'always the same'
  const [{ proxy, app }, other] = [await startBehindProxy({ genid }), await start({ genid })]
  const browser = await new Browser(app).write({ n: 1 })
  const logOut = await browser.begin(call('destroy'))
  disturb(proxy)
  await logOut()
  proxy.cut()
  await browser.visit(call('destroy'), { app: other })
  await browser.write({ n: 2 }, { app: other })
  proxy.restore()
  expect(await until(async () => (await browser.visit()).status === 200 && browser.read())).toEqual({ n: 2 })
})

describe.each(['logoutAll', 'logoutBy'])('the repeat of %s', (name) => {
  test('ends a session from just before it was rejected, however late the replies are', async () => {
    const [{ proxy, app }, other] = [await startBehindProxy(), await start()]
    await recovers(app)
    proxy.cut()
    const browser = await new Browser(other).write(member)
    await expect(LOGOUTS[name]({ app })()).rejects.toMatchObject({ code: 'ERK_REDIS_UNAVAILABLE' })
    proxy.restore()
    proxy.latency = 100
    await until(async () => (await browser.read()).userId === undefined)
  })

  test('ends an earlier session that only the new master has, and spares one from just after', async () => {
    const [{ proxy, app }, other] = [await startBehindProxy(), await start()]
    const browser = await new Browser(other).write(member)
    const keys = [...(await world.keys('u1')), ...(await world.keys('si1'))]
    const hashes = await Promise.all(keys.map((key) => world.redis.hgetall(key)))
    await world.redis.del(keys)
    await LOGOUTS[name]({ app })()
    const later = await new Browser(other).write(member)
    proxy.cut()
    for (const [n, hash] of hashes.entries()) {
      const [[field, entry]] = Object.entries(hash)
      await world.redis.hset(
        keys[n],
        field,
        entry.replace(/^\d+/, (createdAt) => createdAt - 1),
      )
    }
    expect(await browser.read()).toEqual(member)
    proxy.restore()

    await until(async () => (await browser.read()).userId === undefined)
    expect(await later.read()).toEqual(member)
  })
})

test('logouts that the old master acknowledged during a planned failover hold on the new one', async () => {
  const { place, sentinel, master, replica, replicaAdmin } = await startSentinel()
  const app = await start({ timeout: '2s' }, await connect(place))
  const open = (userId) => new Browser(app).write({ userId, tenant: userId })
  const [destroyed, all, by, kept] = [await open(1), await open(2), await open(3), await open(4)]
  const masterAdmin = plainClient(master.url)
  await masterAdmin.multi().set('synced', 1).exec()
  await masterAdmin.wait(1, 0)
  const finish = await destroyed.begin(call('destroy'))

  await until(() => sentinel.call('SENTINEL', 'FAILOVER', 'main'))
  // Sentinel has promoted the replica, and takes up to a second to tell the clients.
  await until(async () => /role:master/.test(await replicaAdmin.info('replication')))
  await Promise.allSettled([finish(), app.sessions.logoutAll(2), app.sessions.logoutBy('tenant', 3)])
  await until(async () => (await sentinel.sentinel('MASTER', 'main')).includes(`${replica.port}`), 40_000)

  const onNewMaster = await start({}, await connect(replica.url))
  const users = () =>
    Promise.all([destroyed, all, by, kept].map(async (one) => (await one.read({ app: onNewMaster })).userId))
  await until(async () => String(await users()) === ',,,4')
})

describe('while Redis refuses writes', () => {
  afterEach(() => support.acceptWrites(world.redis))

  test('reads work, on an instance that knows the session or not, also beside a logout that was refused', async () => {
    const [app, fresh] = [await start(), await start({ indexes: { ...indexes, user: ({ userId }) => userId } })]
    const [browser, ended] = [
      await new Browser(app).write(member),
      await new Browser(app).write({ userId: 2, tenant: 'b' }),
    ]
    await world.redis.del(await world.keys('sv1'))
    await support.refuseWrites(world.redis)
    await expect(app.sessions.logoutBy('tenant', 'b')).rejects.toMatchObject({ code: 'ERK_REDIS_REFUSED' })

    expect([await browser.read(), await browser.read({ app: fresh }), await browser.read()]).toEqual([
      member,
      member,
      member,
    ])
    expect(await app.sessions.list(1)).toHaveLength(1)
    expect((await browser.visit((req) => Object.assign(req.session, { a: 1 }))).status).toBe(503)
    expect((await ended.visit()).status).toBe(503)
    await support.acceptWrites(world.redis)
    expect(await ended.read()).toEqual({})
  })
})

describe("with onOutage: 'anonymous'", () => {
  const options = { onOutage: 'anonymous', rolling: true, saveUninitialized: true }
  const write = async (req) => {
    req.session.a = 1
    await req.session.save()
    await req.session.update((data) => Object.assign(data, { b: 2 }))
  }

  test('a GET or HEAD gets an empty session and no cookie, with or without one, and other methods get 503', async () => {
    const { proxy, app } = await startBehindProxy(options)
    const browser = await signIn(app, 1)
    proxy.cut()
    for (const visitor of [browser, new Browser(app)]) {
      expect(await visitor.visit(write)).toMatchObject({ status: 200, body: { a: 1, b: 2 }, setCookie: undefined })
      expect(await visitor.visit((_req, res) => res.end(), { method: 'HEAD' })).toMatchObject({
        status: 200,
        setCookie: undefined,
      })
      expect((await visitor.visit(write, { method: 'POST' })).status).toBe(503)
    }
    expect(new Set(codes(app))).toEqual(new Set(['ERK_REDIS_UNAVAILABLE']))
    proxy.restore()
    await recovers(app)
    expect(await browser.read()).toEqual({ userId: 1 })
  })

  test('the empty session is not saved even if Redis is back by then', async () => {
    const { proxy, app } = await startBehindProxy(options)
    const browser = await signIn(app, 1)
    proxy.cut()
    const finish = await browser.begin((req) => Object.assign(req.session, { userId: 2 }))
    proxy.restore()
    await recovers(app)
    expect([(await finish()).setCookie, (await world.keys('s1')).length]).toEqual([undefined, 1])
  })

  test('a logout by GET does not pass for done, and takes effect afterwards', async () => {
    const { proxy, app } = await startBehindProxy(options)
    const browser = await signIn(app, 1)
    proxy.cut()
    expect((await browser.visit(call('destroy'))).status).toBe(503)
    proxy.restore()
    await recovers(app)
    expect(await browser.read()).toEqual({})
  })

  test('a closed client is no outage', async () => {
    const redis = await connect(world.server.url)
    const browser = await signIn(await start(options, redis), 1)
    await redis.quit()
    expect((await browser.visit()).body).toEqual({ code: 'ERK_REDIS_CLOSED' })
    expect((await new Browser(browser.app).visit()).status).toBe(503)
  })
})

test('a detached request reads its session, and saves nothing, slides nothing and sets no cookie', async () => {
  const browser = await signIn(await start(), 1)
  const seen = []
  const watchDetached = async (req, res, next) => {
    if (!req.headers['x-detached']) return next()
    const { userId } = Object.assign(req.session, { a: 1 })
    await req.session.update((data) => Object.assign(data, { b: 1 }))
    await req.session.regenerate()
    req.session.userId = 2
    res.end()
    seen.push(userId, res.getHeader('Set-Cookie'))
  }
  const passive = (req) => !req.headers['x-detached']
  const app = await startApp(world.redis, { prefix: world.prefix, rolling: true, passive }, { after: [watchDetached] })
  await world.redis.pexpire(sessionKey(app, browser), 60_000)
  await browser.visit((req) => copyRequest(req).send({ headers: { 'x-detached': '1' }, timeout: 10_000 }), { app })

  expect([seen, await world.keys('s1')]).toEqual([[1, undefined], [sessionKey(app, browser)]])
  expect(await world.redis.pttl(sessionKey(app, browser))).toBeLessThanOrEqual(60_000)
  expect(await browser.read()).toEqual({ userId: 1 })
})
