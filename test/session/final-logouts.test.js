const diagnostics = require('node:diagnostics_channel')
const {
  Browser,
  call,
  connect,
  sessionKey,
  signIn,
  startApp,
  startProxy,
  startRedis,
  startStoreApp,
  until,
  userKey,
} = require('../support')

let server
let redis
beforeAll(async () => {
  server = await startRedis()
  redis = await connect(server.url)
})

const logouts = {
  destroy: (_app, browser) => browser.copy().visit(call('destroy')),
  regenerate: (_app, browser) => browser.copy().visit(call('regenerate')),
  'removing the user': (_app, browser) => browser.copy().visit((req) => delete req.session.user),
  logoutAll: (app) => app.sessions.logoutAll(42),
  revoke: async (app) => app.sessions.revoke(42, (await app.sessions.list(42))[0].handle),
  'losing the session key': (app, browser) => redis.del(sessionKey(app, browser)),
  'losing the user key, and logoutAll': (app) => redis.del(userKey(app, 42)).then(() => app.sessions.logoutAll(42)),
  logoutBy: (app) => app.sessions.logoutBy('member', 42),
}

const lateActs = {
  'a write': (req) => Object.assign(req.session, { late: true }),
  'a write inside the user': (req) => Object.assign(req.session.user, { late: true }),
  'an explicit save': (req) => {
    req.session.late = true
    return call('save')(req)
  },
  'a change of user': (req) => Object.assign(req.session, { user: { id: 7 }, late: true }),
  'a sign-out that keeps other data': (req) => Object.assign(req.session, { user: undefined, late: true }),
  'logoutAll that spares it': (req, app) => app.sessions.logoutAll(42, { except: req }),
}

describe.each([
  ['session()', startApp],
  ['RedisStore', startStoreApp],
])('%s', (_name, startPlain) => {
  const start = (redis) => startPlain(redis, { indexes: { member: (data) => data.user?.id } })

  describe.each(Object.keys(logouts))('after %s', (logout) => {
    test.each(Object.keys(lateActs))('%s by a request in flight revives nothing', async (act) => {
      const app = await start(redis)
      const browser = await new Browser(app).write({ user: { id: 42 } })
      const before = browser.copy()
      const finish = await browser.begin((req) => lateActs[act](req, app))
      await logouts[logout](app, browser)

      expect((await finish()).status).toBe(200)
      expect(await browser.read()).toEqual({})
      expect(await before.read()).toEqual({})
      expect(await app.sessions.list(7)).toEqual([])
    })
  })

  test('an anonymous session that was destroyed is not revived by a write or a sign-in', async () => {
    const app = await start(redis)
    const browser = await new Browser(app).write({ cart: [1] })
    const write = await browser.begin((req) => req.session.cart.push(2))
    const enter = await browser.begin((req) => Object.assign(req.session, { userId: 42 }))
    await browser.visit(call('destroy'))
    await write()
    await enter()

    expect(await browser.read()).toEqual({})
    expect(await redis.keys(`${app.prefix}[su]1:*`)).toEqual([])
  })

  test('logoutAll ends the sessions of one user, who can sign in again without reviving them', async () => {
    const app = await start(redis)
    const [phone, laptop, other] = await Promise.all([signIn(app, 42), signIn(app, '42'), signIn(app, 7)])
    await app.sessions.logoutAll(42)
    const again = await signIn(app, 42)

    expect([await phone.read(), await laptop.read()]).toEqual([{}, {}])
    expect([await other.read(), await again.read()]).toEqual([{ userId: 7 }, { userId: 42 }])
  })

  test('except spares one session, which goes on working and expiring', async () => {
    const app = await start(redis)
    const [phone, laptop] = await Promise.all([signIn(app, 42), signIn(app, 42)])
    await laptop.visit(async (req) => {
      await app.sessions.logoutAll(42, { except: req })
      req.session.changedPassword = true
    })

    expect(await phone.read()).toEqual({})
    expect(await redis.pttl(userKey(app, 42))).toBeGreaterThan(0)
    expect(await laptop.read()).toEqual({ userId: 42, changedPassword: true })
    expect(await app.sessions.list(42)).toHaveLength(1)
  })

  test('of two sessions that log each other out, the later one does not come back', async () => {
    const app = await start(redis)
    const [owner, thief] = await Promise.all([signIn(app, 42), signIn(app, 42)])
    const others = (req) => app.sessions.logoutAll(42, { except: req })
    const finish = await thief.begin(others)
    await owner.visit(others)
    await finish()

    expect(await thief.read()).toEqual({})
  })

  test.each(['destroy', 'logoutAll', 'revoke'])('losing any one key after %s revives nothing', async (logout) => {
    for (const lost of ['old session', 'new session', 'user']) {
      const app = await start(redis)
      const old = await signIn(app, 42)
      await logouts[logout](app, old)
      const fresh = await signIn(app, 42)
      await redis.del(lost === 'user' ? userKey(app, 42) : sessionKey(app, lost === 'old session' ? old : fresh))
      await signIn(app, 42)

      expect(await old.read()).toEqual({})
    }
  })

  test.each(['destroy', 'regenerate', 'removing the user', 'logoutAll', 'logoutBy', 'revoke'])(
    '%s works when Redis is out of memory',
    async (logout) => {
      const app = await start(redis)
      const browser = await new Browser(app).write({ user: { id: 42 } })
      await redis.config('SET', 'maxmemory', 1)
      try {
        await expect(redis.set('full', 1)).rejects.toThrow('OOM')
        expect(await browser.read()).toEqual({ user: { id: 42 } })
        const result = await logouts[logout](app, browser)
        expect(result?.status ?? 200).toBe(200)
        expect(await browser.read()).toEqual({})
      } finally {
        await redis.config('SET', 'maxmemory', 0)
      }
    },
  )
})

test('except spares its session when Redis is out of memory', async () => {
  const app = await startApp(redis)
  const [phone, laptop] = await Promise.all([signIn(app, 42), signIn(app, 42)])
  await redis.config('SET', 'maxmemory', 1)
  await laptop.visit((req) => app.sessions.logoutAll(42, { except: req }))
  await redis.config('SET', 'maxmemory', 0)

  expect([await phone.read(), await laptop.read()]).toEqual([{}, { userId: 42 }])
})

describe('a logout between the steps of a move to a new id', () => {
  /** Lets `steps` round trips of a change from user 42 to user 7 through, then runs `logout`, then the rest. */
  async function interrupt(steps, logout) {
    const proxy = await startProxy(server)
    const direct = await startApp(redis)
    const slow = await startApp(await connect(proxy.url), { prefix: direct.prefix })
    await (await signIn(slow, 1)).write({ userId: 2 })
    const browser = await new Browser(direct).write({ userId: 42, cart: [1] })
    const before = browser.copy()
    const loggingOut = await before.copy().begin((req) => logout(req, direct))
    const finish = await browser.begin((req) => Object.assign(req.session, { userId: 7 }), { app: slow })
    const held = proxy.hold('requests')
    const response = finish()
    for (let step = 0; step < steps; step++) {
      await until(() => held.length)
      held.shift()()
    }
    await until(() => held.length)
    await loggingOut()
    proxy.restore()
    await response
    return { before: await before.read(), after: await browser.read(), listed: await direct.sessions.list(7) }
  }

  const nothing = { before: {}, after: {}, listed: [] }
  test.each([0, 1, 2])('destroy after %i steps leaves nothing', async (steps) => {
    expect(await interrupt(steps, (req) => req.session.destroy())).toEqual(nothing)
  })

  test('logoutAll of the old user before the first step leaves nothing', async () => {
    expect(await interrupt(0, (_req, app) => app.sessions.logoutAll(42))).toEqual(nothing)
  })

  test('logoutAll of the new user before the last step leaves nothing', async () => {
    expect(await interrupt(2, (_req, app) => app.sessions.logoutAll(7))).toEqual(nothing)
  })
})

test('logoutAll counts the live sessions that it ends, however many there are', async () => {
  const app = await startApp(redis)
  const browser = await signIn(app, 1)
  await signIn(app, 1)
  const [device] = await redis.hvals(userKey(app, 1))
  await redis.eval("for i = 1, 5000 do redis.call('HSET', KEYS[1], i, ARGV[1]) end", 1, userKey(app, 1), device)
  await redis.hset(userKey(app, 1), 'expired', '1,1,1,\n')
  const { body } = await browser.visit(async (req, res) => res.json(await app.sessions.logoutAll(1, { except: req })))

  expect([body, await app.sessions.logoutAll(1), await app.sessions.logoutAll(1)]).toEqual([5001, 1, 0])
  expect(await redis.exists(userKey(app, 1))).toBe(0)
})

test('logouts are published, without the session id', async () => {
  const app = await startApp(redis, { maxPerUser: 1, indexes: { sid: ({ sid }) => sid } })
  const messages = []
  const listener = (message) => messages.push(message)
  diagnostics.subscribe('express-redis-kit:session:revoked', listener)
  await signIn(app, 42)
  await (await signIn(app, 42)).visit(call('destroy'))
  await (await signIn(app, 42)).write({ userId: null })
  await logouts.revoke(app, await signIn(app, 42))
  await app.sessions.logoutAll(42)
  await app.sessions.logoutBy('sid', 'a')
  diagnostics.unsubscribe('express-redis-kit:session:revoked', listener)

  const reasons = ['maxPerUser', 'destroy', 'sign-out', 'revoke', 'logoutAll']
  expect(messages).toEqual([...reasons.map((reason) => ({ reason, user: '42' })), { reason: 'logoutBy' }])
})
