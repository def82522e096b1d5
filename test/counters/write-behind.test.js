const { execFile } = require('node:child_process')
const { promisify } = require('node:util')
const { writeBehind } = require('express-redis-kit/counters')
const { connect, gate, startRedis, until } = require('../support')

const LEASE = 'erk:wb1:{views}{lease}'

let server
let redis
let batches
const record = (batch) => void batches.push(batch)
const stored = () => batches.map(({ counts }) => Object.fromEntries(counts))
const open = (options) => writeBehind({ redis, name: 'views', every: '1h', timeout: '10s', flush: record, ...options })
/** A sink that waits at a gate, and then records. */
const held = (door) => (batch) => door.pass().then(() => record(batch))

beforeAll(async () => {
  server = await startRedis()
})
beforeEach(async () => {
  batches = []
  redis = await connect(server.url)
  await redis.flushall()
})
afterEach(async () => {
  jest.restoreAllMocks()
  await redis.quit()
})

describe('counting', () => {
  test('the sums of all instances arrive once, and leave nothing in Redis', async () => {
    const [one, other] = [open(), open({ redis: await connect(server.url) })]
    await Promise.all([one.add('a'), other.add('a', 2), one.add(7, 0.1), other.add('7', 0.2), one.add('b', -4)])
    await open({ name: 'likes' }).flush()
    expect(batches).toEqual([])
    await one.flush()
    await other.flush()
    expect(stored()).toEqual([{ a: 3, 7: 0.3, b: -4 }])
    expect(await redis.dbsize()).toBe(0)
  })

  test('keys stay text and large counts stay exact', async () => {
    const counts = new Map(['', '__proto__', 'id', '{a}', 'a\r\n\0', 'урок 😀'].map((key) => [key, 2 ** 53 - 1]))
    const views = open()
    for (const [key, count] of counts) await views.add(key, count)
    await views.flush()
    expect(batches[0].counts).toEqual(counts)
  })

  test('many keys arrive in bounded batches, one at a time, each key once', async () => {
    let waiting = 5500
    const flush = async (batch) => {
      record(batch)
      waiting -= batch.counts.size
      expect(await redis.hlen('erk:wb1:{views}{sealed}')).toBe(waiting)
    }
    const views = open({ flush })
    await Promise.all(Array.from({ length: 5500 }, (_, key) => views.add(key)))
    await views.flush()
    expect(batches.map(({ counts }) => counts.size)).toEqual([1000, 1000, 1000, 1000, 1000, 500])
    expect(new Set(batches.flatMap(({ counts }) => [...counts.keys()])).size).toBe(5500)
    expect(new Set(batches.map(({ id }) => id)).size).toBe(6)
  })

  test('a flush ends though counts keep coming, and they go in the next', async () => {
    const views = open({ flush: (batch) => views.add('a', 10).then(() => record(batch)) })
    await views.add('a')
    await views.flush()
    expect(stored()).toEqual([{ a: 1 }])
    await views.flush()
    expect(stored()).toEqual([{ a: 1 }, { a: 10 }])
  })

  test('bad input is refused by name, and counts nothing', async () => {
    for (const by of [NaN, Infinity, '1', null]) await expect(open().add('a', by)).rejects.toThrow('amount must be')
    for (const key of [undefined, {}, 'я'.repeat(1025)]) await expect(open().add(key)).rejects.toThrow('key must be')
    expect(() => open({ flush: undefined })).toThrow('writeBehind() option flush')
    expect(() => open({ every: '30d' })).toThrow('writeBehind() option every')
    expect(await redis.dbsize()).toBe(0)
  })
})

describe('the schedule', () => {
  test('it flushes again and again, past a failure that it reports', async () => {
    const onError = jest.fn()
    const flush = jest.fn(record).mockRejectedValueOnce(new Error('database down'))
    const views = open({ every: 10, flush, onError })
    await views.add('a')
    await until(() => batches.length === 1)
    await views.add('b')
    await until(() => batches.length === 2)
    await views.stop()
    expect(stored()).toEqual([{ a: 1 }, { b: 1 }])
    expect(onError.mock.calls).toEqual([[expect.objectContaining({ code: 'ERK_FLUSH_FAILED' })]])
  })

  test('stop flushes even an add that nobody awaited', async () => {
    const views = open()
    void views.add('a')
    await views.stop()
    expect(stored()).toEqual([{ a: 1 }])
  })

  test('stop waits for a scheduled flush, and no other follows', async () => {
    const door = gate()
    const views = open({ every: 5, flush: held(door) })
    await views.add('a')
    await door.reached
    await views.add('b')
    const stopped = views.stop()
    door.open()
    await stopped
    await views.add('late')
    const clock = open({ name: 'clock', every: 100 })
    await clock.add('tick')
    await until(() => batches.length >= 3)
    await clock.stop()
    expect(stored()).toEqual([{ a: 1 }, { b: 1 }, { tick: 1 }])
  })

  test('it does not keep a process alive', async () => {
    const program = `
      const { createRedis, writeBehind } = require('express-redis-kit')
      const redis = createRedis('${server.url}')
      writeBehind({ redis, name: 'views', timeout: '10s', flush() {} }).add('a').then(() => redis.quit())`
    await promisify(execFile)(process.execPath, ['-e', program], { cwd: __dirname, timeout: 30_000 })
    await open().flush()
    expect(stored()).toEqual([{ a: 1 }])
  })
})

describe('a batch', () => {
  test('is offered unchanged under its id until it is stored', async () => {
    const cause = new Error('database down')
    let refused
    const failing = open({
      flush(batch) {
        refused = { id: batch.id, counts: new Map(batch.counts) }
        batch.counts.clear()
        throw cause
      },
    })
    await failing.add('a')
    await expect(failing.flush()).rejects.toMatchObject({ code: 'ERK_FLUSH_FAILED', cause })
    await failing.add('a', 10)
    await open().flush()
    expect(batches).toEqual([refused, { id: expect.not.stringContaining(refused.id), counts: new Map([['a', 10]]) }])
  })

  test('is with one process at a time, which renews its lease', async () => {
    const door = gate()
    const slow = open({ flush: held(door) })
    const flushes = [slow.add('a'), slow.flush(), slow.flush()]
    await door.reached
    const other = open({ every: 5 })
    await other.add('b')
    flushes.push(other.stop())
    await redis.pexpire(LEASE, 60_000)
    await until(async () => (await redis.pttl(LEASE)) <= 4000)
    expect(batches).toEqual([])
    door.open()
    await Promise.all(flushes)
    expect(stored()).toEqual([{ a: 1 }, { b: 1 }])
  })

  test('is not deleted by a stalled process that stored the one before', async () => {
    const door = gate()
    const stalled = open({ flush: held(door) })
    await stalled.add('a')
    const late = stalled.flush()
    await door.reached
    await redis.del(LEASE)
    const next = open({ flush: ({ counts }) => (counts.has('b') ? Promise.reject(new Error('not yet')) : undefined) })
    await next.add('b')
    await expect(next.flush()).rejects.toThrow('not yet')
    door.open()
    await late
    expect(stored()).toEqual([{ a: 1 }, { b: 1 }])
  })

  test('that another process never finishes fails a flush in the end, and loses nothing', async () => {
    await redis.set(LEASE, 'another process')
    const views = open()
    await views.add('a')
    const flushed = views.flush()
    jest.spyOn(Date, 'now').mockReturnValue(Date.now() + 31_000)
    await expect(flushed).rejects.toMatchObject({ code: 'ERK_FLUSH_BUSY' })
    await redis.del(LEASE)
    await views.flush()
    expect(stored()).toEqual([{ a: 1 }])
  })
})
