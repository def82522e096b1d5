const http = require('node:http')
const compression = require('compression')
const { session } = require('express-redis-kit')
const { age, answerTo, cacheKeys, counting, gate, sendFile, times, until, useSites, waiting } = require('../support')

const world = useSites()
const ttlOf = ({ cache }) => Number(cache.match(/^hit; ttl=(-?\d+)$/)?.[1])
const YEAR_2000 = 'Sat, 01 Jan 2000 00:00:00 GMT'

test.each([
  [{ 'Cache-Control': 'max-age=10' }, { ttl: '1000s' }, 1000],
  [{ 'Cache-Control': 'Max-Age="1000"', Expires: YEAR_2000 }, {}, 1000],
  [{ 'Cache-Control': 'max-age=10, s-maxage=1000, proxy-revalidate' }, {}, 1000],
  [{ Date: YEAR_2000, Expires: 'Sat, 01 Jan 2000 01:00:00 GMT' }, {}, 3600],
  [{ 'Cache-Control': 'max-age=3000', Age: '2000' }, {}, 1000],
])('%j with %j is fresh for %i s', async (headers, options, seconds) => {
  const site = await world.site(counting(headers), { ttl: undefined, ...options })
  expect((await site.get()).cache).toBe('fwd=uri-miss; stored')
  const ttl = ttlOf(await site.get())
  expect(ttl).toBeLessThanOrEqual(seconds)
  expect(ttl).toBeGreaterThan(seconds * 0.88)
  await age(world, seconds * 1000)
  expect(await site.text()).toBe('2')
})

test.each([{}, { 'Cache-Control': 'max-age=0' }, { Expires: '0' }, { 'Cache-Control': 'max-age=soon' }])(
  'without ttl, %j is never fresh',
  async (headers) => {
    const site = await world.site(counting(headers), { ttl: undefined })
    expect([await site.text(), await site.text()]).toEqual(['1', '2'])
  },
)

test('Age adds the time in the cache to the age that the response came with', async () => {
  const site = await world.site(counting({ Age: '100' }), { ttl: '1h' })
  await site.get()
  await age(world, 1_000_000)
  expect(Math.floor((await site.get()).headers.age / 50)).toBe(1100 / 50)
})

test.each([404, 410])('%i is stored for negativeTtl', async (status) => {
  const site = await world.site(counting({}, status), { ttl: '1h', negativeTtl: '1m', staleWhileRevalidate: '1h' })
  await site.get()
  expect(await site.get('/', { 'if-none-match': '*' })).toMatchObject({ status, text: '1' })
  await age(world, 60_000)
  expect(await site.text()).toBe('2')
  const never = await world.site(counting({}, status), { negativeTtl: 0 })
  expect([await never.text('/never'), await never.text('/never')]).toEqual(['1', '2'])
})

describe("a client's directives", () => {
  const RELOADS = [{ 'cache-control': 'no-cache' }, { 'cache-control': 'max-age=0' }, { pragma: 'no-cache' }]

  test.each(RELOADS)('%j forces a load only where that is allowed', async (headers) => {
    const site = await world.site(counting(), { allowReload: (req) => 'admin' in req.headers })
    expect([await site.text(), await site.text('/', headers)]).toEqual(['1', '1'])
    expect(await site.get('/', { ...headers, admin: '' })).toMatchObject({ text: '2', cache: 'fwd=request; stored' })
    expect(await site.text()).toBe('2')
  })

  test('no-store keeps its own response out, and forces no load', async () => {
    const site = await world.site(counting())
    const headers = { 'cache-control': 'no-store' }
    expect([await site.text('/', headers), await site.text(), await site.text('/', headers)]).toEqual(['1', '2', '2'])
  })
})

describe('conditional requests', () => {
  test.each([{ 'if-none-match': '"x", W/"v"', 'cache-control': 'no-cache' }, { 'if-modified-since': YEAR_2000 }])(
    '%j gets 304 on a miss, which is stored whole, and on a hit',
    async (headers) => {
      const site = await world.site(counting({ ETag: '"v"', 'Last-Modified': YEAR_2000 }))
      for (const cache of [/stored/, /^hit/]) {
        const answer = await site.get('/', headers)
        expect(answer).toMatchObject({
          status: 304,
          text: '',
          headers: { etag: '"v"' },
          cache: expect.stringMatching(cache),
        })
        expect(answer.headers['content-length']).toBeUndefined()
      }
      expect(await site.get('/', { 'if-none-match': '"other"' })).toMatchObject({ status: 200, text: '1' })
    },
  )

  test('a file gets 304 whether or not it can be stored', async () => {
    for (const maxSize of [10, 100_000]) {
      const site = await world.site((_req, res) => sendFile(res, __filename), { maxSize })
      const { etag } = (await site.get(`/?first${maxSize}`)).headers
      expect((await site.get(`/?${maxSize}`, { 'if-none-match': etag })).status).toBe(304)
      expect((await site.get(`/?${maxSize}`)).text).toMatch('whether or not')
    }
  })
})

describe('revalidation', () => {
  const origin = (validators, control) => (req, res, run) => {
    res.set({ ...validators, 'Cache-Control': control, 'X-Run': run })
    if (req.fresh) res.status(304).end()
    else res.set('Cache-Tag', 't').type('text').end(`body ${run}`)
  }

  test.each([{ ETag: '"v"' }, { 'Last-Modified': YEAR_2000 }])(
    'by %j renews the entry and its headers',
    async (validators) => {
      const site = await world.site(origin(validators, 'max-age=10'), { ttl: undefined })
      await site.get()
      await age(world, 11_000)
      const page = {
        status: 200,
        text: 'body 1',
        headers: { 'x-run': '2', 'content-type': 'text/plain; charset=utf-8' },
      }
      expect(await site.get()).toMatchObject({ ...page, cache: 'fwd=stale; fwd-status=304; stored' })
      expect(await site.get()).toMatchObject({ ...page, cache: expect.stringMatching(/^hit/) })
      await site.cache.invalidateTags(['t'])
      expect(await site.text()).toBe('body 3')
    },
  )

  test('no-cache asks the handler every time, whatever ttl says', async () => {
    const site = await world.site(origin({ ETag: '"v"' }, 'no-cache'))
    await site.get()
    for (const run of ['2', '3']) expect(await site.get()).toMatchObject({ text: 'body 1', headers: { 'x-run': run } })
    expect((await site.get('/', { 'if-none-match': '"v"' })).status).toBe(304)
  })

  test("stores none of earlier middleware's headers", async () => {
    const before = [(req, res, next) => next(void res.set('X-Request', req.headers['x-request-id']))]
    const site = await world.site(origin({ ETag: '"v"' }, ''), { before })
    await site.get('/', { 'x-request-id': 'a' })
    await age(world, 61_000)
    for (const id of ['b', 'c'])
      expect(await site.get('/', { 'x-request-id': id })).toMatchObject({
        text: 'body 1',
        headers: { 'x-request': id },
      })
  })
})

describe('stale-while-revalidate', () => {
  test.each([
    ['the option', {}, { staleWhileRevalidate: '1m' }],
    ['the directive', { 'Cache-Control': 'stale-while-revalidate=60' }, {}],
  ])('by %s answers everybody at once, and runs the handler once behind them', async (_, headers, options) => {
    const second = gate()
    const earlier = jest.fn((_req, _res, next) => next())
    const handler = async (req, res, run) => {
      if (run > 1) await second.pass()
      counting(headers)(req, res, run)
    }
    const site = await world.site(handler, { ...options, before: [earlier] })
    await site.get()
    await age(world, 61_000)
    const answers = await times(10, () => site.get())
    for (const answer of answers) expect([answer.text, ttlOf(answer) < 0]).toEqual(['1', true])
    await second.reached
    expect(earlier).toHaveBeenCalledTimes(12)
    second.open()
    await until(async () => (await site.text()) === '2')
    expect(site.runs).toBe(2)
  })

  test.each(['before', 'after'])('refreshes a piped file behind a session, with compression %s', async (side) => {
    const sessions = session({ ...world.common(world.redis), secret: 'x'.repeat(32), saveUninitialized: true })
    const chain = { before: [sessions], after: [] }
    chain[side].push(compression())
    const handler = (_req, res, run) =>
      sendFile(res.set('X-Run', run), require.resolve('ioredis/built/Redis.js'), { etag: false, lastModified: false })
    const site = await world.site(handler, { ...chain, staleWhileRevalidate: '1m' })
    const get = () => site.get('/', { 'accept-encoding': 'gzip' })
    const { body } = await get()
    await age(world, 61_000)
    await until(async () => (await get()).headers['x-run'] === '2')
    expect((await get()).body.equals(body)).toBe(true)
    expect(world.errors).toEqual([])
  })

  test('a handler that throws behind it leaves the page, and the connection, as they were', async () => {
    const site = await world.site(
      (_req, res, run) => {
        if (run > 1) throw new Error('down')
        res.send('old')
      },
      { staleWhileRevalidate: '1m' },
    )
    const get = async () => (await fetch(site.url)).text()
    await get()
    await age(world, 61_000)
    while (site.runs < 4) expect(await get()).toBe('old')
  })

  test("a handler that fails halfway behind it ends its load, and not the connection's next request", async () => {
    const [refresh, other] = [gate(), gate()]
    const handler = async (req, res, run) => {
      if (req.path === '/other') return res.send(await other.pass())
      if (run === 1) return res.send('old')
      await refresh.pass()
      res.write('part')
      req.next(new Error('down'))
    }
    const site = await world.site(handler, { staleWhileRevalidate: '1m', loadTimeout: '1h' })
    const agent = new http.Agent({ keepAlive: true, maxSockets: 1 })
    const get = (path) => answerTo(http.get(site.url + path, { agent }))
    await get('/')
    await age(world, 61_000)
    await get('/')
    await refresh.reached
    const next = get('/other')
    await other.reached
    refresh.open()
    await until(async () => (await cacheKeys(world)).leased.length === 1)
    other.open('other')
    expect((await next).text).toBe('other')
    agent.destroy()
  })
})

describe('stale-if-error', () => {
  const flaky = (headers, pause) => async (_req, res, run) => {
    if (run === 1) return res.set(headers).send('old')
    await pause?.()
    res.status(503).set('X-Error', 'yes').write('do')
    res.end('wn')
  }

  test.each([
    ['the option', {}, { staleIfError: '30s' }],
    ['the directive', { 'Cache-Control': 'stale-if-error=30' }, {}],
  ])('by %s replaces a 5xx, within its window', async (_, headers, options) => {
    const site = await world.site(flaky(headers), options)
    await site.get()
    await age(world, 61_000)
    const answer = await site.get()
    expect(answer).toMatchObject({
      status: 200,
      text: 'old',
      cache: 'fwd=stale; fwd-status=503; detail=stale-if-error',
    })
    expect(answer.headers['x-error']).toBeUndefined()
    await age(world, 30_000)
    expect(await site.get()).toMatchObject({ status: 503, text: 'down' })
  })

  test.each([
    ['serves those who waited too', () => {}, 'old'],
    ['does not serve a page that was purged meanwhile', (site) => site.pages.purge('/'), 'down'],
  ])('%s', async (_, meanwhile, text) => {
    const failure = gate()
    const site = await world.site(flaky({}, failure.pass), { staleIfError: '1h', after: [compression()] })
    await site.get()
    await age(world, 61_000)
    const leader = site.text()
    await failure.reached
    const waiter = await waiting(world, () => site.text())
    await meanwhile(site)
    failure.open()
    expect([await leader, await waiter.result]).toEqual([text, text])
  })

  test.each(['must-revalidate', 'proxy-revalidate'])('%s forbids both kinds of stale answer', async (directive) => {
    const site = await world.site(flaky({ 'Cache-Control': directive }), {
      staleIfError: '1h',
      staleWhileRevalidate: '1h',
    })
    await site.get()
    expect(await site.text()).toBe('old')
    await age(world, 61_000)
    expect(await site.text()).toBe('down')
  })
})
