const { repeat, slowLoader, startCluster, startTestRedis, times, useCaches, useSites, waiting } = require('../support')

const options = { tags: () => ['t'] }

describe.each([
  ['one server', startTestRedis],
  ['Cluster', startCluster],
])('among unrelated invalidations on %s', (_, start) => {
  const world = useSites(start)
  const invalidateOthers = (cache, count = 500) => times(count, (n) => cache.invalidateTags([`other ${n}`]))

  test('a cold key loads once', async () => {
    const caches = await times(4, () => world.open())
    const loader = slowLoader('value')
    const calls = times(8, (n) => caches[n % 4].getOrLoad('k', loader, options))
    await loader.reached
    await invalidateOthers(caches[0])
    loader.open()
    expect([await calls, await caches[1].get('k')]).toEqual([Array(8).fill('value'), 'value'])
    expect(loader).toHaveBeenCalledTimes(1)
  })

  test.each([1, 1000, 9000])("the load's own tag is found, in an invalidation of %i", async (count) => {
    const cache = await world.open()
    const loader = async () => {
      await invalidateOthers(cache, 20)
      await cache.invalidateTags(Array.from({ length: count }, (_, n) => (n === count - 1 ? 't' : n)))
      await invalidateOthers(cache, 20)
      return 'old'
    }
    await cache.getOrLoad('k', loader, options)
    expect(await cache.get('k')).toBeUndefined()
  })

  test('a response with a Cache-Tag is stored', async () => {
    const site = await world.site(async (_req, res, run) => {
      await invalidateOthers(site.cache, 20)
      res.set('Cache-Tag', 't').send(`${run}`)
    })
    expect(await repeat(2, () => site.get())).toMatchObject([{ cache: 'fwd=uri-miss; stored' }, { text: '1' }])
  })

  test.each([
    ['its tag', (site) => site.cache.invalidateTags(['t'])],
    ['its path', (site) => site.pages.purge('/')],
    ['everything', (site) => site.cache.clear()],
  ])('Cache-Status does not say stored if %s was invalidated meanwhile', async (_, invalidate) => {
    const site = await world.site(async (_req, res, run) => {
      if (run === 1) await invalidate(site)
      res.set('Cache-Tag', 't').send(`${run}`)
    })
    expect(await repeat(2, () => site.get())).toMatchObject([
      { cache: 'fwd=uri-miss' },
      { text: '2', cache: 'fwd=uri-miss; stored' },
    ])
  })
})

describe('the log', () => {
  const world = useCaches()
  const log = () => `${world.prefix}ci2:{log}`

  test('does not hold an invalidation from before the load against it', async () => {
    const cache = await world.open()
    await cache.getOrLoad('makes the log', () => 1, options)
    await cache.invalidateTags(['t'])
    await cache.getOrLoad('k', () => cache.invalidateTags(['other']).then(() => 'new'), options)
    expect(await cache.get('k')).toBe('new')
  })

  test.each([
    ['trimmed', (cache) => times(4200, (n) => cache.invalidateTags([n]))],
    ['evicted and begun again', (cache) => world.redis.del(log()).then(() => cache.invalidateTags(['other']))],
    ['damaged', (cache) => world.redis.set(log(), 'x').then(() => cache.invalidateTags(['other']))],
  ])('%s, it discards the load', async (_, lose) => {
    const cache = await world.open()
    const loader = async () => {
      await cache.invalidateTags(['t'])
      await lose(cache)
      return 'old'
    }
    await cache.getOrLoad('k', loader, options)
    expect(await cache.get('k')).toBeUndefined()
    expect(await world.redis.memory('USAGE', log())).toBeLessThan(600_000)
  })

  test('lets a later caller share a result that is not stored', async () => {
    const cache = await world.open()
    const loader = slowLoader(null)
    const get = () => cache.getOrLoad('k', loader, { ...options, negativeTtl: 0 })
    const first = get()
    await loader.reached
    await cache.invalidateTags(['other'])
    const second = await waiting(world, get)
    loader.open()
    expect([await first, await second.result]).toEqual([null, null])
    expect(loader).toHaveBeenCalledTimes(1)
  })

  test("a caller with a tags function does not take an untagged load from before its tag's invalidation", async () => {
    const cache = await world.open()
    const loader = slowLoader('old')
    const first = cache.getOrLoad('k', loader)
    await loader.reached
    await cache.invalidateTags(['t'])
    const second = await waiting(world, () => cache.getOrLoad('k', () => 'new', options))
    loader.open()
    expect([await first, await second.result]).toEqual(['old', 'new'])
  })
})
