// An outbox serves one cache.
const { createCache } = require('express-redis-kit')
const { installOutbox, invalidateFromPostgres } = require('express-redis-kit/postgres')
const support = require('../support')

const { connect, openPool, startPgBouncer, startPostgres, startProxy, startRedis, until, withPgBouncer } = support
const world = support.useRedis()
const IN_USE = { code: 'ERK_OUTBOX_IN_USE', message: expect.stringContaining('prefix') }

let postgres
let pool
let relays
beforeAll(async () => {
  postgres = await startPostgres()
  pool = openPool(postgres.url)
  await pool.query('CREATE TABLE products (id int); CREATE ROLE relay')
  await installOutbox(pool, { products: ['products'] })
  await pool.query('GRANT SELECT, DELETE ON erk_outbox TO relay')
})
beforeEach(() => {
  relays = []
})
afterEach(() => Promise.all(relays.map((relay) => relay.stop())))

async function startRelay(prefix, { redis = world.redis, ...options } = {}) {
  const cache = createCache({ ...world.common(redis), prefix })
  const relay = await invalidateFromPostgres({ pool, cache, onError: (error) => world.errors.push(error), ...options })
  relays.push(relay)
  return { ...relay, read: (value) => cache.getOrLoad(world.prefix, () => value, { tags: ['products'] }) }
}

async function expectOneCacheAtATime(options) {
  const first = await startRelay('a:', options)
  await first.read('old')
  await expect(startRelay('b:', options)).rejects.toMatchObject(IN_USE)
  await pool.query('INSERT INTO products VALUES (1)')
  await until(async () => (await first.read('new')) === 'new')
  await first.stop()
  await startRelay('b:', options)
  expect(world.errors).toEqual([])
}

test('a relay for another prefix is refused until the first has stopped', () =>
  expectOneCacheAtATime({ pool: openPool(postgres.url, { options: '-c role=relay' }) }))

withPgBouncer('also behind a pooler', async () => {
  await expectOneCacheAtATime({ pool: openPool((await startPgBouncer(postgres)).url) })
})

test("the client's keyPrefix and database count, and its address does not", async () => {
  await startRelay('app:a:')
  await startRelay('a:', { redis: await connect((await startProxy(world.server)).url, { keyPrefix: 'app:' }) })
  for (const options of [{ keyPrefix: 'other:' }, { db: 1 }])
    await expect(startRelay('app:a:', { redis: await connect(world.server.url, options) })).rejects.toMatchObject(
      IN_USE,
    )
})

test('a relay for another server with the same prefix is refused', async () => {
  const redis = await connect((await startRedis()).url)
  const first = await startRelay('a:')
  await expect(startRelay('a:', { redis })).rejects.toMatchObject(IN_USE)
  await first.stop()
  await startRelay('a:', { redis })
})

test('one that starts while its own server is down is refused later, and takes no row', async () => {
  const proxy = await startProxy(await startRedis())
  const redis = await connect(proxy.url)
  const first = await startRelay('a:', { listen: false, every: '30s' })
  proxy.cut()
  await startRelay('a:', { redis })
  await pool.query('INSERT INTO products VALUES (1)')
  proxy.restore()
  await until(() => world.codes().includes('ERK_OUTBOX_IN_USE'))
  await first.stop()
  expect((await pool.query('DELETE FROM erk_outbox')).rowCount).toBe(1)
})

test('relays share a server that is new, has lost its keys, or is full', async () => {
  const redis = await connect((await startRedis()).url)
  await Promise.all([startRelay('a:', { redis }), startRelay('a:', { redis })])
  await redis.config('SET', 'maxmemory', 1)
  await redis.flushall()
  await startRelay('a:', { redis })
  expect(world.errors).toEqual([])
})

test('of two that start together, one is refused', async () => {
  const results = await Promise.allSettled([startRelay('a:'), startRelay('b:')])
  expect(results.map(({ status }) => status).sort((a, b) => a.localeCompare(b))).toEqual(['fulfilled', 'rejected'])
})

test('an outbox in another schema has a cache of its own', async () => {
  await pool.query('CREATE SCHEMA other')
  const other = openPool(postgres.url, { options: '-c search_path=other' })
  await installOutbox(other, {})
  await startRelay('a:')
  await expect(startRelay('b:', { pool: other })).resolves.toBeDefined()
})

test.each([
  [30, 'rejected'],
  [90, 'fulfilled'],
])('beside a claim that a pooler has kept for %i seconds, a start is %s', async (age, status) => {
  const kept = await pool.connect()
  const period = `floor((extract(epoch FROM now()) - ${age}) / 30)`
  await kept.query(`SELECT pg_advisory_lock_shared(1, hashtext('erk_outbox'::regclass::oid || ' ' || ${period}))`)
  const [result] = await Promise.allSettled([startRelay('a:')])
  await kept.query('SELECT pg_advisory_unlock_all()')
  kept.release()
  expect(result.status).toBe(status)
})

test('a relay that lost the outbox during an outage says so, and clears its cache when it has it back', async () => {
  const proxy = await startProxy(postgres)
  const first = await startRelay('a:', { pool: openPool(proxy.url) })
  await first.read('old')
  proxy.cut()
  const second = await until(() => startRelay('b:'))
  proxy.restore()
  await until(() => world.codes().includes('ERK_OUTBOX_IN_USE'))
  await pool.query('INSERT INTO products VALUES (1)')
  await until(async () => (await pool.query('SELECT FROM erk_outbox')).rowCount === 0)
  expect(await first.read('new')).toBe('old')
  await second.stop()
  await until(async () => (await first.read('new')) === 'new')
})
