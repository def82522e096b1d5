const { createCache } = require('express-redis-kit')
const { installOutbox, invalidateFromPostgres } = require('express-redis-kit/postgres')
const { atEnd, openPool, startPostgres, startTestRedis, until } = require('../support')

let pool
let cache
beforeAll(async () => {
  pool = openPool((await startPostgres()).url)
  cache = createCache({ redis: (await startTestRedis()).redis, timeout: '10s' })
  await pool.query('CREATE TABLE erk_outbox (id bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY, tags text[])')
  await installOutbox(pool, {})
  atEnd((await invalidateFromPostgres({ pool, cache, every: '1h' })).stop)
})

test.each([
  [`'{product:7,products}'`, ['new', 'old']],
  [`'{NULL,product:8}'`, ['old', 'new']],
  [`'{}'`, ['old', 'old']],
  ['NULL', ['new', 'new']],
])('an outbox row whose tags are %s opens', async (tags, values) => {
  const read = (value) =>
    Promise.all([7, 8].map((id) => cache.getOrLoad(`${id}`, () => value, { ttl: '1h', tags: [`product:${id}`] })))
  await cache.clear()
  await read('old')
  await pool.query(`INSERT INTO erk_outbox (tags) VALUES (${tags}); NOTIFY erk_outbox`)
  await until(async () => (await pool.query('SELECT FROM erk_outbox')).rowCount === 0)
  expect(await read('new')).toEqual(values)
})
