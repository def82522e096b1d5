const { once } = require('node:events')
const fs = require('node:fs')
const http = require('node:http')
const { storeSessions } = require('express-redis-kit')
const { MemoryStore } = require('express-session')
const { Server } = require('socket.io')
const { io: openSocket } = require('socket.io-client')
const { WebSocket, WebSocketServer } = require('ws')
const {
  atEnd,
  Browser,
  call,
  codes,
  connect,
  countCommands,
  sessionKey,
  signIn,
  startApp,
  startProxy,
  until,
  useRedis,
} = require('../support')

const world = useRedis()
const indexes = { member: (data) => data.userId }
const start = (options, redis = world.redis) => startApp(redis, { prefix: world.prefix, indexes, ...options })
const logKey = () => `${world.prefix}sl2:{logouts}`
let stops = []
afterEach(() => {
  for (const stop of stops) stop()
  stops = []
})

/** Watches a browser's session from a request that runs `then` next. Resolves with the callback. */
async function watch(browser, then) {
  const onEnd = jest.fn()
  await browser.visit((req) => {
    stops.push(browser.app.sessions.watch(req, onEnd))
    return then?.(req)
  })
  return onEnd
}
const called = (onEnd) => until(() => onEnd.mock.calls.length)

/** Resolves once the app has checked all that was due, since a later watcher without a session has been called. */
async function polled(app) {
  await called(await watch(new Browser(app)))
  await called(await watch(new Browser(app)))
}

/** Stops the clock that schedules the periodic check, so that only the log can reveal a logout. */
async function withoutPeriodicCheck(work) {
  const clock = jest.spyOn(performance, 'now').mockReturnValue(performance.now())
  const restore = setTimeout(() => clock.mockRestore(), 15_000)
  const startedAt = Date.now()
  await work().finally(() => clock.mockRestore())
  clearTimeout(restore)
  expect(Date.now() - startedAt).toBeLessThan(15_000)
}

test.each([
  ['destroy', (browser) => browser.visit(call('destroy'))],
  ['regenerate', (browser) => browser.visit(call('regenerate'))],
  ['removing the user', (browser) => browser.write({ userId: null })],
  ['another user', (browser) => browser.write({ userId: 3 })],
  ['rotate', (browser) => browser.visit(call('rotate'))],
  ['logoutAll', ({ app }) => app.sessions.logoutAll(1)],
  ['logoutBy', ({ app }) => app.sessions.logoutBy('member', 1)],
  ['revoke', async ({ app }) => app.sessions.revoke(1, (await app.sessions.list(1))[0].handle)],
  ['maxPerUser', ({ app }) => signIn(app, 1)],
  ['sessionStore.destroy', ({ app, id }) => new Browser(app).visit((req) => req.sessionStore.destroy(id))],
])('%s on another instance calls back once, and for that session only', async (_, logOut) => {
  const [app, other] = [await start(), await start({ maxPerUser: 1 }, await connect(world.server.url))]
  const browser = await signIn(app, 1)
  const [onEnd, bystander] = [await watch(browser), await watch(await signIn(app, 2))]
  await polled(app)
  expect(onEnd).not.toHaveBeenCalled()
  await withoutPeriodicCheck(() => logOut(browser.copy(other)).then(() => called(onEnd)))
  await polled(app)

  expect([onEnd.mock.calls, bystander.mock.calls, app.errors]).toEqual([[[]], [], []])
})

test('a sign-in ends the watch of an anonymous session, unless the watching request made it', async () => {
  const app = await start()
  const browser = await new Browser(app).write({ cart: [1] })
  const anonymous = await watch(browser)
  const signInNow = (req) => Object.assign(req.session, { userId: 1 })
  const own = [await watch(browser, signInNow), await watch(new Browser(app), signInNow)]
  await called(anonymous)
  await polled(app)
  for (const onEnd of own) expect(onEnd).not.toHaveBeenCalled()
  await withoutPeriodicCheck(() => app.sessions.logoutAll(1).then(() => Promise.all(own.map(called))))
})

test('a logout before the call of watch counts, and a spared or stopped watcher is not called', async () => {
  const app = await start()
  const [late, spared, stopped] = [await signIn(app, 1), await signIn(app, 1), await signIn(app, 1)]
  const [onLate, onSpared, onStopped] = [jest.fn(), await watch(spared), await watch(stopped)]
  stops.pop()()
  const finish = await late.begin((req) => app.sessions.watch(req, onLate))
  await spared.visit((req) => app.sessions.logoutAll(1, { except: req }))
  await polled(app)
  await finish()
  await called(onLate)

  expect([onSpared.mock.calls, onStopped.mock.calls]).toEqual([[], []])
})

test('watching does not keep a session alive, and its expiry calls back', async () => {
  await called(await watch(await signIn(await start({ idleTimeout: '5s' }), 1)))
})

test.each([
  ['lost', () => world.redis.del(logKey())],
  ['corrupt', () => world.redis.set(logKey(), 'nonsense')],
  ['overrun', (app) => Promise.all(Array.from({ length: 4200 }, (_, n) => app.sessions.logoutAll(`user${n}`)))],
])('all sessions are checked if the log is %s', async (_, spoil) => {
  const proxy = await startProxy(world.server)
  const app = await start({}, await connect(proxy.url))
  const browser = await signIn(app, 1)
  const [onEnd, bystander] = [await watch(browser), await watch(await signIn(app, 2))]
  await polled(app)
  await withoutPeriodicCheck(async () => {
    proxy.hold('requests')
    await world.redis.del(sessionKey(app, browser))
    await spoil(await start())
    proxy.restore()
    await called(onEnd)
  })
  expect(bystander).not.toHaveBeenCalled()
})

test('an outage calls nobody, is reported once, and a logout during it is found afterwards', async () => {
  const proxy = await startProxy(world.server)
  const app = await start({}, await connect(proxy.url))
  const [ended, kept] = [await watch(await signIn(app, 1)), await watch(await signIn(app, 2))]
  proxy.cut()
  await until(() => app.errors.length)
  await polled(app)
  await (await start()).sessions.logoutAll(1)
  expect([ended.mock.calls, codes(app)]).toEqual([[], ['ERK_REDIS_UNAVAILABLE']])
  proxy.restore()
  await called(ended)
  expect(kept).not.toHaveBeenCalled()
})

test('a logout reaches its watcher when Redis is out of memory', async () => {
  const app = await start()
  const onEnd = await watch(await signIn(app, 1))
  await polled(app)
  await world.redis.config('SET', 'maxmemory', 1)
  await withoutPeriodicCheck(() => app.sessions.logoutAll(1).then(() => called(onEnd))).finally(() =>
    world.redis.config('SET', 'maxmemory', 0),
  )
  expect(app.errors).toEqual([])
})

test("watch, a double click and storeSessions work for the manual's ACL user", async () => {
  const manual = fs.readFileSync(require.resolve('../../docs/operations.md'), 'utf8')
  await world.redis.acl('SETUSER', 'app', .../^ACL SETUSER app (.*?)\s*```/ms.exec(manual)[1].split(/\s+/))
  const redis = await connect(world.server.url, { username: 'app', password: 'password' })
  const app = await start({ prefix: 'erk:', migrateFrom: storeSessions({ store: new MemoryStore() }) }, redis)
  const first = await new Browser(app).write({ cart: [1] })
  const second = first.copy()
  for (const browser of [first, second]) await browser.write({ userId: 1 })
  const onEnd = await watch(second)
  await polled(app)
  await withoutPeriodicCheck(() => app.sessions.logoutAll(1).then(() => called(onEnd)))
  expect([app.errors, await world.redis.acl('LOG')]).toEqual([[], []])
})

test('with 10,000 watched sessions, a logout checks one, and the rest are checked at a bounded rate', async () => {
  const app = await start()
  const ended = []
  const open = async (userId) => {
    const req = { headers: {}, url: '/' }
    await new Promise((resolve) => app.sessions(req, {}, resolve))
    await Object.assign(req.session, { userId }).save()
    stops.push(app.sessions.watch(req, () => ended.push(userId)))
  }
  for (let n = 0; n < 10_000; n += 500) await Promise.all(Array.from({ length: 500 }, (_, i) => open(n + i)))
  await polled(app)
  const startedAt = Date.now()
  const { get } = await countCommands(world.redis, async () => {
    await app.sessions.logoutAll(9999)
    await until(() => ended.length)
  })

  expect(ended).toEqual([9999])
  expect(get).toBeLessThan(1000 + (Date.now() - startedAt) / 2)
})

test('a callback that throws is reported, and bad arguments are refused', async () => {
  const app = await start()
  await new Browser(app)
    .visit((req) => {
      app.sessions.watch(req, () => Promise.reject(new Error('mine')))
      expect(() => app.sessions.watch(req)).toThrow("watch()'s callback")
    })
    .then(({ status }) => expect(status).toBe(200))
  await until(() => app.errors.length)

  expect(app.errors).toMatchObject([{ code: 'ERK_SESSION_FAILED', cause: { message: 'mine' } }])
  expect(() => app.sessions.watch({}, () => {})).toThrow('passed the session middleware')
})

test.each(['ws', 'polling', 'websocket'])('a logout closes a socket of %s', async (kind) => {
  const app = await start()
  const { sessions } = app
  const server = http.createServer(app.app)
  await once(server.listen(0, '127.0.0.1'), 'listening')
  atEnd(() => server.close().closeAllConnections())
  const url = `http://127.0.0.1:${server.address().port}`
  const headers = { cookie: (await signIn(app, 1)).cookie }
  let client
  if (kind === 'ws') {
    new WebSocketServer({ server }).on('connection', (socket, req) =>
      sessions(req, {}, () =>
        socket.on(
          'close',
          sessions.watch(req, () => socket.close()),
        ),
      ),
    )
    client = new WebSocket(url, { headers })
  } else {
    const io = new Server(server)
    io.engine.use(sessions)
    io.on('connection', (socket) =>
      socket.on(
        'disconnect',
        sessions.watch(socket.request, () => socket.disconnect(true)),
      ),
    )
    client = openSocket(url, { transports: [kind], reconnection: false, extraHeaders: headers })
  }
  const isOpen = () => client.connected || client.readyState === WebSocket.OPEN
  await until(isOpen)
  await polled(app)
  expect(isOpen()).toBe(true)
  await sessions.logoutAll(1)
  await until(() => !isOpen())
})
