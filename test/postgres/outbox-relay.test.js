const { execFile } = require('node:child_process')
const { promisify } = require('node:util')
const { createCache } = require('express-redis-kit')
const { installOutbox, invalidateFromPostgres, removeOutbox } = require('express-redis-kit/postgres')
const support = require('../support')

const { connect, gate, openPool, startCluster, startInstance, startPostgres, startProxy, startRedis, until } = support

let postgres
let redisServer
let pool
let redis
let cache
let relays
beforeAll(async () => {
  ;[postgres, redisServer] = await Promise.all([startPostgres(), startRedis()])
  pool = openPool(postgres.url)
  redis = await connect(redisServer.url)
  cache = createCache({ redis, timeout: '10s' })
})
beforeEach(async () => {
  relays = []
  await redis.flushall()
  await removeOutbox(pool)
  await pool.query(`
    DROP TABLE IF EXISTS products;
    CREATE TABLE products AS SELECT generate_series(1, 3) AS id, 10 AS price`)
  await installOutbox(pool, { products: ['product:{id}'] })
  await Promise.all([1, 2, 3].map((id) => priceOf(id)))
})
afterEach(() => Promise.all(relays.map((relay) => relay.stop())))

/** By default it does not poll, so that only NOTIFY or a retry can wake it. */
async function startRelay(options) {
  const relay = await invalidateFromPostgres({ pool, cache, every: '1h', ...options })
  relays.push(relay)
  return relay
}

function priceOf(id, through = cache) {
  const load = async () => (await pool.query('SELECT price FROM products WHERE id = $1', [id])).rows[0]?.price ?? null
  return through.getOrLoad(`price:${id}`, load, { ttl: '1h', negativeTtl: '1h', tags: [`product:${id}`] })
}

const setPrice = (id, price, writer = pool) => writer.query('UPDATE products SET price = $2 WHERE id = $1', [id, price])
const priceBecomes = (id, price, through) => until(async () => (await priceOf(id, through)) === price)
const waiting = async () => (await pool.query('SELECT FROM erk_outbox')).rowCount
const drained = () => until(async () => (await waiting()) === 0)
const codesOf = (onError) => [...new Set(onError.mock.calls.map(([{ code }]) => code))]

/** The real cache, with a step before each invalidation. */
const intercepted = (step) => ({
  clear: () => cache.clear(),
  async invalidateTags(tags) {
    await step(tags)
    await cache.invalidateTags(tags)
  },
})

describe('a committed change', () => {
  test('of any kind invalidates its entries on NOTIFY, and no others', async () => {
    await startRelay()
    expect(await priceOf(4)).toBe(null)
    await pool.query('INSERT INTO products VALUES (4, 40)')
    await priceBecomes(4, 40)
    await setPrice(1, 11)
    await priceBecomes(1, 11)
    await pool.query('DELETE FROM products WHERE id = 2')
    await priceBecomes(2, null)
    expect(await cache.getOrLoad('price:3', () => 'loaded again', { ttl: '1h', tags: ['product:3'] })).toBe(10)
    await pool.query('TRUNCATE products')
    await priceBecomes(3, null)
    await drained()
  })

  test('is found by polling when no NOTIFY comes', async () => {
    await startRelay({ every: 20 })
    await setPrice(1, 11)
    await drained()
    await pool.query(`INSERT INTO erk_outbox (tags) VALUES ('{product:2}')`)
    await drained()
    expect(await cache.getOrLoad('price:2', () => 'loaded again', { ttl: '1h' })).toBe('loaded again')
  })

  test('made during a pass is not slept through', async () => {
    const door = gate()
    await setPrice(1, 11)
    await startRelay({ cache: intercepted(door.pass) })
    await door.reached
    await setPrice(2, 12)
    door.open()
    await priceBecomes(2, 12)
  })

  test.each(['during', 'after'])(
    'that began first and commits %s the pass for a later one is not missed',
    async (when) => {
      const door = gate()
      const slow = await pool.connect()
      await slow.query('BEGIN')
      await setPrice(1, 11, slow)
      await setPrice(2, 12)
      await startRelay({ cache: intercepted(door.pass) })
      await door.reached
      if (when === 'during') await slow.query('COMMIT')
      door.open()
      await priceBecomes(2, 12)
      await drained()
      if (when === 'after') await slow.query('COMMIT')
      slow.release()
      await priceBecomes(1, 11)
    },
  )

  test('of many rows drains in bounded batches, each tag once', async () => {
    const batches = []
    await pool.query('INSERT INTO products SELECT generate_series(4, 2103)')
    await startRelay({ cache: intercepted((tags) => batches.push(tags)) })
    await drained()
    expect(batches.map((tags) => tags.length)).toEqual([500, 500, 500, 500, 100])
    expect(new Set(batches.flat()).size).toBe(2100)
  })

  test('with odd values in its tags holds up no other', async () => {
    await pool.query('CREATE TABLE notes (body text)')
    await installOutbox(pool, { notes: ['{body}'] })
    const bodies = [' spaced ', 'a, b', '{"x"}', 'NULL', 'x'.repeat(100_000)]
    const read = (value) =>
      Promise.all(bodies.map((body, n) => cache.getOrLoad(`note:${n}`, () => value, { ttl: '1h', tags: [body] })))
    await read('old')
    await pool.query('INSERT INTO notes SELECT unnest($1::text[])', [[...bodies, '', ' ', null]])
    await startRelay()
    await drained()
    expect(await read('new')).toEqual(bodies.map(() => 'new'))
  })

  test('reaches a cache on Cluster', async () => {
    const spread = createCache({ redis: await connect((await startCluster()).place), timeout: '10s' })
    const prices = () => Promise.all([1, 2, 3].map((id) => priceOf(id, spread)))
    await prices()
    await startRelay({ cache: spread })
    await pool.query('UPDATE products SET price = id')
    await drained()
    expect(await prices()).toEqual([1, 2, 3])
  })
})

test('a rollback invalidates nothing', async () => {
  const step = jest.fn()
  await startRelay({ cache: intercepted(step) })
  await pool.query('BEGIN; UPDATE products SET price = 0; ROLLBACK')
  await setPrice(1, 11)
  await drained()
  expect(step.mock.calls).toEqual([[['product:1']]])
})

describe('no change is missed', () => {
  test('when the relay is killed with a batch in hand', async () => {
    const proxy = await startProxy(redisServer)
    const instance = await startInstance(
      async ({ redisUrl, postgresUrl }) => {
        const { createCache, createRedis } = require('express-redis-kit')
        const cache = createCache({ redis: createRedis(redisUrl), timeout: '1m' })
        const pool = new (require('pg').Pool)({ connectionString: postgresUrl })
        await cache.invalidate('connected')
        await require('express-redis-kit/postgres').invalidateFromPostgres({ pool, cache })
        return require('express')()
      },
      { redisUrl: proxy.url, postgresUrl: postgres.url },
    )
    const unsent = proxy.hold('requests')
    await setPrice(1, 11)
    await until(() => unsent.length)
    await instance.kill()
    await setPrice(2, 12)
    expect([await priceOf(1), await priceOf(2), await waiting()]).toEqual([10, 10, 2])
    await startRelay()
    await drained()
    expect([await priceOf(1), await priceOf(2)]).toEqual([11, 12])
  })

  test('while Redis is down, with one warning for each outage', async () => {
    const warn = jest.spyOn(process, 'emitWarning').mockImplementation(() => {})
    const proxy = await startProxy(redisServer)
    const remote = createCache({ redis: await connect(proxy.url), timeout: '2s' })
    const attempts = jest.fn((tags) => remote.invalidateTags(tags))
    await startRelay({ cache: { invalidateTags: attempts } })
    for (const outage of [1, 2]) {
      proxy.cut()
      attempts.mockClear()
      await setPrice(outage, 11)
      await until(() => attempts.mock.calls.length > 2)
      expect([await priceOf(outage), await waiting(), warn.mock.calls.length]).toEqual([10, 1, outage])
      proxy.restore()
      await drained()
      expect(await priceOf(outage)).toBe(11)
    }
    warn.mockRestore()
  })

  test('while the Postgres connection is down, and NOTIFY is heard again afterwards', async () => {
    const proxy = await startProxy(postgres)
    const onError = jest.fn().mockRejectedValueOnce(new Error('a faulty handler'))
    const warn = jest.spyOn(process, 'emitWarning').mockImplementation(() => {})
    await startRelay({ pool: openPool(proxy.url), onError })
    proxy.cut()
    await setPrice(1, 11)
    await until(() => onError.mock.calls.length > 1)
    proxy.restore()
    await drained()
    await setPrice(2, 12)
    await drained()
    expect([await priceOf(1), await priceOf(2), codesOf(onError)]).toEqual([11, 12, ['ERK_OUTBOX_UNAVAILABLE']])
    expect(warn).toHaveBeenCalledTimes(1)
    warn.mockRestore()
  })

  test('when the Postgres connection goes silent', async () => {
    const proxy = await startProxy(postgres)
    await startRelay({ pool: openPool(proxy.url), every: 20, onError() {} })
    proxy.swallow()
    proxy.sent.length = 0
    await until(() => proxy.sent.length)
    proxy.restore()
    await setPrice(1, 11)
    await priceBecomes(1, 11)
  })

  test('when one of several relays hangs', async () => {
    const door = gate()
    const onError = jest.fn()
    await startRelay({ cache: intercepted(door.pass), onError })
    await setPrice(1, 11)
    await door.reached
    await Promise.all([startRelay({ onError }), startRelay({ onError })])
    await priceBecomes(1, 11)
    door.open()
    await Promise.all(
      Array.from({ length: 60 }, (_, n) =>
        pool
          .query('UPDATE products SET price = price + 1 WHERE id = $1', [1 + (n % 3)])
          .then(() => priceOf(1 + (n % 3))),
      ),
    )
    await drained()
    expect([await priceOf(1), await priceOf(2), await priceOf(3), codesOf(onError)]).toEqual([31, 30, 30, []])
  })
})

describe('starting and stopping', () => {
  test('stop finishes the batch in hand, leaves the rest and gives up the connection', async () => {
    const door = gate()
    const own = openPool(postgres.url)
    await pool.query('INSERT INTO products SELECT generate_series(4, 603)')
    const relay = await startRelay({ pool: own, cache: intercepted(door.pass) })
    await door.reached
    const stopped = relay.stop()
    door.open()
    await stopped
    expect([await waiting(), own.totalCount]).toEqual([100, 0])
  })

  test('a process that ends its pool and quits Redis exits without stop', async () => {
    const program = `
      const { createCache, createRedis } = require('express-redis-kit')
      const redis = createRedis('${redisServer.url}')
      const pool = new (require('pg').Pool)({ connectionString: '${postgres.url}' })
      require('express-redis-kit/postgres').invalidateFromPostgres({ pool, cache: createCache({ redis }) })
        .then(() => pool.end()).then(() => redis.quit()).then(() => console.log('done'))`
    const output = await promisify(execFile)(process.execPath, ['-e', program], { cwd: __dirname, timeout: 30_000 })
    expect(output).toEqual({ stdout: 'done\n', stderr: '' })
  })

  test('a relay whose Redis client was closed says so once and ends', async () => {
    const [client, own, onError] = [await connect(redisServer.url), openPool(postgres.url), jest.fn()]
    await startRelay({ pool: own, cache: createCache({ redis: client }), onError })
    await client.quit()
    await setPrice(1, 11)
    await until(() => own.totalCount === 0)
    expect([codesOf(onError), await waiting()]).toEqual([['ERK_REDIS_CLOSED'], 1])
  })

  test('a relay without an outbox says what to do, and holds no connection', async () => {
    const own = openPool(postgres.url)
    await removeOutbox(pool)
    await expect(startRelay({ pool: own })).rejects.toMatchObject({ code: 'ERK_OUTBOX_MISSING' })
    expect(own.totalCount).toBe(0)
  })

  test('a bad or unknown option is refused by name', async () => {
    await expect(startRelay({ cache: redis })).rejects.toThrow('option cache must be a cache')
    await expect(startRelay({ pool: postgres.url })).rejects.toThrow(/option pool must be a Pool from the pg package$/)
    await expect(startRelay({ evry: '1s' })).rejects.toThrow('Did you mean every?')
  })
})
