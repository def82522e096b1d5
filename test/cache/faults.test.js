const {
  acceptWrites,
  cacheKeys,
  refuseWrites,
  repeat,
  slowLoader,
  startProxy,
  times,
  until,
  useSites,
  waiting,
} = require('../support')

const world = useSites()

describe('in an outage', () => {
  let proxy
  let cache
  beforeEach(async () => {
    proxy = await startProxy(world.server)
    cache = await world.open({ at: proxy.url, timeout: '1s' })
  })

  test.each(['cut', 'swallow'])(
    '(%s) one load runs at a time for a key, and caching resumes afterwards',
    async (fault) => {
      proxy[fault]()
      const loader = slowLoader({ a: 1 })
      const early = times(10, () => cache.getOrLoad('k', loader))
      await loader.reached
      const late = times(10, () => cache.getOrLoad('k', loader))
      await cache.getOrLoad('other', () => 1)
      expect(loader).toHaveBeenCalledTimes(1)
      loader.open()
      expect([...(await early), ...(await late)]).toEqual(Array(20).fill({ a: 1 }))
      // Another process may have invalidated the key before the late callers came, so they share a load of their own.
      expect(loader).toHaveBeenCalledTimes(2)
      expect(world.codes()).toEqual(['ERK_REDIS_UNAVAILABLE'])
      proxy.restore()
      await until(
        async () =>
          (await cache.getOrLoad('k', () => 'stored')) && (await cache.getOrLoad('k', () => 'miss')) === 'stored',
      )
    },
  )

  test('invalidations reject, and a write says that it was made', async () => {
    proxy.cut()
    for (const invalidate of [() => cache.invalidate('k'), () => cache.invalidateTags(['t']), cache.clear])
      await expect(invalidate()).rejects.toMatchObject({ code: 'ERK_REDIS_UNAVAILABLE' })
    const write = jest.fn()
    await expect(cache.writeThrough('k', write)).rejects.toMatchObject({ code: 'ERK_NOT_INVALIDATED' })
    expect(write).toHaveBeenCalledTimes(1)
  })

  test.each([
    ['invalidate', (cache) => cache.invalidate('k')],
    ['invalidateTags', (cache) => cache.invalidateTags(['t'])],
    ['clear', (cache) => cache.clear()],
    ['set', (cache) => cache.set('k', 'set')],
    ['writeThrough', (cache) => cache.writeThrough('k', () => 'written')],
  ])('%s takes effect afterwards, in every process and on what was made from the value', async (_, invalidate) => {
    const other = await world.open()
    const get = (from, value) => from.getOrLoad('outer', () => from.getOrLoad('k', () => value, { tags: ['t'] }))
    await get(cache, 'old')
    proxy.cut()
    await expect(invalidate(cache)).rejects.toBeDefined()
    proxy.restore()
    await until(async () => (await get(other, 'new')) === 'new')
  })

  test.each([
    ['set', (key, value) => cache.set(key, value)],
    ['writeThrough', (key, value) => cache.writeThrough(key, () => value)],
  ])('after a reconnect, what %s stored stays, and an old value that has come back goes', async (_, write) => {
    const large = 'x'.repeat(20_000)
    await write('lost', 'old')
    const [key] = await world.keys('c2')
    const old = await world.redis.getBuffer(key)
    await Promise.all([write('lost', 'new'), write('small', 'kept'), write('large', large)])
    await world.redis.set(key, old, 'PX', 60_000)
    proxy.dropConnections()
    await until(async () => !(await world.redis.exists(key)))
    await until(async () => (await cache.get('small')) === 'kept' && (await cache.get('large')) === large)
  })

  test('a caller does not join a load that it cannot check', async () => {
    const loader = slowLoader('old')
    const first = cache.getOrLoad('k', loader)
    await loader.reached
    await (await world.open()).invalidate('k')
    proxy.cut()
    expect(await cache.getOrLoad('k', () => 'new')).toBe('new')
    loader.open()
    expect(await first).toBe('old')
  })

  test("a caller does not join a load from before this process's own attempt to invalidate", async () => {
    proxy.cut()
    const loader = slowLoader('old')
    const first = cache.getOrLoad('k', loader)
    await loader.reached
    await cache.invalidate('k').catch(() => {})
    expect(await cache.getOrLoad('k', () => 'new')).toBe('new')
    loader.open()
    await first
  })

  test('those who wait for another process load for themselves', async () => {
    const loader = slowLoader('theirs')
    const first = (await world.open()).getOrLoad('k', loader)
    await loader.reached
    const waiter = await waiting(world, () => cache.getOrLoad('k', () => 'mine'))
    proxy.cut()
    expect(await waiter.result).toBe('mine')
    loader.open()
    await first
  })
})

describe('when Redis is out of memory', () => {
  const fill = () => world.redis.config('SET', 'maxmemory', 1)
  afterEach(() => world.redis.config('SET', 'maxmemory', 0))

  test.each([
    ['invalidate', (cache) => cache.invalidate('k')],
    ['invalidateTags', (cache) => cache.invalidateTags(['t'])],
    ['clear', (cache) => cache.clear()],
    ['writeThrough', (cache) => cache.writeThrough('k', () => 'written')],
  ])('%s is final, and nothing is stored', async (_, invalidate) => {
    const [cache, other] = await times(2, () => world.open())
    const get = (loader) => cache.getOrLoad('k', loader, { tags: ['t'] })
    await get(() => 'stored')
    await fill()
    expect(await get(() => 'miss')).toBe('stored')
    await invalidate(other)

    const [old, fresh] = [slowLoader('old'), slowLoader('new')]
    const first = get(old)
    await old.reached
    await invalidate(other)
    const second = get(fresh)
    await fresh.reached
    const third = get(fresh)
    old.open()
    fresh.open()
    expect([await first, await second, await third]).toEqual(['old', 'new', 'new'])
    expect((await cacheKeys(world)).leased).toEqual([])
    expect(await get(() => 'not stored')).toBe('not stored')
    expect(world.codes()).toEqual(['ERK_REDIS_REFUSED'])
  })

  test.each([
    ['an array', (tags) => tags],
    ['a function', (tags) => () => tags],
  ])('misses with tags from %s leave a bounded number of keys', async (_, asOption) => {
    const cache = await world.open()
    await fill()
    const miss = (key) => cache.getOrLoad(key, () => key, { tags: asOption([`a${key}`, `b${key}`]) })
    await repeat(10, (round) => times(100, (n) => miss(`${round} ${n}`)))
    expect((await world.keys('*')).length).toBeLessThanOrEqual(1)
  })

  test('the callers of one turn still share a load', async () => {
    const cache = await world.open()
    await fill()
    const loader = jest.fn(() => 'value')
    expect(await times(20, () => cache.getOrLoad('k', loader))).toEqual(Array(20).fill('value'))
    expect(loader).toHaveBeenCalledTimes(1)
  })

  test('a Redis that is really full stays within a tenth of maxmemory', async () => {
    const caches = await times(4, () => world.open())
    const used = async () => Number((await world.redis.info('memory')).match(/used_memory:(\d+)/)[1])
    const tags = (key) => Array.from({ length: 10 }, (_, n) => `${key} ${n}`)
    const miss = (key, n) => caches[n % 4].getOrLoad(key, () => 'x'.repeat(1000), { tags: tags(key) })
    await world.redis.setrange(`${world.prefix}ballast`, 8_000_000, 'x')
    const maxmemory = (await used()) + 200_000
    await world.redis.config('SET', 'maxmemory', maxmemory)
    await repeat(40, (round) => times(50, (n) => miss(`${round} ${n}`, n)))
    expect(await used()).toBeLessThan(maxmemory * 1.1)
    expect(world.codes()).toEqual(['ERK_REDIS_REFUSED'])
  })

  test('Cache-Status does not say stored', async () => {
    const site = await world.site((_req, res) => res.send('page'))
    await fill()
    expect(await site.get()).toMatchObject({ text: 'page', cache: 'fwd=uri-miss; detail=redis-unavailable' })
  })

  test('the invalidation of a late tag is final', async () => {
    const cache = await world.open()
    const loader = async () => {
      await fill()
      await cache.invalidateTags(['t'])
      await world.redis.config('SET', 'maxmemory', 0)
      return 'old'
    }
    await cache.getOrLoad('k', loader, { tags: () => ['t'] })
    expect(await cache.get('k')).toBeUndefined()
  })
})

test('hits go on while Redis refuses writes', async () => {
  const cache = await world.open()
  await times(20, (key) => cache.getOrLoad(key, () => 'stored'))
  await refuseWrites(world.redis)
  try {
    expect(await repeat(21, (key) => cache.getOrLoad(key, () => 'loaded'))).toEqual([
      ...Array(20).fill('stored'),
      'loaded',
    ])
  } finally {
    await acceptWrites(world.redis)
  }
})
