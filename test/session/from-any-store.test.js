const fs = require('node:fs')
const os = require('node:os')
const path = require('node:path')
const { promisify } = require('node:util')
const { storeSessions } = require('express-redis-kit')
const expressSession = require('express-session')
const {
  atEnd,
  Browser,
  call,
  codes,
  gate,
  sessionKey,
  signIn,
  startApp,
  startOldApp,
  startStoreApp,
  useRedis,
} = require('../support')

const FileStore = require('session-file-store')(expressSession)
const MemoryStore = require('memorystore')(expressSession)

const world = useRedis()

function openFileStore() {
  const folder = fs.mkdtempSync(path.join(os.tmpdir(), 'sessions-'))
  atEnd(() => fs.rmSync(folder, { recursive: true }))
  return new FileStore({ path: folder, retries: 0, reapInterval: -1 })
}

let store
let old
const start = (options, redis = world.redis, timeout = '10s') =>
  startApp(redis, { prefix: world.prefix, migrateFrom: storeSessions({ store, timeout }), ...options })
const count = () => promisify(store.length).call(store)
async function use(openStore) {
  store = openStore()
  old = await startOldApp(store, { cookie: { maxAge: 1_800_000 } })
}

/** Lets the store answer `skipped` reads, and holds the answer to the next one at a gate. */
function holdRead(skipped) {
  const { pass, ...held } = gate()
  const get = store.get.bind(store)
  let reads = 0
  store.get = (id, done) =>
    get(id, (...reply) => (reads++ === skipped ? pass().then(() => done(...reply)) : done(...reply)))
  return held
}

describe.each([
  ['session-file-store, which cannot list', openFileStore],
  ['memorystore', () => new MemoryStore()],
])('%s', (_, openStore) => {
  beforeEach(() => use(openStore))

  test('a session moves on its first read, once, and parallel writes are kept', async () => {
    const apps = [
      await start(),
      await startStoreApp(world.redis, { prefix: world.prefix, migrateFrom: storeSessions({ store }) }),
    ]
    const browser = await signIn(old, 1)
    await Promise.all([0, 1, 2, 3].map((n) => browser.write({ [n]: true }, { app: apps[n % 2] })))

    expect(await browser.read({ app: apps[0] })).toMatchObject({ userId: 1, 0: true, 1: true, 2: true, 3: true })
    expect([await count(), await world.keys('sm1'), apps[0].errors]).toEqual([0, [], []])
    expect(await apps[0].sessions.list(1)).toHaveLength(1)
  })

  test('logoutAll ends unmoved sessions of that user only, spares one, and allows a new sign-in', async () => {
    const [app, other] = [await start(), await start()]
    const [phone, laptop, bystander] = [await signIn(old, 1), await signIn(old, 1), await signIn(old, 2)]
    await laptop.visit((req) => app.sessions.logoutAll(1, { except: req }), { app })
    const again = await signIn(app, 1)

    const reads = [phone, laptop, bystander, again].map(async (browser) => (await browser.read({ app: other })).userId)
    expect(await Promise.all(reads)).toEqual([undefined, 1, 2, 1])
    expect([await count(), (await app.sessions.list(1)).length]).toEqual([0, 2])
    expect(await world.redis.pttl(`${world.prefix}sx1:{1}`)).toBeGreaterThan(0)
  })

  describe.each([
    ['logoutAll', (app) => app.sessions.logoutAll(1)],
    [
      'destroy',
      (app, { id }) => new Browser(app).visit((req) => promisify(req.sessionStore.destroy).call(req.sessionStore, id)),
    ],
  ])('%s in the middle of a move is final', (_, logOut) => {
    test.each(['while the lock holds', 'after the lock was lost'])('%s', async (when) => {
      const [app, other] = [await start(), await start()]
      const browser = await signIn(old, 1)
      const { reached, open } = holdRead(1)
      const moving = browser.read({ app })
      await reached
      if (when === 'after the lock was lost') await world.redis.del(sessionKey(app, browser))
      await logOut(other, browser)
      open()
      await moving

      expect([await browser.read({ app }), await app.sessions.list(1)]).toEqual([{}, []])
    })
  })

  test.each([
    ['passes an error', (_id, done) => done(new Error('down'))],
    ['rejects without a reason', () => Promise.reject()],
  ])('an original is never moved again if the store %s when it should delete it', async (_, destroy) => {
    const app = await start()
    const browser = (await signIn(old, 1)).copy(app)
    jest.spyOn(store, 'destroy').mockImplementationOnce(destroy)
    expect(await browser.visit()).toMatchObject({ status: 503, body: { code: 'ERK_SESSION_STORE' } })
    expect(await browser.read()).toMatchObject({ userId: 1 })
    await world.redis.del(sessionKey(app, browser))
    expect(await browser.read()).toEqual({})
  })

  test('logouts work when Redis is out of memory', async () => {
    const app = await start()
    const [unmoved, moved] = [await signIn(old, 1), await signIn(app, 2)]
    await world.redis.config('SET', 'maxmemory', 1)
    const logouts = Promise.all([app.sessions.logoutAll(1), moved.visit(call('destroy'))])
    await logouts.finally(() => world.redis.config('SET', 'maxmemory', 0))
    expect([await unmoved.read({ app }), await moved.read()]).toEqual([{}, {}])
  })
})

test('a store that can list serves list, revoke and moveAll', async () => {
  await use(() => new MemoryStore())
  const app = await start()
  const [revoked, kept] = [await signIn(old, 1), await signIn(old, 2)]
  expect(await app.sessions.revoke(1, (await app.sessions.list(1))[0].handle)).toBe(true)

  expect(await storeSessions({ store }).moveAll(app.sessions)).toEqual({ moved: 1, expired: 0, failed: 0 })
  expect(await world.redis.pttl(sessionKey(app, kept))).toBeLessThanOrEqual(1_800_000)
  expect([await revoked.read({ app }), await kept.read({ app })]).toEqual([{}, { userId: 2 }])
})

test.each([
  ['has no all()', openFileStore],
  ['lists no ids', () => Object.assign(new MemoryStore(), { all: (done) => done(null, [{ userId: 1 }]) })],
])('moveAll refuses a store that %s', async (_, openStore) => {
  await use(openStore)
  await expect(storeSessions({ store }).moveAll((await start()).sessions)).rejects.toMatchObject({
    code: 'ERK_CANNOT_LIST',
  })
})

test('a corrupt session is reported and signs out, and a silent store gives 503', async () => {
  await use(() => new MemoryStore())
  const app = await start({}, world.redis, '1s')
  const browser = (await signIn(old, 1)).copy(app)
  store.store.set(browser.id, '{"userId":')
  expect([await browser.read(), codes(app)]).toEqual([{}, ['ERK_CORRUPT_SESSION']])

  holdRead(0)
  expect(await browser.visit()).toMatchObject({ status: 503, body: { code: 'ERK_SESSION_STORE' } })
})

test('bad options are refused by name, and /session exports it too', () => {
  expect(() => storeSessions({ store: MemoryStore })).toThrow('option store')
  expect(() => storeSessions({ store: new MemoryStore(), phase: 'prepare' })).toThrow('option phase')
  expect(require('express-redis-kit/session').storeSessions).toBe(storeSessions)
})

test('logoutBy keeps the sessions of a store that cannot list from moving', async () => {
  await use(openFileStore)
  const app = await start({ indexes: { tenant: ({ tenant }) => tenant } })
  const [ended, kept] = await Promise.all(['a', 'b'].map((tenant) => new Browser(old).write({ userId: 1, tenant })))
  await app.sessions.logoutBy('tenant', 'a')
  expect([await ended.read({ app }), (await kept.read({ app })).tenant]).toEqual([{}, 'b'])
})

// prisma-session-store calls back with nothing when it cannot reach its database.
test.each(['all', 'get', 'destroy'])('moveAll rejects if %s answers a failure with nothing', async (method) => {
  await use(() => new MemoryStore())
  const app = await start()
  const browser = await signIn(old, 1)
  const silent = jest.spyOn(store, method).mockImplementation((...args) => args.at(-1)())
  await expect(storeSessions({ store }).moveAll(app.sessions)).rejects.toMatchObject({ code: 'ERK_SESSION_STORE' })
  silent.mockRestore()

  await storeSessions({ store }).moveAll(app.sessions)
  expect([await count(), await browser.read({ app })]).toMatchObject([0, { userId: 1 }])
})

test.each([
  ['connect-mongo', class MongoStore extends MemoryStore {}, 0],
  ['connect-session-knex', class ConnectSessionKnexStore extends MemoryStore {}, 0],
  ['a store that the kit does not know', class Unknown extends MemoryStore {}, 1],
])('%s is not read whole again and again to learn that it gives no ids', async (_, Store, reads) => {
  await use(() => Object.assign(new Store(), { all: jest.fn((done) => done(null, [{ userId: 1 }])) }))
  const migrateFrom = storeSessions({ store })
  const app = await start({ migrateFrom })
  const browser = await signIn(old, 1)
  await app.sessions.logoutAll(1)
  await app.sessions.list(1)
  await expect(migrateFrom.moveAll(app.sessions)).rejects.toMatchObject({ code: 'ERK_CANNOT_LIST' })
  expect([store.all.mock.calls.length, await browser.read({ app })]).toEqual([reads, {}])
})

// connect-session-knex gives one day to a session whose cookie has no maxAge.
test('sessionStore.set moves a session and keeps its lifetime, and never writes to the old store', async () => {
  store = new MemoryStore()
  const month = 30 * 86_400_000
  const browser = await signIn(await startOldApp(store, { cookie: { maxAge: month } }), 1)
  const set = jest.spyOn(store, 'set')
  const app = await start()
  await new Browser(app).visit(({ sessionStore }) =>
    promisify(sessionStore.set).call(sessionStore, browser.id, { userId: 1, a: 1 }),
  )

  expect(await world.redis.pttl(sessionKey(app, browser))).toBeGreaterThan(0.99 * month)
  expect([set.mock.calls, await browser.read({ app })]).toEqual([[], { userId: 1, a: 1 }])
})
