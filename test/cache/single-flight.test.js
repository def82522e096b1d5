const { setTimeout: sleep } = require('node:timers/promises')
const { createCache } = require('express-redis-kit')
const request = require('supertest')
const { leaseEnd } = require('../../dist/cache/entry')
const {
  cacheKeys,
  connect,
  gate,
  countCommands,
  repeat,
  slowLoader,
  stall,
  startInstance,
  startProxy,
  times,
  until,
  useCaches,
  waiting,
} = require('../support')

const world = useCaches()

/** Counts arrivals and loads in Redis, and holds each load until the key `go` exists. */
function createApp({ url, prefix }) {
  const kit = require('express-redis-kit')
  const redis = kit.createRedis(url)
  const cache = kit.createCache({ redis, prefix, timeout: '10s' })
  const load = async () => {
    const loads = await redis.incr(`${prefix}loads`)
    while (!(await redis.exists(`${prefix}go`))) await new Promise((resolve) => setTimeout(resolve, 10))
    return { loads }
  }
  return require('express')()
    .use((_req, _res, next) => redis.incr(`${prefix}arrived`, () => next()))
    .get('/data', async (_req, res) => res.json(await cache.getOrLoad('k', load)))
    .get('/page', kit.responseCache({ cache, ttl: '1m' }), async (_req, res) => res.json(await load()))
}

const start = () => startInstance(createApp, { url: world.server.url, prefix: world.prefix })
const count = async (name) => Number(await world.redis.get(world.prefix + name))
const entryKey = (key) => `${world.prefix}c2:{value ${key}}`
const leaseEndOf = async (key) => leaseEnd(await world.redis.getBuffer(entryKey(key)))

async function renewal(key) {
  const before = await leaseEndOf(key)
  await until(async () => (await leaseEndOf(key)) !== before)
}

test('200 requests on 4 processes make one load, in the data cache and in the response cache', async () => {
  const instances = await times(4, start)
  for (const path of ['/data', '/page']) {
    await world.redis.del(['loads', 'go', 'arrived'].map((name) => world.prefix + name))
    const answers = times(200, (n) =>
      request(instances[n % 4].url)
        .get(path)
        .set('Host', 'shop.test'),
    )
    await until(async () => (await count('arrived')) === 200)
    await world.redis.set(`${world.prefix}go`, 1)
    expect((await answers).map(({ body }) => body)).toEqual(Array(200).fill({ loads: 1 }))
    expect(await count('loads')).toBe(1)
  }
})

test('the lease of a killed process runs out within 4 s, and a waiter takes over', async () => {
  const [instance, cache] = await Promise.all([start(), world.open()])
  fetch(`${instance.url}/data`).catch(() => {})
  await until(() => count('loads'))
  const waiter = await waiting(world, () => cache.getOrLoad('k', () => 'taken over'))
  await instance.kill()
  expect((await leaseEndOf('k')) - Date.now()).toBeLessThanOrEqual(4000)
  expect(await waiter.result).toBe('taken over')
})

test('a waiter sees at its next poll that a lease has run out', async () => {
  const cache = await world.open()
  await cache.getOrLoad('teaches Redis the scripts', () => 1)
  const token = 'L'.repeat(16)
  await world.redis.set(entryKey('k'), token + (Date.now() + 4000))
  const waiter = await waiting(world, () => cache.getOrLoad('k', () => 'taken over'))
  const { evalsha } = await countCommands(world.redis, async () => {
    await world.redis.set(entryKey('k'), token + Date.now())
    expect(await waiter.result).toBe('taken over')
  })
  // A whole round of polls is 16 runs.
  expect(evalsha).toBeLessThan(14)
})

test('a long load renews its lease, and its waiters cost Redis little', async () => {
  const [one, two] = await times(2, () => world.open())
  const loader = slowLoader('value')
  const first = one.getOrLoad('k', loader)
  await loader.reached
  const waiters = times(500, () => two.getOrLoad('k', loader))
  const { evalsha } = await countCommands(world.redis, () => sleep(5000))
  loader.open()
  expect(new Set([await first, ...(await waiters)])).toEqual(new Set(['value']))
  expect(loader).toHaveBeenCalledTimes(1)
  expect(evalsha).toBeLessThan(200)
})

test('a load that blocks its process until its lease has run out is stored, if nobody took over', async () => {
  const cache = await world.open()
  const loader = async () => {
    stall((await leaseEndOf('k')) - Date.now() + 100)
    return 'value'
  }
  await cache.getOrLoad('k', loader)
  expect([await cache.get('k'), world.errors]).toEqual(['value', []])
})

test('a load that blocks its process beyond loadTimeout is not stored', async () => {
  const cache = await world.open({ loadTimeout: 200 })
  const loader = () => {
    stall(300)
    return 'late'
  }
  expect(await cache.getOrLoad('k', loader)).toBe('late')
  expect([await cache.get('k'), world.codes()]).toEqual([undefined, ['ERK_LOAD_TOO_SLOW']])
})

test('a holder keeps its lease though each round trip takes over a second', async () => {
  const proxy = await startProxy(world.server)
  const [far, near] = await Promise.all([world.open({ at: proxy.url, timeout: '30s' }), world.open()])
  const loader = slowLoader('value')
  const first = far.getOrLoad('k', loader)
  await loader.reached
  proxy.latency = 1500
  const second = await waiting(world, () => near.getOrLoad('k', loader))
  for (const _ of [1, 2, 3]) await renewal('k')
  proxy.latency = 0
  loader.open()
  expect([await first, await second.result, loader.mock.calls.length]).toEqual(['value', 'value', 1])
})

test('renewals do not pile up while Redis is slow to answer', async () => {
  const proxy = await startProxy(world.server)
  const [far, near] = await Promise.all([world.open({ at: proxy.url, timeout: '30s' }), world.open()])
  const loader = slowLoader('value')
  const loads = [far.getOrLoad('slow', loader), near.getOrLoad('quick', loader)]
  await until(() => loader.mock.calls.length === 2)
  await renewal('slow')
  proxy.hold('replies')
  await renewal('quick')
  await renewal('quick')
  const lastRenewed = await leaseEndOf('slow')
  await renewal('quick')
  await renewal('quick')
  expect(await leaseEndOf('slow')).toBe(lastRenewed)
  proxy.restore()
  loader.open()
  expect([await Promise.all(loads), await near.get('slow')]).toEqual([['value', 'value'], 'value'])
})

test('a lease lives on while its value is on a slow way to Redis', async () => {
  const proxy = await startProxy(world.server)
  const [far, near] = await Promise.all([world.open({ at: proxy.url }), world.open()])
  await far.getOrLoad('teaches Redis the scripts', () => 'x'.repeat(20_000))
  // The upload takes 6 s, and a lease that is not renewed lasts 4.
  proxy.bytesPerSecond = 500_000
  const loader = slowLoader('x'.repeat(3_000_000))
  const first = far.getOrLoad('k', loader)
  await loader.reached
  const second = await waiting(world, () => near.getOrLoad('k', loader))
  loader.open()
  expect([(await first).length, (await second.result).length]).toEqual([3_000_000, 3_000_000])
  expect(loader).toHaveBeenCalledTimes(1)
  expect(world.errors).toEqual([])
})

test('3 MB values behind a 10 MB/s link are loaded once each', async () => {
  const proxy = await startProxy(world.server)
  const caches = await times(2, () => world.open({ at: proxy.url }))
  proxy.bytesPerSecond = 10_000_000
  const loader = jest.fn(() => 'x'.repeat(3_000_000))
  await times(6, (n) => repeat(2, () => caches[n % 2].getOrLoad(n % 3, loader)))
  expect(loader).toHaveBeenCalledTimes(3)
  expect(world.errors).toEqual([])
})

test('a failure reaches all who waited, here and elsewhere, and is not stored', async () => {
  const [one, two] = await times(2, () => world.open())
  const error = new Error('down')
  const loader = slowLoader(error)
  const first = one.getOrLoad('k', loader)
  await loader.reached
  const near = await waiting(world, () => one.getOrLoad('k', loader))
  const far = await waiting(world, () => two.getOrLoad('k', loader))
  loader.open()
  await expect(first).rejects.toBe(error)
  await expect(near.result).rejects.toBe(error)
  await expect(far.result).rejects.toMatchObject({ code: 'ERK_LOAD_FAILED' })
  expect(loader).toHaveBeenCalledTimes(1)
  expect(await two.getOrLoad('k', () => 'again')).toBe('again')
})

test.each(['this', 'another'])('after loadTimeout a waiter in %s process takes over', async (where) => {
  const one = await world.open()
  const two = where === 'this' ? one : await world.open()
  const hanging = slowLoader('late')
  const first = one.getOrLoad('k', hanging, { loadTimeout: 300 })
  await hanging.reached
  const loader = jest.fn(() => 'second')
  expect(await times(5, () => two.getOrLoad('k', loader))).toEqual(Array(5).fill('second'))
  expect(loader).toHaveBeenCalledTimes(1)
  expect(world.codes()).toEqual(['ERK_LOAD_TOO_SLOW'])
  hanging.open()
  expect(await first).toBe('late')
  expect(await one.getOrLoad('k', loader)).toBe('second')
})

test('when no load ever settles, the waiters give up', async () => {
  const cache = await world.open({ loadTimeout: 200 })
  const never = jest.fn(() => new Promise(() => {}))
  const errors = []
  for (let n = 0; n < 20; n++) cache.getOrLoad('k', never).catch(({ code }) => errors.push(code))
  await until(() => errors.length + never.mock.calls.length === 20)
  expect(never.mock.calls.length).toBeLessThanOrEqual(3)
  expect(new Set(errors)).toEqual(new Set(['ERK_LOAD_TIMEOUT']))
})

test('an unrelated invalidation does not start a second load beside one with late tags', async () => {
  const cache = await world.open()
  const options = { tags: () => [] }
  const loader = slowLoader('value')
  const first = cache.getOrLoad('k', loader, options)
  await loader.reached
  await cache.invalidateTags(['unrelated'])
  const second = await waiting(world, () => cache.getOrLoad('k', loader, options))
  loader.open()
  expect([await first, await second.result]).toEqual(['value', 'value'])
  expect(loader).toHaveBeenCalledTimes(1)
})

test.each([
  ['an AbortError', () => AbortSignal.abort().reason],
  ['an error that an abort caused', () => new Error('query failed', { cause: AbortSignal.abort().reason })],
])("%s is its caller's own, and those who waited load for themselves", async (_, makeError) => {
  const [one, two] = await times(2, () => world.open())
  const aborted = gate()
  const first = one.getOrLoad('k', () => aborted.pass().then(() => Promise.reject(makeError())))
  await aborted.reached
  const loader = jest.fn(() => 'value')
  const near = await waiting(world, () => one.getOrLoad('k', loader))
  const far = await waiting(world, () => two.getOrLoad('k', loader))
  aborted.open()
  await expect(first).rejects.toBeDefined()
  expect([await near.result, await far.result, loader.mock.calls.length]).toEqual(['value', 'value', 1])
})

describe('a loader that would wait for itself fails at once', () => {
  test.each([
    ['its own key', (cache) => cache.getOrLoad('k', () => 1)],
    ['its own key, by way of another', (cache) => cache.getOrLoad('b', () => cache.getOrLoad('k', () => 1))],
    ['its own key, in a list', (cache) => cache.getOrLoadMany(['a', 'k'], () => new Map())],
    [
      'new keys without end',
      (cache) =>
        cache.getOrLoad(0, function deeper(n = 1) {
          return cache.getOrLoad(n, () => deeper(n + 1))
        }),
    ],
  ])('if it asks for %s', async (_, ask) => {
    const cache = await world.open({ loadTimeout: '1h' })
    await expect(cache.getOrLoad('k', () => ask(cache))).rejects.toMatchObject({ code: 'ERK_LOAD_CYCLE' })
    expect((await cacheKeys(world)).leased).toEqual([])
  })

  test('but not work that it has left behind', async () => {
    const cache = await world.open()
    const later = gate()
    const leftover = []
    const leaveWork = () => void leftover.push(later.pass().then(() => cache.getOrLoad('k', () => 2)))
    await cache.getOrLoad('k', leaveWork, { negativeTtl: 0 })
    later.open()
    expect(await Promise.all(leftover)).toEqual([2])
  })
})

test('quit gives up a lease, and the load still answers its caller', async () => {
  const redis = await connect(world.server.url)
  const [closing, other] = [createCache(world.common(redis)), await world.open()]
  const loader = slowLoader('first')
  const first = closing.getOrLoad('k', loader)
  await loader.reached
  await redis.quit()
  expect(await world.keys('c2')).toEqual([])
  loader.open()
  expect([await first, await other.getOrLoad('k', () => 'second'), world.errors]).toEqual(['first', 'second', []])
  await expect(closing.getOrLoad('k', loader)).rejects.toMatchObject({ code: 'ERK_REDIS_CLOSED' })
})

test('a long load is stored though the log no longer reaches back to its start', async () => {
  const cache = await world.open()
  const loader = async () => {
    await until(async () => (await world.keys('ct2')).length)
    await until(async () => (await countCommands(world.redis, () => sleep(100))).setrange)
    await cache.invalidateTags(Array.from({ length: 5000 }, (_, n) => n))
    return 'value'
  }
  await cache.getOrLoad('k', loader, { tags: ['t'] })
  expect(await cache.get('k')).toBe('value')
})
