const fc = require('fast-check')
const { writeBehind } = require('express-redis-kit/counters')
const { createTables, postgresSink } = require('../../build/recipes/write-behind-postgres')
const { connect, openPool, repeat, startCluster, startPostgres, times, until, useRedis } = require('../support')

const world = useRedis()
const FAILED = { code: 'ERK_FLUSH_FAILED' }
const open = (flush, redis = world.redis) => writeBehind({ ...world.common(redis), name: 'views', every: '1h', flush })

/** A sink that records ids, as the manual says. `fault(counts)` may fail a call `'before'` or `'after'` its commit. */
function sink(fault = (counts) => [...counts.keys()].some((key) => /^bad/.test(key)) && 'before') {
  const seen = new Map()
  const db = { totals: {}, calls: 0, fault }
  db.flush = ({ id, counts }) => {
    db.calls++
    const failsAt = db.fault(counts)
    if (failsAt === 'before') throw new Error('refused')
    if (!seen.has(id)) for (const [key, count] of counts) db.totals[key] = (db.totals[key] ?? 0) + count
    if (!seen.has(id)) seen.set(id, counts)
    if (failsAt === 'after') throw new Error('the answer was lost')
  }
  return db
}

/** Leaves `bad` rejected with a count of 1. */
async function reject(views) {
  await Promise.all([views.add('bad'), views.add('a')])
  await expect(views.flush()).rejects.toMatchObject(FAILED)
  await views.add('later')
  await views.flush()
}

describe('with Postgres', () => {
  let pool
  beforeAll(async () => {
    pool = openPool((await startPostgres()).url)
    await createTables(pool)
    await pool.query('ALTER TABLE view_totals ADD CHECK (total >= 0), ALTER key TYPE varchar(20)')
  })

  test.each([
    ['a key that is too long', 'a b\n'.repeat(9), 2],
    ['a count that breaks a constraint', 'unliked', -1],
  ])('%s is reported and kept, and every other count is stored once', async (_, key, count) => {
    await pool.query('TRUNCATE view_totals')
    const views = open(postgresSink(pool))
    await Promise.all([views.add(key, count), times(50, (index) => views.add(index))])
    await expect(views.flush()).rejects.toMatchObject(FAILED)
    await times(50, (index) => views.add(index))
    await views.flush()

    const { rows } = await pool.query('SELECT total::int, count(*)::int FROM view_totals GROUP BY 1')
    expect(rows).toEqual([{ total: 2, count: 50 }])
    expect(await open(() => {}).rejected()).toEqual(new Map([[key, count]]))
    const message = expect.stringContaining(JSON.stringify(key))
    expect(world.errors).toMatchObject([{ code: 'ERK_COUNT_REJECTED', message, cause: { severity: 'ERROR' } }])
  })
})

describe('a rejected key', () => {
  test('spoils no later batch, and all its counts are stored once the database accepts it', async () => {
    const db = sink()
    const views = open(db.flush)
    await reject(views)
    await Promise.all([views.add('bad', 2), views.add('a'), views.add('b')])
    db.calls = 0
    await views.flush()
    expect([db.calls, await views.rejected()]).toEqual([2, new Map([['bad', 3]])])
    await views.add('bad', 4)
    await views.flush()

    db.fault = () => false
    await views.flush()
    expect(db.totals).toEqual({ a: 2, b: 1, later: 1, bad: 7 })
    expect([world.codes(), await world.keys('wb1')]).toEqual([['ERK_COUNT_REJECTED'], []])
  })

  test('can be discarded', async () => {
    const views = open(sink().flush)
    await reject(views)
    await views.add('bad')
    await views.flush()
    expect([await views.discard('bad'), await views.discard('bad')]).toEqual([true, false])
    expect(await world.keys('wb1')).toEqual([])
  })

  test('is set aside on Cluster', async () => {
    const views = open(sink().flush, await connect((await startCluster()).place))
    await reject(views)
    expect(await views.rejected()).toEqual(new Map([['bad', 1]]))
  })

  test('is set aside in a full Redis', async () => {
    const db = sink()
    const views = open(db.flush)
    await Promise.all([views.add('bad'), views.add('a')])
    await expect(views.flush()).rejects.toMatchObject(FAILED)
    await views.add('later')
    await world.redis.config('SET', 'maxmemory', 1)
    await views.flush().finally(() => world.redis.config('SET', 'maxmemory', 0))
    expect([db.totals, await views.rejected()]).toEqual([{ a: 1, later: 1 }, new Map([['bad', 1]])])
  })
})

test('an outage that begins with a lost commit rejects nothing, and counts nothing twice', async () => {
  const db = sink(() => (db.calls === 1 ? 'after' : 'before'))
  const views = open(db.flush)
  await repeat(10, async () => {
    await times(5, (key) => views.add(key))
    await expect(views.flush()).rejects.toMatchObject(FAILED)
  })
  db.fault = () => false
  await views.flush()
  expect([db.totals, world.errors, await world.keys('wb1')]).toEqual([{ ...Array(5).fill(10) }, [], []])
})

test.each([1, 7, 8, 9, 30])('after a lost commit, a second outage of %i calls counts nothing twice', async (length) => {
  const db = sink(() => 'after')
  const views = open(db.flush)
  await views.add('a')
  await expect(views.flush()).rejects.toMatchObject(FAILED)
  // The batch fails once more, a later count is stored, and the second outage begins.
  db.fault = () => db.calls !== 3 && db.calls <= 3 + length && 'before'
  await views.add('b')
  await until(() => views.flush().then(() => true))
  expect([db.totals, world.errors, await world.keys('wb1')]).toEqual([{ a: 1, b: 1 }, [], []])
})

test('whatever the bad keys and outages, each count is stored once or is kept', async () => {
  const keys = fc.array(fc.constantFrom('a', 'b', 'c', 'd', 'bad1', 'bad2'), { maxLength: 8 })
  // A flush meets several outages. Before each, some calls work. Its first call loses its answer, and the rest fail.
  const outage = fc
    .tuple(fc.nat(12), fc.nat(20))
    .map(([working, failing]) => [...Array(working).fill(false), 'after', ...Array(failing).fill('before')])
  const steps = fc.array(fc.record({ keys, outages: fc.array(outage, { maxLength: 3 }) }), { maxLength: 6 })
  const property = fc.asyncProperty(steps, async (steps) => {
    await world.redis.flushall()
    const db = sink()
    const [views, refuses, added, faults] = [open(db.flush), db.fault, {}, []]
    const add = (key) => {
      added[key] = (added[key] ?? 0) + 1
      return views.add(key)
    }
    for (const { keys, outages } of steps) {
      await Promise.all(keys.map(add))
      faults.push(...outages.flat())
      db.fault = (counts) => {
        const fault = faults.shift()
        return refuses(counts) || fault
      }
      await views.flush().catch(() => {})
    }
    db.fault = refuses
    // Good traffic goes on.
    await repeat(8, () => add('later').then(() => views.flush().catch(() => {})))
    await views.stop()
    const rejected = Object.fromEntries(await views.rejected())
    expect({ ...db.totals, ...rejected }).toEqual(added)
    expect(Object.keys(rejected).filter((key) => !/^bad/.test(key))).toEqual([])
  })
  await fc.assert(property, { seed: 1, numRuns: 60 })
})
