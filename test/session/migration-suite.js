const { randomUUID } = require('node:crypto')
const {
  Browser,
  call,
  codes,
  connect,
  sessionKey,
  signIn,
  startApp,
  startOldApp,
  startProxy,
  startStoreApp,
  until,
  userKey,
} = require('../support')

const HALF_HOUR = 1_800_000

/**
 * What must hold for any store that an app migrates from. `setUp` gives `{ server, redis, store, source, ids, corrupt }`
 * for an empty one: the real express-session store, the kit's source for a phase, the ids in it, and a way to spoil one.
 */
function migrationSuite(setUp) {
  let place
  let old
  let prepare
  let move
  const start = (phase, options, redis = place.redis) =>
    startApp(redis, { prefix: place.prefix, migrateFrom: place.source(phase), ...options })

  beforeEach(async () => {
    place = { ...(await setUp()), prefix: `${randomUUID()}:` }
    old = await startOldApp(place.store, { cookie: { maxAge: HALF_HOUR } })
    prepare = await start('prepare', { cookie: { maxAge: HALF_HOUR } })
    move = await start('move', { cookie: { maxAge: HALF_HOUR } })
  })

  const ourKeys = () => place.redis.keys(`${place.prefix}*`)

  test('prepare shares every session with the old instances, and moves nothing', async () => {
    const veteran = await signIn(old, 1)
    await veteran.write({ theme: 'dark' }, { app: prepare })
    const newcomer = await new Browser(prepare).write({ cart: [1] })
    const anonymous = newcomer.copy()
    await newcomer.write({ userId: 2 })

    expect(await veteran.read()).toEqual({ userId: 1, theme: 'dark' })
    expect(await newcomer.read({ app: old })).toEqual({ cart: [1], userId: 2 })
    expect(await anonymous.read({ app: old })).toEqual({})
    const { body } = await newcomer.visit((req, res) => res.json(req.session.cookie), { app: old })
    expect(body).toMatchObject({ originalMaxAge: HALF_HOUR, httpOnly: true, path: '/', sameSite: 'lax' })
    expect(await ourKeys()).toEqual([])
  })

  test('move takes a session over on its first read, and prepare still finds it', async () => {
    const browser = await signIn(old, 1)
    const [{ handle }] = await move.sessions.list(1)
    const reads = await Promise.all(Array.from({ length: 10 }, (_, n) => browser.read({ app: n % 2 ? move : prepare })))

    expect(reads).toEqual(Array(10).fill({ userId: 1 }))
    expect(await place.ids()).toEqual([])
    expect(await browser.read({ app: prepare })).toEqual({ userId: 1 })
    expect(await move.sessions.list(1)).toMatchObject([{ handle }])
  })

  test('RedisStore takes sessions over too', async () => {
    const app = await startStoreApp(place.redis, { migrateFrom: place.source('move') })
    const browser = (await signIn(old, 1)).copy(app)
    await browser.write({ theme: 'dark' })

    expect(await browser.read()).toEqual({ userId: 1, theme: 'dark' })
    expect(await place.ids()).toEqual([])
  })

  test('a save follows a session that moved after it was loaded', async () => {
    const browser = await signIn(old, 1)
    const finish = await browser.begin((req) => Object.assign(req.session, { a: 1 }), { app: prepare })
    await browser.write({ b: 2 }, { app: move })
    await finish()

    expect(await browser.read({ app: move })).toEqual({ userId: 1, a: 1, b: 2 })
    expect(await place.ids()).toEqual([])
  })

  test('a rolling deploy under traffic signs nobody out and loses no write', async () => {
    const browsers = await Promise.all(Array.from({ length: 8 }, (_, n) => signIn(old, n + 1)))
    const expected = {}
    const write = (browser, field, app) => {
      expected[field] = true
      return browser.write({ [field]: true }, { app })
    }
    // The old instances overwrite parallel writes, so each browser waits for its answers while they serve.
    await Promise.all(
      browsers.map(async (browser) => {
        for (let n = 0; n < 4; n++) await write(browser, `first${n}`, n % 2 ? old : prepare)
      }),
    )
    const writes = browsers.flatMap((browser) =>
      Array.from({ length: 8 }, (_, n) => write(browser, `second${n}`, n % 4 === 3 ? move : prepare)),
    )
    await Promise.all([...writes, place.source('move').moveAll(move.sessions, { batchSize: 3 })])

    for (const [n, browser] of browsers.entries()) {
      expect(await browser.read({ app: move })).toEqual({ userId: n + 1, ...expected })
    }
    expect([await place.ids(), prepare.errors, move.errors]).toEqual([[], [], []])
  })

  test('moveAll keeps the remaining lifetime and a "remember me"', async () => {
    const remembered = new Browser(old)
    await remembered.visit((req) => {
      req.session.userId = 1
      req.session.cookie.maxAge = 10 * HALF_HOUR
    })
    const usual = await signIn(old, 2)
    const app = await start('move', { cookie: { maxAge: HALF_HOUR }, idleTimeout: '1m' })
    await place.source('move').moveAll(app.sessions)
    const minutesLeft = async (browser) => Math.round((await place.redis.pttl(sessionKey(app, browser))) / 60_000)

    expect([await minutesLeft(remembered), await minutesLeft(usual)]).toEqual([300, 30])
    expect(await place.redis.pttl(userKey(app, 1))).toBeGreaterThan(9 * HALF_HOUR)
    await Promise.all([remembered.read({ app }), usual.read({ app })])
    expect([await minutesLeft(remembered), await minutesLeft(usual)]).toEqual([300, 1])
  })

  const logouts = {
    destroy: (app, browser) => browser.copy(app).visit(call('destroy')),
    'removing the user': (app, browser) => browser.copy(app).write({ userId: undefined }),
    logoutAll: (app) => app.sessions.logoutAll(1),
    revoke: async (app) => expect(await app.sessions.revoke(1, (await app.sessions.list(1))[0].handle)).toBe(true),
  }

  describe.each(Object.keys(logouts))('%s', (logout) => {
    test('reaches an unmoved session, which no request in flight revives', async () => {
      const [browser, other] = [await signIn(old, 1), await signIn(old, 2)]
      const finish = await browser.begin((req) => Object.assign(req.session, { late: true }), { app: prepare })
      await logouts[logout](prepare, browser)
      await finish()

      expect(await browser.read()).toEqual({})
      expect(await browser.read({ app: move })).toEqual({})
      expect(await other.read({ app: move })).toEqual({ userId: 2 })
    })

    test('in the middle of a move is final', async () => {
      const proxy = await startProxy(place.server)
      const slow = await start('move', {}, await connect(proxy.url))
      const browser = await signIn(old, 1)
      // The first request that is held must be the move's, and not one with which the kit connects.
      await slow.sessions.list('nobody')
      const held = proxy.hold('requests')
      const moving = place.source('move').moveAll(slow.sessions)
      await until(() => held.length)
      const loggingOut = logouts[logout](prepare, browser)
      await place.someoneWaits()
      proxy.restore()
      await Promise.all([moving, loggingOut])

      expect(await browser.read({ app: move })).toEqual({})
    })
  })

  test('except spares an unmoved session', async () => {
    const [phone, laptop] = [await signIn(old, 1), await signIn(old, 1)]
    await laptop.visit((req) => prepare.sessions.logoutAll(1, { except: req }), { app: prepare })

    expect([await phone.read({ app: move }), await laptop.read({ app: move })]).toEqual([{}, { userId: 1 }])
  })

  test('where both stores have a session Redis wins, and a logout ends both', async () => {
    const browser = await signIn(old, 1)
    const row = await new Promise((resolve) => place.store.get(browser.id, (_error, data) => resolve(data)))
    const leaveRowBehind = () => new Promise((resolve) => place.store.set(browser.id, row, resolve))
    await browser.write({ newer: true }, { app: move })
    await leaveRowBehind()
    await place.source('move').moveAll(move.sessions)
    expect(await browser.read({ app: move })).toEqual({ userId: 1, newer: true })

    await leaveRowBehind()
    await logouts.revoke(move)
    await place.redis.del(sessionKey(move, browser))
    expect(await browser.read({ app: move })).toEqual({})
  })

  test('a move that Redis refuses answers 503 and loses nothing', async () => {
    const browser = await signIn(old, 1)
    const proxy = await startProxy(place.server)
    const cut = await start('move', {}, await connect(proxy.url))
    proxy.cut()
    await expect(place.source('move').moveAll(cut.sessions)).rejects.toMatchObject({ code: 'ERK_REDIS_UNAVAILABLE' })

    expect((await browser.visit(undefined, { app: cut })).status).toBe(503)
    expect(await browser.read()).toEqual({ userId: 1 })
  })

  test('moveAll reports progress and bad rows, and can be stopped and run again', async () => {
    const browsers = await Promise.all(Array.from({ length: 40 }, (_, n) => signIn(old, n + 1)))
    const [spoilt, ...sound] = browsers
    await place.corrupt(spoilt.id)
    const stop = new AbortController()
    const source = place.source('move')
    const onProgress = ({ moved }) => moved && stop.abort()
    const first = await source.moveAll(move.sessions, { batchSize: 5, signal: stop.signal, onProgress })
    expect(first.moved).toBeGreaterThan(0)
    expect(first.moved).toBeLessThan(20)

    const onBadRow = jest.fn()
    expect(await source.moveAll(move.sessions, { onBadRow })).toEqual({
      moved: 39 - first.moved,
      expired: 0,
      failed: 1,
    })
    expect(onBadRow.mock.calls).toMatchObject([[{ code: 'ERK_CORRUPT_SESSION' }, spoilt.id]])
    expect(await place.ids()).toEqual([spoilt.id])
    for (const browser of sound) expect(await browser.read({ app: move })).toHaveProperty('userId')
    expect(await spoilt.read({ app: prepare })).toEqual({})
    expect(codes(prepare)).toEqual(['ERK_CORRUPT_SESSION'])
  })

  test('a stored null is a bad row, and is kept', async () => {
    const { id } = await signIn(old, 1)
    await place.corrupt(id, 'null')
    expect(await place.source('move').moveAll(move.sessions)).toEqual({ moved: 0, expired: 0, failed: 1 })
    expect(await place.ids()).toEqual([id])
  })

  test('moveAll refuses the phase prepare, and what is not a session middleware', async () => {
    await expect(place.source('prepare').moveAll(prepare.sessions)).rejects.toMatchObject({ code: 'ERK_WRONG_PHASE' })
    await expect(place.source('move').moveAll({})).rejects.toThrow('what session() returned')
  })
}

module.exports = { migrationSuite }
