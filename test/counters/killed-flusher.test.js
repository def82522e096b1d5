const { randomUUID } = require('node:crypto')
const { writeBehind } = require('express-redis-kit')
const { createTables, postgresSink } = require('../../build/recipes/write-behind-postgres')
const { connect, openPool, startInstance, startPostgres, startRedis, until } = require('../support')

const KEYS = 2500

let servers
let redis
let pool
beforeAll(async () => {
  const [redisServer, postgres] = await Promise.all([startRedis(), startPostgres()])
  servers = { redisUrl: redisServer.url, postgresUrl: postgres.url }
  redis = await connect(redisServer.url)
  pool = openPool(postgres.url)
  await createTables(pool)
  // A commit waits here for as long as a test holds lock 1.
  await pool.query(`
    CREATE FUNCTION wait() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN PERFORM pg_advisory_xact_lock(1); RETURN NULL; END';
    CREATE CONSTRAINT TRIGGER wait AFTER INSERT ON view_batches INITIALLY DEFERRED FOR EACH ROW EXECUTE FUNCTION wait()`)
})
beforeEach(() => pool.query('TRUNCATE view_totals, view_batches'))

/** Flushes with the recipe's sink, and kills itself `'before'` or `'after'` it stores its second batch. */
function flusher({ redisUrl, postgresUrl, dies }) {
  const { createRedis, writeBehind } = require('express-redis-kit')
  const { postgresSink } = require('../../build/recipes/write-behind-postgres')
  const sink = postgresSink(new (require('pg').Pool)({ connectionString: postgresUrl }))
  let offered = 0
  const reach = (point) => point === dies && offered === 2 && process.kill(process.pid, 'SIGKILL')
  const flush = async (batch) => {
    offered++
    reach('before')
    await sink(batch)
    reach('after')
  }
  const views = writeBehind({ redis: createRedis(redisUrl), name: 'views', timeout: '10s', flush })
  return require('express')().post('/flush', (_req, res) => views.flush().then(() => res.end()))
}

const totals = async () => (await pool.query('SELECT total::int, count(*)::int FROM view_totals GROUP BY 1')).rows
const flushIn = ({ url }) => fetch(`${url}/flush`, { method: 'POST' }).catch(() => 'died')

async function countEachKey(by) {
  const views = writeBehind({ redis, name: 'views', timeout: '10s', flush: postgresSink(pool) })
  await Promise.all(Array.from({ length: KEYS }, (_, key) => views.add(key, by)))
  return views
}

async function expectExactAfterTakeover() {
  await (await countEachKey(4)).stop()
  expect(await totals()).toEqual([{ total: 7, count: KEYS }])
  expect(await redis.dbsize()).toBe(0)
}

test.each([
  ['before', 1000],
  ['after', 2000],
])('totals are exact when the flusher is killed %s its commit', async (dies, committed) => {
  await countEachKey(3)
  expect(await flushIn(await startInstance(flusher, { ...servers, dies }))).toBe('died')
  expect(await totals()).toEqual([{ total: 3, count: committed }])
  await expectExactAfterTakeover()
})

test.each([
  ['goes through', 'SELECT $1::int'],
  ['is rolled back', 'SELECT pg_terminate_backend($1)'],
])('totals are exact when the flusher is killed during a commit that %s', async (_, fate) => {
  const waiting = async () => (await pool.query('SELECT pid FROM pg_locks WHERE NOT granted')).rows
  const holder = await pool.connect()
  await holder.query('SELECT pg_advisory_lock(1)')
  await countEachKey(3)
  const instance = await startInstance(flusher, servers)
  void flushIn(instance)
  const { pid } = await until(async () => (await waiting())[0])
  await instance.kill()
  await pool.query(fate, [pid])
  await redis.del('erk:wb1:{views}{lease}')

  // The next flusher offers the batch while the dead one's commit is still undecided.
  const takeover = expectExactAfterTakeover()
  await until(async () => (await waiting()).some((lock) => lock.pid !== pid))
  holder.release(true)
  await takeover
})

test('the sink stores any key that add accepts', async () => {
  const marks = `'"\\{,}`
  const longest = Array.from({ length: 57 }, randomUUID).join('').slice(0, 2048)
  const views = writeBehind({ redis, name: 'odd', timeout: '10s', flush: postgresSink(pool) })
  for (const key of ['\0', '\uFFFD', marks, 'NULL', longest]) await views.add(key, 0.5)
  await views.stop()
  const { rows } = await pool.query({ text: 'SELECT key, total::float FROM view_totals', rowMode: 'array' })
  expect(Object.fromEntries(rows)).toEqual({ '\uFFFD': 1, [marks]: 0.5, NULL: 0.5, [longest]: 0.5 })
})
