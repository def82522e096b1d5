const express = require('express')
const request = require('supertest')
const { openPool, startPostgres, startTestRedis, until } = require('../support')
const { runExample } = require('./run-example')

const OUTBOX = 'docs/postgres-invalidation.md'
const COUNTERS = 'docs/counters.md'
/** Postgres accepts upper case, and writes lower case. */
const ID = 'A0EEBC99-9C0B-4EF8-BB6D-6BB9BD380A11'

let redis
let pool
beforeAll(async () => {
  redis = (await startTestRedis()).redis
  pool = openPool((await startPostgres()).url)
  await pool.query('CREATE TABLE products (id uuid, name text)')
  await pool.query("INSERT INTO products VALUES ($1, 'tea')", [ID])
})

test('a changed row invalidates its entry, with each way to install and to relay', async () => {
  const app = express()
  const findProduct = async (id) => (await pool.query('SELECT * FROM products WHERE id = $1', [id])).rows[0]
  const shown = async () => (await request(app).get(`/products/${ID}`)).body?.name
  const rename = async (name) => {
    await pool.query('UPDATE products SET name = $1', [name])
    await until(async () => (await shown()) === name)
  }
  const { cache, relay } = await runExample(OUTBOX, 'Invalidate when a row changes', { app, redis, pool, findProduct })
  expect(await shown()).toBe('tea')
  await rename('coffee')
  await pool.query('DELETE FROM products')
  await until(async () => (await shown()) === undefined)
  await pool.query("INSERT INTO products VALUES ($1, 'mate')", [ID])
  await until(async () => (await shown()) === 'mate', 10_000)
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

  await views.add('product:\0')
  await expect(views.flush()).rejects.toThrow('0x00')
  await views.add('product:8')
  const warn = jest.spyOn(process, 'emitWarning').mockImplementation(() => {})
  await views.flush().finally(() => warn.mockRestore())
  // The search for a bad count also sends sums of 0.
  expect((await pool.query('SELECT * FROM views WHERE total <> 0 ORDER BY key')).rows).toEqual([
    { key: 'product:7', total: 1 },
    { key: 'product:8', total: 1 },
  ])
  expect(await views.rejected()).toEqual(new Map([['product:\0', 1]]))
})

test('a board ranks by score', async () => {
  const { board } = await runExample(COUNTERS, 'Rank by score', { redis })
  expect([await board.top(10), await board.rank('tea')]).toEqual([[{ member: 'tea', score: 3 }], 1])
})

test('a visitor of two days counts once', async () => {
  const { visitors } = await runExample(COUNTERS, 'Count different visitors', { redis })
  expect(await visitors.count('monday', 'tuesday')).toBe(2)
})
