const { subscribe, unsubscribe } = require('node:diagnostics_channel')
const { createCache } = require('express-redis-kit')
const { age, countCommands, repeat, slowLoader, startProxy, times, until, useCaches, waiting } = require('../support')

const world = useCaches()
let cache
beforeEach(async () => {
  cache = await world.open()
})

const lifespans = async () => Promise.all((await world.keys('c2')).map((key) => world.redis.pttl(key)))

test('a value is loaded once, and again when its lifetime has passed', async () => {
  expect(await cache.getOrLoad('k', () => 1, { ttl: '1m' })).toBe(1)
  expect(await (await world.open()).getOrLoad('k', () => 2)).toBe(1)
  await age(world, 60_000)
  expect(await cache.getOrLoad('k', () => 3)).toBe(3)
  expect(world.errors).toEqual([])
})

test('jitter spreads lifetimes over their last tenth', async () => {
  await times(200, (key) => cache.getOrLoad(key, () => 1, { ttl: 10_000_000 }))
  const spans = await lifespans()
  expect(Math.max(...spans)).toBeLessThanOrEqual(10_000_000)
  expect(Math.min(...spans)).toBeGreaterThan(8_950_000)
  expect(Math.max(...spans) - Math.min(...spans)).toBeGreaterThan(500_000)
})

test('every key expires, and tags outlast their entries', async () => {
  await cache.getOrLoad('k', () => 1, { ttl: '1h', staleIfError: '1h', tags: () => ['late'] })
  await cache.getOrLoad('short', () => 1, { ttl: '1m', tags: ['late'] })
  const longest = Math.max(...(await lifespans()))
  for (const key of await world.keys('ct2')) expect(await world.redis.pttl(key)).toBeGreaterThan(longest)
  for (const key of await world.keys('*')) expect(await world.redis.pttl(key)).toBeGreaterThan(0)
})

describe('negative results', () => {
  test.each([null, undefined])('%s is kept for negativeTtl, and never served stale', async (nothing) => {
    await cache.getOrLoad('k', () => nothing, { ttl: '1h', negativeTtl: '1m', staleIfError: '1h' })
    expect(await cache.getOrLoad('k', () => 1)).toBe(nothing)
    expect((await lifespans())[0]).toBeLessThanOrEqual(60_000)
  })

  test.each([0, '', false])('%p is no negative result', async (value) => {
    await cache.getOrLoad('k', () => value, { negativeTtl: 0 })
    expect(await cache.getOrLoad('k', () => 1)).toBe(value)
  })

  test('negativeTtl 0 keeps none, and ends the stale value', async () => {
    const options = { ttl: '1m', staleIfError: '1h', negativeTtl: 0 }
    await cache.getOrLoad('k', () => 1, options)
    await age(world, 60_000)
    expect(await cache.getOrLoad('k', () => null, options)).toBeNull()
    expect(await world.keys('c2')).toEqual([])
  })
})

describe('stale values', () => {
  const failing = () => Promise.reject(new Error('down'))

  test('staleWhileRevalidate answers at once, with one load behind it', async () => {
    const options = { ttl: '1m', staleWhileRevalidate: '1m' }
    const other = await world.open()
    await cache.getOrLoad('k', () => 'old', options)
    await age(world, 61_000)
    const loader = slowLoader('new')
    expect(await times(20, (n) => (n % 2 ? cache : other).getOrLoad('k', loader, options))).toEqual(
      Array(20).fill('old'),
    )
    await loader.reached
    loader.open()
    await until(async () => (await other.getOrLoad('k', loader, options)) === 'new')
    expect(loader).toHaveBeenCalledTimes(1)
  })

  test('a failure behind a stale value is reported', async () => {
    await cache.getOrLoad('k', () => 'old', { ttl: '1m', staleWhileRevalidate: '1m' })
    await age(world, 61_000)
    expect(await cache.getOrLoad('k', failing)).toBe('old')
    await until(() => world.errors.length)
    expect(world.errors[0]).toMatchObject({ code: 'ERK_LOAD_FAILED', cause: { message: 'down' } })
  })

  test('staleIfError serves only a failure, and only within its window', async () => {
    const options = { ttl: '1m', staleIfError: '1m' }
    await cache.getOrLoad('k', () => 'old', options)
    await age(world, 61_000)
    expect(await cache.getOrLoad('k', failing, options)).toBe('old')
    expect(world.codes()).toEqual(['ERK_LOAD_FAILED'])
    expect(await cache.getOrLoad('k', () => 'new', options)).toBe('new')
    await age(world, 121_000)
    await expect(cache.getOrLoad('k', failing, options)).rejects.toThrow('down')
  })

  test('past staleWhileRevalidate a caller waits, though staleIfError keeps the entry', async () => {
    await cache.getOrLoad('k', () => 'old', { ttl: '1m', staleWhileRevalidate: '1m', staleIfError: '1h' })
    await age(world, 121_000)
    expect(await cache.getOrLoad('k', () => 'new')).toBe('new')
  })

  test('a value invalidated during the failing load is not served', async () => {
    const options = { ttl: '1m', staleIfError: '1h', tags: ['t'] }
    await cache.getOrLoad('k', () => 'old', options)
    await age(world, 61_000)
    const loader = slowLoader(new Error('down'))
    const call = cache.getOrLoad('k', loader, options)
    await loader.reached
    await cache.invalidateTags(['t'])
    loader.open()
    await expect(call).rejects.toThrow('down')
  })

  test('near its end an entry is refreshed early, by chance', async () => {
    const random = jest.spyOn(Math, 'random').mockReturnValue(0)
    const slow = () => new Promise((resolve) => setTimeout(resolve, 20, 'old'))
    await cache.getOrLoad('k', slow, { ttl: '100s' })
    const loader = jest.fn(() => 'new')
    await cache.getOrLoad('k', loader)
    await age(world, 81_000)
    random.mockReturnValue(0.5)
    await cache.getOrLoad('k', loader)
    await cache.getOrLoad('other', () => 1)
    expect(loader).not.toHaveBeenCalled()
    random.mockReturnValue(0)
    expect(await cache.getOrLoad('k', loader)).toBe('old')
    random.mockRestore()
    await until(async () => (await cache.getOrLoad('k', slow)) === 'new')
  })
})

describe('cost', () => {
  test('the callers of one tick share one read', async () => {
    await cache.getOrLoad('k', () => 1, { tags: ['t'] })
    const counts = await countCommands(world.redis, () =>
      times(100, () => cache.getOrLoad('k', () => 2, { tags: ['t'] })),
    )
    expect(counts.mget).toBe(1)
    expect(counts.time ?? 0).toBeLessThanOrEqual(1)
  })

  test("a hit is a plain MGET, with a read of Redis's clock now and then", async () => {
    const hit = () => countCommands(world.redis, () => cache.getOrLoad('k', () => 1))
    await hit()
    await until(async () => Object.keys(await hit()).join() === 'mget')
    await until(async () => (await hit()).time === 1)
  })

  test('a miss is three round trips, and two while most new keys miss', async () => {
    const proxy = await startProxy(world.server)
    const far = await world.open({ at: proxy.url })
    await far.getOrLoad('warm', () => 1)
    const trips = await repeat(5, async (key) => {
      proxy.sent.length = 0
      await far.getOrLoad(key, () => 2, { tags: ['t'] })
      return proxy.sent.length
    })
    expect([trips[0], trips[4], await cache.get(4)]).toEqual([3, 2, 2])
  })

  test('a process whose new keys turn out to be hits stops asking for their leases', async () => {
    await times(20, (key) => cache.getOrLoad(key, () => 1))
    const counts = await countCommands(world.redis, () => repeat(20, (key) => cache.getOrLoad(key, () => 2)))
    expect(counts.getrange).toBe(3)
  })

  test.each([
    ['names', (tags) => tags],
    ['computes', (tags) => () => tags],
  ])('a caller who %s 10,000 tags gets a hit, until one is invalidated', async (_, asOption) => {
    const options = { tags: asOption(Array.from({ length: 10_000 }, (_, n) => n)) }
    for (const value of [1, 2]) expect(await cache.getOrLoad('k', () => value, options)).toBe(1)
    await cache.invalidateTags([9999])
    expect(await cache.getOrLoad('k', () => 3, options)).toBe(3)
  })

  test('a hit is one round trip, or two the first time that a process meets late tags', async () => {
    const proxy = await startProxy(world.server)
    const far = await world.open({ at: proxy.url })
    await far.getOrLoad('connects', () => 1)
    const trips = async (key, tags) => {
      await cache.getOrLoad(key, () => 1, { tags })
      proxy.sent.length = 0
      expect(await far.getOrLoad(key, () => 2, { tags })).toBe(1)
      return proxy.sent.length
    }
    expect(await trips('named', ['a', 'b'])).toBe(1)
    expect(await trips('late', () => ['a', 'b'])).toBe(2)
    expect(await trips('late', () => ['a', 'b'])).toBe(1)
  })
})

test('a value over maxSize reaches all who waited, and is reported but not stored', async () => {
  const loader = slowLoader('x'.repeat(2000))
  const first = cache.getOrLoad('k', loader, { maxSize: 1000 })
  await loader.reached
  const second = await waiting(world, () => cache.getOrLoad('k', loader))
  loader.open()
  expect([await first, await second.result]).toEqual(Array(2).fill('x'.repeat(2000)))
  expect(loader).toHaveBeenCalledTimes(1)
  expect(world.codes()).toEqual(['ERK_VALUE_TOO_LARGE'])
  expect(await world.keys('c2')).toEqual([])
})

test('hits and misses are published', async () => {
  const seen = []
  const listener = (message, name) => seen.push([name, message])
  const names = ['express-redis-kit:cache:hit', 'express-redis-kit:cache:miss']
  for (const name of names) subscribe(name, listener)
  await cache.getOrLoad('k', () => 1)
  await cache.getOrLoad('k', () => 1)
  for (const name of names) unsubscribe(name, listener)
  expect(seen).toEqual([
    [names[1], { key: 'k' }],
    [names[0], { key: 'k', stale: false }],
  ])
})

describe('input', () => {
  test('keys stay apart however they are spelled, and 7 is "7"', async () => {
    const keys = ['a', 'a}', '{a}', 'a ', 'A', '\ud800', '\ud801', 'x'.repeat(5000), `${'x'.repeat(5000)}y`, '7']
    for (const key of keys) await cache.getOrLoad(key, () => key, { tags: [key] })
    for (const key of keys) expect(await cache.getOrLoad(key, () => 'miss')).toBe(key)
    expect(await cache.getOrLoad(7, () => 'miss')).toBe('7')
  })

  test.each([
    [() => cache.getOrLoad(undefined, () => 1), /key must be text/],
    [() => cache.get(Number.NaN), /not NaN/],
    [() => cache.getOrLoad({}, () => 1), /not an object/],
    [() => cache.getOrLoad('k', Promise.resolve(1)), /loader must be a function/],
    [() => cache.getOrLoad('k', () => 1, { tll: 5 }), /Did you mean ttl/],
    [() => cache.getOrLoad('k', () => 1, { ttl: 'soon' }), /option ttl/],
    [() => cache.getOrLoad('k', () => 1, { tags: 'a' }), /option tags must be an array/],
    [() => cache.getOrLoad('k', () => 1, { tags: () => [undefined] }), /a tag must be text/],
    [() => cache.invalidate(''), /empty text/],
    [() => cache.invalidateTags('a'), /must be an array/],
    [async () => cache.keepFresh('k', () => 1), /option every/],
    [async () => cache.keepFresh('k', () => 1, { every: '1h', ttl: '1m' }), /longer than every/],
    [async () => createCache({}), /option redis/],
    [async () => createCache({ redis: world.redis, local: 'maybe' }), /option local/],
  ])('%s is refused', (act, message) => expect(act()).rejects.toThrow(message))
})
