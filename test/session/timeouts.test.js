const { Browser, sessionKey, signIn, startApp, startTestRedis, startStoreApp, until, userKey } = require('../support')

const MINUTE = 60_000
const DAY = 24 * 60

let redis
beforeAll(async () => {
  redis = (await startTestRedis()).redis
})

const minutesLeft = async (browser) => Math.round((await redis.pttl(sessionKey(browser.app, browser))) / MINUTE)

/** Makes a session look as if it began `minutes` ago. */
async function age(browser, minutes) {
  const key = sessionKey(browser.app, browser)
  const record = (await redis.get(key)).replace(/^\d+/, (created) => created - minutes * MINUTE)
  await redis.set(key, record, 'KEEPTTL')
}

describe.each([
  ['session()', startApp],
  ['RedisStore', startStoreApp],
])('%s', (_name, start) => {
  test.each([
    [{}, DAY],
    [{ cookie: { maxAge: 10 * MINUTE } }, 10],
    [{ cookie: { maxAge: 10 * MINUTE }, idleTimeout: '5m' }, 5],
    [{ idleTimeout: '1h', absoluteTimeout: '20m' }, 20],
  ])('with %j a session has %i minutes, and a read gives them back', async (options, minutes) => {
    const browser = await signIn(await start(redis, options), 1)
    expect(await minutesLeft(browser)).toBe(minutes)
    await redis.pexpire(sessionKey(browser.app, browser), MINUTE)
    await redis.pexpire(userKey(browser.app, 1), MINUTE)
    // This instance has not slid the session yet.
    await browser.read({ app: await start(redis, { ...options, prefix: browser.app.prefix }) })
    expect(await minutesLeft(browser)).toBe(minutes)
  })

  test.each([
    [{ absoluteTimeout: '1h' }, 60],
    [{}, 30 * DAY],
  ])('with %j use does not keep a session beyond %i minutes', async (options, minutes) => {
    const browser = await signIn(await start(redis, options), 1)
    await age(browser, minutes - 2)
    await browser.write({ busy: true })
    expect(await minutesLeft(browser)).toBe(2)
    await age(browser, 2)
    expect(await browser.read()).toEqual({})
  })

  test('with cookie.maxAge there is no absolute timeout', async () => {
    const browser = await signIn(await start(redis, { cookie: { maxAge: 10 * MINUTE } }), 1)
    await age(browser, 400 * DAY)
    expect(await browser.read()).toEqual({ userId: 1 })
  })

  test('"remember me" replaces both timeouts for one session', async () => {
    const app = await start(redis, { idleTimeout: '5m', absoluteTimeout: '1h' })
    const remembered = await signIn(app, 1)
    await remembered.visit((req) => Object.assign(req.session.cookie, { maxAge: 7 * DAY * MINUTE }))
    await age(remembered, DAY)
    const usual = await signIn(app, 1)
    await Promise.all([remembered.read(), usual.read()])

    expect([await minutesLeft(remembered), await minutesLeft(usual)]).toEqual([6 * DAY, 5])
    expect(await redis.pttl(userKey(app, 1))).toBeGreaterThan(6 * DAY * MINUTE)
    const { body } = await remembered.visit((req, res) => res.json(req.session.cookie.originalMaxAge))
    expect(Math.round(body / MINUTE)).toBe(7 * DAY)
  })

  test('an idle session ends, whatever its cookie says, and leaves the list', async () => {
    const app = await start(redis, { idleTimeout: '200ms', cookie: { maxAge: 10 * MINUTE } })
    const browser = await signIn(app, 1)
    await until(async () => !(await redis.exists(sessionKey(app, browser))))
    await until(async () => (await app.sessions.list(1)).length === 0)

    expect(await browser.read()).toEqual({})
  })
})

test('a sign-in starts the absolute timeout anew', async () => {
  const browser = await new Browser(await startApp(redis, { absoluteTimeout: '1h' })).write({ cart: [1] })
  await age(browser, 50)
  expect(await minutesLeft(await browser.write({ userId: 1 }))).toBe(60)
})

test('a passive request slides nothing, even when it writes', async () => {
  const app = await startApp(redis, { passive: (req) => req.path === '/poll' })
  const browser = await signIn(app, 1)
  await redis.pexpire(sessionKey(app, browser), 3 * MINUTE)
  await browser.write({ polled: true }, { path: '/poll' })

  expect(await browser.read({ path: '/poll' })).toEqual({ userId: 1, polled: true })
  expect(await minutesLeft(browser)).toBe(3)
})

test('req.sessionStore.get slides nothing', async () => {
  const app = await startApp(redis)
  const browser = await signIn(app, 1)
  await redis.pexpire(sessionKey(app, browser), 60_000)
  const { body } = await new Browser(app).visit(
    (req, res) => new Promise((done) => req.sessionStore.get(browser.id, (_error, data) => done(res.json(data)))),
  )
  expect(body.userId).toBe(1)
  expect(await redis.pttl(sessionKey(app, browser))).toBeLessThanOrEqual(60_000)
})

test("use keeps the user's key alive as long as the session", async () => {
  const app = await startApp(redis, { idleTimeout: '1m' })
  const browser = await signIn(app, 1)
  const first = await redis.pttl(userKey(app, 1))
  await redis.pexpire(userKey(app, 1), MINUTE / 2)
  await until(async () => (await browser.read()).userId && (await redis.pttl(userKey(app, 1))) > MINUTE)
  expect(first).toBeGreaterThan(MINUTE)
})

test('shorter timeouts apply to the sessions that exist', async () => {
  const browser = await signIn(await startApp(redis), 1)
  await browser.read({ app: await startApp(redis, { prefix: browser.app.prefix, idleTimeout: '5m' }) })
  expect(await minutesLeft(browser)).toBe(5)
})

test('a maxAge of 0 ends the session, and one that is no number is refused', async () => {
  const browser = await signIn(await startApp(redis), 1)
  const setMaxAge = (maxAge) => browser.visit((req) => Object.assign(req.session.cookie, { maxAge }))
  for (const bad of ['1h', Number.NaN, Infinity])
    expect((await setMaxAge(bad)).body).toEqual({ code: 'ERK_BAD_OPTION' })
  await setMaxAge(0)
  expect(await browser.read()).toEqual({})
})

// Redis 7.2.4 writes a Lua number that is a multiple of 1e8 with an exponent. The user's index lasts 5 s longer.
test.each([1e8, 1e8 - 5000])('a maxAge of %i reaches Redis as an integer', async (maxAge) => {
  const app = await startApp(redis, { cookie: { maxAge } })
  const browser = await (await signIn(app, 1)).write({ a: 1 })
  await browser.visit((req) => Object.assign(req.session.cookie, { maxAge: 2e8 }))
  expect([await browser.read(), app.errors]).toEqual([{ userId: 1, a: 1 }, []])
})

test.each([
  ['1m', MINUTE, 1000],
  ['1d', DAY * MINUTE, 30_000],
])('with an idle timeout of %s, a session has that and a little slack', async (idleTimeout, idle, slack) => {
  const browser = await signIn(await startApp(redis, { idleTimeout }), 1)
  expect(await redis.pttl(sessionKey(browser.app, browser))).toBeLessThanOrEqual(idle + slack)
})

test('a session that is read all the time always has its whole idle timeout, and slides only now and then', async () => {
  const idle = 12_000
  const browser = await signIn(await startApp(redis, { idleTimeout: idle }), 1)
  const expiresAt = `local time = redis.call('TIME') return time[1] * 1000 + time[2] / 1000 + redis.call('PTTL', KEYS[1])`
  const expiries = []
  let slides = 0
  while (slides < 3) {
    const usedAt = Date.now()
    await browser.read()
    expiries.push(await redis.eval(expiresAt, 1, sessionKey(browser.app, browser)))
    // Both clocks are rounded to a millisecond.
    expect(expiries.at(-1) + 2).toBeGreaterThanOrEqual(usedAt + idle)
    if (expiries.at(-1) > expiries.at(-2) + 5) slides++
  }
  expect(expiries.at(-1) - expiries[0]).toBeGreaterThanOrEqual(2 * (idle / 60))
})

test('a save long after the load slides the session', async () => {
  const browser = await signIn(await startApp(redis, { idleTimeout: '6s' }), 1)
  const timeLeft = () => redis.pttl(sessionKey(browser.app, browser))
  const finish = await browser.begin((req) => Object.assign(req.session, { a: 1 }))
  await until(async () => (await timeLeft()) < 5000)
  await finish()
  expect(await timeLeft()).toBeGreaterThan(5000)
})
