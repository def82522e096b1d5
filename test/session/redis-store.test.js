const { randomUUID } = require('node:crypto')
const { promisify } = require('node:util')
const { RedisStore } = require('express-redis-kit/express-session')
const { sessionKey, signIn, startOldApp, startStoreApp, useRedis } = require('../support')

const world = useRedis()
const invoke = (store, method, ...args) => promisify(store[method]).call(store, ...args)

describe.each([60_000, 30 * 86_400_000])('outside a request, a session with maxAge %i', (maxAge) => {
  test.each([
    ['the object from get', (store, id) => invoke(store, 'get', id)],
    ['a copy', async (store, id) => JSON.parse(JSON.stringify(await invoke(store, 'get', id)))],
    ['the session from load', (store, id) => invoke(store, 'load', id)],
  ])('keeps its lifetime when %s is set', async (_, read) => {
    const app = await startStoreApp(world.redis, { cookie: { maxAge } })
    const browser = await signIn(app, 1)
    for (const store of [app.sessions, new RedisStore({ ...world.common(world.redis), prefix: app.prefix })]) {
      const role = randomUUID()
      await invoke(store, 'set', browser.id, Object.assign(await read(store, browser.id), { role }))

      expect((await world.redis.pttl(sessionKey(app, browser))) / maxAge).toBeCloseTo(0.9, 0.6)
      expect(await browser.read()).toEqual({ userId: 1, role })
    }
  })
})

test('outside a request, a new maxAge changes the lifetime, and NaN is refused by name', async () => {
  const app = await startStoreApp(world.redis)
  const browser = await signIn(app, 1)
  const setAge = (originalMaxAge) => invoke(app.sessions, 'set', browser.id, { userId: 1, cookie: { originalMaxAge } })
  await setAge(60_000)
  await expect(setAge(Number.NaN)).rejects.toThrow('cookie.maxAge')
  expect(await world.redis.pttl(sessionKey(app, browser))).toBeLessThanOrEqual(61_000)
  expect(await browser.read()).toEqual({ userId: 1 })
})

test("genid runs once for a new session, and once on each other instance that needs the session's cookie", async () => {
  const genid = jest.fn(() => randomUUID())
  const start = () => startOldApp(new RedisStore(world.common(world.redis)), { genid, cookie: { maxAge: 60_000 } })
  const browser = await signIn(await start(), 1)
  for (let n = 0; n < 3; n++) await browser.write({ n })
  expect(genid).toHaveBeenCalledTimes(1)

  const app = await start()
  for (let n = 0; n < 3; n++) await browser.write({ n }, { app })
  expect(genid).toHaveBeenCalledTimes(2)
})
