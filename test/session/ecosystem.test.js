const { once } = require('node:events')
const http = require('node:http')
const { promisify } = require('node:util')
const flash = require('connect-flash')
const cookieParser = require('cookie-parser')
const { responseCache } = require('express-redis-kit')
const { Passport } = require('passport')
const { Strategy } = require('passport-local')
const { Server } = require('socket.io')
const { io: openSocket } = require('socket.io-client')
const { atEnd, Browser, call, secret, signIn, startApp, startTestRedis, startStoreApp } = require('../support')

let redis
beforeAll(async () => {
  redis = (await startTestRedis()).redis
})

describe.each([
  ['session()', startApp],
  ['RedisStore', startStoreApp],
])('%s', (_name, start) => {
  describe('with passport and connect-flash', () => {
    let app
    let passport
    beforeEach(async () => {
      passport = new Passport()
      passport.use(new Strategy((id, password, done) => done(null, password === 'right' && { id }, { message: 'No' })))
      passport.serializeUser(({ id }, done) => done(null, id))
      passport.deserializeUser((id, done) => done(null, { id }))
      app = await start(redis, {}, { after: [flash(), passport.session()] })
    })

    function logIn(browser, password, options) {
      const redirects = { successRedirect: '/in', failureRedirect: '/out', failureFlash: true, ...options }
      const handler = (req, res) => {
        passport.authenticate('local', redirects)(req, res, () => {})
        return once(res, 'close')
      }
      return browser.visit(handler, { path: `/?username=ada&password=${password}` })
    }
    const logOut = (req) => promisify(req.logOut).call(req)
    const user = async (browser) => (await browser.visit((req, res) => res.json(req.user ?? null))).body

    test('a user fails, reads the flash once, logs in under a new id, and logs out', async () => {
      const browser = new Browser(app)
      await logIn(browser, 'wrong')
      const flashed = async () => (await browser.visit((req, res) => res.json(req.flash('error')))).body
      expect([await flashed(), await flashed()]).toEqual([['No'], []])

      const anonymous = browser.id
      expect((await logIn(browser, 'right')).headers.get('Location')).toBe('/in')
      expect([await user(browser), browser.id === anonymous]).toEqual([{ id: 'ada' }, false])
      const stolen = browser.copy()
      await browser.visit(logOut)
      expect([await user(browser), await user(stolen), await app.sessions.list('ada')]).toEqual([null, null, []])
    })

    test('keepSessionInfo keeps the cart', async () => {
      const browser = await new Browser(app).write({ cart: [1] })
      await logIn(browser, 'right', { keepSessionInfo: true })
      expect(await browser.read()).toEqual({ cart: [1], passport: { user: 'ada' } })
    })

    test('logging out of a session that logoutAll has ended is no error', async () => {
      const browser = new Browser(app)
      await logIn(browser, 'right')
      const finish = await browser.begin(logOut)
      await app.sessions.logoutAll('ada')
      expect([(await finish()).status, await user(browser)]).toEqual([200, null])
    })
  })

  test('req.sessionStore reads, changes and ends a session by id, and a late set revives nothing', async () => {
    const app = await start(redis)
    const browser = await signIn(app, 1)
    let store
    await new Browser(app).visit((req) => {
      store = req.sessionStore
    })
    const [get, set, destroy] = ['get', 'set', 'destroy'].map((name) => promisify(store[name]).bind(store, browser.id))
    const data = await get()
    await set(Object.assign(data, { role: 'admin' }))
    expect(await browser.read()).toEqual({ userId: 1, role: 'admin' })
    await destroy()
    await set(Object.assign(data, { late: true }))
    expect([await get(), await browser.read()]).toEqual([null, {}])
  })

  test("req.sessionStore.set with the request's own session merges, and revives nothing", async () => {
    const app = await start(redis)
    const browser = await signIn(app, 1)
    const set = ({ sessionStore, sessionID, session }) =>
      promisify(sessionStore.set).call(sessionStore, sessionID, Object.assign(session, { a: 1 }))
    const [early, late] = [await browser.begin(set), await browser.begin(set)]
    await browser.write({ b: 2 })
    await early()
    expect(await browser.read()).toEqual({ userId: 1, a: 1, b: 2 })
    await browser.visit(call('destroy'))
    await late()
    expect(await browser.read()).toEqual({})
  })

  test('req.sessionStore.set with a copy replaces the data, and is no new sign-in', async () => {
    const app = await start(redis)
    const browser = await new Browser(app).write({ userId: 1, a: 1 })
    const set = ({ sessionStore }) => promisify(sessionStore.set).call(sessionStore, browser.id, { userId: 1, b: 2 })
    await new Browser(app).visit(set)
    expect([await browser.read(), (await app.sessions.list(1)).length]).toEqual([{ userId: 1, b: 2 }, 1])
    await app.sessions.logoutAll(1)
    await new Browser(app).visit(set)
    expect(await browser.read()).toEqual({})
  })

  test('reload shows what others wrote, and fails once the session has ended', async () => {
    const app = await start(redis)
    const browser = await signIn(app, 1)
    const [first, second] = [await browser.begin(call('reload')), await browser.begin(call('reload'))]
    await browser.write({ a: 1 })
    expect((await first()).body).toEqual({ userId: 1, a: 1 })
    await app.sessions.logoutAll(1)
    expect((await second()).status).toBe(start === startApp ? 401 : 500)
  })
})

test('session() and RedisStore serve the same sessions', async () => {
  const cookie = { maxAge: 3_600_000, sameSite: 'strict' }
  const kit = await startApp(redis, { cookie })
  const store = await startStoreApp(redis, { cookie, prefix: kit.prefix })
  const browser = await signIn(kit, 1)
  const { setCookie } = await browser.visit((req) => Object.assign(req.session, { a: 1 }), { app: store })

  expect(setCookie).toMatch(/Expires=.*SameSite=Strict/)
  expect(await browser.read()).toEqual({ userId: 1, a: 1 })
  await store.sessions.logoutAll(1)
  expect(await browser.read()).toEqual({})
})

test("express-session's options and members work", async () => {
  let n = 0
  const options = { key: 'sid', genid: () => `id-${++n}`, resave: true, unset: 'destroy', cookie: { maxAge: 60_000 } }
  const browser = await signIn(await startApp(redis, options), 1)
  expect(browser.cookie).toMatch(/^sid=s%3Aid-1\./)
  const { body } = await browser.visit(async (req, res) => {
    const first = req.session
    const chained = [first.touch(), first.save(() => {})].every((result) => result === first)
    const before = [Object.keys(first), first.id, req.sessionID, first.cookie.originalMaxAge, chained]
    await first.regenerate()
    req.session.userId = 2
    res.json([before, req.session.id, req.session.cookie.maxAge > 0, req.session.cookie.expires > new Date()])
  })
  expect(body).toEqual([[['cookie', 'userId'], 'id-1', 'id-1', 60_000, true], 'id-2', true, true])

  await browser.visit((req) => Object.assign(req, { session: null }))
  expect(await browser.read()).toEqual({})
})

test('by default, removing req.session only drops its changes', async () => {
  const browser = await signIn(await startApp(redis), 1)
  await browser.visit((req) => {
    req.session.a = 1
    delete req.session
  })
  expect(await browser.read()).toEqual({ userId: 1 })
})

test('stored data cannot hide a method or set the prototype', async () => {
  const app = await startApp(redis)
  const browser = await new Browser(app).write({ a: 1 })
  await redis.set(`${app.prefix}s1:{${browser.id}}`, `${Date.now()},,,\n{"save":1,"id":2,"__proto__":{"admin":true}}`)
  const { body } = await browser.visit(({ session }, res) => res.json([typeof session.save, session.id, session.admin]))
  expect(body).toEqual(['function', browser.id, null])
})

test.each([secret, 'another secret'])(
  'cookie-parser with %j and the cookies of the app are left alone',
  async (key) => {
    const browser = await signIn(await startApp(redis, { rolling: true }, { before: [cookieParser(key)] }), 1)
    const { headers, body } = await browser.visit((_req, res) => res.cookie('theme', 'dark'))
    expect(body).toEqual({ userId: 1 })
    expect(headers.getSetCookie().map((cookie) => cookie.split('=')[0])).toEqual(['theme', 'connect.sid'])
  },
)

test("a cached page never carries another visitor's session cookie", async () => {
  const pages = responseCache({ redis, ttl: '1m', scope: 'public', timeout: '10s' })
  const app = await startApp(redis, { saveUninitialized: true }, { after: [pages] })
  const [first, second] = [new Browser(app), new Browser(app)]
  await first.visit((_req, res) => res.send('cached'))
  const { body, headers } = await second.visit((_req, res) => res.send('fresh'))

  expect([body, headers.getSetCookie().length, first.id === second.id]).toEqual(['cached', 1, false])
})

test.each(['polling', 'websocket'])('socket.io over %s shares the session and sees a logout', async (transport) => {
  const app = await startApp(redis)
  const server = http.createServer(app.app)
  const io = new Server(server)
  io.engine.use(app.sessions)
  io.on('connection', (socket) => {
    const req = socket.request
    socket.on('write', (fields, answer) =>
      req.session.reload((error) => (error ? answer(error.code) : Object.assign(req.session, fields).save(answer))),
    )
  })
  await once(server.listen(0, '127.0.0.1'), 'listening')
  const browser = await new Browser(app).write({ a: 1 })
  const options = { transports: [transport], reconnection: false, extraHeaders: { cookie: browser.cookie } }
  const socket = openSocket(`http://127.0.0.1:${server.address().port}`, options)
  atEnd(() => {
    const closed = socket.connected && once(socket, 'disconnect')
    server.closeAllConnections()
    return Promise.all([closed, io.close()])
  })

  await socket.emitWithAck('write', { userId: 1 })
  await browser.write({ b: 2 })
  await socket.emitWithAck('write', { c: 3 })
  expect(await browser.read()).toEqual({ a: 1, userId: 1, b: 2, c: 3 })
  await app.sessions.logoutAll(1)
  expect(await socket.emitWithAck('write', { d: 4 })).toBe('ERK_SESSION_ENDED')
})
