// What was made from a cached value is invalidated with it.
const express = require('express')
const { createCache, responseCache } = require('express-redis-kit')
const {
  connect,
  gate,
  slowLoader,
  startCluster,
  startProxy,
  startTestRedis,
  times,
  until,
  useSites,
  waiting,
  withTwoCaches,
} = require('../support')
const { PROTOCOLS } = require('../support/protocols')

const WAYS = [
  ['key', (cache) => cache.invalidate('role')],
  ['tag', (cache) => cache.invalidateTags(['users'])],
  ['set', (cache) => cache.set('role', 'guest', { tags: ['users'] })],
  ['writeThrough', (cache) => cache.writeThrough('role', () => 'guest', { tags: ['users'] })],
]

describe.each([
  ['one server', startTestRedis],
  ['Cluster', startCluster],
])('on %s', (_, start) => {
  const world = withTwoCaches(useSites(start))
  let role
  let cache
  let other
  const getRole = (options) => cache.getOrLoad('role', () => role, { tags: ['users'], ...options })
  beforeEach(() => {
    role = 'admin'
    ;({ cache, other } = world)
  })

  describe.each(WAYS)('an invalidation by %s', (_, invalidate) => {
    const demote = () => {
      role = 'guest'
      return invalidate(other)
    }

    test.each([
      ['a miss', async () => {}, {}],
      ['a hit', () => getRole(), {}],
      ['a value that was not stored', async () => {}, { ttl: () => 0 }],
    ])('reaches a page made from an entry made from %s', async (_, prepare, options) => {
      await prepare()
      const getMenu = () => cache.getOrLoad('menu', () => getRole(options))
      const site = await world.site(async (_req, res) => res.send(await getMenu()))
      expect([await site.text(), await site.text(), site.runs]).toEqual(['admin', 'admin', 1])
      await demote()
      expect([await site.text(), await site.text(), site.runs]).toEqual(['guest', 'guest', 2])
    })

    test('reaches an entry whose load has read the value and is still running', async () => {
      await getRole()
      const slow = gate()
      const loading = cache.getOrLoad('menu', () => getRole().then((value) => slow.pass().then(() => value)))
      await slow.reached
      await demote()
      await getRole()
      slow.open()
      expect([await loading, await cache.getOrLoad('menu', getRole)]).toEqual(['admin', 'guest'])
    })

    test('reaches a page for which earlier middleware has read the value', async () => {
      const before = [async (req, _res, next) => next(void Object.assign(req, { role: await getRole() }))]
      const site = await world.site((req, res) => res.send(req.role), { before, scope: () => 'ann' })
      expect([await site.text(), await site.text(), site.runs]).toEqual(['admin', 'admin', 1])
      await demote()
      expect(await site.text()).toBe('guest')
    })
  })
})

describe('details', () => {
  const world = useSites()

  test.each([
    ['wrap', (cache, load) => cache.wrap('role', load)(7), (cache) => cache.wrap('role', () => {}).invalidate('7')],
    [
      'getOrLoadMany',
      (cache, load) => cache.getOrLoadMany([7], () => new Map([[7, load()]])),
      (cache) => cache.invalidate(7),
    ],
    ['a get that found nothing', (cache) => cache.get(7), (cache) => cache.set(7, 1)],
    [
      'a load that failed',
      (cache) => cache.getOrLoad(7, () => JSON.parse('{')).catch(() => {}),
      (cache) => cache.invalidate(7),
    ],
  ])('%s counts as a use', async (_, use, invalidate) => {
    const cache = await world.open()
    let runs = 0
    const get = () => cache.getOrLoad('outer', () => use(cache, () => 'admin').then(() => ++runs))
    expect([await get(), await get()]).toEqual([1, 1])
    await invalidate(cache)
    expect(await get()).toBe(2)
  })

  test("so does the result of another caller's load", async () => {
    const cache = await world.open()
    const loader = slowLoader('admin')
    const first = cache.getOrLoad('role', loader, { tags: () => ['users'] })
    await loader.reached
    const outer = await waiting(world, () => cache.getOrLoad('menu', () => cache.getOrLoad('role', loader)))
    loader.open()
    expect([await first, await outer.result, await cache.get('menu')]).toEqual(Array(3).fill('admin'))
    await cache.invalidateTags(['users'])
    expect(await cache.get('menu')).toBeUndefined()
  })

  test("a value's expiry, and the invalidation of one that was not used, leave the entry alone", async () => {
    const cache = await world.open()
    await cache.getOrLoad('unused', () => 1)
    await cache.getOrLoad('menu', () => cache.getOrLoad('role', () => 'admin', { ttl: 20 }))
    await until(async () => (await cache.get('role')) === undefined)
    await cache.getOrLoad('role', () => 'admin')
    await cache.invalidate('unused')
    expect(await cache.get('menu')).toBe('admin')
  })

  test.each([...WAYS, ['clear', (cache) => cache.clear()]])(
    '%s reaches an entry under another prefix',
    async (_, invalidate) => {
      const [inner, outer] = [await world.open({ prefix: `${world.prefix}inner:` }), await world.open({ local: true })]
      await outer.getOrLoad('menu', () => inner.getOrLoad('role', () => 'admin', { tags: ['users'] }))
      expect(await outer.get('menu')).toBe('admin')
      await invalidate(inner)
      expect(await outer.get('menu')).toBeUndefined()
    },
  )

  test('an entry made from a value in another Redis is not stored, and that is reported', async () => {
    const inner = createCache(world.common(await connect((await startTestRedis()).url)))
    const outer = await world.open()
    expect(await outer.getOrLoad('menu', () => inner.getOrLoad('role', () => 'admin'))).toBe('admin')
    expect([await outer.get('menu'), world.codes()]).toEqual([undefined, ['ERK_VALUE_NOT_CACHEABLE']])
  })

  test('an entry made from a local copy whose invalidation is still on its way is not stored', async () => {
    const proxy = await startProxy(world.server)
    const [local, cache] = [await world.open({ at: proxy.url, local: true }), await world.open()]
    await cache.set('role', 'admin')
    const get = () => local.get('role')
    await until(async () => {
      proxy.sent.length = 0
      return (await get()) && proxy.sent.length === 0
    })
    proxy.hold('replies')
    // As another process would invalidate it: this one's local tier hears of it only from Redis.
    await world.redis.del(`${world.prefix}c2:{value role}`)
    const [seconds, micros] = await world.redis.time()
    const digest = require('node:crypto').createHash('sha1').update(`${world.prefix}ck2:{value role}`).digest('hex')
    await world.redis.zadd(`${world.prefix}ci2:{log}`, seconds * 1e6 + Number(micros), digest.slice(0, 12))
    const menu = await cache.getOrLoad('menu', () => get().finally(() => proxy.restore()))
    expect([menu, await cache.get('menu')]).toEqual(['admin', undefined])
  })

  test('an entry made from over 10,000 values is not stored, and that is reported', async () => {
    const cache = await world.open()
    await cache.getOrLoad('all', () => times(10_001, (key) => cache.get(key)).then(() => 1))
    expect([await cache.get('all'), world.codes()]).toEqual([undefined, ['ERK_VALUE_TOO_LARGE']])
  })

  describe.each(Object.keys(PROTOCOLS))('over %s, data that router.param has read', (protocol) => {
    test.each([
      ['a tag', (cache) => cache.invalidateTags(['product:7'])],
      ['purge', (_cache, pages) => pages.purge('/7')],
      ['clear', (cache) => cache.clear()],
    ])('is not stored after %s', async (_, invalidate) => {
      const cache = await world.open()
      const pages = responseCache({ cache, ttl: '1m', scope: 'public', tags: (req) => [`product:${req.params.id}`] })
      const read = gate()
      let name = 'old'
      const router = express.Router().param('id', (req, _res, next) => {
        req.name = name
        void read.pass().then(() => next())
      })
      const app = PROTOCOLS[protocol].createApp().use(router.get('/:id', pages, (req, res) => res.send(req.name)))
      const send = await PROTOCOLS[protocol].serve(app)
      const slow = send('/7').answer
      await read.reached
      name = 'new'
      await invalidate(cache, pages)
      read.open()
      expect([(await slow).text, (await send('/7').answer).text]).toEqual(['old', 'new'])
      expect((await send('/7').answer).headers['cache-status']).toMatch('hit')
    })
  })
})
