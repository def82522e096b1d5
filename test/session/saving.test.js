const { once } = require('node:events')
const { Readable } = require('node:stream')
const compression = require('compression')
const cors = require('cors')
const {
  Browser,
  call,
  codes,
  connect,
  gate,
  sessionKey,
  signIn,
  startApp,
  startProxy,
  startRedis,
  startStoreApp,
  until,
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
  test('parallel writes merge, and of two to one field the later wins', async () => {
    const app = await start(redis)
    const browser = await new Browser(app).write({ cart: { pear: 1 }, list: [1], gone: true, both: 0 })
    const later = await browser.begin(({ session }) => {
      Object.assign(session, { both: 'later', made: { b: 2 } })
      session.cart.fig = 3
      session.list.push(3)
    })
    await browser.visit(({ session }) => {
      Object.assign(session, { both: 'earlier', made: { a: 1 }, gone: undefined })
      session.cart.plum = 2
      session.list.push(2)
    })
    await later()

    const cart = { pear: 1, plum: 2, fig: 3 }
    expect(await browser.read()).toEqual({ cart, list: [1, 2, 3], both: 'later', made: { a: 1, b: 2 } })
  })

  test("a request's second save keeps what its first merged in", async () => {
    const browser = await signIn(await start(redis), 1)
    const finish = await browser.begin(async (req) => {
      req.session.first = true
      await call('save')(req)
      req.session.second = true
    })
    await browser.write({ other: true })
    await finish()

    expect(await browser.read()).toEqual({ userId: 1, first: true, second: true, other: true })
  })

  test('a write that came during a sign-in request is kept', async () => {
    const browser = await new Browser(await start(redis)).write({ cart: [1] })
    const finish = await browser.begin((req) => Object.assign(req.session, { userId: 1 }))
    await browser.write({ theme: 'dark' })
    await finish()

    expect(await browser.read()).toEqual({ cart: [1], theme: 'dark', userId: 1 })
  })

  test('two users who sign in to one session at once do not mix their fields', async () => {
    const app = await start(redis)
    const browser = await new Browser(app).write({ cart: [1] })
    const finish = await browser.begin((req) => Object.assign(req.session, { user: { id: 2 } }))
    await browser.write({ user: { id: 1, admin: true } })
    await finish()

    expect(await browser.read()).toEqual({ cart: [1], user: { id: 1, admin: true } })
    expect(await app.sessions.list(2)).toEqual([])
  })

  test.each([
    ['text', (key) => redis.set(key, 'nonsense')],
    ['broken JSON', (key) => redis.set(key, `${Date.now()},,,\n{"secret`)],
    ['JSON that is no object', (key) => redis.set(key, `${Date.now()},,,\nnull`)],
    ['another type', (key) => redis.multi().del(key).hset(key, 'a', 1).exec()],
  ])('a session that became %s is signed out, reported, and can sign in again', async (_kind, spoil) => {
    const app = await start(redis)
    const browser = await signIn(app, 1)
    await spoil(sessionKey(app, browser))

    expect(await browser.read()).toEqual({})
    expect(codes(app)).toEqual(['ERK_CORRUPT_SESSION'])
    expect(await (await browser.write({ userId: 1 })).read()).toEqual({ userId: 1 })
  })
})

test('a sign-in and a change of user each get a new id, and the old one leads to no user', async () => {
  const app = await startApp(redis)
  const browser = await new Browser(app).write({ cart: [1] })
  for (const userId of [1, 2]) {
    const before = browser.copy()
    const { body } = await browser.visit(async (req, res) => {
      req.session.userId = userId
      await req.session.save()
      res.json([req.sessionID, req.session.id])
    })
    expect(body).toEqual([browser.id, browser.id])
    const kept = userId === 1 ? { cart: [1] } : {}
    expect([await before.read(), await browser.read()]).toEqual([kept, { ...kept, userId }])
  }
  const { id } = browser
  expect((await browser.write({ userId: '2' })).id).toBe(id)
  expect(await app.sessions.list(1)).toEqual([])
})

test('a request in flight under the id from before a sign-in cannot write to the new session', async () => {
  const browser = await new Browser(await startApp(redis)).write({ cart: [1] })
  const finish = await browser.copy().begin((req) => Object.assign(req.session, { planted: true }))
  await browser.write({ userId: 1 })

  expect((await finish()).setCookie).toBeUndefined()
  expect(await browser.read()).toEqual({ cart: [1], userId: 1 })
})

test('a sign-in form sent twice leaves the first answer signed in, even with maxPerUser 1', async () => {
  const app = await startApp(redis, { maxPerUser: 1 })
  const browser = await new Browser(app).write({ csrf: 'x' })
  const finish = await browser.begin((req) => Object.assign(req.session, { userId: 1 }))
  await browser.write({ userId: 1 })
  await finish()

  expect(await browser.read()).toEqual({ csrf: 'x', userId: 1 })
  expect(await app.sessions.list(1)).toHaveLength(1)
})

test('nothing is stored for a visitor who writes nothing, unless the app asks', async () => {
  const app = await startApp(redis)
  const remember = (req) => Object.assign(req.session.cookie, { maxAge: 1000 })
  expect((await new Browser(app).visit(remember)).setCookie).toBeUndefined()
  expect(await redis.keys(`${app.prefix}*`)).toEqual([])

  const [saved, eager] = [new Browser(app), new Browser(await startApp(redis, { saveUninitialized: true }))]
  await Promise.all([saved.visit(call('save')), eager.visit()])
  expect(await redis.exists(sessionKey(app, saved), sessionKey(eager.app, eager))).toBe(2)
})

test.each([
  ['ERK_SESSION_TOO_LARGE', () => ({ big: 'é'.repeat(600_000) })],
  ['ERK_BAD_SESSION_DATA', () => ({ big: () => {} })],
  ['ERK_BAD_USER_ID', () => ({ userId: { name: 'Ada' } })],
])('%s answers 500, rejects an explicit save, and leaves the stored session whole', async (code, fields) => {
  const app = await startApp(redis)
  const browser = await signIn(app, 1)
  const automatic = await browser.visit((req) => Object.assign(req.session, fields()))
  expect(automatic).toMatchObject({ status: 500, body: 'Internal Server Error\n' })
  expect(codes(app)).toEqual([code])

  const explicit = await browser.visit((req) => Object.assign(req.session, fields()).save())
  expect(explicit).toMatchObject({ status: 500, body: { code } })
  expect(await browser.read()).toEqual({ userId: 1 })
})

test('a session above a lowered maxSize can still sign out', async () => {
  const browser = await new Browser(await startApp(redis)).write({ userId: 1, note: 'x'.repeat(100) })
  await browser.write(
    { userId: undefined },
    { app: await startApp(redis, { prefix: browser.app.prefix, maxSize: 50 }) },
  )
  expect(Object.keys(await browser.read())).toEqual(['note'])
})

const long = 'x'.repeat(300_000)
const answers = {
  redirect: [(res) => res.redirect('/next'), { status: 302 }],
  send: [(res) => res.send(long), { body: long }],
  writeHead: [(res) => res.writeHead(201, { 'Set-Cookie': 'a=b' }).end('made'), { status: 201, body: 'made' }],
  flushHeaders: [(res) => [res.flushHeaders(), res.write('a'), res.end('b')], { body: 'ab' }],
  pipe: [(res) => once(Readable.from(long.match(/.{1000}/g)).pipe(res.type('text')), 'close'), { body: long }],
}

describe.each([
  ['alone', {}],
  ['after compression', { before: [cors(), compression({ threshold: 0 })] }],
  ['before compression', { after: [cors(), compression({ threshold: 0 })] }],
])('%s', (name, around) => {
  test.each(Object.keys(answers))('%s sends nothing until the save has ended', async (kind) => {
    const proxy = await startProxy(server)
    const app = await startApp(await connect(proxy.url), {}, around)
    const browser = new Browser(app)
    const held = proxy.hold('replies')
    let socket
    const response = browser.visit((req, res) => {
      socket = req.socket
      req.session.userId = 1
      return answers[kind][0](res)
    })
    await until(() => held.length)
    expect(socket.bytesWritten).toBe(0)
    proxy.restore()

    expect(await response).toMatchObject(answers[kind][1])
    expect(await browser.read()).toEqual({ userId: 1 })
  })

  test.each(Object.keys(answers))('%s becomes a plain 503 if the save fails', async (kind) => {
    const proxy = await startProxy(server)
    const app = await startApp(await connect(proxy.url), {}, around)
    proxy.cut()
    const response = await new Browser(app).visit((req, res) => {
      req.session.userId = 1
      return answers[kind][0](res)
    })

    expect(response).toMatchObject({ status: 503, body: 'Service Unavailable\n', setCookie: undefined })
    expect(response.headers.get('Location')).toBeNull()
    expect(response.headers.get('Access-Control-Allow-Origin')).toBe(name === 'alone' ? null : '*')
    expect(codes(app)).toEqual(['ERK_REDIS_UNAVAILABLE'])
  })
})

test('a second answer while the first waits for the save changes nothing', async () => {
  const { status, body } = await new Browser(await startApp(redis)).visit((req, res) => {
    req.session.a = 1
    res.json({ first: true })
    res.status(400).send('and a much longer second answer')
  })
  expect([status, body]).toEqual([200, { first: true }])
})

test('an answer that Node refuses while it waits becomes a 500', async () => {
  const app = await startApp(redis)
  const { status } = await new Browser(app).visit((req, res) => {
    req.session.a = 1
    // Node refuses trailers beside a length only when it writes the head.
    res.writeHead(200, { Trailer: 'X-Sum', 'Content-Length': 0 }).end()
  })
  expect([status, codes(app)]).toEqual([500, ['ERK_SESSION_FAILED']])
})

test('a change after the first byte is saved at the end, under the same id', async () => {
  const app = await startApp(redis)
  const browser = await new Browser(app).write({ a: 1 })
  await browser.visit((req, res) => {
    res.write('begun')
    req.session.userId = 1
    res.end()
  })
  expect(await browser.read()).toEqual({ a: 1, userId: 1 })

  const { body } = await browser.visit((req, res) => {
    req.session.b = 2
    res.write('be')
    req.session.big = () => {}
    res.end('gun')
  })
  expect([body, codes(app)]).toEqual(['begun', ['ERK_BAD_SESSION_DATA']])
})

describe('when Redis is away', () => {
  let proxy
  let app
  let browser
  beforeEach(async () => {
    proxy = await startProxy(server)
    app = await startApp(await connect(proxy.url))
    browser = await signIn(app, 1)
  })

  test('a read goes to the error handler with 503, and nobody is signed out', async () => {
    proxy.cut()
    const failure = { status: 503, body: { code: 'ERK_REDIS_UNAVAILABLE' }, setCookie: undefined }
    expect(await browser.visit()).toMatchObject(failure)
    expect(await new Browser(app).read()).toEqual({})
    proxy.restore()
    await until(async () => (await browser.visit()).body.userId === 1)
  })

  test('the app keeps its own answer to a save that it saw fail', async () => {
    const finish = await browser.begin((req, res) => {
      req.session.a = 1
      return req.session.save().catch(({ code }) => res.status(418).json({ code }))
    })
    proxy.cut()
    expect(await finish()).toMatchObject({ status: 418, body: { code: 'ERK_REDIS_UNAVAILABLE' } })
  })

  test('a save that the app does not wait for cannot pass for done, though it failed before the answer', async () => {
    const finish = await browser.begin(async (req) => {
      void Object.assign(req.session, { a: 1 }).save()
      await until(() => app.errors.length)
    })
    proxy.cut()
    expect([(await finish()).status, codes(app)]).toEqual([503, ['ERK_REDIS_UNAVAILABLE']])
  })

  test('a failed reload goes to onError only if the app has not asked for its result', async () => {
    const caught = await browser.begin((req) => req.session.reload().catch(() => {}))
    const ignored = await browser.begin((req) => void req.session.reload())
    proxy.cut()
    expect((await caught()).status).toBe(200)
    await new Promise(setImmediate)
    expect(codes(app)).toEqual([])
    await ignored()
    await until(() => app.errors.length)
  })

  test('a logout that the app does not wait for cannot pass for done', async () => {
    const finish = await browser.begin((req, res) => {
      void req.session.destroy()
      res.redirect('/')
    })
    proxy.cut()
    expect((await finish()).status).toBe(503)
    expect(codes(app)).toEqual(['ERK_REDIS_UNAVAILABLE'])
  })
})

test('a sign-in that Redis has no memory for answers 503 and keeps the cart', async () => {
  const browser = await new Browser(await startApp(redis)).write({ cart: [1] })
  await redis.config('SET', 'maxmemory', 1)
  const { status } = await browser.visit((req) => Object.assign(req.session, { userId: 1 }))
  await redis.config('SET', 'maxmemory', 0)

  expect([status, await browser.read()]).toEqual([503, { cart: [1] }])
})

test('a save that always loses to other processes gives up with 503', async () => {
  const proxy = await startProxy(server)
  const app = await startApp(await connect(proxy.url))
  const browser = await new Browser(app).write({ n: 0 })
  const finish = await browser.begin((req) => Object.assign(req.session, { mine: true }))
  const held = proxy.hold('requests')
  const response = finish()
  for (let n = 1; await until(() => held.length || app.errors.length).then(() => held.length); n++) {
    await redis.set(sessionKey(app, browser), `${Date.now()},,,\n{"n":${n}}`)
    held.shift()()
  }
  proxy.restore()

  expect([(await response).status, codes(app)]).toEqual([503, ['ERK_SESSION_BUSY']])
})

test('a client that hangs up does not lose the write', async () => {
  const browser = await signIn(await startApp(redis), 1)
  const { pass, reached, open } = gate()
  const response = browser.visit(async (req) => {
    req.socket.destroy()
    await pass()
    req.session.a = 1
  })
  await Promise.all([reached, expect(response).rejects.toThrow()])
  open()
  await until(async () => (await browser.read()).a === 1)
})
