const express = require('express')
const request = require('supertest')
const { openPool, startPostgres, startTestRedis, until } = require('../support')
const { runExample } = require('./run-example')

const OUTBOX = 'docs/postgres-invalidation.md'
const COUNTERS = 'docs/counters.md'

let redis
let pool
beforeAll(async () => {
  redis = (await startTestRedis()).redis
  pool = openPool((await startPostgres()).url)
  await pool.query("CREATE TABLE products (id int, name text); INSERT INTO products VALUES (1, 'tea')")
})

test('a changed row invalidates its entry, with each way to install and to relay', async () => {
  const app = express()
  const findProduct = async (id) => (await pool.query('SELECT name FROM products WHERE id = $1', [id])).rows[0]
  const shown = async () => (await request(app).get('/products/1')).body.name
  const rename = async (name) => {
    await pool.query('UPDATE products SET name = $1', [name])
    await until(async () => (await shown()) === name)
  }
  const { cache, relay } = await runExample(OUTBOX, 'Invalidate when a row changes', { app, redis, pool, findProduct })
  expect(await shown()).toBe('tea')
  await rename('coffee')
  await relay.stop()

  await require('express-redis-kit/postgres').removeOutbox(pool)
  await runExample(OUTBOX, 'Install from a migration', { pool })
  const polling = await runExample(OUTBOX, 'Behind a pooler', { pool, cache })
  await rename('cocoa')
  await polling.relay.stop()
})

test('views reach the database at shutdown', async () => {
  await pool.query(`CREATE TABLE views (key text, total int);
    CREATE FUNCTION store_views(uuid, text[], int[]) RETURNS void LANGUAGE sql
    AS 'INSERT INTO views SELECT * FROM unnest($2, $3)'`)
  const { views } = await runExample(COUNTERS, 'Count views without a database write for each', { redis, pool })
  await views.stop()
  expect((await pool.query('TABLE views')).rows).toEqual([{ key: 'product:7', total: 1 }])
})

test('a board ranks by score', async () => {
  const { board } = await runExample(COUNTERS, 'Rank by score', { redis })
  expect([await board.top(10), await board.rank('tea')]).toEqual([[{ member: 'tea', score: 3 }], 1])
})

test('a visitor of two days counts once', async () => {
  const { visitors } = await runExample(COUNTERS, 'Count different visitors', { redis })
  expect(await visitors.count('monday', 'tuesday')).toBe(2)
})
