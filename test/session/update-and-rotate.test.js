const { Browser, call, connect, sessionKey, signIn, startApp, startStoreApp, useRedis } = require('../support')

const world = useRedis()
const increment = (data) => {
  data.n = (data.n ?? 0) + 1
  return data.n
}

describe.each([
  ['session()', startApp],
  ['RedisStore', startStoreApp],
])('under %s', (_name, startPlain) => {
  const start = async (options) => startPlain(await connect(world.server.url), { prefix: world.prefix, ...options })

  test('parallel updates on several instances each get their own number, beside plain writes', async () => {
    const apps = [await start(), await start(), await start()]
    const browser = await signIn(apps[0], 1)
    const handler = (n) => async (req, res) => {
      req.session[`field${n}`] = true
      res.json([await req.session.update(increment), req.session.n])
    }
    const finishers = await Promise.all(
      Array.from({ length: 30 }, (_, n) => browser.begin(handler(n), { app: apps[n % 3] })),
    )
    const bodies = (await Promise.all(finishers.map((finish) => finish()))).map(({ body }) => body)

    expect(bodies.sort(([one], [other]) => one - other)).toEqual(bodies.map((_, n) => [n + 1, n + 1]))
    const data = await browser.read()
    expect([data.n, Object.keys(data).length]).toEqual([30, 32])
  })

  test('update starts a session, and runs once when nothing is in its way', async () => {
    const browser = new Browser(await start())
    const change = jest.fn(increment)
    for (const n of [1, 2]) expect((await browser.visit((req) => req.session.update(change))).body).toEqual({ n })
    expect([change.mock.calls.length, await browser.read()]).toEqual([2, { n: 2 }])
  })

  test("update passes on the app's error only if it holds for the stored data, and saves nothing then", async () => {
    const browser = await new Browser(await start()).write({ credit: 0 })
    const spend = (req) =>
      req.session.update((data) => {
        if (data.credit-- < 1) throw Object.assign(new Error('No credit'), { status: 402, code: 'MINE' })
      })
    const [first, second] = [await browser.begin(spend), await browser.begin(spend)]
    await browser.write({ credit: 1 })
    expect([await first(), await second()]).toMatchObject([{ status: 200 }, { status: 402, body: { code: 'MINE' } }])
    expect(await browser.read()).toEqual({ credit: 0 })
  })

  test('what update brings in is not written back over a later change', async () => {
    const browser = await new Browser(await start()).write({ cart: [1] })
    await browser.visit(async (req) => {
      await browser.visit(({ session }) => session.cart.push(2))
      await req.session.update(increment)
      await browser.visit((other) => other.session.update(increment))
      req.session.cart.push(3)
    })
    expect(await browser.read()).toEqual({ cart: [1, 2, 3], n: 2 })
  })

  test('an update that changes the user is a sign-in', async () => {
    const browser = await new Browser(await start()).write({ userId: 1, isAdmin: true })
    await browser.visit((req) => req.session.update((data) => void Object.assign(data, { userId: 2 })))
    expect([await browser.read(), await browser.app.sessions.list(1)]).toEqual([{ userId: 2 }, []])
    expect(await browser.app.sessions.logoutAll(2)).toBe(1)
  })

  test.each([
    ['an async function', async () => {}],
    ['no function', {}],
  ])('update refuses %s', async (_, change) => {
    const { body } = await (await signIn(await start(), 1)).visit((req) => req.session.update(change))
    expect(body).toEqual({ code: 'ERK_BAD_OPTION' })
  })

  describe.each([
    ['update', (req) => req.session.update(increment)],
    ['rotate', (req) => req.session.rotate()],
  ])('%s', (_, act) => {
    test.each([
      ['destroy', (browser) => browser.visit(call('destroy'))],
      ['a sign-out', (browser) => browser.write({ userId: undefined })],
      ['logoutAll', ({ app }) => app.sessions.logoutAll(1)],
    ])('rejects after %s, and revives nothing', async (_, logOut) => {
      const browser = await signIn(await start(), 1)
      const finish = await browser.begin(act)
      await logOut(browser)
      expect(await finish()).toMatchObject({ status: 401, body: { code: 'ERK_SESSION_ENDED' }, setCookie: undefined })
      expect([await browser.read(), await browser.app.sessions.list(1)]).toEqual([{}, []])
    })
  })

  test.each([
    ['signed in', { userId: 1 }],
    ['anonymous', {}],
  ])('rotate gives a session that is %s a new id, and the old one opens nothing', async (_, user) => {
    const app = await start({ maxPerUser: 1, indexes: { sid: ({ sid }) => sid } })
    const browser = await new Browser(app).write({ ...user, sid: 'a', cart: [1] })
    const old = browser.copy()
    const { body } = await browser.visit(async (req, res) => {
      req.session.before = true
      await req.session.rotate()
      req.session.after = true
      res.json([req.sessionID, req.session.id])
    })

    expect([body, browser.id === old.id]).toEqual([[browser.id, browser.id], false])
    expect([await browser.read(), await old.read()]).toEqual([
      { ...user, sid: 'a', cart: [1], before: true, after: true },
      {},
    ])
    expect([await app.sessions.logoutBy('sid', 'a'), await browser.read()]).toEqual([1, {}])
  })

  test('rotate keeps the device, its handle, "remember me" and the absolute timeout', async () => {
    const app = await start({ absoluteTimeout: '1h' })
    const browser = await signIn(app, 1, { headers: { 'User-Agent': 'Phone' } })
    await browser.visit((req) => Object.assign(req.session.cookie, { maxAge: 7_200_000 }))
    const [{ lastSeenAt: _, ...device }] = await app.sessions.list(1)
    const timeLeft = await world.redis.pttl(sessionKey(app, browser))
    const { setCookie } = await browser.visit(call('rotate'))

    expect([await app.sessions.list(1), setCookie]).toMatchObject([[device], expect.stringContaining('Expires')])
    expect(await world.redis.pttl(sessionKey(app, browser))).toBeLessThan(timeLeft)
    expect([await app.sessions.revoke(1, device.handle), await browser.read()]).toEqual([true, {}])
  })

  test('the old id, once it is forgotten, does not take the device with it', async () => {
    const [app, other] = [await start(), await start()]
    const browser = await signIn(app, 1)
    const old = browser.copy(other)
    await old.read()
    await browser.visit(call('rotate'))
    await world.redis.del(sessionKey(app, old))
    await old.read()
    await other.sessions.list(1)
    expect(await browser.read({ app: await start() })).toEqual({ userId: 1 })
  })

  test.each(['destroy', 'regenerate'])('%s ends a session that was rotated while its request ran', async (method) => {
    const browser = await signIn(await start(), 1)
    const logOut = await browser.copy().begin(call(method))
    await browser.visit(call('rotate'))
    expect([(await logOut()).status, await browser.read()]).toEqual([200, {}])
  })

  test('a double click on rotate leaves either answer signed in, as one device', async () => {
    const first = await signIn(await start(), 1)
    const second = first.copy(await start())
    const pass = (req) => Object.assign(req.session, { passed: true }).rotate()
    const finish = await second.begin(pass)
    await first.visit(pass)
    await finish()
    expect([await first.read(), await second.read()]).toEqual(Array(2).fill({ userId: 1, passed: true }))
    await first.visit((req) => req.session.update(increment))
    expect((await second.visit((req) => req.session.update(increment))).body.n).toBe(2)
    expect([await first.app.sessions.logoutAll(1), await second.read()]).toEqual([1, {}])
  })

  describe.each([
    ['signed in', { userId: 1 }],
    ['anonymous', { cart: [1] }],
  ])('for a session that is %s', (_, data) => {
    test.each([
      ['no change', {}, {}],
      ['fewer changes', { passed: true }, {}],
      ['another change', { passed: true }, { passed: false }],
    ])('a second rotate with %s gets 409, and neither a copy nor the new id', async (_, change, otherChange) => {
      const first = await new Browser(await start()).write(data)
      const second = first.copy(await start())
      const finish = await second.begin((req) => Object.assign(req.session, otherChange).rotate())
      await first.visit((req) => Object.assign(req.session, change).rotate())

      expect(await finish()).toMatchObject({
        status: 409,
        body: { code: 'ERK_SESSION_REPLACED' },
        setCookie: undefined,
      })
      expect([await first.read(), await second.read()]).toEqual([{ ...data, ...change }, {}])
    })
  })
})

const start = (options) => startApp(world.redis, { prefix: world.prefix, ...options })

test('the response waits for an update that the app does not wait for, which keeps later changes', async () => {
  const browser = await new Browser(await start()).write({ cart: [1] })
  await browser.visit(({ session }) => {
    void session.update(increment)
    void session.update(increment)
    session.cart.push(2)
  })
  expect(await browser.read()).toEqual({ cart: [1, 2], n: 2 })
})

test('after a rotate, a write with the old id gets 409, and a logout with it ends the new one', async () => {
  const browser = await signIn(await start(), 1)
  const post = { method: 'POST' }
  const write = await browser.begin((req) => Object.assign(req.session, { planted: true }), post)
  const update = await browser.begin((req) => req.session.update(increment), post)
  const logOut = await browser.begin(call('destroy'), post)
  await browser.visit(call('rotate'))

  expect([await write(), await update()]).toMatchObject([
    { status: 409 },
    { status: 409, body: { code: 'ERK_SESSION_REPLACED' } },
  ])
  expect(await browser.read()).toEqual({ userId: 1 })
  expect([(await logOut()).status, await browser.read()]).toEqual([200, {}])
})

test.each(['destroy', 'regenerate'])('%s ends a rotated session, though it arrives with the old id', async (method) => {
  const browser = await signIn(await start(), 1)
  const late = browser.copy()
  await browser.visit(call('rotate'))
  expect((await late.visit(call(method), { method: 'POST' })).status).toBe(200)
  expect([await browser.read(), await browser.app.sessions.list(1)]).toEqual([{}, []])
})

test("a logout with a former user's id spares the user who has signed in since", async () => {
  const browser = await signIn(await start(), 1)
  const late = browser.copy()
  await browser.write({ userId: 2 })
  await late.visit(call('destroy'))
  expect(await browser.read()).toEqual({ userId: 2 })
})

test('rotate works with a sign-in, twice, on a new session and for a token', async () => {
  const app = await start({ bearer: true })
  const logIn = async (req, res) => {
    req.session.userId = 1
    await req.session.rotate()
    await req.session.rotate()
    res.json(await app.sessions.token(req))
  }
  const bearing = ({ body }) => ({ headers: { Authorization: `Bearer ${body}` } })
  const browser = await new Browser(app).write({ cart: [1] })
  await browser.visit(logIn)
  const first = await new Browser(app).visit(logIn)
  const second = await new Browser(app).visit(logIn, bearing(first))

  const reads = [browser.read(), new Browser(app).read(bearing(first)), new Browser(app).read(bearing(second))]
  expect(await Promise.all(reads)).toEqual([{ cart: [1], userId: 1 }, {}, { userId: 1 }])
  expect(await app.sessions.list(1)).toHaveLength(2)
})

test('rotate is refused once the client cannot be told', async () => {
  const browser = await signIn(await start(), 1)
  const { body } = await browser.visit((req, res) => {
    res.write('')
    return req.session.rotate().catch(({ code }) => res.end(code))
  })
  expect([body, await browser.read()]).toEqual(['ERK_SESSION_FAILED', { userId: 1 }])
})
