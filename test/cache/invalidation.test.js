const {
  countCommands,
  slowLoader,
  startCluster,
  startProxy,
  startTestRedis,
  times,
  until,
  useCaches,
  withTwoCaches,
} = require('../support')

const WAYS = [
  ['key', {}, (cache) => cache.invalidate('k')],
  ['tag', { tags: ['a', 'b'] }, (cache) => cache.invalidateTags(['b'])],
  ['late tag', { tags: () => ['a', 'b'] }, (cache) => cache.invalidateTags(['b'])],
  ['clear', {}, (cache) => cache.clear()],
]

describe.each([
  ['one server', startTestRedis],
  ['Cluster', startCluster],
])('on %s', (_, start) => {
  const world = withTwoCaches(useCaches(start))
  let cache
  let other
  beforeEach(() => {
    ;({ cache, other } = world)
  })

  describe.each(WAYS)('invalidation by %s', (way, options, invalidate) => {
    const get = (loader, from = cache) => from.getOrLoad('k', loader, options)

    test('removes the entry, stale windows and all', async () => {
      await cache.getOrLoad('k', () => 'old', { ...options, staleWhileRevalidate: '1h', staleIfError: '1h' })
      expect(await get(() => 'miss', other)).toBe('old')
      await invalidate(other)
      await expect(get(() => Promise.reject(new Error('down')))).rejects.toThrow('down')
      expect(await get(() => 'new')).toBe('new')
      expect(await get(() => 'miss', other)).toBe('new')
    })

    test.each([
      ['getOrLoad', (loader) => get(loader)],
      ['writeThrough', (loader) => cache.writeThrough('k', loader, options)],
      ['keepFresh', (loader) => stopWhenReached(cache.keepFresh('k', loader, { ...options, every: '1h' }), loader)],
    ])('is not undone by a slow %s', async (_, store) => {
      const loader = slowLoader('old')
      const storing = store(loader)
      await loader.reached
      await invalidate(other)
      loader.open()
      await storing
      expect(await get(() => 'new')).toBe('new')
    })

    test.each(['same', 'other'])('keeps a later caller in the %s process off the load under way', async (where) => {
      const loader = slowLoader('old')
      const first = get(loader)
      await loader.reached
      await invalidate(other)
      const second = get(() => 'new', where === 'same' ? cache : other)
      // Only a load whose tags are not known yet has to be waited for.
      await (way === 'late tag' ? times(5, (key) => cache.getOrLoad(key, () => 1)) : second)
      loader.open()
      expect([await first, await second]).toEqual(['old', 'new'])
      expect(await get(() => 'miss')).toBe('new')
    })
  })

  test.each([0, 127, 128, 999])('an entry with 1,000 tags is a hit until tag %i is invalidated', async (tag) => {
    const tags = Array.from({ length: 1000 }, (_, n) => n)
    const get = (value) => cache.getOrLoad('k', () => value, { tags })
    expect([await get('old'), await get('new')]).toEqual(['old', 'old'])
    await cache.invalidateTags([tag])
    expect(await get('new')).toBe('new')
  })

  test('thousands of tags go in one call, and other entries stay', async () => {
    await times(20, (n) => cache.getOrLoad(n, () => 'old', { tags: [`t${n * 250}`] }))
    await other.invalidateTags(Array.from({ length: 4000 }, (_, n) => `t${n}`))
    expect(await times(20, (n) => cache.getOrLoad(n, () => 'new'))).toEqual([
      ...Array(16).fill('new'),
      ...Array(4).fill('old'),
    ])
  })
})

const stopWhenReached = (job, loader) => loader.reached.then(() => job.stop())

describe('under any interleaving', () => {
  const world = useCaches()

  test('invalidating a tag costs the same for any number of entries', async () => {
    const cache = await world.open()
    const costFor = async (count) => {
      await times(count, (key) => cache.getOrLoad(key, () => 1, { tags: ['t'] }))
      return countCommands(world.redis, () => cache.invalidateTags(['t']))
    }
    await cache.invalidateTags(['warm'])
    expect(await costFor(1000)).toEqual(await costFor(1))
  })

  test('a call does not share a read that has gone out', async () => {
    const proxy = await startProxy(world.server)
    const [far, near] = await Promise.all([world.open({ at: proxy.url }), world.open()])
    await far.getOrLoad('k', () => 'old')
    const held = proxy.hold('replies')
    const first = far.getOrLoad('k', () => 'miss')
    await until(() => held.length)
    await near.invalidate('k')
    const second = far.getOrLoad('k', () => 'new')
    proxy.restore()
    expect([await first, await second]).toEqual(['old', 'new'])
  })

  test('a later caller does not wait for a load whose tag was invalidated', async () => {
    const cache = await world.open()
    const loader = slowLoader('old')
    const first = cache.getOrLoad('k', loader, { tags: ['t'] })
    await loader.reached
    await cache.invalidateTags(['t'])
    expect(await cache.getOrLoad('k', () => 'new', { tags: ['t'] })).toBe('new')
    loader.open()
    expect(await first).toBe('old')
  })

  test('an entry that lacks a tag is a miss for a caller who names that tag', async () => {
    const cache = await world.open()
    await cache.getOrLoad('k', () => 'old')
    await cache.invalidateTags(['t'])
    expect(await cache.getOrLoad('k', () => 'new', { tags: ['t'] })).toBe('new')
  })

  test('late tags are stored at the first load, though other tags are invalidated all the time', async () => {
    const cache = await world.open()
    const loader = jest.fn(() => cache.invalidateTags(['unrelated']).then(() => 1))
    for (let n = 0; n < 4; n++) await cache.getOrLoad('k', loader, { tags: () => ['t'] })
    expect(loader).toHaveBeenCalledTimes(1)
  })

  test.each(['c2', 'ct2', 'ca2', 'ci2'])('losing the %s keys brings nothing back', async (kind) => {
    const cache = await world.open()
    const options = { tags: () => ['t'] }
    const loader = slowLoader('old')
    const first = cache.getOrLoad('k', loader, options)
    await loader.reached
    await cache.invalidateTags(['t'])
    await cache.getOrLoad('makes new tokens', () => 1, options)
    await world.redis.del(await world.keys(kind))
    await cache.getOrLoad('makes them again', () => 1, options)
    loader.open()
    await first
    expect(await cache.getOrLoad('k', () => 'new', options)).toBe('new')
  })

  test.each([false, true])(
    'random loads, writes, invalidations and evictions keep it final (local: %s)',
    async (local) => {
      const caches = await times(3, () => world.open({ local }))
      let seed = 1
      const pick = (count) => {
        seed = (seed * 48_271) % 2_147_483_647
        return seed % count
      }
      const pause = () => new Promise((resolve) => setTimeout(resolve, pick(4)))
      const versions = [0, 0, 0]
      const invalidated = [0, 0, 0]
      let reads = 0
      await times(12, async () => {
        for (let step = 0; step < 150; step++) {
          const [cache, key, action] = [caches[pick(3)], pick(3), pick(12)]
          const options = { tags: key ? [key] : () => [key], ttl: 30, staleWhileRevalidate: 30 }
          const load = (version = versions[key]) => pause().then(() => version)
          if (action < 4) {
            const version = ++versions[key]
            const write = () => cache.writeThrough(key, load, options)
            await [() => cache.invalidate(key), () => cache.invalidateTags([key]), cache.clear, write][action]()
            invalidated[key] = Math.max(invalidated[key], version)
          } else if (action === 4) {
            const keys = await world.keys('c*')
            if (keys.length) await world.redis.del(keys[pick(keys.length)])
          } else {
            const least = invalidated[key]
            expect(await cache.getOrLoad(key, load, options)).toBeGreaterThanOrEqual(least)
            reads++
          }
        }
      })
      expect(reads).toBeGreaterThan(500)
    },
  )
})
