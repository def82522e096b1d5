const {
  age,
  countCommands,
  gate,
  slowLoader,
  startCluster,
  startProxy,
  startTestRedis,
  times,
  until,
  useCaches,
  withTwoCaches,
} = require('../support')

const range = (count) => Array.from({ length: count }, (_, index) => index)
const labelling = (label) => jest.fn((keys) => new Map(keys.map((key) => [key, `${label} ${key}`])))

describe.each([
  ['one server', startTestRedis, false],
  ['Cluster, with the local tier', startCluster, true],
])('on %s', (_, start, local) => {
  const world = withTwoCaches(useCaches(start), { local })

  test('the loader is called once, with the missing keys as they were given', async () => {
    const { cache, other } = world
    await times(50, (n) => other.set(2 * n, `old ${2 * n}`))
    const loader = labelling('new')
    const expected = range(100).map((key) => `${key % 2 ? 'new' : 'old'} ${key}`)
    for (const from of [cache, other]) expect(await from.getOrLoadMany(range(100), loader)).toEqual(expected)
    expect(loader).toHaveBeenCalledTimes(1)
    expect(loader.mock.calls[0][0]).toEqual(range(100).filter((key) => key % 2))
  })

  test('overlapping lists in any order load each key once', async () => {
    const { cache, other } = world
    const loaded = []
    const { pass, open } = gate()
    const loader = async (keys) => {
      loaded.push(...keys)
      await pass()
      return new Map(keys.map((key) => [key, key * 2]))
    }
    const lists = [range(60), range(100).reverse(), range(100).slice(40), range(100).filter((key) => key % 3)]
    const calls = times(4, (n) => (n % 2 ? cache : other).getOrLoadMany(lists[n], loader))
    await until(() => loaded.length >= 100)
    open()
    expect(await calls).toEqual(lists.map((keys) => keys.map((key) => key * 2)))
    expect(loaded).toHaveLength(100)
  })

  test.each(['same', 'other'])('a key that the %s process is loading holds up no other', async (where) => {
    const { cache, other } = world
    const slow = slowLoader('theirs')
    const theirs = (where === 'same' ? cache : other).getOrLoad('b', slow)
    await slow.reached
    const loader = labelling('mine')
    const call = cache.getOrLoadMany(['a', 'b', 'c'], loader)
    await until(() => other.get('c'))
    slow.open()
    expect([await theirs, await call]).toEqual(['theirs', ['mine a', 'theirs', 'mine c']])
    expect(loader.mock.calls).toEqual([[['a', 'c']]])
  })

  test.each([
    ['key', () => world.other.invalidate('b')],
    ['tag', () => world.other.invalidateTags(['old b/b'])],
  ])('an invalidation by %s during the load affects only its key', async (_, invalidate) => {
    const { cache, other } = world
    const options = { tags: (value, key) => [`${value}/${key}`] }
    const loader = (keys) => invalidate().then(() => labelling('old')(keys))
    await cache.getOrLoadMany(['a', 'b', 'c'], loader, options)
    expect(await other.getOrLoadMany(['a', 'b', 'c'], labelling('new'), options)).toEqual(['old a', 'new b', 'old c'])
  })
})

describe('details', () => {
  const world = useCaches()
  let cache
  beforeEach(async () => {
    cache = await world.open()
  })

  test('a key that a Map leaves out is a negative result, and a repeated key loads once', async () => {
    const loader = jest.fn(() => new Map([['1', 'one']]))
    for (const _ of [1, 2]) expect(await cache.getOrLoadMany([1, 2, '1'], loader)).toEqual(['one', undefined, 'one'])
    expect(await cache.getOrLoadMany([], loader)).toEqual([])
    expect(loader.mock.calls).toEqual([[[1, 2]]])
  })

  test('a loader may sort or use up its keys', async () => {
    expect(await cache.getOrLoadMany(['b', 'a'], (keys) => labelling('v')(keys.sort()))).toEqual(['v b', 'v a'])
    expect(await cache.getOrLoadMany(['d', 'c'], (keys) => labelling('v')(keys.splice(0)))).toEqual(['v d', 'v c'])
  })

  test('a ttl function gets the key', async () => {
    await cache.getOrLoadMany([0, 60_000], labelling('v'), { ttl: (_value, key) => key })
    expect([await cache.get(0), await cache.get(60_000)]).toEqual([undefined, 'v 60000'])
  })

  test.each([
    [['a', 'b'], () => ['row b', 'row a'], /must be a Map.*not an array/],
    [['a'], () => ({ a: 1 }), /must be a Map/],
    [['a'], () => new Map([[{}, 1]]), /keys are those that it was given/],
    [['a', 'user:1'], () => new Map([[1, 'row']]), /keys are those that it was given/],
    [['a', 'b'], () => Promise.reject(new Error('down')), /down/],
    [['a', undefined], () => [], /a key must be text/],
    ['a', () => [], /keys must be an array/],
  ])('%j with %s rejects, and leaves nothing', async (keys, loader, message) => {
    await expect(cache.getOrLoadMany(keys, loader)).rejects.toThrow(message)
    expect(await cache.getOrLoad('a', () => 'miss')).toBe('miss')
  })

  test('stale keys are answered at once, and refreshed in one call', async () => {
    const options = { ttl: '1m', staleWhileRevalidate: '1h' }
    await cache.getOrLoadMany(['a', 'b'], labelling('old'), options)
    await age(world, 61_000)
    const loader = slowLoader(labelling('new')(['a', 'b']))
    expect(await cache.getOrLoadMany(['a', 'b'], loader, options)).toEqual(['old a', 'old b'])
    loader.open()
    await until(async () => (await cache.get('b')) === 'new b')
    expect(loader).toHaveBeenCalledTimes(1)
  })

  test('staleIfError covers a failed call', async () => {
    await cache.getOrLoadMany(['a', 'b'], labelling('old'), { ttl: '1m', staleIfError: '1h' })
    await age(world, 61_000)
    expect(await cache.getOrLoadMany(['a', 'b'], () => Promise.reject(new Error('down')))).toEqual(['old a', 'old b'])
  })

  test('in an outage overlapping lists still share their loads', async () => {
    const proxy = await startProxy(world.server)
    const far = await world.open({ at: proxy.url, timeout: '1s' })
    proxy.cut()
    const loader = labelling('v')
    const lists = await Promise.all([far.getOrLoadMany([1, 2], loader), far.getOrLoadMany([3, 2], loader)])
    expect(lists.flat()).toEqual(['v 1', 'v 2', 'v 3', 'v 2'])
    expect(loader.mock.calls.flat(2).sort()).toEqual([1, 2, 3])
  })

  test('a list of 100 misses takes a few script runs', async () => {
    await cache.getOrLoad('warm', () => 1)
    const { evalsha } = await countCommands(world.redis, () => cache.getOrLoadMany(range(100), labelling('v')))
    expect(evalsha).toBeLessThanOrEqual(4)
  })

  test('a list has at most 10,000 keys', async () => {
    const loader = labelling('v')
    for (const _ of [1, 2]) expect((await cache.getOrLoadMany(range(10_000), loader))[9999]).toBe('v 9999')
    expect([loader.mock.calls.length, world.errors]).toEqual([1, []])
    await expect(cache.getOrLoadMany(range(10_001), loader)).rejects.toThrow('at most 10000 keys')
  })
})
