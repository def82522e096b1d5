const { createCache } = require('express-redis-kit')
const kit = require('express-redis-kit/postgres')
const pg = require('pg')
const support = require('../support')

const { loadRelease, openPool, startPgBouncer, startPostgres, startProxy, startTestRedis, until } = support
const { withPgBouncer } = support
const { installOutbox } = kit

const TABLES = { products: ['product:{id}'] }

let firstRelease
let server
let pool
let redis
let cache
let relays
beforeAll(async () => {
  firstRelease = loadRelease('./postgres', support.FIRST_RELEASE)
  server = await startPostgres({ args: ['-c', 'wal_level=logical'] })
  pool = openPool(server.url)
  redis = (await startTestRedis()).redis
  cache = createCache({ redis, timeout: '10s' })
  await pool.query('CREATE ROLE anon; CREATE ROLE relay; CREATE ROLE keeper')
})
beforeEach(async () => {
  relays = []
  await redis.flushall()
  await createProducts(pool)
  await pool.query('INSERT INTO products SELECT generate_series(1, 3), 10')
})
afterEach(() => Promise.all(relays.map((relay) => relay.stop())))

const createProducts = (db) =>
  db.query(`
    DROP SCHEMA public CASCADE; CREATE SCHEMA public; GRANT ALL ON SCHEMA public TO PUBLIC;
    CREATE TABLE products (id int PRIMARY KEY, price int)`)
const as = (role) => openPool(server.url, { options: `-c role=${role}`, max: 2, idleTimeoutMillis: 100 })
const change = (id, db = pool) => db.query('UPDATE products SET price = price + 1 WHERE id = $1', [id])
const waiting = async (db = pool) => (await db.query('SELECT FROM erk_outbox')).rowCount
const read = (id, value) => cache.getOrLoad(`${id}`, () => value, { ttl: '1h', tags: [`product:${id}`] })

async function startRelay(options) {
  relays.push(await kit.invalidateFromPostgres({ pool, cache, every: '1h', ...options }))
}

/** Expects `step` to lead to the invalidation of product 1, and of no other. */
async function expectInvalidation(step = () => change(1)) {
  await cache.clear()
  await Promise.all([read(1, 'old'), read(2, 'old')])
  await step()
  await until(async () => (await read(1, 'new')) === 'new')
  expect(await read(2, 'new')).toBe('old')
}

describe('logical replication of all tables', () => {
  let subscriber
  beforeAll(async () => {
    subscriber = openPool((await startPostgres({ args: ['-c', 'wal_retrieve_retry_interval=50'] })).url)
  })
  beforeEach(() => createProducts(subscriber))
  afterEach(async () => {
    await subscriber.query('DROP SUBSCRIPTION everything')
    await pool.query('DROP PUBLICATION everything')
  })

  async function subscribe() {
    await pool.query('CREATE PUBLICATION everything FOR ALL TABLES')
    await subscriber.query(`CREATE SUBSCRIPTION everything CONNECTION '${server.url}' PUBLICATION everything`)
    await until(
      async () => !(await subscriber.query(`SELECT FROM pg_subscription_rel WHERE srsubstate <> 'r'`)).rowCount,
    )
  }
  const arrives = (id, price) =>
    until(
      async () => (await subscriber.query('SELECT FROM products WHERE (id, price) = ($1, $2)', [id, price])).rowCount,
    )

  test.each(['this version', 'the first release'])(
    'goes on, and invalidates, with %s on the publisher',
    async (version) => {
      await (version === 'the first release' ? firstRelease : kit).installOutbox(pool, TABLES)
      await installOutbox(subscriber, TABLES)
      await change(3)
      await subscribe()
      for (const price of [11, 12, 13]) await change(1).then(() => arrives(1, price))

      // The publisher's relay deletes rows by id, which must not take the subscriber's.
      const before = await waiting(subscriber)
      await pool.query('DELETE FROM erk_outbox; INSERT INTO products VALUES (4, 40)')
      await arrives(4, 40)
      expect(await waiting(subscriber)).toBe(before + 2)

      await startRelay({ pool: subscriber })
      await until(async () => (await waiting(subscriber)) === 0)
      await expectInvalidation()
      await until(async () => (await waiting(subscriber)) === 0)
      await expectInvalidation(() => pool.query(`INSERT INTO erk_outbox (tags) VALUES ('{product:1}')`))
      await pool.query('TRUNCATE erk_outbox')
      await until(async () => (await read(2, 'new')) === 'new')
    },
  )

  test('that the first release has stopped resumes after an install on the subscriber', async () => {
    await Promise.all([pool, subscriber].map((db) => firstRelease.installOutbox(db, TABLES)))
    await pool.query('INSERT INTO erk_outbox OVERRIDING SYSTEM VALUE SELECT generate_series(5, 9), $1', [['waits']])
    await subscribe()
    await change(1)
    await until(async () => (await subscriber.query('SELECT FROM pg_stat_subscription WHERE pid IS NULL')).rowCount)
    await installOutbox(subscriber, TABLES)
    await change(1)
    await arrives(1, 12)
    expect((await subscriber.query(`SELECT FROM erk_outbox WHERE tags = '{waits}'`)).rowCount).toBe(5)
  })
})

describe.each(['anon', 'PUBLIC'])('default privileges for %s', (grantee) => {
  beforeEach(() =>
    pool.query(`
      ALTER TABLE products OWNER TO keeper; GRANT ALL ON products TO anon;
      ${['TABLES', 'SEQUENCES', 'FUNCTIONS']
        .map(
          (kind) =>
            `ALTER DEFAULT PRIVILEGES FOR ROLE keeper IN SCHEMA public GRANT ALL ON ${kind} TO ${grantee}, relay`,
        )
        .join(';')}`),
  )

  test.each(['a new outbox', "the first release's outbox"])(
    'give no way into %s, and writes invalidate',
    async (which) => {
      if (which !== 'a new outbox') await firstRelease.installOutbox(as('keeper'), TABLES)
      await installOutbox(as('keeper'), TABLES)
      const anon = as('anon')
      const { rows } = await pool.query(`SELECT proname FROM pg_proc WHERE proname LIKE 'erk_outbox%'`)
      expect(rows).toHaveLength(2)
      for (const sql of [
        'SELECT FROM erk_outbox',
        'INSERT INTO erk_outbox (tags) VALUES (NULL)',
        'UPDATE erk_outbox SET tags = NULL',
        'DELETE FROM erk_outbox',
        'TRUNCATE erk_outbox',
        `SELECT setval('erk_outbox_id_seq', 1)`,
        ...rows.map(
          ({ proname }) =>
            `CREATE TEMP TABLE own (id int); CREATE TRIGGER own BEFORE TRUNCATE ON own EXECUTE FUNCTION ${proname}()`,
        ),
      ]) {
        await expect(anon.query(sql)).rejects.toMatchObject({ code: '42501' })
      }
      await startRelay({ pool: as('keeper') })
      await expectInvalidation(() => change(1, anon))
    },
  )

  test("leave a relay's role to be granted by name, and later installs keep that grant", async () => {
    await installOutbox(as('keeper'), TABLES)
    await pool.query('GRANT SELECT ON erk_outbox TO relay')
    await expect(startRelay({ pool: as('relay') })).rejects.toThrow('GRANT SELECT, DELETE ON erk_outbox')
    await pool.query('GRANT DELETE ON erk_outbox TO relay')
    await installOutbox(as('keeper'), TABLES)
    await startRelay({ pool: as('relay') })
    await expectInvalidation()
  })
})

describe('row security', () => {
  const refusal = { code: 'ERK_OUTBOX_UNAVAILABLE', message: expect.stringContaining('row-level security') }
  const secure = (...policies) =>
    pool.query(`ALTER TABLE erk_outbox ENABLE ROW LEVEL SECURITY;
      ${policies.map((policy, index) => `CREATE POLICY p${index} ON erk_outbox ${policy};`).join('')}`)
  beforeEach(async () => {
    await installOutbox(pool, TABLES)
    await pool.query('GRANT SELECT, DELETE ON erk_outbox TO relay')
  })

  test.each([
    [[]],
    [['TO anon USING (true)']],
    [['FOR SELECT USING (true)']],
    [['FOR DELETE USING (true)']],
    [['USING (id > 5)']],
    [['WITH CHECK (true)']],
    [['USING (true)', 'AS RESTRICTIVE USING (false)']],
  ])('with the policies %j is refused by name', async (policies) => {
    await secure(...policies)
    await expect(startRelay({ pool: as('relay') })).rejects.toMatchObject(refusal)
  })

  test.each([
    ['postgres', []],
    ['relay', ['TO relay USING (true)', 'USING (false)']],
    ['relay', ['FOR SELECT USING (true)', 'FOR DELETE USING (true)']],
  ])('lets %s work with the policies %j', async (role, policies) => {
    await secure(...policies)
    await startRelay({ pool: as(role) })
    await expectInvalidation()
  })

  test('that is turned on later is reported, and the rows wait for a policy', async () => {
    const onError = jest.fn()
    await startRelay({ pool: as('relay'), onError })
    await secure()
    await expectInvalidation(async () => {
      await change(1)
      expect(await until(() => onError.mock.calls[0]?.[0])).toMatchObject(refusal)
      await pool.query('CREATE POLICY relay ON erk_outbox TO relay USING (true)')
    })
  })
})

describe("the relay ignores the app's type parsers", () => {
  beforeEach(() => installOutbox(pool, TABLES))

  test.each([
    ['that leave text', { types: { getTypeParser: () => (text) => text } }],
    ['that wrap every value', { types: { getTypeParser: () => (text) => ({ text }) } }],
    ['that give null', { types: { getTypeParser: () => () => null } }],
    ['for binary results', { binary: true }],
  ])('%s', async (_, options) => {
    await startRelay({ pool: openPool(server.url, options) })
    await expectInvalidation()
  })

  test('that are set for the process', async () => {
    const originals = [25, 1009].map((type) => [type, pg.types.getTypeParser(type)])
    try {
      for (const [type] of originals) pg.types.setTypeParser(type, (text) => ({ text }))
      await startRelay()
      await expectInvalidation()
    } finally {
      for (const [type, parser] of originals) pg.types.setTypeParser(type, parser)
    }
  })
})

describe('a pooler', () => {
  withPgBouncer.each([[{ listen: false, every: 20 }], [{ listen: ' False ', every: 20 }], [{}]])(
    'in transaction mode is left with no LISTEN by a relay with %j',
    async (options) => {
      const pooled = openPool((await startPgBouncer(server, { poolSize: 1 })).url)
      await installOutbox(pooled, TABLES)
      await startRelay({ pool: pooled, ...options })
      await expectInvalidation(() => change(1, pooled))
      await expectInvalidation(() => change(1, pooled))
      expect((await pooled.query('SELECT pg_listening_channels()')).rows).toEqual([])
    },
  )

  withPgBouncer('in session mode passes NOTIFY on to a relay with listen: true', async () => {
    await installOutbox(pool, TABLES)
    await startRelay({ pool: openPool((await startPgBouncer(server, { mode: 'session' })).url), listen: true })
    await expectInvalidation()
    await expectInvalidation()
  })

  test('need not be there for a relay to only poll, over a slow link too', async () => {
    const proxy = Object.assign(await startProxy(server), { latency: 20 })
    await installOutbox(pool, TABLES)
    await startRelay({ pool: openPool(proxy.url), listen: false, every: 20 })
    await expectInvalidation()
    expect(proxy.sent.join('')).toContain('erk_outbox')
    expect(proxy.sent.join('')).not.toContain('LISTEN')
  })
})

describe("the first release's outbox", () => {
  beforeEach(() => firstRelease.installOutbox(pool, TABLES))

  test('is upgraded in place, with its waiting rows and its grants', async () => {
    await pool.query('GRANT ALL ON erk_outbox TO relay')
    await expectInvalidation(async () => {
      await change(1)
      const { rows } = await pool.query('TABLE erk_outbox')
      await installOutbox(pool, {})
      expect((await pool.query('TABLE erk_outbox')).rows).toEqual(rows)
      await startRelay({ pool: as('relay') })
    })
    await expectInvalidation()
  })
})
