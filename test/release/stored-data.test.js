// Each release stores data through its public API, and this checkout opens it.
const { MemoryStore } = require('express-session')
const main = { ...require('express-redis-kit'), ...require('express-redis-kit/express-session') }
const support = require('../support')

const { ALGORITHMS, Browser, FIRST_RELEASE, RELEASE, connect, gate, loadRelease, serveLimiter, signIn } = support
const { startApp, startCluster, startOldApp, startStoreApp, startTestRedis, times, until } = support

const KINDS = { 'fixed-window': 'rf1', 'sliding-counter': 'rc1', 'sliding-log': 'rl1', 'token-bucket': 'rt1' }

/** To the kit, a Cluster of one node behind a plain client is shards behind one address. */
async function startOneAddress() {
  const { nodes } = await startCluster({ masters: 1 })
  return { nodes, url: nodes[0].url }
}

// The first call of each builds it.
beforeAll(() => [FIRST_RELEASE, RELEASE].map((commit) => loadRelease('.', commit)), 120_000)

describe.each(
  [
    ['2ec2df9', 'one server', FIRST_RELEASE, startTestRedis],
    ['2ec2df9', 'Cluster', FIRST_RELEASE, startCluster],
    ['6ef52a7', 'one server', RELEASE, startTestRedis],
    ['6ef52a7', 'Cluster', RELEASE, startCluster],
    ['6ef52a7', 'shards behind one address', RELEASE, startOneAddress],
    ['6ef52a7', "Cluster with hashTag 'last'", RELEASE, startCluster, { hashTag: 'last' }],
  ].map(([name, place, commit, start, settings]) => [name, place, { commit, start, settings }]),
)('what %s stored on %s', (_name, _place, { commit, start, settings }) => {
  const world = support.useSites(start)
  const since6ef52a7 = commit === RELEASE ? test : Object.assign(() => {}, { each: () => () => {} })
  /** Each has its version's `kit`, and the `options` that every part takes, with a client of its own. */
  let old
  let now
  beforeEach(async () => {
    const open = async (kit) => {
      const redis = await connect(world.server.place ?? world.server.url, {}, kit)
      const options = { ...world.common(redis), ...settings }
      return { kit, redis, options, make: (part, more) => kit[part]({ ...options, ...more }) }
    }
    old = await open({ ...loadRelease('.', commit), ...loadRelease('./express-session', commit) })
    now = await open(main)
  })
  afterEach(() => expect(world.errors).toEqual([]))

  /** Makes sure that a test has the release store the formats that it is about. */
  async function expectStored(...kinds) {
    const clients = world.server.nodes?.map(({ admin }) => admin) ?? [world.redis]
    const keys = (await Promise.all(clients.map((client) => client.keys(`${world.prefix}*`)))).flat()
    expect(keys.map((key) => key.split(':')[1])).toEqual(expect.arrayContaining(kinds))
  }

  describe('sessions', () => {
    const serve = ({ kit, redis, options }, more, start = startApp) => start(redis, { ...options, ...more }, { kit })

    describe.each([
      ['session()', startApp],
      ['RedisStore', startStoreApp],
    ])('of %s', (_, start) => {
      test('keep their cookie, data and device, and can be written to', async () => {
        const data = { cart: ['thé', { a: null }], text: '\u0000"', lookalike: { $: ['Date', 0] } }
        const before = await serve(old, {}, start)
        const browser = await (await signIn(before, 'ann', { headers: { 'User-Agent': 'Phone' } })).write(data)
        const visitor = await new Browser(before).write({ cart: [] })
        const [{ handle, createdAt }] = await before.sessions.list('ann')
        await expectStored('s1', 'u1')

        const app = await serve(now, {}, start)
        const device = { handle, createdAt, userAgent: 'Phone', ip: '127.0.0.1' }
        expect(await app.sessions.list('ann')).toMatchObject([device])
        expect(await browser.read({ app })).toEqual({ userId: 'ann', ...data })
        expect(await visitor.read({ app })).toEqual({ cart: [] })
        await browser.write({ more: 1 }, { app })
        expect(await browser.read({ app })).toEqual({ userId: 'ann', ...data, more: 1 })
      })

      test('stay ended, and can be ended', async () => {
        const before = await serve(old, {}, start)
        const browsers = await times(5, (index) => signIn(before, [1, 2, 2, 3, 4][index]))
        await before.sessions.logoutAll(1)
        const [{ handle }] = await before.sessions.list(3)

        const app = await serve(now, {}, start)
        await app.sessions.logoutAll(2)
        await app.sessions.revoke(3, handle)
        expect(await Promise.all(browsers.map((one) => one.read({ app })))).toEqual([{}, {}, {}, {}, { userId: 4 }])
      })
    })

    test('keep a lifetime of their own', async () => {
      const browser = await signIn(await serve(old, { idleTimeout: '1h' }), 1)
      await browser.visit((req) => Object.assign(req.session.cookie, { maxAge: 604_800_000 }))
      const app = await serve(now, { idleTimeout: '1h' })
      const { body } = await browser.visit((req, res) => res.json(req.session.cookie.originalMaxAge), { app })
      expect(body).toBeCloseTo(604_800_000, -4)
    })

    since6ef52a7('open with a bearer token', async () => {
      const before = await serve(old, { bearer: true })
      const browser = await signIn(before, 1)
      const { body: token } = await browser.visit(async (req, res) => res.json(await before.sessions.token(req)))
      const client = new Browser(await serve(now, { bearer: true }))
      expect(await client.read({ headers: { Authorization: `Bearer ${token}` } })).toEqual({ userId: 1 })
    })

    since6ef52a7('that were logged out during a migration stay in the old store', async () => {
      const store = new MemoryStore()
      const legacy = await startOldApp(store)
      const [ended, other] = [await signIn(legacy, 1), await signIn(legacy, 2)]
      // A store that cannot be listed leaves the logout to the mark alone.
      store.all = undefined
      await (await serve(old, { migrateFrom: old.kit.storeSessions({ store }) })).sessions.logoutAll(1)
      await expectStored('sx1')

      const app = await serve(now, { migrateFrom: main.storeSessions({ store }) })
      expect([await ended.read({ app }), await other.read({ app })]).toEqual([{}, { userId: 2 }])
    })
  })

  describe.each(ALGORITHMS)('counts of a %s', (algorithm) => {
    // No allowance comes back while a test runs.
    const both = (options, part = 'createLimiter') =>
      [old, now].map(({ make }) => make(part, { name: 'api', algorithm, window: '100d', ...options }))
    const passed = async (limiter, keys) =>
      (await times(12, () => limiter.consume(keys))).filter(({ allowed }) => allowed).length
    const user = { name: 'user', limit: 10 }
    const team = { name: 'team', limit: 8 }

    test.each([
      ['one limit', { limit: 10 }, 'ann', 7],
      ['a key that is hashed', { limit: 10 }, `{é} ${'long'.repeat(50)}`, 7],
      ['a list of one', { limits: [user] }, 'ann', 7],
      ['several limits with one key', { limits: [user, team] }, 'ann', 5],
      ['several limits with a key each', { limits: [user, team] }, { user: 'ann', team: 'red' }, 5],
      ['limits without names', { limits: [{ limit: 10 }, { limit: 8 }] }, 'ann', 5],
    ])('go on exactly, until a reset: %s', async (_, options, keys, left) => {
      const [before, limiter] = both(options)
      await before.consume(keys, 3)
      await expectStored(KINDS[algorithm])
      expect(await passed(limiter, keys)).toBe(left)
      await limiter.reset(keys)
      expect(await passed(limiter, keys)).toBe(left + 3)
    })

    test('can be inspected and reset before any request', async () => {
      const [before, limiter] = both({ limits: [user, team] })
      for (const key of ['ann', 'bob']) await before.consume(key, 3)
      expect((await limiter.inspect('ann')).map(({ used }) => used)).toEqual([3, 3])
      await limiter.reset('bob')
      expect(await passed(limiter, 'bob')).toBe(8)
    })

    test.each([
      ['one limit', { limit: 5 }],
      ['several', { limits: [{ ...user, limit: 5 }, team] }],
    ])('keep a block: %s', async (_, options) => {
      const [before, limiter] = both({ ...options, blockFor: '1h' })
      for (const cost of [3, 3]) await before.consume('ann', cost)
      await expectStored('rb1')
      const { allowed, retryAfterMs } = await limiter.consume('ann')
      expect([allowed, Math.ceil(retryAfterMs / 600_000)]).toEqual([false, 6])
    })

    test("go on for a client's address, also in a limiter without a name", async () => {
      const [before, app] = await Promise.all(
        both({ name: undefined, limit: 3, window: '23h' }, 'rateLimit').map((one) => serveLimiter(one)),
      )
      for (const address of ['192.0.2.1', '2001:db8::1']) {
        await before.get('/').set('X-Forwarded-For', address)
        expect((await app.get('/').set('X-Forwarded-For', address)).body.used).toBe(2)
      }
    })

    since6ef52a7('stay with the limit that a list held alone', async () => {
      await both({ limits: [user] })[0].consume('ann', 3)
      await expectStored('ro1')
      const [, limiter] = both({ limits: [team, user] })
      expect((await limiter.inspect('ann')).map(({ used }) => used)).toEqual([0, 3])
    })

    since6ef52a7("are found by a client's recorded plan", async () => {
      const [before, limiter] = both({ limit: () => 7, window: () => '100d', keyGenerator: () => 'ann' }, 'rateLimit')
      await (await serveLimiter(before)).get('/')
      await expectStored('rp1')
      expect(await limiter.inspect('ann')).toMatchObject([{ limit: 7, used: 1, remaining: 6 }])
    })
  })

  describe('counts of the default algorithm', () => {
    const limits = [
      { name: 'user', limit: 10, blockFor: '1h' },
      { name: 'team', limit: 20 },
    ]

    test.each([
      ['without a name', { limit: 10, window: '1h' }, 'ann'],
      ['with a name', { name: 'api', limit: 10, window: '100d' }, 'ann'],
      ['with one key for several limits', { name: 'api', limits, window: '100d' }, 'ann'],
      ['with a key for each limit', { name: 'api', limits, window: '100d' }, { user: 'ann', team: 'red' }],
    ])('go on exactly, and their old keys go: %s', async (_, options, keys) => {
      await old.make('createLimiter', options).consume(keys, 4)
      await expectStored('rc1')
      const limiter = now.make('createLimiter', options)
      expect((await times(12, () => limiter.consume(keys))).filter(({ allowed }) => allowed)).toHaveLength(6)
      await limiter.reset(keys)
      expect((await limiter.consume(keys)).remaining).toBe(9)
    })

    test('go on under the name that the refusal of an unnamed quota gives, with a lower limit too', async () => {
      const options = { limit: 10, window: '30d' }
      await old.make('createLimiter', options).consume('ann', 7)
      const { message } = await (async () => now.make('createLimiter', options))().catch((error) => error)
      const [, name] = /name: '(.+)'/.exec(message)
      expect((await now.make('createLimiter', { ...options, name, limit: 8 }).consume('ann')).remaining).toBe(0)
    })
  })

  since6ef52a7('a monthly quota goes on', async () => {
    const options = { name: 'plan', limit: 10, window: 'calendar-month', timeZone: 'Europe/Paris' }
    await old.make('createLimiter', options).consume('ann', 3)
    expect((await now.make('createLimiter', options).consume('ann')).remaining).toBe(6)
  })

  since6ef52a7('a bucket that is too large for four numbers goes on', async () => {
    const options = { name: 'bytes', algorithm: 'token-bucket', limit: 1, burst: 1e12, window: '100d' }
    await old.make('createLimiter', options).consume('ann', 1e9 + 1)
    expect((await now.make('createLimiter', options).consume('ann')).remaining).toBe(1e12 - 1e9 - 2)
  })

  since6ef52a7('a slot stays taken', async () => {
    const [before, semaphore] = [old, now].map(({ make }) => make('createSemaphore', { name: 'jobs', limit: 1 }))
    const { pass, reached, open } = gate()
    const job = before.run('ann', pass)
    await reached
    await expectStored('rs1')
    await expect(semaphore.run('ann', () => 'ran')).rejects.toMatchObject({ code: 'ERK_NO_SLOT' })
    open()
    await job
    expect(await until(() => semaphore.run('ann', () => 'ran'))).toBe('ran')
  })

  test('a leaderboard and a unique counter go on', async () => {
    const [before, board] = [old, now].map(({ make }) => make('leaderboard', { name: 'views' }))
    await Promise.all([before.add('tea', 3), before.add('milk', 4.5)])
    await old.make('uniqueCounter', { name: 'views' }).add('monday', 'ann', 'bob')
    await expectStored('lb1', 'uc1')

    expect([await board.add('tea', 2), await board.rank('milk')]).toEqual([5, 2])
    const counter = now.make('uniqueCounter', { name: 'views' })
    await counter.add('monday', 'bob', 'eve')
    expect(await counter.count('monday')).toBe(3)
  })

  test('waiting counts are flushed, and a batch on offer keeps its id', async () => {
    const options = { name: 'views', every: '1h' }
    const failing = jest.fn().mockRejectedValue(new Error('The database is down'))
    const before = old.make('writeBehind', { ...options, flush: failing })
    // More than one batch holds, so that some counts are left sealed.
    await times(1001, (key) => before.add(key, 2))
    await expect(before.flush()).rejects.toThrow()
    await before.add('later', 0.5)
    await before.stop().catch(() => {})
    await expectStored('wb1')

    const batches = []
    await now.make('writeBehind', { ...options, flush: (batch) => batches.push(batch) }).stop()
    expect(batches[0]).toMatchObject({ id: failing.mock.calls[0][0].id, counts: failing.mock.calls[0][0].counts })
    const flushed = batches.flatMap(({ counts }) => [...counts])
    expect(flushed).toHaveLength(1002)
    expect(Object.fromEntries(flushed)).toEqual({ ...Array(1001).fill(2), later: 0.5 })
  })

  describe('cache entries may be dropped, but', () => {
    test.each([
      ['JSON', { name: 'thé', list: [1, null] }],
      ['what JSON lacks', { at: new Date(5), big: 7n, bytes: Buffer.from('ab'), map: new Map([[1, new Set([2])]]) }],
      ['text that looks like a mark', { $: ['Date', 0] }],
      ['a negative result', null],
    ])('%s is never misread', async (_, value) => {
      await old.make('createCache').getOrLoad('k', () => value, { tags: ['t'] })
      await expectStored('c1')
      const read = await now.make('createCache').getOrLoad('k', () => 'loaded again', { tags: ['t'] })
      expect([value, 'loaded again']).toContainEqual(read)
    })

    test.each([
      ['invalidate', (cache) => cache.invalidate('k')],
      ['invalidateTags', (cache) => cache.invalidateTags(['t'])],
      ['clear', (cache) => cache.clear()],
    ])("none outlives either version's %s", async (_, invalidate) => {
      const [before, cache] = [old, now].map(({ make }) => make('createCache'))
      for (const invalidator of [before, cache]) {
        await before.getOrLoad('k', () => 'old', { tags: ['t'] })
        await invalidate(invalidator)
        expect(await cache.getOrLoad('k', () => 'new', { tags: ['t'] })).toBe('new')
        await cache.invalidate('k')
      }
    })

    test('a response is never misread, or given to another user', async () => {
      const handler = (req, res) =>
        res
          .status(203)
          .vary('Accept')
          .set('X-List', ['a', 'b'])
          .send(Buffer.from(`\0ÿ ${req.headers.user} ${req.headers.accept}`))
      const answers = []
      for (const { kit } of [old, now]) {
        const site = await world.site(handler, { kit, scope: (req) => req.headers.user })
        for (const user of ['ann', 'bob'])
          for (const accept of ['a', 'b']) {
            const { status, text, distinct } = await site.get('/a?b=1', { user, accept })
            answers.push([status, text, distinct['x-list']])
          }
      }
      expect(answers.slice(4)).toEqual(answers.slice(0, 4))
      expect(answers[7]).toEqual([203, '\0ÿ bob b', ['a', 'b']])
    })
  })
})

describe.each([
  ['2ec2df9', FIRST_RELEASE],
  ['6ef52a7', RELEASE],
])('the outbox of %s', (_, commit) => {
  const { installOutbox, invalidateFromPostgres, removeOutbox } = require('express-redis-kit/postgres')
  const TABLES = { products: ['product:{id}'] }
  const world = support.useCaches()
  let url
  let pool
  beforeAll(async () => {
    url = (await support.startPostgres()).url
    pool = support.openPool(url)
    await pool.query('CREATE ROLE relay; CREATE TABLE products (id int)')
  })

  test.each([
    ['as it is', async () => {}],
    ['after an install', () => installOutbox(pool, TABLES)],
  ])("serves its waiting rows and new ones %s, with the relay's grant", async (_, upgrade) => {
    await loadRelease('./postgres', commit).installOutbox(pool, TABLES)
    await pool.query('GRANT SELECT, DELETE ON erk_outbox TO relay; INSERT INTO products VALUES (1)')
    const cache = await world.open()
    const read = (value) => times(3, (id) => cache.getOrLoad(id, () => value, { tags: [`product:${id}`] }))
    await read('old')

    await upgrade()
    const relay = await invalidateFromPostgres({ pool: support.openPool(url, { options: '-c role=relay' }), cache })
    await pool.query('INSERT INTO products VALUES (2)')
    await until(async () => (await pool.query('SELECT FROM erk_outbox')).rowCount === 0)
    await relay.stop()
    expect(await read('new')).toEqual(['old', 'new', 'new'])

    await removeOutbox(pool)
    expect((await pool.query(`SELECT FROM pg_proc WHERE proname LIKE 'erk_outbox%'`)).rowCount).toBe(0)
  })
})
