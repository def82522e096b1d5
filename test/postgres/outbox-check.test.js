const { installOutbox } = require('express-redis-kit/postgres')
const { checkOutbox } = require('../../dist/cli/doctor/outbox-checks')
const {
  FIRST_RELEASE,
  loadRelease,
  openPool,
  startPgBouncer,
  startPostgres,
  startProxy,
  withPgBouncer,
} = require('../support')

const TABLES = { products: ['product:{id}'] }

let server
let pool
beforeAll(async () => {
  server = await startPostgres()
  pool = openPool(server.url)
  await pool.query('CREATE ROLE anon')
})
beforeEach(() =>
  pool.query(`
    DROP SCHEMA public CASCADE; CREATE SCHEMA public; GRANT USAGE ON SCHEMA public TO anon;
    CREATE TABLE products (id int)`),
)

/** The status of each check that does not pass. */
async function problems(through = pool) {
  const checks = (await checkOutbox(through)).filter(({ status }) => status !== 'pass')
  for (const { status, fix } of checks) expect(typeof fix).toBe(status === 'unknown' ? 'undefined' : 'string')
  return Object.fromEntries(checks.map(({ name, status }) => [name, status]))
}

test('no outbox is no failure', async () => {
  expect(await checkOutbox(pool)).toMatchObject([{ status: 'pass', detail: expect.stringContaining('not installed') }])
})

test('a sound outbox passes, on one read-only connection with type parsers of its own', async () => {
  await installOutbox(pool, TABLES)
  const types = { getTypeParser: () => () => 'parsed' }
  const own = openPool(server.url, { max: 1, types, options: '-c default_transaction_read_only=on' })
  expect((await checkOutbox(own)).map(({ status }) => status)).toEqual(Array(6).fill('pass'))
  expect(own.totalCount).toBe(0)
})

test.each([
  ['ALTER TABLE products DISABLE TRIGGER erk_outbox', { 'outbox triggers': 'fail' }],
  ['DROP TRIGGER erk_outbox_truncate ON products', { 'outbox triggers': 'fail' }],
  ['ALTER TABLE products ENABLE TRIGGER ALL', { 'outbox triggers': 'warn' }],
  ['ALTER TABLE erk_outbox DISABLE TRIGGER ALL', { outbox: 'warn' }],
  ['GRANT ALL ON ALL FUNCTIONS IN SCHEMA public TO anon', { 'outbox privileges': 'fail' }],
])('%s is found, and another install repairs it', async (sql, expected) => {
  await installOutbox(pool, TABLES)
  await pool.query(sql)
  expect(await problems()).toEqual(expected)
  await installOutbox(pool, TABLES)
  expect(await problems()).toEqual({})
})

test('a disabled trigger on one partition is found, and another install repairs it', async () => {
  await pool.query(
    'CREATE TABLE orders (id int) PARTITION BY RANGE (id); CREATE TABLE rest PARTITION OF orders DEFAULT',
  )
  await installOutbox(pool, { orders: ['orders'] })
  await pool.query('ALTER TABLE rest DISABLE TRIGGER erk_outbox')
  expect(await problems()).toEqual({ 'outbox triggers': 'fail' })
  await installOutbox(pool, { orders: ['orders'] })
  expect(await problems()).toEqual({})
})

test.each([
  ['INSERT INTO products SELECT generate_series(1, 10000)', { 'outbox backlog': 'warn' }],
  ['GRANT INSERT ON erk_outbox TO anon', { 'outbox privileges': 'warn' }],
  ['ALTER TABLE erk_outbox ENABLE ROW LEVEL SECURITY, FORCE ROW LEVEL SECURITY', { 'outbox row security': 'warn' }],
  ['DROP TABLE products', { 'outbox triggers': 'warn' }],
])('%s is found', async (sql, expected) => {
  await installOutbox(pool, TABLES)
  await pool.query(sql)
  expect(await problems()).toEqual(expected)
})

test("the first release's outbox under default privileges is old and open", async () => {
  await pool.query('ALTER DEFAULT PRIVILEGES IN SCHEMA public GRANT ALL ON TABLES TO anon')
  await loadRelease('./postgres', FIRST_RELEASE).installOutbox(pool, TABLES)
  expect(await problems()).toEqual({ outbox: 'warn', 'outbox privileges': 'fail' })
})

test('what a role may not see is unknown', async () => {
  const anon = openPool(server.url, { options: '-c role=anon' })
  await installOutbox(pool, TABLES)
  expect(await problems(anon)).toEqual({ 'outbox privileges': 'warn', 'outbox backlog': 'unknown' })
  await pool.query('GRANT SELECT, DELETE ON erk_outbox TO anon; ALTER TABLE erk_outbox ENABLE ROW LEVEL SECURITY')
  expect(await problems(anon)).toEqual({ 'outbox row security': 'fail', 'outbox backlog': 'unknown' })
  await pool.query('REVOKE USAGE ON SCHEMA public FROM anon')
  expect(await problems(anon)).toEqual({ outbox: 'warn' })
})

withPgBouncer('a pooler is named, and gets no LISTEN', async () => {
  await installOutbox(pool, TABLES)
  const pooled = openPool((await startPgBouncer(server, { poolSize: 1 })).url)
  expect(await problems(pooled)).toEqual({ 'outbox LISTEN': 'warn' })
  expect((await pooled.query('SELECT pg_listening_channels()')).rows).toEqual([])
})

test('a server that cannot be reached is a failure', async () => {
  const proxy = await startProxy(server)
  proxy.cut()
  expect(await problems(openPool(proxy.url))).toEqual({ outbox: 'fail' })
})
