const { randomUUID } = require('node:crypto')
const { RedisStore } = require('connect-redis')
const { connectRedisSessions } = require('express-redis-kit')
const { createClient } = require('redis')
const {
  atEnd,
  Browser,
  connect,
  gate,
  plainClient,
  sessionKey,
  signIn,
  startApp,
  startOldApp,
  startProxy,
  startRedis,
  until,
} = require('../support')
const { migrationSuite } = require('./migration-suite')

let server
let redis
let client
beforeAll(async () => {
  server = await startRedis()
  redis = await connect(server.url)
  client = await createClient({ url: server.url }).connect()
  atEnd(() => client.destroy())
})

migrationSuite(async () => {
  await redis.flushall()
  // With characters that mean something to SCAN.
  const prefix = `old[${randomUUID()}]*:`
  return {
    server,
    redis,
    store: new RedisStore({ client, prefix }),
    source: (phase) => connectRedisSessions({ redis, prefix, phase, timeout: '10s' }),
    ids: async () => (await redis.keys('old*')).map((key) => key.slice(prefix.length)),
    corrupt: (id, json = '{"userId":') => redis.set(prefix + id, json),
    // A logout waits for no move, so this waits for it to reach the old store.
    someoneWaits: () =>
      until(async () => {
        const [key] = await redis.keys('old*')
        return !key || !(await redis.get(key))?.includes('userId')
      }),
  }
})

describe.each(['logoutAll', 'destroy', 'a write', 'a sign-out'])('%s beside a move', (act) => {
  test.each([1, 2, 3, 4, 5, 6])('that has sent %i requests is not undone by it', async (steps) => {
    await redis.flushall()
    const browser = await signIn(await startOldApp(new RedisStore({ client })), 1)
    const source = (phase) => connectRedisSessions({ redis, phase, timeout: '10s' })
    const app = await startApp(redis, { migrateFrom: source('prepare') })
    const proxy = await startProxy(server)
    const stalled = await startApp(await connect(proxy.url), { prefix: app.prefix })
    // The first request that is held must be the move's, and not one with which the kit connects.
    await stalled.sessions.list('nobody')
    const [handler, expected] = {
      logoutAll: [() => app.sessions.logoutAll(1), {}],
      destroy: [(req) => req.session.destroy(), {}],
      'a write': [(req) => Object.assign(req.session, { a: 1 }), { userId: 1, a: 1 }],
      'a sign-out': [(req) => delete req.session.userId, {}],
    }[act]
    const { pass, reached, open } = gate()
    const finish = await browser.begin((req) => Promise.resolve(handler(req)).then(pass), { app })
    const held = proxy.hold('requests')
    const moving = source('move').moveAll(stalled.sessions)
    for (let step = 1; step < steps; step++) (await until(() => held.shift()))()
    await until(() => held.length)
    const answer = finish()
    await reached
    open()
    proxy.restore()

    expect([(await answer).status, (await moving).failed]).toEqual([200, 0])
    expect([await browser.read({ app }), app.errors]).toEqual([expected, []])
  })
})

test('in the phase prepare, a Date survives beside the old instances, and so does whose data a sign-out left', async () => {
  const old = await startOldApp(new RedisStore({ client }))
  const app = await startApp(redis, { migrateFrom: connectRedisSessions({ redis, phase: 'prepare', timeout: '10s' }) })
  const browser = await new Browser(app).write({ userId: 1, at: new Date(5) })
  expect((await browser.visit((req, res) => res.json(req.session.at.getTime()))).body).toBe(5)
  expect(await browser.read({ app: old })).toEqual({ userId: 1, at: new Date(5).toJSON() })
  await (await browser.write({ userId: undefined })).write({ userId: 2 })
  expect(await browser.read()).toEqual({ userId: 2 })
})

test.each(['prepare', 'move'])('logoutBy and update reach unmoved sessions in the phase %s', async (phase) => {
  await redis.flushall()
  const old = await startOldApp(new RedisStore({ client }))
  const [ended, kept] = await Promise.all(['a', 'b'].map((tenant) => new Browser(old).write({ userId: 1, tenant })))
  const migrateFrom = connectRedisSessions({ redis, phase, timeout: '10s' })
  const app = await startApp(redis, { migrateFrom, indexes: { tenant: ({ tenant }) => tenant } })
  const count = (req) => req.session.update((data) => Object.assign(data, { n: (data.n ?? 0) + 1 }))
  await Promise.all(Array.from({ length: 10 }, () => kept.visit(count, { app })))
  await kept.visit((req) => req.session.rotate(), { app })

  expect(await app.sessions.logoutBy('tenant', 'a')).toBe(1)
  expect([await ended.read({ app }), await kept.read({ app })]).toEqual([{}, { userId: 1, tenant: 'b', n: 10 }])
  expect([await app.sessions.logoutBy('tenant', 'b'), await kept.read({ app })]).toEqual([1, {}])
})

test("a client's keyPrefix comes before connect-redis's prefix", async () => {
  const old = await startOldApp(new RedisStore({ client, prefix: 'shop:sess:' }))
  const [kept, ended] = [await new Browser(old).write({ cart: [1] }), await signIn(old, 1)]
  const prefixed = plainClient(server.url, { keyPrefix: 'shop:' })
  const migrateFrom = connectRedisSessions({ redis: prefixed, phase: 'move', timeout: '10s' })
  const app = await startApp(prefixed, { migrateFrom })
  await app.sessions.logoutAll(1)

  expect([await kept.read({ app }), await ended.read({ app })]).toEqual([{ cart: [1] }, {}])
  expect(await redis.exists(`shop:${sessionKey(app, kept)}`)).toBe(1)
})
