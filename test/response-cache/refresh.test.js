const { AsyncLocalStorage } = require('node:async_hooks')
const { text } = require('node:stream/consumers')
const express = require('express')
const { concurrencyLimit, rateLimit, responseCache } = require('express-redis-kit')
const { age, cacheKeys, counting, gate, repeat, until, useSites } = require('../support')
const { PROTOCOLS } = require('../support/protocols')

const world = useSites()

describe.each(Object.keys(PROTOCOLS))('over %s', (protocol) => {
  /** Serves what `mount(app, pages)` sets up, and makes the page at `path` stale. */
  async function stalePage(mount, path = '/') {
    const app = PROTOCOLS[protocol].createApp()
    mount(app, responseCache({ ...world.common(world.redis), ttl: '1m', staleWhileRevalidate: '1h' }))
    const send = await PROTOCOLS[protocol].serve(app)
    const get = () => send(path).answer
    const first = await get()
    await age(world, 61_000)
    const refreshed = () => until(() => get().then((answer) => answer.text !== first.text && answer.text))
    return { first, get, refreshed }
  }

  test('a refresh is a whole request, which earlier middleware sees', async () => {
    const context = new AsyncLocalStorage()
    const [earlier, seen, events] = [[], [], []]
    const { get, refreshed } = await stalePage((app, pages) => {
      app.use((req, res, next) => {
        earlier.push(req)
        req.tenant = res.locals.tenant = 'acme'
        context.run('traced', next)
      })
      app.get('/', pages, async (req, res) => {
        const live = [req.destroyed, req.aborted, req.socket.destroyed, res.headersSent, res.writableEnded].some(
          Boolean,
        )
        const facts = [
          req.tenant,
          res.locals.tenant,
          req.ip,
          req.hostname,
          req.query.q,
          context.getStore(),
          await text(req),
        ]
        seen.push({ sawEarlier: earlier.includes(req), live, facts })
        if (seen.length === 2) for (const event of ['finish', 'close']) res.on(event, () => events.push(event))
        res.json(seen.length)
      })
    }, '/?q=1')
    expect([(await get()).text, await refreshed()]).toEqual(['1', '2'])
    expect(seen).toEqual(Array(2).fill({ ...seen[0], sawEarlier: true, live: false }))
    expect([events, world.errors]).toEqual([['finish', 'close'], []])
  })

  test.each([
    ['throws', () => JSON.parse('{')],
    ['answers 500', (res) => res.sendStatus(500)],
    ['answers 429', (res) => res.sendStatus(429)],
    ['fails halfway', (res) => res.write('part') && JSON.parse('{')],
  ])("a refresh that %s is reported, and leaves the page and the client's response alone", async (_, fail) => {
    const responses = []
    const { get } = await stalePage((app, pages) => {
      app.use((_req, res, next) => next(void responses.push(res)))
      app.get('/', pages, (_req, res) => (responses.length === 1 ? res.send('old') : fail(res)))
    })
    await get()
    await until(() => world.errors.length)
    expect(world.errors[0].code).toBe('ERK_LOAD_FAILED')
    expect([responses[1].statusCode, responses[1].getHeader('Cache-Status')]).toEqual([
      200,
      expect.stringMatching('hit'),
    ])
    expect((await get()).text).toBe('old')
    await until(() => get().then(() => world.errors.length >= 2))
  })

  const router = () => express.Router({ mergeParams: true })
  const leave = (_req, _res, next) => next('router')
  const secret = (_req, res) => res.send('secret')
  test.each([
    ['a route', (app, pages, handler) => app.get('/other', pages, secret).get('/shop/:shop/:id', pages, handler)],
    ['the app', (app, pages, handler) => app.use(pages).get('/shop/:shop/:id', handler)],
    ['a path', (app, pages, handler) => app.use('/other', pages).use('/shop', pages).get('/shop/:shop/:id', handler)],
    ['the whole path', (app, pages, handler) => app.use('/shop/:shop/:id', pages, handler)],
    ['a router', (app, pages, handler) => app.use('/shop/:shop', router().use(pages).get('/:id', handler))],
    [
      'a router, for a handler outside it',
      (app, pages, handler) => app.use('/shop', router().use(pages)).get('/shop/:shop/:id', handler),
    ],
    ["a router's route", (app, pages, handler) => app.use('/shop/:shop', router().get('/:id', pages, handler))],
    ...(protocol === 'HTTP/2'
      ? []
      : [['a mounted app', (app, pages, handler) => app.use('/shop', express().get('/:shop/:id', pages, handler))]]),
  ])('a cache on %s refreshes in the background, with the same URL and parameters', async (_, mount) => {
    const second = gate()
    let runs = 0
    const handler = async ({ params, url, baseUrl, originalUrl }, res) => {
      if (++runs > 1) await second.pass()
      res.json({ runs, params, url, baseUrl, originalUrl })
    }
    const { first, get, refreshed } = await stalePage((app, pages) => mount(app, pages, handler), '/shop/a/7?q')
    expect((await get()).text).toBe(first.text)
    second.open()
    expect(JSON.parse(await refreshed())).toEqual({ ...JSON.parse(first.text), runs: 2 })
  })

  const bindJson = (_req, res, next) => next(void Object.assign(res, { json: res.json.bind(res) }))
  test.each([
    ['is called from another function', (app, pages, handler) => app.use((...args) => pages(...args), handler)],
    ['is also behind a guard', (app, pages, handler) => app.use(router().use(leave, pages, secret), pages, handler)],
    ['follows a wrapper of res.json', (app, pages, handler) => app.use(bindJson, pages, handler)],
  ])('a cache that %s refreshes in the background too', async (_, mount) => {
    const second = gate()
    let runs = 0
    const handler = async (_req, res) => res.json(++runs > 1 ? await second.pass() : 'old')
    const { get, refreshed } = await stalePage((app, pages) => mount(app, pages, handler))
    expect((await get()).text).toBe('"old"')
    second.open('new')
    expect([await refreshed(), runs]).toEqual(['"new"', 2])
  })

  test('a page that the handler no longer has is removed', async () => {
    let runs = 0
    const { get } = await stalePage((app, pages) =>
      app.use(pages, (_req, res, next) => (++runs > 1 ? next() : res.send('old'))),
    )
    await until(async () => (await get()).status === 404)
  })
})

describe('refreshes', () => {
  /** Has 40 pages refreshed, and resolves with how many of their handlers ran at once. */
  async function peakOf(before) {
    const held = gate()
    let [running, peak] = [0, 0]
    const handler = async (_req, res, run) => {
      peak = Math.max(peak, ++running)
      if (run > 40) await held.pass()
      running--
      res.send()
    }
    const site = await world.site(handler, { before, staleWhileRevalidate: '1h' })
    await repeat(40, (page) => site.get(`/${page}`))
    await age(world, 61_000)
    await repeat(40, (page) => site.get(`/${page}`))
    held.open()
    if (before.length === 0) await until(() => site.runs === 80)
    return peak
  }

  test('run eight at a time, and the rest wait their turn', async () => expect(await peakOf([])).toBe(8))

  test('obey a concurrency limit', async () => {
    expect(await peakOf([concurrencyLimit({ ...world.common(world.redis), name: 'pages', limit: 2 })])).toBe(2)
  })

  test('charge no rate limit', async () => {
    const before = [rateLimit({ ...world.common(world.redis), limit: 3, window: '1h', validate: false })]
    const site = await world.site(counting(), { before, staleWhileRevalidate: '1h' })
    await site.get()
    await age(world, 61_000)
    await site.get()
    await until(async () => site.runs === 2 && (await cacheKeys(world)).leased.length === 0)
    expect(await site.get()).toMatchObject({ status: 200, text: '2' })
  })
})
