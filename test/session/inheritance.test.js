const { Browser, call, sessionKey, startApp, startStoreApp, useRedis } = require('../support')

const world = useRedis()
const alice = () => ({ userId: 'alice', isAdmin: true, role: 'member', cart: [1], prefs: { theme: 'dark' } })

describe.each([
  ['session()', startApp],
  ['RedisStore', startStoreApp],
])('under %s', (_name, start) => {
  const open = async (data = alice(), options = {}) => new Browser(await start(world.redis, options)).write(data)

  test('a user who replaces another gets only what the request assigned, even with its old value', async () => {
    const browser = await open()
    await browser.visit(({ session }) => Object.assign(session, { role: 'member', userId: 'bob', cart: session.cart }))
    expect(await browser.read()).toEqual({ userId: 'bob', role: 'member', cart: [1] })
  })

  test("filling in a default does not make a field the next user's", async () => {
    const fillDefaults = ({ session }) => {
      session.cart = session.cart || []
      session.prefs = session.prefs ?? {}
    }
    const [switched, signedOut] = [await open(), await (await open()).write({ userId: undefined })]
    await signedOut.visit(fillDefaults)
    for (const browser of [switched, signedOut]) {
      await browser.visit((req) => {
        fillDefaults(req)
        req.session.userId = 'bob'
      })
      expect(await browser.read()).toEqual({ userId: 'bob' })
    }
  })

  test('of what the request changed in place, only the change stays', async () => {
    const browser = await open({ user: { id: 'alice', isAdmin: true }, cart: [1], prefs: { theme: 'dark' } })
    await browser.visit(({ session }) => {
      session.user.id = 'bob'
      session.cart.push(2)
      session.prefs.language = 'fr'
    })
    expect(await browser.read()).toEqual({ user: { id: 'bob' }, cart: [2], prefs: { language: 'fr' } })
  })

  test('an earlier save of the request counts, and a write that the first user made meanwhile does not', async () => {
    const browser = await open()
    const finish = await browser.begin(async (req) => {
      req.session.role = 'member'
      req.session.note = 1
      await call('save')(req)
      req.session.userId = 'bob'
    })
    await browser.write({ secret: 1 })
    await finish()
    expect(await browser.read()).toEqual({ userId: 'bob', role: 'member', note: 1 })
  })

  test('the same user who signs in again keeps everything', async () => {
    const browser = await (await open()).write({ userId: 'alice' })
    await (await browser.write({ userId: undefined })).write({ userId: 'alice' })
    expect(await browser.read()).toEqual(alice())
  })

  test("after a sign-out, the next user gets the visitor's data and not the former user's", async () => {
    const browser = await (await open()).write({ userId: undefined })
    expect(await browser.read()).toEqual({ ...alice(), userId: undefined })
    await (await browser.write({ cart: [2], language: 'fr' })).write({ userId: 'bob' })
    expect(await browser.read()).toEqual({ userId: 'bob', cart: [2], language: 'fr' })
  })

  test('a sign-out stays one though another usual field has an id', async () => {
    const browser = await open({ userId: 1, user: 'Ada', account: { id: 7 } })
    await (await browser.write({ userId: undefined })).write({ a: 1 })
    const { sessions } = browser.app
    expect([await sessions.logoutAll('Ada'), await sessions.logoutAll(7), await sessions.list(1)]).toEqual([0, 0, []])
    expect(await browser.read()).toEqual({ user: 'Ada', account: { id: 7 }, a: 1 })
  })

  test('the fields of which the app makes the id stay, and nothing beside them', async () => {
    const userId = ({ org, member }) => member && `${org.id}:${member}`
    const browser = await open({ org: { id: 'a', role: 'owner' }, member: 1, isAdmin: true }, { userId })
    await browser.write({ member: 2 })
    expect(await browser.read()).toEqual({ org: { id: 'a' }, member: 2 })
    expect(await browser.app.sessions.logoutAll('a:2')).toBe(1)
  })
})

test.each([
  ['is not inherited', () => {}, false],
  ['counts if the request sets it again', (cookie) => Object.assign(cookie, { maxAge: 604_800_000 }), true],
])('"remember me" %s', async (_, remember, isRemembered) => {
  const browser = new Browser(await startApp(world.redis, { idleTimeout: '1h' }))
  await browser.visit(({ session }) => Object.assign(Object.assign(session, alice()).cookie, { maxAge: 604_800_000 }))
  const { setCookie } = await browser.visit(({ session }) => remember(Object.assign(session, { userId: 'bob' }).cookie))
  const timeLeft = await world.redis.pttl(sessionKey(browser.app, browser))
  expect([setCookie.includes('Expires'), timeLeft > 86_400_000]).toEqual([isRemembered, isRemembered])
})

test('the request itself no longer sees the former data once it has saved', async () => {
  const browser = await new Browser(await startApp(world.redis)).write(alice())
  const { body } = await browser.visit((req) => Object.assign(req.session, { userId: 'bob' }).save())
  expect(body).toEqual({ userId: 'bob' })
})

test('a second click after a sign-out inherits nothing either', async () => {
  const first = await (await new Browser(await startApp(world.redis)).write(alice())).write({ userId: undefined })
  const second = first.copy()
  for (const browser of [first, second])
    expect(await (await browser.write({ userId: 'bob' })).read()).toEqual({ userId: 'bob' })
})
