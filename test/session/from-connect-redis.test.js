const { randomUUID } = require('node:crypto')
const { RedisStore } = require('connect-redis')
const { connectRedisSessions } = require('express-redis-kit')
const { createClient } = require('redis')
const {
  atEnd,
  Browser,
  connect,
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
  const proxy = await startProxy(server)
  const watched = await connect(proxy.url)
  return {
    server,
    redis,
    store: new RedisStore({ client, prefix }),
    source: (phase) => connectRedisSessions({ redis: watched, prefix, phase, timeout: '10s' }),
    ids: async () => (await redis.keys('old*')).map((key) => key.slice(prefix.length)),
    corrupt: (id, json = '{"userId":') => redis.set(prefix + id, json),
    // Only a call that polls a lock is sent again and again.
    someoneWaits: () => until(() => proxy.sent.length > 8 && new Set(proxy.sent.slice(-5).map(String)).size === 1),
  }
})

test('a logout that comes after the lock of a stalled move has lapsed is final', async () => {
  const old = await startOldApp(new RedisStore({ client }))
  const browser = await signIn(old, 1)
  const source = connectRedisSessions({ redis, phase: 'move', timeout: '10s' })
  const app = await startApp(redis, { migrateFrom: source })
  const proxy = await startProxy(server)
  const stalled = await startApp(await connect(proxy.url), { prefix: app.prefix })
  // The first request that is held must be the move's, and not one with which the kit connects.
  await stalled.sessions.list('nobody')
  const held = proxy.hold('requests')
  const moving = source.moveAll(stalled.sessions)
  const key = `sess:${browser.id}`
  await until(() => held.length)
  await redis.set(key, (await redis.get(key)).replace(/^!\d+!/, '!1!'), 'KEEPTTL')
  await app.sessions.logoutAll(1)
  proxy.restore()
  await moving

  expect(await browser.read({ app })).toEqual({})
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
