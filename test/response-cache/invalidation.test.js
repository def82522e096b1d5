const { subscribe, unsubscribe } = require('node:diagnostics_channel')
const { METHODS } = require('node:http')
const express = require('express')
const request = require('supertest')
const { createCache, responseCache } = require('express-redis-kit')
const {
  age,
  countCommands,
  counting,
  gate,
  startCluster,
  startProxy,
  startTestRedis,
  times,
  until,
  useSites,
} = require('../support')

describe.each([
  ['one server', startTestRedis],
  ['Cluster', startCluster],
])('on %s', (_, start) => {
  const world = useSites(start)

  describe.each([
    ['purge', (site) => site.pages.purge('/products/7')],
    ['a tag from the options', (site) => site.cache.invalidateTags(['path:/products/7'])],
    ['a tag from the handler', (site) => site.cache.invalidateTags(['b'])],
    ['clear', (site) => site.cache.clear()],
    ['a PUT', (site) => site.get('/products/7', {}, 'PUT')],
  ])('%s', (_, invalidate) => {
    const options = { tags: (req) => [`path:${req.path}`], staleWhileRevalidate: '1h', staleIfError: '1h' }
    const respond = (req, res, text) =>
      res
        .set('Cache-Tag', 'a, b')
        .vary('Accept')
        .send(req.method === 'GET' ? text : '')

    test('reaches every host, query, variant and scope', async () => {
      let text = 'old'
      const scope = (req) => req.headers.user ?? 'guest'
      const [site, other] = await times(2, () =>
        world.site((req, res) => respond(req, res, text), { ...options, scope }),
      )
      const all = async () => {
        const texts = [await site.text('/products/7?page=2')]
        for (const headers of [{}, { host: 'b' }, { accept: 'b' }, { user: 'b' }])
          texts.push(await site.text('/products/7', headers))
        return texts
      }
      await all()
      text = 'new'
      expect(await all()).toEqual(Array(5).fill('old'))
      await invalidate(other)
      expect(await all()).toEqual(Array(5).fill('new'))
    })

    test('is not undone by a slow handler', async () => {
      const first = gate()
      const handler = async (req, res, run) => respond(req, res, run === 1 ? await first.pass() : 'new')
      const site = await world.site(handler, options)
      const slow = site.text('/products/7')
      await first.reached
      await invalidate(site)
      const later = site.text('/products/7')
      first.open('old')
      expect([await slow, await later, await site.text('/products/7')]).toEqual(['old', 'new', 'new'])
    })
  })
})

describe('on its own', () => {
  const world = useSites()

  test('purge takes a path as Express does, and leaves other paths', async () => {
    const site = await world.site(counting())
    const paths = ['/caf%C3%A9', '/CAF%c3%a9/', '/caf%C3%A9/x', '/%zz']
    for (const path of paths) await site.get(path)
    await site.pages.purge('https://shop.test/café?x')
    const texts = []
    for (const path of paths) texts.push(await site.text(path))
    expect(texts).toEqual(['5', '6', '3', '4'])
    await expect(site.pages.purge('products')).rejects.toThrow('purge() path must be a path')
  })

  test('a safe request, or an unsafe one that fails, invalidates nothing', async () => {
    const site = await world.site((req, res, run) => res.status(req.method === 'POST' ? 403 : 200).send(`${run}`))
    await site.get()
    for (const method of ['POST', 'OPTIONS', ...(METHODS.includes('QUERY') ? ['QUERY'] : [])])
      await site.get('/', {}, method)
    expect(await site.text()).toBe('1')
  })

  test('an unsafe request is answered only once its URL is invalidated', async () => {
    const proxy = await startProxy(world.server)
    let socket
    const handler = (req, res) => {
      socket = req.socket
      res.send('done')
    }
    const site = await world.site(handler, { at: proxy.url })
    const held = proxy.hold('requests')
    const answer = site.text('/', {}, 'DELETE')
    await until(() => held.length)
    expect(socket.bytesWritten).toBe(0)
    proxy.restore()
    expect(await answer).toBe('done')
  })

  test('a page that is invalidated just before its revalidation does not come back by a 304', async () => {
    const proxy = await startProxy(world.server)
    const site = await world.site(counting({ ETag: '"same"' }), { at: proxy.url, tags: ['t'] })
    const other = await world.open()
    await site.get()
    await age(world, 61_000)
    const held = proxy.hold('replies')
    const answer = site.text()
    await until(() => held.length)
    await other.invalidateTags(['t'])
    proxy.restore()
    expect(await answer).toBe('2')
  })

  test('Cache-Tag does not reach the client', async () => {
    const site = await world.site(counting({ 'Cache-Tag': 'a' }))
    for (const headers of [{}, {}, { range: 'bytes=0-1' }])
      expect((await site.get('/', headers)).headers['cache-tag']).toBeUndefined()
  })

  test('a Cache-Tag of null names no tag', async () => {
    const site = await world.site((_req, res) => res.setHeader('Cache-Tag', null).send('page'))
    expect((await site.get('/')).headers['cache-status']).toMatch('stored')
    expect(await world.redis.keys('*{null}')).toEqual([])
  })

  test('key replaces path and query, within one router, and purge still works', async () => {
    const pages = responseCache({ ...world.common(world.redis), ttl: '1m', key: (req) => req.path.slice(1, 2) })
    let runs = 0
    const app = express().use(['/a', '/b'], pages, (_req, res) => res.json(++runs))
    const get = async (path) => (await request(app).get(path).set('Host', 'shop.test')).body
    expect([await get('/a/1?utm'), await get('/a/10'), await get('/b/1')]).toEqual([1, 1, 2])
    await pages.purge('/a/1')
    expect(await get('/a/10')).toBe(3)
  })

  test.each([
    ['on each route', (app, pages, handler) => app.get('/users/:id', pages, handler).get('/posts/:id', pages, handler)],
    ['before both', (app, pages, handler) => app.use(pages).get('/users/:id', handler).get('/posts/:id', handler)],
  ])('two routes whose key is the same text do not share, with the cache %s', async (_, mount) => {
    const pages = responseCache({ ...world.common(world.redis), ttl: '1m', scope: 'public', key: () => 'same' })
    const app = mount(express(), pages, (req, res) => res.send(req.path))
    const get = async (path) => (await request(app).get(path).set('Host', 'shop.test')).text
    const texts = [await get('/users/1'), await get('/posts/1'), await get('/users/2'), await get('/posts/2')]
    expect(texts).toEqual(['/users/1', '/posts/1', '/users/1', '/posts/1'])
  })

  test('a PUT during an outage purges its page afterwards', async () => {
    const proxy = await startProxy(world.server)
    let text = 'old'
    const [site, other] = await times(2, (n) => world.site((_req, res) => res.send(text), n ? {} : { at: proxy.url }))
    await site.get()
    proxy.cut()
    text = 'new'
    expect((await site.get('/', {}, 'PUT')).status).toBe(200)
    proxy.restore()
    await until(async () => (await other.text()) === 'new')
  })

  test("a key does not reach another route's URL", async () => {
    const search = await world.site((_req, res) => res.send('search'), { key: (req) => req.query.q })
    const home = await world.site((_req, res) => res.send('home'))
    expect([await search.text('/search?q=/home'), await home.text('/home')]).toEqual(['search', 'home'])
  })

  test('a hit is one round trip, or two for a later variant', async () => {
    const proxy = await startProxy(world.server)
    const handler = (req, res) => res.set(req.query).send()
    const [near, far] = [
      await world.site(handler, { tags: ['t'] }),
      await world.site(handler, { at: proxy.url, tags: ['t'] }),
    ]
    await far.get('/connects')
    const trips = async (path) => {
      for (const accept of ['a', 'b']) await near.get(path, { accept })
      await far.get(path, { accept: 'b' })
      proxy.sent.length = 0
      expect((await far.get(path, { accept: 'b' })).cache).toMatch(/^hit/)
      return proxy.sent.length
    }
    expect(await trips('/')).toBe(1)
    expect(await trips('/?vary=accept')).toBe(2)
    expect(await trips('/?cache-tag=x')).toBe(1)
    expect(await trips('/?cache-tag=x&vary=accept')).toBe(2)
  })

  test("with a cache's local tier a hit reads nothing from Redis", async () => {
    const site = await world.site(counting(), { local: true })
    await until(async () => !(await countCommands(world.redis, () => site.get())).mget)
    await site.pages.purge('/')
    expect(await site.text()).toBe('2')
  })

  test('in an outage the handler runs once for all who wait, and unsafe requests are answered', async () => {
    const proxy = await startProxy(world.server)
    const first = gate()
    let arrived = 0
    const before = [(_req, _res, next) => next(void arrived++)]
    const site = await world.site(async (_req, res) => res.send(await first.pass()), { at: proxy.url, before })
    proxy.cut()
    const answers = times(10, () => site.get())
    await until(() => arrived === 10 && world.errors.length && site.runs)
    first.open('page')
    expect((await answers).map(({ text }) => text)).toEqual(Array(10).fill('page'))
    expect(site.runs).toBe(1)
    expect((await site.get()).cache).toBe('fwd=uri-miss; detail=redis-unavailable')
    expect(await site.text('/', {}, 'POST')).toBe('page')
    await expect(site.pages.purge('/')).rejects.toMatchObject({ code: 'ERK_REDIS_UNAVAILABLE' })
  })

  test('hits and misses are published', async () => {
    const site = await world.site(counting())
    const seen = []
    const listener = (message, name) => seen.push([name, message])
    const names = ['express-redis-kit:response-cache:hit', 'express-redis-kit:response-cache:miss']
    for (const name of names) subscribe(name, listener)
    await site.get('/a?secret')
    await site.get('/a?secret')
    for (const name of names) unsubscribe(name, listener)
    expect(seen).toEqual([
      [names[1], { path: '/a', reason: 'uri-miss' }],
      [names[0], { path: '/a', stale: false }],
    ])
  })

  test.each([
    [() => ({}), /redis or cache/],
    [() => ({ cache: {} }), /what createCache\(\) returns/],
    [(redis) => ({ cache: createCache({ redis }), prefix: 'other:' }), /prefix/],
    [(redis) => ({ redis, scope: 'private' }), /option scope/],
    [(redis) => ({ redis, key: 'k' }), /option key must be a function/],
    [(redis) => ({ redis, tll: '1m' }), /Did you mean ttl/],
  ])('%s is refused', (options, message) => expect(() => responseCache(options(world.redis))).toThrow(message))
})
