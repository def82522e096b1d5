const cookieParser = require('cookie-parser')
const { doubleCsrf } = require('csrf-csrf')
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
  startStoreApp,
  until,
  useRedis,
} = require('../support')
const { SIGN_INS, whoIs } = require('./sign-ins')

const world = useRedis()
const start = (options, around) => startApp(world.redis, { prefix: world.prefix, ...options }, around)
const withCart = (app) => new Browser(app).write({ cart: [1] })
const note = (req) => Object.assign(req.session, { note: true })
const signedIn = { cart: [1], user: 7 }

describe.each(Object.keys(SIGN_INS))('signing in by %s', (way) => {
  const logIn = SIGN_INS[way]

  describe.each([
    ['is in flight', (browser, handler) => browser.begin(handler)],
    ['arrives after the first', (browser, handler) => () => browser.visit(handler)],
  ])('when a second request with the old id %s', (_, prepare) => {
    test('a double click leaves either answer signed in with the cart, as one device', async () => {
      const [app, other] = [await start({ maxPerUser: 1 }), await start({ maxPerUser: 1 })]
      const first = await withCart(app)
      const [second, old] = [first.copy(other), first.copy()]
      const click = await prepare(second, logIn(7))
      await first.visit(logIn(7))
      expect((await click()).status).toBe(200)

      expect([await whoIs(first), await whoIs(second), await whoIs(old)]).toEqual([signedIn, signedIn, { cart: [1] }])
      expect(new Set([first.id, second.id, old.id]).size).toBe(3)
      expect(await app.sessions.list(7)).toHaveLength(1)
      await second.visit(call('destroy'))
      expect([await first.read(), await old.read(), app.errors, other.errors]).toEqual([{}, {}, [], []])
    })

    describe.each([
      ['anonymous', withCart],
      [
        'signed in',
        async (app) => {
          const browser = new Browser(app)
          await browser.visit(logIn(1))
          return browser
        },
      ],
      [
        'gone',
        async (app) => {
          const browser = await withCart(app)
          await browser.visit(call('destroy'))
          return browser
        },
      ],
    ])('and the old session was %s', (_, open) => {
      test.each([
        ['reads', () => {}],
        ['writes', note],
        ['regenerates', (req) => req.session.regenerate().then(() => note(req))],
      ])('its answer has no cookie if it %s', async (_, handler) => {
        const browser = await open(await start({ rolling: true, saveUninitialized: true, cookie: { maxAge: '1h' } }))
        const finish = await prepare(browser.copy(), handler)
        await browser.visit(logIn(7))

        expect(await finish()).toMatchObject({ status: 200, setCookie: undefined })
        expect(await browser.read()).not.toHaveProperty('note')
        expect(await whoIs(browser)).toMatchObject({ user: 7 })
      })
    })
  })

  test('five clicks at once over a slow link all end signed in with the cart', async () => {
    const proxy = await startProxy(world.server)
    const app = await startApp(await connect(proxy.url), { maxPerUser: 1 })
    const browser = await withCart(app)
    const copies = Array.from({ length: 5 }, () => browser.copy())
    const clicks = await Promise.all(copies.map((copy) => copy.begin(logIn(7))))
    proxy.latency = 10
    await Promise.all(clicks.map((click) => click()))

    expect(await Promise.all(copies.map((copy) => whoIs(copy)))).toEqual(Array(5).fill(signedIn))
    expect(await app.sessions.list(7)).toHaveLength(1)
  })

  test('a session that had a user is unreadable at once', async () => {
    const browser = await new Browser(await start()).write({ userId: 1, cart: [1] })
    const old = browser.copy()
    await browser.visit(logIn(7))
    const { body } = await old.visit((req, res) => res.json([req.session.cart, req.sessionID === old.id]))

    expect(body).toEqual([null, false])
    expect(await world.redis.get(sessionKey(old.app, old))).not.toContain('cart')
  })

  test('the old id is forgotten after ten seconds, however often it is used', async () => {
    const browser = await withCart(await start())
    const old = browser.copy()
    const key = sessionKey(old.app, old)
    await browser.visit(logIn(7))
    await old.visit(note)
    expect(await world.redis.pttl(key)).toBeLessThanOrEqual(10_000)

    await world.redis.set(
      key,
      (await world.redis.get(key)).replace(/^\d+/, (time) => time - 10_000),
    )
    expect(await old.read()).toEqual({})
    expect((await old.visit(note)).setCookie).toBeDefined()
  })

  test("someone else who signs in with the old id gets nothing of the first user's", async () => {
    const browser = await withCart(await start())
    const other = browser.copy()
    await browser.visit(logIn(7))
    await browser.write({ private: true })
    await other.visit(logIn(8))

    expect(await other.read()).not.toHaveProperty('private')
    expect([await whoIs(browser), await whoIs(other)]).toEqual([signedIn, { cart: [1], user: 8 }])
  })

  test('a token that csrf-csrf makes at sign-in is accepted, also after a double click', async () => {
    const { doubleCsrfProtection, generateCsrfToken } = doubleCsrf({
      getSecret: () => 'a secret',
      getSessionIdentifier: (req) => req.sessionID,
      cookieName: 'csrf',
    })
    const browser = await withCart(await start({}, { after: [cookieParser(), doubleCsrfProtection] }))
    const sendToken = (req, res) => res.json(generateCsrfToken(req, res, { overwrite: true }))
    const post = (from, token, handler) =>
      from.visit(handler, {
        method: 'POST',
        headers: { Cookie: `${from.cookie}; csrf=${token}`, 'X-CSRF-Token': token },
      })
    const { cookie } = browser
    const { body: anonymousToken } = await browser.visit(sendToken)

    for (const click of [new Browser(browser.app, cookie), new Browser(browser.app, cookie)]) {
      const { body: token } = await post(click, anonymousToken, async (req, res) => {
        await logIn(7)(req, res)
        sendToken(req, res)
      })
      expect([(await post(click, token)).status, (await post(click, anonymousToken)).status]).toEqual([200, 403])
    }
  })
})

test.each([
  ['destroy of the new session', (browser) => browser.visit(call('destroy'))],
  ['destroy of the old one', (_, old) => old.visit(call('destroy'))],
  ['logoutAll', (browser) => browser.app.sessions.logoutAll(7)],
])('%s beats a second click in flight', async (_, logOut) => {
  const browser = await withCart(await start())
  const [second, old] = [browser.copy(), browser.copy()]
  const click = await second.begin(SIGN_INS['setting userId'](7))
  await browser.write({ userId: 7 })
  await logOut(browser, old)

  expect([(await click()).setCookie, await second.read()]).toEqual([undefined, {}])
})

test("a click that arrives between another's regenerate() and its save waits for the cart", async () => {
  const proxy = await startProxy(world.server)
  const browser = await withCart(await start())
  const second = browser.copy(await startApp(await connect(proxy.url), { prefix: world.prefix }))
  const { pass, reached, open } = gate()
  const first = browser.visit((req) => SIGN_INS['regenerate()'](7)(req).then(pass))
  await reached
  const held = proxy.hold('replies')
  const click = second.visit(SIGN_INS['regenerate()'](7))
  await until(() => held.length)
  open()
  await first
  proxy.restore()
  await click

  expect(await whoIs(second)).toEqual(signedIn)
})

test('regenerate() without a sign-in leaves nothing readable', async () => {
  const app = await start()
  const browser = await withCart(app)
  await browser.visit(call('regenerate'))
  expect([await browser.read(), await world.keys('s1')]).toEqual([{}, []])

  const old = (await browser.write({ cart: [1] })).copy()
  await browser.visit((req) => req.session.regenerate().then(() => note(req)))
  expect(await old.visit(note)).toMatchObject({ body: { note: true }, setCookie: undefined })
  await old.copy().write({ userId: 8 })
  expect([await old.read(), await browser.read()]).toEqual([{}, { note: true }])
})

test('req.sessionID and req.session.id follow the user at once, and genid runs once', async () => {
  let made = 0
  const browser = await withCart(await start({ genid: (req) => `${req.sessionID ?? 'id'}-${++made}` }))
  const { body } = await browser.visit((req, res) => {
    const before = req.sessionID
    req.session.userId = 7
    res.json([before, req.sessionID, req.session.id])
  })
  expect([body, browser.id]).toEqual([['id-1', 'id-1-2', 'id-1-2'], 'id-1-2'])
})

test('a slow answer does not send a cookie signed anew, or one that it saved earlier, over a newer one', async () => {
  const before = await start({ secret: 'old' })
  const during = await start({ secret: ['new', 'old'], cookie: { maxAge: '1h' } })
  const browser = await withCart(before)
  const signedAnew = await browser.copy(during).begin(() => {})
  const { pass, reached, open } = gate()
  const savedEarlier = browser.copy(during).visit((req) => note(req).save().then(pass))
  await reached
  await browser.write({ userId: 7 })
  open()

  expect([(await signedAnew()).setCookie, (await savedEarlier).setCookie]).toEqual([undefined, undefined])
})

test('a rolling cookie costs a round trip only if the handler waited, and an outage only leaves it out', async () => {
  const proxy = await startProxy(world.server)
  const app = await startApp(await connect(proxy.url), { rolling: true })
  const browser = await signIn(app, 1)
  await until(async () => {
    proxy.sent.length = 0
    return (await browser.visit()).setCookie && proxy.sent.length === 1
  })
  const beginSlow = async () => {
    const finish = await browser.begin(() => {})
    await new Promise(setImmediate)
    return finish
  }
  expect((await (await beginSlow())()).setCookie).toBeDefined()

  const finish = await beginSlow()
  proxy.cut()
  expect([await finish(), codes(app)]).toMatchObject([{ status: 200, setCookie: undefined }, ['ERK_REDIS_UNAVAILABLE']])
})

describe('a request in flight that switches to another user', () => {
  const setUser = (userId) => (req) => Object.assign(req.session, { userId })
  async function beginSwitch() {
    const [app, other] = [await start(), await start()]
    const first = await new Browser(app).write({ userId: 'guest', cart: [1] })
    const [second, old] = [first.copy(other), first.copy()]
    return { app, first, second, old, finish: await second.begin(setUser(7)) }
  }

  test('joins the first click of a double click', async () => {
    const { app, first, second, old, finish } = await beginSwitch()
    await first.visit(setUser(7))
    await finish()

    expect([await second.read(), await old.read()]).toEqual([{ userId: 7 }, {}])
    expect(await app.sessions.list(7)).toHaveLength(1)
  })

  test.each([1, 2, 3, 4])('joins or leads a first click that has had %i replies so far', async (replies) => {
    const proxy = await startProxy(world.server)
    const { app, first, second, finish } = await beginSwitch()
    const slow = await startApp(await connect(proxy.url), { prefix: world.prefix })
    await (await signIn(slow, 'warm')).visit(setUser('up'))
    const finishFirst = await first.begin(setUser(7), { app: slow })
    const held = proxy.hold('replies')
    const firstAnswer = finishFirst()
    for (let reply = 1; reply < replies; reply++) (await until(() => held.shift()))()
    await until(() => held.length)
    await finish()
    proxy.restore()
    await firstAnswer

    expect([await first.read(), await second.read()]).toEqual([{ userId: 7 }, { userId: 7 }])
    expect([(await app.sessions.list(7)).length, await app.sessions.list('guest')]).toEqual([1, []])
  })

  test.each([
    ['destroy', call('destroy')],
    ['a sign-out', setUser(undefined)],
    ['logoutAll', (_req, app) => app.sessions.logoutAll('guest')],
  ])('is dropped after %s, though that user has signed in since', async (_, logOut) => {
    const { app, first, second, finish } = await beginSwitch()
    await first.visit((req) => logOut(req, app))
    await first.visit(setUser(7))

    expect((await finish()).setCookie).toBeUndefined()
    expect(await second.read()).not.toHaveProperty('userId')
  })

  test('is dropped after a switch to a third user', async () => {
    const { first, finish } = await beginSwitch()
    await first.visit(setUser(8))
    expect((await finish()).setCookie).toBeUndefined()
  })
})

describe.each(Object.keys(SIGN_INS))('a POST whose write is lost to a sign-in by %s', (way) => {
  const post = { method: 'POST' }
  const sessionsBefore = [
    ['anonymous', withCart],
    ['signed in', (app) => new Browser(app).write({ cart: [1], userId: 1, passport: { user: 1 } })],
  ]
  const logIn = async (req, res) => {
    if (way === 'passport') delete req.session.userId
    await SIGN_INS[way](7)(req, res)
  }

  describe.each(sessionsBefore)('from a session that was %s', (_, open) => {
    test.each([
      ['writes', note],
      ['saves', (req) => note(req).save()],
      ['regenerates and writes', (req) => req.session.regenerate().then(() => note(req))],
    ])('gets 409 if it %s, in flight or later', async (_, handler) => {
      const browser = await open(await start())
      const old = browser.copy()
      const finish = await old.begin(handler, post)
      await browser.visit(logIn)

      const conflict = { status: 409, body: 'Conflict\n', setCookie: undefined }
      expect([await finish(), await old.visit(handler, post)]).toMatchObject([conflict, conflict])
      expect(await browser.read()).not.toHaveProperty('note')
      expect(browser.app.errors).toEqual([])
    })

    test('keeps its answer if it wrote nothing, or if that is an error', async () => {
      const browser = await open(await start({ saveUninitialized: true }))
      const old = browser.copy()
      await browser.visit(logIn)
      const refuse = (req, res) => note(req) && res.sendStatus(422)
      expect([(await old.visit(undefined, post)).status, (await old.visit(refuse, post)).status]).toEqual([200, 422])
    })
  })

  test('is no second click, even one that saves before it signs in', async () => {
    const first = await new Browser(await start()).write({ cart: [1], code: 5 })
    const click = async (req, res) => {
      delete req.session.code
      req.session.tries = 1
      await req.session.save()
      await logIn(req, res)
    }
    const second = first.copy()
    const finish = await second.begin(click, post)
    await first.visit(click, post)
    expect([(await finish()).status, await whoIs(second)]).toEqual([200, signedIn])
  })
})

test('a POST that signs another user in beside a sign-in gets 409, and one after a logout does not', async () => {
  const browser = await withCart(await start())
  const other = await browser.copy().begin(SIGN_INS['setting userId'](8), { method: 'POST' })
  await browser.write({ userId: 7 })
  const late = await browser.begin(note, { method: 'POST' })
  expect((await other()).status).toBe(409)
  await browser.app.sessions.logoutAll(7)
  expect((await late()).status).toBe(200)
})

test.each([
  ['session()', startApp],
  ['RedisStore', startStoreApp],
])('under %s, a POST whose write is lost gets 409 even once the old id is forgotten', async (_, startPlain) => {
  const app = await startPlain(world.redis, { prefix: world.prefix, idleTimeout: '1s' })
  const browser = await withCart(app)
  const old = browser.copy()
  const post = { method: 'POST' }
  const [write, read] = [await old.begin(note, post), await old.begin(() => {}, post)]
  const update = await old.begin((req) => note(req).update(() => {}), post)
  await browser.visit(call('rotate'))
  await until(async () => !(await world.redis.exists(sessionKey(app, old))))

  expect([await write(), await read(), await update()]).toMatchObject([
    { status: 409 },
    { status: 200 },
    { status: 401 },
  ])
})
