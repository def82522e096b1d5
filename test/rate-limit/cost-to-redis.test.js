const v8 = require('node:v8')
const vm = require('node:vm')
const { ALGORITHMS, connect, countCommands, repeat, startProxy, statuses, times, useLimiters } = require('../support')
const { Denials } = require('../../dist/rate-limit/denials')

const kit = useLimiters()
const bytes = async () => kit.redis.memory('USAGE', (await kit.clientKeys())[0], 'SAMPLES', 0)

test('a request is one round trip, however many limits it has', async () => {
  const proxy = await startProxy(kit.server)
  const limits = ALGORITHMS.map((algorithm) => ({ algorithm, limit: 50, blockFor: '1h' }))
  const app = await kit.serve({ redis: await connect(proxy.url), limits })
  await app.get('/')
  proxy.sent.length = 0
  await repeat(10, () => app.get('/'))
  expect(proxy.sent).toHaveLength(10)
})

test.each(ALGORITHMS)('a batch of %s checks is one read, and one write each', async (algorithm) => {
  const limiter = kit.limiter({ algorithm, limit: 10, window: '1y' })
  const batch = () => times(32, (key) => limiter.consume(key))
  await batch()
  expect(await countCommands(kit.redis, batch)).toEqual({ evalsha: 1, time: 1, mget: 1, setrange: 32 })
})

test.each(ALGORITHMS)(
  'in a batch of %s checks, a bad key or a refused write touches only its own call',
  async (algorithm) => {
    const limiter = kit.limiter({ algorithm, limit: 2, window: '1h', onOutage: 'allow' })
    await limiter.consume('bad')
    const key = (await kit.clientKeys())[0]
    await kit.redis.multi().del(key).hset(key, 'a', 1).exec()
    const remaining = (keys) => Promise.all(keys.map(async (key) => (await limiter.consume(key)).remaining))
    expect([await remaining(['a', 'bad', 'a', 'bad']), kit.codes()]).toEqual([[1, 1, 0, 0], ['ERK_CORRUPT_LIMIT']])

    await kit.redis.config('SET', 'maxmemory', 1)
    const whenFull = await remaining(['new', 'a']).finally(() => kit.redis.config('SET', 'maxmemory', 0))
    expect([whenFull, kit.codes().slice(1)]).toEqual([[2, 0], ['ERK_REDIS_REFUSED']])
  },
)

describe.each(ALGORITHMS)('%s', (algorithm) => {
  test('300 denials of one key run a script a second for each cost', async () => {
    const app = await kit.serve({ algorithm, limit: 2, window: '1h', cost: (req) => req.query.cost })
    await app.get('/?cost=2')
    const startedAt = Date.now()
    const counts = await countCommands(kit.redis, async () => {
      expect(await statuses(300, (index) => app.get(`/?cost=${1 + (index % 2)}`))).toEqual(Array(300).fill(429))
    })
    expect(counts.evalsha).toBeLessThanOrEqual(2 * Math.ceil((Date.now() - startedAt) / 1000) + 2)
  })

  test('every key expires, after a block and a refund too', async () => {
    const app = await kit.serve({ algorithm, limit: 2, window: '1h', blockFor: '1h', skipFailedRequests: true })
    await repeat(5, (index) => app.get(index === 1 ? '/?status=500' : '/'))
    const keys = await kit.redis.keys('*')
    expect(keys).toHaveLength(2)
    for (const key of keys) expect(await kit.redis.pttl(key)).toBeGreaterThan(0)
  })

  test('a check runs as many commands under a large full limit as under a small one', async () => {
    const [small, large] = await repeat(2, async (index) => {
      const limit = [10, 10_000][index]
      const limiter = kit.limiter({ algorithm, limit, window: '1y' })
      await limiter.consume('a', limit - 1)
      return countCommands(kit.redis, () => repeat(2, () => limiter.consume('a')))
    })
    expect(large).toEqual(small)
  })

  test('a key stays small', async () => {
    const limiter = kit.limiter({ algorithm, limit: 1000, window: '1y' })
    await Promise.all(Array.from({ length: 1000 }, () => limiter.consume('192.0.2.1')))
    expect((await limiter.peek('192.0.2.1')).remaining).toBe(0)
    expect(await bytes()).toBeLessThan(220)
  })
})

test.each(ALGORITHMS)('a %s settlement of thousands of units is one write', async (algorithm) => {
  const limiter = kit.limiter({ algorithm, limit: 10_000_000, window: '1y' })
  const reservations = await times(200, () => limiter.reserve('a', 4000))
  await reservations.pop().settle(1)
  const counts = await countCommands(kit.redis, () => Promise.all(reservations.map(({ settle }) => settle(1))))
  expect(counts.setrange + (counts.set ?? 0)).toBe(199)
  expect((await limiter.inspect('a'))[0].used).toBeLessThanOrEqual(200)
})

test('denials are remembered for 10,000 clients at most', () => {
  const denials = new Denials({ madeAt: 0 })
  const quotasFor = (key) => [{ key: `${key}`, cost: 1, plan: { limit: 1, capacity: 1 } }]
  for (let key = 0; key <= 10_000; key++) {
    const tightest = { quota: quotasFor(key)[0], used: 1, refillMs: 5000, blockedMs: 0, retryAfterMs: 5000 }
    denials.update(quotasFor(key), { allowed: false, states: [tightest], tightest }, 1)
  }
  expect([0, 1].map((key) => denials.get(quotasFor(key), 2)?.allowed)).toEqual([undefined, false])
})

test('a remembered denial does not hold on to a long key', async () => {
  v8.setFlagsFromString('--expose-gc')
  const heap = () => {
    vm.runInNewContext('gc')()
    return process.memoryUsage().heapUsed
  }
  const limiter = kit.limiter({ limit: 0 })
  const before = heap()
  // Trimmed text can be a view of the whole.
  for (const shape of [(text) => text, (text) => text.trim()])
    await repeat(200, (index) => limiter.consume(shape(`client-number-${index}`.padEnd(200_000))))
  expect(heap() - before).toBeLessThan(10e6)
  expect((await limiter.consume('a')).allowed).toBe(false)
})
