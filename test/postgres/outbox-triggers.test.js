const { installOutbox, outboxSql, removeOutbox } = require('express-redis-kit/postgres')
const { Client, escapeIdentifier } = require('pg')
const { openPool, startPostgres } = require('../support')

const PRODUCTS = { products: ['product:{id}', 'shelf:{shop}/{shelf}', 'products'] }

let server
let pool
beforeAll(async () => {
  server = await startPostgres()
  pool = openPool(server.url)
})
beforeEach(() =>
  pool.query(`
    DROP SCHEMA IF EXISTS public, "My Shop" CASCADE;
    CREATE SCHEMA public;
    CREATE TABLE products (id int PRIMARY KEY, shop text, shelf text);
    INSERT INTO products VALUES (1, 'a', 'top'), (2, 'a', NULL)`),
)

/** Runs `sql`, and takes what it left in the outbox. `null` stands for every tag. */
async function tagsOf(sql, writer = pool) {
  await writer.query(sql)
  const { rows } = await pool.query('DELETE FROM erk_outbox RETURNING tags')
  return [...new Set(rows.flatMap(({ tags }) => tags))].sort()
}

async function inTransaction(begin, work) {
  const client = await pool.connect()
  try {
    await client.query(begin)
    return await work(client)
  } finally {
    client.release(true)
  }
}

async function outboxObjects() {
  const { rows } = await pool.query(`
    SELECT tgname FROM pg_trigger UNION ALL SELECT proname FROM pg_proc UNION ALL SELECT relname FROM pg_class`)
  return rows.filter(({ tgname }) => tgname.startsWith('erk_')).length
}

describe('what is recorded', () => {
  beforeEach(() => installOutbox(pool, PRODUCTS))

  test.each([
    [`INSERT INTO products VALUES (3, 'b', 'low')`, ['product:3', 'products', 'shelf:b/low']],
    [
      `UPDATE products SET id = 9, shop = 'b' WHERE id = 1`,
      ['product:1', 'product:9', 'products', 'shelf:a/top', 'shelf:b/top'],
    ],
    [
      `INSERT INTO products VALUES (2) ON CONFLICT (id) DO UPDATE SET shelf = 'x'`,
      ['product:2', 'products', 'shelf:a/x'],
    ],
    ['DELETE FROM products WHERE id = 1', ['product:1', 'products', 'shelf:a/top']],
    ['DELETE FROM products WHERE shelf IS NULL', ['product:2', 'products']],
    ['TRUNCATE products', ['product:1', 'product:2', 'products', 'shelf:a/top']],
    ['SET LOCAL session_replication_role = replica; DELETE FROM products WHERE id = 2', ['product:2', 'products']],
    ['DELETE FROM products WHERE id = 404', []],
    ['BEGIN; DELETE FROM products; ROLLBACK', []],
    ['BEGIN; SAVEPOINT here; TRUNCATE products; ROLLBACK TO here; COMMIT', []],
  ])('%s', async (sql, tags) => {
    expect(await tagsOf(sql)).toEqual(tags)
  })

  test('a TRUNCATE that may remove rows its snapshot cannot see records every tag', async () => {
    await inTransaction('BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT 1', async (client) => {
      await tagsOf('INSERT INTO products VALUES (3)')
      expect(await tagsOf('TRUNCATE products; COMMIT', client)).toEqual([null])
    })
  })

  test('a writer needs no rights on the outbox, nor its schema on the search path', async () => {
    await pool.query('CREATE ROLE clerk; GRANT USAGE ON SCHEMA public TO clerk; GRANT ALL ON products TO clerk')
    const sql = `SET LOCAL ROLE clerk; SET LOCAL search_path = ''; DELETE FROM public.products WHERE id = 2`
    expect(await tagsOf(sql)).toEqual(['product:2', 'products'])
  })
})

test('an owner who is no superuser can install, and a TRUNCATE of rows hidden from it records every tag', async () => {
  await pool.query(`
    CREATE ROLE keeper; GRANT ALL ON SCHEMA public TO keeper;
    ALTER TABLE products OWNER TO keeper, ENABLE ROW LEVEL SECURITY, FORCE ROW LEVEL SECURITY`)
  await installOutbox(openPool(server.url, { options: '-c role=keeper' }), PRODUCTS)
  expect(await tagsOf('TRUNCATE products')).toEqual([null])
})

test('a partitioned table is watched whichever way it is written to', async () => {
  await pool.query(`
    CREATE TABLE orders (id int) PARTITION BY RANGE (id);
    CREATE TABLE early PARTITION OF orders FOR VALUES FROM (0) TO (10)`)
  await installOutbox(pool, { orders: ['order:{id}'] })
  await pool.query('CREATE TABLE late PARTITION OF orders DEFAULT')
  expect(await tagsOf('INSERT INTO orders VALUES (1); INSERT INTO late VALUES (11)')).toEqual(['order:1', 'order:11'])
  expect(await tagsOf('UPDATE orders SET id = 12 WHERE id = 1')).toEqual(['order:1', 'order:12'])
  expect(await tagsOf('TRUNCATE orders')).toEqual(['order:11', 'order:12'])
  expect(await tagsOf('INSERT INTO early VALUES (2)')).toEqual(['order:2'])
  expect(await tagsOf('TRUNCATE early')).toEqual(['order:2'])
})

test('the rows of tables that inherit are watched, beside any tags of their own', async () => {
  await pool.query(`
    CREATE TABLE places (id int);
    CREATE TABLE cities (mayor text) INHERITS (places);
    CREATE TABLE capitals () INHERITS (cities)`)
  await installOutbox(pool, { places: ['place:{id}'] })
  expect(await tagsOf('INSERT INTO capitals VALUES (1)')).toEqual(['place:1'])
  expect(await tagsOf('UPDATE places SET id = 2')).toEqual(['place:1', 'place:2'])
  await installOutbox(pool, { cities: ['city:{id}'] })
  expect(await tagsOf('TRUNCATE capitals')).toEqual(['city:2', 'place:2'])
  expect(await tagsOf('INSERT INTO cities VALUES (3)')).toEqual(['city:3', 'place:3'])
  await installOutbox(pool, { places: [] })
  expect(await tagsOf('DELETE FROM places')).toEqual(['city:3'])
})

test('columns of any type and collation make tags', async () => {
  await pool.query('CREATE TABLE notes (a text COLLATE "C", b text COLLATE "POSIX", c bigint, d boolean, e json)')
  await installOutbox(pool, { notes: ['{a}{b}', '{c}:{d}'] })
  await tagsOf(`INSERT INTO notes VALUES ('a', 'b', 9007199254740993, true, '"\\u0000"')`)
  expect(await tagsOf('TRUNCATE notes')).toEqual(['9007199254740993:true', 'ab'])
})

describe('names', () => {
  test.each([
    'Order Items',
    'select',
    'old',
    'tags',
    'a.b',
    'урок',
    `it's "x"; --`,
    '$$ $install$ $tables$ $recorder$',
    '%s %1$I \\',
    'n'.repeat(70),
  ])('%s is a name for a table or a column, and text in a tag', async (name) => {
    const quoted = escapeIdentifier(name)
    await pool.query(`CREATE TABLE ${quoted} (${quoted} text)`)
    await installOutbox(pool, { [name]: [`${name}:{${name}}`] })
    expect(await tagsOf(`INSERT INTO ${quoted} VALUES ('{''x''}')`)).toEqual([`${name}:{'x'}`])
    expect(await tagsOf(`TRUNCATE ${quoted}`)).toEqual([`${name}:{'x'}`])
  })

  test('a table may have a schema, and a column quotes', async () => {
    await pool.query('CREATE SCHEMA "My Shop"; CREATE TABLE "My Shop".products ("userId" int, "{a""}" int)')
    await installOutbox(pool, { ...PRODUCTS, 'My Shop.products': ['{"userId"}-{"{a""}"}'] })
    expect(await tagsOf('INSERT INTO "My Shop".products VALUES (1, 2)')).toEqual(['1-2'])
    expect(await tagsOf('DELETE FROM products WHERE id = 2')).toEqual(['product:2', 'products'])
  })

  test.each([
    [{ products: ['product:{ID}'] }, 'ERK_OUTBOX_SETUP', 'table products has no column "ID"'],
    [{ products: ['{id}', '{id}:{ctid}'] }, 'ERK_OUTBOX_SETUP', 'has no column ctid'],
    [{ ...PRODUCTS, 'missing products': ['x'] }, 'ERK_OUTBOX_SETUP', 'there is no table "missing products"'],
    [{ products_pkey: ['x'] }, 'ERK_OUTBOX_SETUP', 'there is no table products_pkey'],
    [{ products: ['product:{id'] }, 'ERK_BAD_OPTION', 'tags for products[0] must be a template'],
    [{ products: ['product:{}'] }, 'ERK_BAD_OPTION', 'tags for products[0] must be a template'],
    [{ products: 'product:{id}' }, 'ERK_BAD_OPTION', 'tags for products must be an array'],
    [['products'], 'ERK_BAD_OPTION', 'tables must be an object'],
  ])('%j is refused, and nothing is installed', async (tables, code, message) => {
    await expect(installOutbox(pool, tables)).rejects.toMatchObject({ code, message: expect.stringContaining(message) })
    expect(await outboxObjects()).toBe(0)
  })
})

describe('installing', () => {
  test('again replaces the tags of the tables named, and keeps the rest and what waits', async () => {
    await pool.query('CREATE TABLE users (id int)')
    await installOutbox(pool, { ...PRODUCTS, users: ['user:{id}'] })
    await pool.query('INSERT INTO users VALUES (1)')
    await installOutbox(pool, { 'public.products': ['item:{id}'] })
    const sql = 'INSERT INTO users VALUES (2); DELETE FROM products WHERE id = 1'
    expect(await tagsOf(sql)).toEqual(['item:1', 'user:1', 'user:2'])
    await installOutbox(pool, { products: [] })
    expect(await tagsOf('TRUNCATE products, users')).toEqual(['user:1', 'user:2'])
  })

  test('again does not wait for a writer', async () => {
    await installOutbox(pool, PRODUCTS)
    await inTransaction('BEGIN; DELETE FROM products', async () => {
      await expect(installOutbox(openPool(server.url, { lock_timeout: 1000 }), PRODUCTS)).resolves.toBeUndefined()
    })
  })

  test('from several instances at once records a change once', async () => {
    await Promise.all(Array.from({ length: 6 }, () => installOutbox(pool, PRODUCTS)))
    await pool.query('DELETE FROM products WHERE id = 1')
    expect((await pool.query('SELECT FROM erk_outbox')).rowCount).toBe(1)
  })

  test('is undone by removeOutbox, which can run again too', async () => {
    await installOutbox(pool, PRODUCTS)
    await removeOutbox(pool)
    await removeOutbox(pool)
    expect(await outboxObjects()).toBe(0)
    expect((await pool.query('DELETE FROM products')).rowCount).toBe(2)
  })

  test('and removing can be left to a migration tool', async () => {
    const { up, down } = outboxSql(PRODUCTS)
    await pool.query(`BEGIN; ${up} COMMIT`)
    expect(await tagsOf('DELETE FROM products WHERE id = 2')).toEqual(['product:2', 'products'])
    await pool.query(down)
    expect(await outboxObjects()).toBe(0)
  })

  test('needs a pool', async () => {
    await expect(installOutbox(new Client(server.url), PRODUCTS)).rejects.toThrow('installOutbox() pool must be a Pool')
  })
})
