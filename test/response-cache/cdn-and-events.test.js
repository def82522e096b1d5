const { subscribe, unsubscribe } = require('node:diagnostics_channel')
const express = require('express')
const request = require('supertest')
const { responseCache } = require('express-redis-kit')
const { age, counting, startProxy, until, useSites } = require('../support')

const world = useSites()

/** The messages that are published on some channels until the test ends. */
const listeners = []
function listenTo(...names) {
  const seen = []
  for (const name of names) {
    const listener = [`express-redis-kit:${name}`, (message) => seen.push(message)]
    listeners.push(listener)
    subscribe(...listener)
  }
  return seen
}
afterEach(() => {
  for (const listener of listeners.splice(0)) unsubscribe(...listener)
})

describe('ignoreQuery', () => {
  test.each([[['utm_*', 'fbclid']], ['utm_*, fbclid']])(
    '%j is left out of the key, and hidden from the handler',
    async (ignoreQuery) => {
      const logged = []
      const before = [(req, res, next) => next(void res.on('finish', () => logged.push(req.originalUrl)))]
      const site = await world.site(({ url, originalUrl, query }, res) => res.json([url, originalUrl, query]), {
        ignoreQuery,
        before,
      })
      const paths = ['/p?utm_source=a&id=1&fbclid=x', '/p?id=1', '/p?%75tm_x&id=1&fbclid[a]=1']
      for (const path of paths) expect(JSON.parse(await site.text(path))).toEqual(['/p?id=1', '/p?id=1', { id: '1' }])
      expect([site.runs, logged]).toEqual([1, paths])
      for (const path of ['/p?utm_a=1', '/p', '/p?fbclid2=1', '/p?xutm_a=1']) await site.get(path)
      expect(site.runs).toBe(4)
    },
  )
})

describe('tagHeader', () => {
  test.each([
    ['Surrogate-Key', 'product:7 caf%C3%A9%20au%2Clait late'],
    ['Cache-Tag', 'product:7,caf%C3%A9%20au%2Clait,late'],
  ])('%s has the tags in its own syntax, on a miss, a hit and a bypass', async (tagHeader, expected) => {
    const site = await world.site(counting({ 'Cache-Tag': 'late' }), { tagHeader, tags: ['product:7', 'café au,lait'] })
    for (const headers of [{}, {}, { 'if-none-match': '*' }, { 'if-match': '*' }])
      expect((await site.get('/', headers)).headers[tagHeader.toLowerCase()]).toBe(expected)
  })

  test.each([
    ['a tag', (cache) => cache.invalidateTags(['a b'])],
    ['a key', (cache) => cache.invalidate('secret key')],
    ['set', (cache) => cache.set('secret key', 2)],
    ['a wrapped function', (cache) => cache.wrap('f', () => {}).invalidate('7')],
  ])('the event for %s that the page used names a tag in its header', async (_, invalidate) => {
    const handler = async (_req, res) => {
      await site.cache.wrap('f', () => 1)(7)
      res.json(await site.cache.getOrLoad('secret key', () => 1, { tags: ['a b'] }))
    }
    const site = await world.site(handler, { tagHeader: 'Surrogate-Key' })
    const [miss, hit] = [(await site.get()).headers['surrogate-key'], (await site.get()).headers['surrogate-key']]
    const events = listenTo('cache:invalidated')
    await invalidate(site.cache)
    expect([hit, events]).toEqual([miss, [{ tags: [expect.any(String)], paths: [], all: false }]])
    expect(hit.split(' ')).toContain(events[0].tags[0])
    expect(hit).not.toMatch('secret')
  })

  test('a page with more tags than a header can hold is kept from the CDN', async () => {
    const site = await world.site(counting(), {
      tagHeader: 'Surrogate-Key',
      tags: Array.from({ length: 2000 }, (_, n) => `tag${n}`),
    })
    const { headers } = await site.get()
    expect([headers['surrogate-key'], headers['cache-control']]).toEqual([undefined, 'private'])
  })

  test.each(['Cache-Control', 'a b', 7])('%j is refused', (tagHeader) => {
    expect(() => responseCache({ redis: world.redis, tagHeader })).toThrow('option tagHeader')
  })
})

describe('cache:invalidated', () => {
  test('says what was invalidated', async () => {
    const site = await world.site(counting())
    const events = listenTo('cache:invalidated')
    await site.cache.invalidateTags(['a', 7])
    await site.pages.purge('/Products/7?x')
    await site.get('/form', {}, 'POST')
    await site.cache.clear()
    expect(events).toEqual([
      { tags: ['a', '7'], paths: [], all: false },
      { tags: [], paths: ['/Products/7'], all: false },
      { tags: [], paths: ['/form'], all: false },
      { tags: [], paths: [], all: true },
    ])
  })

  test('is for everything after an outage with more invalidations than are remembered', async () => {
    const proxy = await startProxy(world.server)
    const cache = await world.open({ at: proxy.url })
    const events = listenTo('cache:invalidated')
    proxy.cut()
    for (let call = 0; call < 11; call++)
      await cache.invalidateTags(Array.from({ length: 1000 }, (_, tag) => `${call} ${tag}`)).catch(() => {})
    proxy.restore()
    await until(() => events.some(({ tags }) => tags.includes('10%20999')))
    await until(() => events.some(({ all }) => all))
  })

  test('waits for the end of an outage, and comes once however often the app tried', async () => {
    const proxy = await startProxy(world.server)
    const cache = await world.open({ at: proxy.url })
    const events = listenTo('cache:invalidated')
    proxy.cut()
    for (const tag of ['a', 'a', 'a', 'b']) await expect(cache.invalidateTags([tag])).rejects.toBeDefined()
    expect(events).toEqual([])
    proxy.restore()
    await until(() => events.length > 1)
    expect(events.sort((x, y) => x.tags[0].localeCompare(y.tags[0]))).toEqual(
      ['a', 'b'].map((tag) => ({ tags: [tag], paths: [], all: false })),
    )
  })
})

test.each([
  ['on the route', (pages, handler) => express.Router({ mergeParams: true }).get('/:id', pages, handler)],
  ['before the route', (pages, handler) => express.Router({ mergeParams: true }).use(pages).get('/:id', handler)],
])('with the cache %s, events name the route, and a stale hit counts once', async (_, createRouter) => {
  let runs = 0
  const pages = responseCache({ ...world.common(world.redis), ttl: '1m', staleWhileRevalidate: '1h' })
  const app = express().use(
    '/shops/:shop',
    createRouter(pages, (_req, res) => res.json(++runs)),
  )
  const get = () => request(app).get('/shops/acme/7?q').set('Host', 'shop.test')
  const events = listenTo('response-cache:hit', 'response-cache:miss')
  await get()
  await age(world, 61_000)
  await get()
  await until(() => runs === 2)
  const where = { path: '/shops/acme/7', route: '/shops/:shop/:id' }
  expect(events).toEqual([
    { ...where, reason: 'uri-miss' },
    { ...where, stale: true },
  ])
})
