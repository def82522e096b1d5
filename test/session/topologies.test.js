const { sign } = require('cookie-signature')
const { connectRedisSessions, storeSessions } = require('express-redis-kit')
const { MemoryStore } = require('express-session')
const {
  Browser,
  call,
  connect,
  moveSlot,
  ownerOf,
  plainClient,
  secret,
  sessionKey,
  signIn,
  startApp,
  startCluster,
  startOldApp,
  startProxy,
  startRedis,
  until,
  userKey,
} = require('../support')
const { SIGN_INS, whoIs } = require('./sign-ins')

describe('on Cluster', () => {
  let cluster
  let redis
  beforeAll(async () => {
    cluster = await startCluster()
    redis = await connect(cluster.place)
  })

  test('sessions spread over the shards, and sign-in, merge and logouts work', async () => {
    const app = await startApp(redis)
    const browsers = await Promise.all(Array.from({ length: 40 }, () => new Browser(app).write({ cart: [1] })))
    await Promise.all(browsers.map((browser) => browser.write({ userId: 1 })))
    for (const { admin } of cluster.masters) expect(await admin.dbsize()).toBeGreaterThan(0)
    const [kept, ...others] = browsers
    await Promise.all([kept.write({ a: 1 }), kept.write({ b: 2 }), others[0].visit(call('destroy'))])
    expect(await app.sessions.list(1)).toHaveLength(39)
    await kept.visit((req) => app.sessions.logoutAll(1, { except: req }))

    expect(await kept.read()).toEqual({ cart: [1], userId: 1, a: 1, b: 2 })
    expect(await Promise.all(others.map((browser) => browser.read()))).toEqual(Array(39).fill({}))
  })

  test('logoutBy ends sessions on every shard', async () => {
    const app = await startApp(redis, { indexes: { tenant: ({ tenant }) => tenant } })
    const browsers = await Promise.all(
      Array.from({ length: 30 }, (_, n) => new Browser(app).write({ userId: n, tenant: n % 2 })),
    )
    expect(await app.sessions.logoutBy('tenant', 1)).toBe(15)
    const tenants = await Promise.all(browsers.map(async (browser) => (await browser.read()).tenant))
    expect([tenants, app.errors]).toEqual([browsers.map((_, n) => (n % 2 ? undefined : 0)), []])
  })

  /** Runs `work` while the slot of `key` is moving and the key is still on the old master. */
  async function whileMoving(key, work) {
    const slot = await cluster.masters[0].admin.cluster('KEYSLOT', key)
    const from = await ownerOf(slot, cluster.nodes)
    const to = cluster.masters.find((node) => node !== from)
    await to.admin.cluster('SETSLOT', slot, 'IMPORTING', from.id)
    await from.admin.cluster('SETSLOT', slot, 'MIGRATING', to.id)
    await work()
    await moveSlot(slot, from, to)
  }

  test('in a moving slot, a sign-out keeps the other data and logoutAll spares a session', async () => {
    const app = await startApp(redis)
    const [browser, other] = [await new Browser(app).write({ userId: 1, cart: [1] }), await signIn(app, 1)]
    await whileMoving(userKey(app, 1), () => browser.visit((req) => app.sessions.logoutAll(1, { except: req })))
    expect([await browser.read(), await other.read()]).toEqual([{ userId: 1, cart: [1] }, {}])
    await whileMoving(sessionKey(app, browser), () => browser.write({ userId: undefined }))
    expect(await browser.read()).toEqual({ cart: [1] })
  })

  test.each(Object.keys(SIGN_INS))('a double click works in a moving slot, by %s', async (way) => {
    const app = await startApp(redis)
    const first = await new Browser(app).write({ cart: [1] })
    const second = first.copy()
    await whileMoving(sessionKey(app, first), async () => {
      for (const browser of [first, second]) await browser.visit(SIGN_INS[way](7))
    })
    expect([await whoIs(second), app.errors]).toEqual([{ cart: [1], user: 7 }, []])
  })

  test('sessions from another store can be watched, and logoutAll ends them', async () => {
    const store = Object.assign(new MemoryStore(), { all: undefined })
    const old = await startOldApp(store)
    const [unmoved, ...watched] = await Promise.all(Array.from({ length: 10 }, () => signIn(old, 1)))
    const app = await startApp(redis, { migrateFrom: storeSessions({ store }) })
    const onEnd = jest.fn()
    for (const browser of watched) await browser.visit((req) => app.sessions.watch(req, onEnd), { app })
    await until(() => redis.exists(`${app.prefix}sl2:{logouts}`))
    expect(onEnd).not.toHaveBeenCalled()
    await app.sessions.logoutAll(1)
    await until(() => onEnd.mock.calls.length === 9)
    expect([await unmoved.read({ app }), app.errors]).toEqual([{}, []])
  })

  test("connect-redis's sessions are found on every shard", async () => {
    for (let n = 0; n < 40; n++) await redis.set(`sess:${n}`, JSON.stringify({ cookie: {}, userId: n % 2 }), 'EX', 600)
    const migrateFrom = connectRedisSessions({ redis, phase: 'move', timeout: '10s' })
    const app = await startApp(redis, { migrateFrom })
    await app.sessions.logoutAll(0)

    expect(await migrateFrom.moveAll(app.sessions)).toEqual({ moved: 20, expired: 0, failed: 0 })
    expect(await new Browser(app, `connect.sid=s:${sign('7', secret)}`).read()).toEqual({ userId: 1 })
  })
})

test("behind one address, connect-redis's sessions move one by one, and listing them is refused by name", async () => {
  const server = await startRedis({ args: ['--cluster-enabled', 'yes'] })
  const admin = plainClient(server.url)
  await admin.cluster('ADDSLOTS', ...Array.from({ length: 16_384 }, (_, slot) => slot))
  await until(async () => /state:ok/.test(await admin.cluster('INFO')))
  const redis = await connect(server.url)
  await redis.set('sess:7', JSON.stringify({ cookie: {}, userId: 1 }), 'EX', 600)
  const migrateFrom = connectRedisSessions({ redis, phase: 'move', timeout: '10s' })
  const app = await startApp(redis, { migrateFrom })
  const { sessions } = app
  const browser = new Browser(app, `connect.sid=s:${sign('7', secret)}`)
  await Promise.all(Array.from({ length: 20 }, () => signIn(app, 2)))
  expect(await browser.read()).toEqual({ userId: 1 })

  const calls = [
    () => sessions.list(1),
    () => sessions.revoke(1, 'a'),
    () => sessions.logoutAll(1),
    () => migrateFrom.moveAll(sessions),
  ]
  for (const refused of calls) await expect(refused()).rejects.toMatchObject({ code: 'ERK_CANNOT_LIST' })
  expect(await browser.read()).toEqual({})
})

describe('waitForReplicas', () => {
  let redis
  let replica
  let replication
  beforeAll(async () => {
    const master = await startRedis({ args: ['--repl-diskless-sync-delay', '0'] })
    replication = await startProxy(master)
    replica = plainClient((await startRedis({ args: ['--replicaof', '127.0.0.1', `${replication.port}`] })).url)
    redis = await connect(master.url)
    await until(async () => /link_status:up/.test(await replica.info('replication')))
  })

  const answer = async (visit) => {
    const { status, body } = await visit
    if (status !== 200) throw body
  }
  const logouts = {
    destroy: (_app, browser) => answer(browser.visit(call('destroy'))),
    regenerate: (_app, browser) => answer(browser.visit(call('regenerate'))),
    'removing the user': (_app, browser) =>
      answer(browser.visit((req) => Object.assign(req.session, { userId: null }).save())),
    maxPerUser: (app) => answer(new Browser(app).visit((req) => Object.assign(req.session, { userId: 1 }).save())),
    logoutAll: (app) => app.sessions.logoutAll(1),
    logoutBy: (app) => app.sessions.logoutBy('member', 1),
    revoke: async (app) => app.sessions.revoke(1, (await app.sessions.list(1))[0].handle),
  }

  test.each(Object.keys(logouts))('%s waits for the replica, and other requests do not', async (logout) => {
    const app = await startApp(redis, { waitForReplicas: 1, maxPerUser: 1, indexes: { member: (data) => data.userId } })
    const [browser, other] = [await signIn(app, 1), await signIn(app, 2)]
    const [{ handle }] = await app.sessions.list(1)
    replication.hold('replies')
    const done = jest.fn()
    const loggingOut = logouts[logout](app, browser).then(done)
    await until(async () => /blocked_clients:1/.test(await redis.info('clients')))
    await other.write({ a: 1 })
    expect(done).not.toHaveBeenCalled()
    replication.restore()
    await loggingOut

    expect(await replica.hexists(`${app.prefix}u1:{1}`, handle)).toBe(0)
  })

  test('a logout that too few replicas confirm rejects, and holds on the master', async () => {
    const app = await startApp(redis)
    const browser = await signIn(app, 1)
    const strict = await startApp(redis, { prefix: app.prefix, waitForReplicas: 2, timeout: '1s' })

    await expect(strict.sessions.logoutAll(1)).rejects.toMatchObject({ code: 'ERK_NOT_REPLICATED' })
    expect(await browser.read()).toEqual({})
  })
})
