const { randomUUID } = require('node:crypto')
const { promisify } = require('node:util')
const { RedisStore } = require('express-redis-kit/express-session')
const { Browser, call, codes, sessionKey, signIn, startOldApp, startStoreApp, useRedis } = require('../support')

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

test('the session is saved before the head goes out', async () => {
  const app = await startStoreApp(world.redis)
  const browser = await signIn(app, 1)
  let finish
  const ending = new Promise((resolve) => {
    finish = resolve
  })
  const streaming = await startOldApp(app.sessions, {}, [
    (req, res) => {
      req.session.isStreaming = true
      res.write('first')
      void ending.then(() => res.end())
    },
  ])
  const response = await fetch(streaming.url, { headers: { Cookie: browser.cookie } })
  expect(await browser.read()).toEqual({ userId: 1, isStreaming: true })
  finish()
  expect(await response.text()).toBe('first')
})

test.each([
  ['is too large', 'x'.repeat(2000), 'ERK_SESSION_TOO_LARGE'],
  ['is a function', () => {}, 'ERK_BAD_SESSION_DATA'],
  ['is a BigInt', 1n, 'ERK_BAD_SESSION_DATA'],
])('a value that %s fails the response, and leaves the session as it was', async (_, value, code) => {
  const app = await startStoreApp(world.redis, { maxSize: 1000 })
  const write = (req, res) => {
    req.session.value = value
    res.send('Saved')
  }
  const [known, unknown] = [await signIn(app, 1), new Browser(app)]
  for (const browser of [known, unknown])
    expect(await browser.visit(write)).toMatchObject({ status: 500, setCookie: undefined })
  expect([await known.read(), codes(app)]).toEqual([{ userId: 1 }, [code, code]])
})

test('update refuses a BigInt, with which express-session could not load the session again', async () => {
  const browser = await signIn(await startStoreApp(world.redis), 1)
  const { body } = await browser.visit((req) => req.session.update((data) => Object.assign(data, { n: 1n })))
  expect([body, await browser.read()]).toEqual([{ code: 'ERK_BAD_SESSION_DATA' }, { userId: 1 }])
})

test.each([
  ['rotate', 409],
  ['regenerate', 200],
])('a write that %s overtakes gets %i, and does not put the old cookie back', async (method, status) => {
  const app = await startStoreApp(world.redis, { cookie: { maxAge: 60_000 } })
  const browser = await signIn(app, 1)
  const write = await browser.begin((req) => Object.assign(req.session, { late: true }), { method: 'POST' })
  await browser.visit((req) => call(method)(req).then(() => Object.assign(req.session, { userId: 1 })))
  expect(await write()).toMatchObject({ status, setCookie: undefined })
  expect([await browser.read(), app.errors]).toEqual([{ userId: 1 }, []])
})
