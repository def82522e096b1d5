const {
  age,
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

describe.each([
  ['one server', startTestRedis, false],
  ['one server, with the local tier', startTestRedis, true],
  ['Cluster, with the local tier', startCluster, true],
])('on %s', (_, start, local) => {
  const world = withTwoCaches(useCaches(start), { local })

  test('get returns a copy of what set stored, until it is replaced or invalidated', async () => {
    const { cache, other } = world
    expect(await other.get('k')).toBeUndefined()
    const value = { at: new Date(5) }
    const setting = cache.set('k', value, { tags: ['t'] })
    value.at = 'changed after the call'
    expect(await setting).toBeUndefined()
    expect([await other.get('k'), await other.getOrLoad('k', () => 'miss')]).toEqual(Array(2).fill({ at: new Date(5) }))
    await cache.set('k', null)
    expect(await other.get('k')).toBeNull()
    await cache.invalidateTags(['t'])
    expect(await other.get('k')).toBeUndefined()
  })

  test('get does not wait for a load, and that load cannot overwrite a set', async () => {
    const { cache, other } = world
    const loader = slowLoader('old')
    const loading = other.getOrLoad('k', loader)
    await loader.reached
    expect([await cache.get('k'), await other.get('k')]).toEqual([undefined, undefined])
    await cache.set('k', 'new')
    expect(await other.getOrLoad('k', loader)).toBe('new')
    loader.open()
    await loading
    expect(await other.get('k')).toBe('new')
  })

  test('of sets that race, one stays', async () => {
    const { cache, other } = world
    await times(10, (n) => (n % 2 ? cache : other).set('k', n, { tags: [] }))
    expect(await cache.get('k')).toEqual(expect.any(Number))
  })

  describe.each([
    ['writeThrough', (value) => world.cache.writeThrough('k', () => value)],
    ['set', (value) => world.cache.set('k', value)],
  ])('%s without tags', (_, write) => {
    const read = (value) => world.other.getOrLoad('k', () => value, { tags: ({ team }) => [team] })

    test.each([
      ['no entry', async () => {}],
      ['an entry with other tags', () => read({ team: 'a' })],
      ['an invalidated entry', () => read({ team: 'b' }).then(() => world.cache.invalidateTags(['b']))],
    ])('over %s does not survive a tag that readers give by function', async (_, prepare) => {
      await prepare()
      await write({ team: 'b', written: true })
      await world.cache.invalidateTags(['b'])
      expect(await read({ team: 'b' })).toEqual({ team: 'b' })
    })

    test('is a hit for those readers if it inherited their tags', async () => {
      await read({ team: 'a' })
      await write({ team: 'a', written: true })
      expect(await read({ team: 'a' })).toEqual({ team: 'a', written: true })
    })
  })
})

describe('details', () => {
  const world = useCaches()

  test('get takes no lease, and returns nothing stale', async () => {
    const cache = await world.open()
    await cache.set('k', 1, { ttl: '1m', staleWhileRevalidate: '1h' })
    await age(world, 61_000)
    const counts = await countCommands(world.redis, async () => {
      expect([await cache.get('k'), await cache.get('cold')]).toEqual([undefined, undefined])
    })
    expect([counts.set, counts.getrange]).toEqual([undefined, undefined])
  })

  test('a set of what cannot be cached leaves the old value', async () => {
    const cache = await world.open()
    await cache.set('k', 1)
    await expect(cache.set('k', () => {})).rejects.toMatchObject({ code: 'ERK_VALUE_NOT_CACHEABLE' })
    expect(await cache.get('k')).toBe(1)
  })

  test('a set of too large a value removes the old one', async () => {
    const cache = await world.open({ maxSize: 10 })
    for (const value of [1, 'x'.repeat(20)]) await cache.set('k', value)
    expect([await cache.get('k'), world.codes()]).toEqual([undefined, ['ERK_VALUE_TOO_LARGE']])
  })

  test('in an outage get misses, and set rejects', async () => {
    const proxy = await startProxy(world.server)
    const cache = await world.open({ at: proxy.url, timeout: '1s' })
    await cache.set('k', 1)
    proxy.cut()
    expect([await cache.get('k'), world.codes()]).toEqual([undefined, ['ERK_REDIS_UNAVAILABLE']])
    await expect(cache.set('k', 2)).rejects.toMatchObject({ code: 'ERK_REDIS_UNAVAILABLE' })
  })

  test("a tags function that needs the loader's own object still gets hits", async () => {
    const cache = await world.open()
    class User {
      toJSON() {
        return {}
      }
      getTags() {
        return ['t']
      }
    }
    const loader = jest.fn(() => new User())
    await cache.set('k', {})
    for (const _ of [1, 2, 3]) await cache.getOrLoad('k', loader, { tags: (user) => user.getTags() })
    expect(loader).toHaveBeenCalledTimes(1)
  })

  test("a caller's own tags function counts, and two callers do not replace each other's entry for ever", async () => {
    const cache = await world.open()
    let loads = 0
    const get = (field) =>
      cache.getOrLoad('k', () => ({ team: 'a', org: 'b', load: ++loads }), { tags: (user) => [user[field]] })
    await get('team')
    await cache.invalidateTags(['b'])
    for (const field of ['org', 'team', 'org']) expect((await get(field)).load).toBe(2)
    await cache.invalidateTags(['b'])
    expect((await get('team')).load).toBe(3)
  })

  describe('ttl as a function', () => {
    const options = { ttl: (token) => token.ttl }

    test.each([60_000, 60_000.9, '1m'])('%p is the lifetime', async (ttl) => {
      const cache = await world.open()
      await cache.getOrLoad('k', () => ({ ttl }), options)
      await age(world, 30_000)
      expect(await cache.get('k')).toEqual({ ttl })
      await age(world, 30_000)
      expect(await cache.get('k')).toBeUndefined()
    })

    test.each([0, 0.5, -1, '-5s'])('%p stores nothing, and ends the old entry', async (ttl) => {
      const cache = await world.open()
      const stale = { ...options, staleWhileRevalidate: '1h' }
      expect(await cache.getOrLoad('cold', () => ({ ttl }), stale)).toEqual({ ttl })
      await cache.set('k', 1)
      await cache.set('k', { ttl }, stale)
      expect(await world.keys('c2')).toEqual([])
    })

    test.each([undefined, Number.NaN, 'soon', Number.POSITIVE_INFINITY])('%p is refused', async (ttl) => {
      const cache = await world.open()
      await expect(cache.getOrLoad('k', () => ({ ttl }), options)).rejects.toThrow(/option ttl returns must be/)
    })

    test('a negative result keeps to negativeTtl', async () => {
      const cache = await world.open()
      for (const value of [null, { ttl: 1 }]) expect(await cache.getOrLoad('k', () => value, options)).toBeNull()
    })

    test('the time that the value takes to reach Redis counts', async () => {
      const proxy = await startProxy(world.server)
      const [far, near] = await Promise.all([world.open({ at: proxy.url }), world.open()])
      let saidAt
      const ttl = () => {
        proxy.hold('requests')
        saidAt = performance.now()
        return 1000
      }
      const loading = far.getOrLoad('k', () => 'token', { ttl, staleIfError: '1h' })
      await until(() => performance.now() - saidAt > 1000)
      proxy.restore()
      await loading
      expect([(await world.keys('c2')).length, await near.get('k')]).toEqual([1, undefined])
    })
  })

  test.each([
    ['holds a function', () => ({ save() {} }), {}, 'ERK_VALUE_NOT_CACHEABLE'],
    ['has a bad tag', () => ({}), { tags: ({ id }) => [id] }, 'ERK_BAD_KEY'],
    ['makes the tags function throw', () => null, { tags: ({ id }) => [id] }, 'ERK_VALUE_NOT_CACHEABLE'],
    ['has a bad ttl', () => ({}), { ttl: ({ ttl }) => ttl }, 'ERK_BAD_OPTION'],
  ])('writeThrough says that the write was made if its result %s', async (_, write, options, code) => {
    const cache = await world.open()
    await cache.set('k', 'old')
    const message = expect.stringMatching(/^The write was made/)
    await expect(cache.writeThrough('k', write, options)).rejects.toMatchObject({ code, message })
    expect(await cache.get('k')).toBeUndefined()
  })
})
