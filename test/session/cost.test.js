const { spawnSync } = require('node:child_process')
const { RedisStore } = require('connect-redis')
const { createClient } = require('redis')
const {
  atEnd,
  Browser,
  connect,
  countCommands,
  signIn,
  startApp,
  startOldApp,
  startProxy,
  startRedis,
  startStoreApp,
} = require('../support')

let server
let redis
beforeAll(async () => {
  server = await startRedis()
  redis = await connect(server.url)
})

describe.each([
  ['session()', startApp],
  ['RedisStore', startStoreApp],
])('%s', (_name, start) => {
  test('a read is one round trip once the instance has seen the session, a write one more', async () => {
    const proxy = await startProxy(server)
    const options = { cookie: { maxAge: 3_600_000 } }
    const elsewhere = await start(redis, options)
    const app = await start(await connect(proxy.url), { ...options, prefix: elsewhere.prefix })
    // Another user's requests load the scripts, which costs a round trip once for each server.
    const other = await signIn(elsewhere, 2)
    for (const n of [1, 2]) await other.write({ n })
    const browser = (await signIn(elsewhere, 1)).copy(app)
    await browser.visit((req) => Object.assign(req.session.cookie, { maxAge: 7_200_000 }))

    proxy.sent.length = 0
    expect(await browser.visit()).toMatchObject({ body: { userId: 1 }, setCookie: undefined })
    expect(proxy.sent).toHaveLength(1)
    await browser.write({ n: 2 })
    expect(proxy.sent).toHaveLength(3)
    expect(await countCommands(redis, () => browser.read())).toEqual({ mget: 1 })
  })

  test('indexes add nothing to what a read sends', async () => {
    const sentForRead = async (indexes) => {
      const proxy = await startProxy(server)
      const browser = await new Browser(await start(await connect(proxy.url), { indexes })).write({
        userId: 1,
        a: 1,
        b: 2,
      })
      proxy.sent.length = 0
      await browser.read()
      return proxy.sent.map(({ length }) => length)
    }
    expect(await sentForRead({ a: ({ a }) => a, b: ({ b }) => b })).toEqual(await sentForRead(undefined))
  })

  test('a request without a valid cookie costs Redis nothing', async () => {
    const app = await start(redis)
    const visits = () => Promise.all([new Browser(app).read(), new Browser(app, 'connect.sid=s:a.b').read()])
    expect(await countCommands(redis, visits)).toEqual({})
  })
})

test('a read after a merge writes nothing and sends no cookie', async () => {
  const browser = await signIn(await startApp(redis), 1)
  const finish = await browser.begin((req) => Object.assign(req.session, { a: 1 }))
  await browser.visit((req) => Object.assign(req.session.cookie, { maxAge: 7_200_000 }))
  await finish()
  expect(await browser.visit()).toMatchObject({ body: { userId: 1, a: 1 }, setCookie: undefined })
})

test("under express-session a drift of a session's own maxAge writes nothing and undoes no change", async () => {
  const browser = await signIn(await startStoreApp(redis, { cookie: { maxAge: 3_600_000 } }), 1)
  const setAge = (maxAge) => browser.visit((req) => Object.assign(req.session.cookie, { maxAge }))
  // What express-session's touch() does when the clock ticks between its two readings.
  const drift = (req) => req.session.cookie.originalMaxAge--
  await setAge(7_200_000)
  const counts = await countCommands(redis, () => browser.visit(drift))

  const finish = await browser.begin(drift)
  await setAge(60_000)
  await finish()
  const { body: age } = await browser.visit((req, res) => res.json(req.session.cookie.originalMaxAge))
  expect(age).toBeCloseTo(60_000, -3)
  expect(counts.set).toBeUndefined()
})

test.each([[{}], [{ maxAge: 86_400_000 }]])(
  'with the cookie %j a session is no larger than under connect-redis',
  async (cookie) => {
    const client = await createClient({ url: server.url }).connect()
    atEnd(() => client.destroy())
    const data = { userId: '0b9e3c1a-6f0e-4d55-9a53-1f6c8e2d7b44', csrf: 'c'.repeat(32), cart: [{ id: 7, count: 2 }] }
    const theirs = await new Browser(await startOldApp(new RedisStore({ client }), { cookie })).write(data)
    const ours = await new Browser(await startApp(redis, { cookie, prefix: 'erk:' })).write(data)
    const [ourKey, theirKey] = [`erk:s1:{${ours.id}}`, `sess:${theirs.id}`]

    expect(await redis.strlen(ourKey)).toBeLessThan(await redis.strlen(theirKey))
    expect(await redis.memory('USAGE', ourKey)).toBeLessThanOrEqual(await redis.memory('USAGE', theirKey))
  },
)

test('a session() that is not used takes little memory', () => {
  const program = `
    const { createRedis, session } = require('express-redis-kit')
    const redis = createRedis(${JSON.stringify(server.url)})
    const used = () => (gc(), process.memoryUsage().heapUsed + process.memoryUsage().arrayBuffers)
    const before = used()
    const all = Array.from({ length: 100 }, () => session({ redis, secret: 'a' }))
    console.log((used() - before) / all.length)
    process.exit()`
  const { stdout } = spawnSync(process.execPath, ['--expose-gc', '-e', program], { cwd: __dirname, encoding: 'utf8' })
  expect(Number.parseFloat(stdout)).toBeLessThan(30_000)
})
