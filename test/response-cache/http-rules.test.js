const { createCache, responseCache } = require('express-redis-kit')
const { parseHttpDate } = require('../../dist/response-cache/fields')
const { age, counting, useSites } = require('../support')
const { PROTOCOLS } = require('../support/protocols')

const world = useSites()
const YEAR_2000 = 'Sat, 01 Jan 2000 00:00:00 GMT'

/** For how many thousands of seconds a response with these headers is fresh, or else why it is not stored. */
async function lifetimeOf(headers, options) {
  const site = await world.site(counting(headers), { ttl: undefined, ...options })
  const first = await site.get()
  const ttl = (await site.get()).cache.match(/^hit; ttl=(\d+)/)?.[1]
  return first.cache.match(/detail=(.*)/)?.[1] ?? Math.ceil((ttl ?? 0) / 1000)
}

describe('dates', () => {
  test.each([
    'Sun, 06 Nov 1994 08:49:37 GMT',
    'Sunday, 06-Nov-94 08:49:37 GMT',
    'Sun Nov  6 08:49:37 1994',
    'SUN, 06 NOV 1994 08:49:37 gmt',
  ])('%s is valid', (date) => expect(parseHttpDate(date)).toBe(Date.UTC(1994, 10, 6, 8, 49, 37)))

  test('a year of two digits is at most 50 years ahead', () => {
    expect(parseHttpDate('Thursday, 18-Aug-50 02:01:18 GMT')).toBe(Date.UTC(2050, 7, 18, 2, 1, 18))
  })

  test.each([
    '3600',
    '-1',
    '2099-01-01',
    'Thu, 01 Jan 2099 00:00:00 EST',
    'Thu, 31 Feb 2099 00:00:00 GMT',
    'Thu, 01 Foo 2099 00:00:00 GMT',
    'Thu, 01 Jan 2099 25:00:00 GMT',
    '',
  ])('Expires: %s has expired', async (Expires) => expect(await lifetimeOf({ Expires })).toBe(0))
})

test.each([
  [{ Date: YEAR_2000, Expires: 'Sat Jan  1 00:16:40 2000' }, 1],
  [{ 'Cache-Control': 'max-age=1000s' }, 0],
  [{ 'Cache-Control': 's-maxage=, max-age=1000' }, 0],
  [{ 'Cache-Control': 'note="a\\", no-store", max-age=1000' }, 1],
  [{ 'Cache-Control': 'max-age=4000', Age: '3000, 0' }, 1],
  [{ 'Cache-Control': 'max-age=1000', Age: '-3000' }, 1],
  [{ 'Cache-Control': 'max-age=1000', Age: '99999999999999999999' }, 0],
])('%j is fresh for %i ks', async (headers, expected) => expect(await lifetimeOf(headers)).toBe(expected))

test("a hit has the Age that freshness counted, and the first response's Date", async () => {
  const site = await world.site(counting({ Age: '3000, 0' }))
  await site.get()
  const { headers } = await site.get()
  expect(Math.floor(headers.age / 100)).toBe(30)
  expect(await world.redis.get((await world.keys('c2'))[0])).toMatch(`["Date","${headers.date}"]`)
})

test('a response that arrives stale has used up its stale time', async () => {
  const site = await world.site(counting({ 'Cache-Control': 'max-age=10, stale-while-revalidate=60', Age: '100' }), {
    ttl: undefined,
  })
  expect([await site.text(), await site.text()]).toEqual(['1', '2'])
})

test.each([400, 403, 408, 429])(
  'a %i reaches its client, and leaves the stale page for the 503 that follows',
  async (refusal) => {
    const site = await world.site((_req, res, run) => res.status([200, refusal, 503][run - 1]).send(`${run}`), {
      staleIfError: '1h',
    })
    await site.get()
    await age(world, 61_000)
    expect([(await site.get()).status, await site.text()]).toEqual([refusal, '1'])
  },
)

test("Cache-Status is appended to an upstream cache's, on a miss, a hit and a bypass", async () => {
  const site = await world.site(counting({ 'Cache-Status': ['origin; hit', 'express-redis-kit; fwd=stale'] }))
  for (const [headers, own] of [
    [{}, 'fwd=uri-miss'],
    [{}, 'hit'],
    [{ 'if-match': '*' }, 'fwd=bypass'],
  ]) {
    const members = (await site.get('/', headers)).headers['cache-status'].split(', ')
    expect(members).toEqual([
      'origin; hit',
      'express-redis-kit; fwd=stale',
      expect.stringMatching(`^express-redis-kit; ${own}`),
    ])
  }
})

test('a 304 for another version does not renew the stored one', async () => {
  const site = await world.site((_req, res, run) =>
    res
      .set('ETag', `"${run}"`)
      .status(run === 2 ? 304 : 200)
      .end(`${run}`),
  )
  await site.get()
  await age(world, 61_000)
  expect(await site.get()).toMatchObject({
    text: '1',
    headers: { etag: '"1"' },
    cache: expect.stringMatching('detail=validator'),
  })
  expect(await site.text()).toBe('3')
})

test.each([
  ['Sat Jan  1 00:00:00 2000', 304],
  ['Fri, 31 Dec 1999 23:59:59 GMT', 200],
  ['3600', 200],
])('If-Modified-Since: %s gets %i', async (since, status) => {
  const site = await world.site(counting({ 'Last-Modified': YEAR_2000 }))
  await site.get()
  expect((await site.get('/', { 'if-modified-since': since })).status).toBe(status)
})

test.each([
  [{ Location: '/a/page' }, '3'],
  [{ 'Content-Location': 'page?x' }, '3'],
  [{ Location: 'http://shop.test/a/page' }, '3'],
  [{ Location: 'http://other.test/a/page' }, '1'],
  [{ Location: 'http://[' }, '1'],
])('after a POST that answers %j, the page is that of run %s', async (headers, expected) => {
  const site = await world.site((req, res, run) =>
    res.writeHead(200, req.method === 'POST' ? headers : {}).end(`${run}`),
  )
  await site.get('/a/page')
  await site.get('/a/form', {}, 'POST')
  expect(await site.text('/a/page')).toBe(expected)
})

describe.each(Object.keys(PROTOCOLS))('a range over %s', (protocol) => {
  const WHOLE = [200, '0123456789', undefined]
  const START = [206, '01', 'bytes 0-1/10']
  test.each([
    [{ range: 'bytes=0-1' }, START],
    [{ range: 'BYTES=8-' }, [206, '89', 'bytes 8-9/10']],
    [{ range: 'bytes=8-99' }, [206, '89', 'bytes 8-9/10']],
    [{ range: 'bytes=-1' }, [206, '9', 'bytes 9-9/10']],
    [{ range: 'bytes=-99' }, [206, '0123456789', 'bytes 0-9/10']],
    [{ range: 'bytes=10-' }, [416, '', 'bytes */10']],
    [{ range: 'bytes=-0' }, [416, '', 'bytes */10']],
    [{ range: 'bytes=0-1', 'if-range': '"v"' }, START],
    [{ range: 'bytes=0-1', 'if-range': YEAR_2000 }, START],
    [{ range: 'bytes=0-1', 'if-range': 'W/"v"' }, WHOLE],
    [{ range: 'bytes=10-', 'if-range': '"other"' }, WHOLE],
    [{ range: 'bytes=0-1', 'if-range': 'Sun, 02 Jan 2000 00:00:00 GMT' }, WHOLE],
    [{ range: 'bytes=0-1', 'if-none-match': '"v"' }, [304, '', undefined]],
    [{ range: 'bytes=0-1,4-5' }, WHOLE, 2],
    [{ range: 'items=0-1' }, WHOLE, 2],
    [{ range: 'bytes=0-1', cookie: 'a=1' }, WHOLE, 2],
  ])('%j gets %j', async (...[headers, expected, expectedRuns = 1]) => {
    let runs = 0
    const app = PROTOCOLS[protocol].createApp()
    app.use(responseCache({ ...world.common(world.redis), ttl: '1m' }), (_req, res) =>
      res.set({ ETag: '"v"', 'Last-Modified': YEAR_2000, 'X-Run': ++runs }).send('0123456789'),
    )
    const send = await PROTOCOLS[protocol].serve(app)
    await send('/').answer
    const answer = await send('/', { headers }).answer
    expect([answer.status, answer.text, answer.headers['content-range'], answer.complete]).toEqual([...expected, true])
    expect([(await send('/').answer).text, runs]).toEqual(['0123456789', expectedRuns])
  })
})

describe('targetedHeaders', () => {
  const targetedHeaders = ['App-Cache-Control', 'CDN-Cache-Control']
  const CONTROL = { 'Cache-Control': 'max-age=1000' }

  test.each([
    [{ 'CDN-Cache-Control': 'max-age=2000', 'Cache-Control': 'no-store' }, 2],
    [{ 'CDN-Cache-Control': 'max-age=2000;unit=s, other=(1 2)', ...CONTROL }, 2],
    [{ 'CDN-Cache-Control': 'max-age=1, max-age=2000, no-store=?0' }, 2],
    [{ 'CDN-Cache-Control': 'max-age=2000', 'App-Cache-Control': 'max-age=3000' }, 3],
    [{ 'CDN-Cache-Control': 'max-age=2000', 'App-Cache-Control': '' }, 2],
    [{ 'CDN-Cache-Control': 'max-age =2000', ...CONTROL }, 1],
    [{ 'CDN-Cache-Control': 'Max-Age=2000', ...CONTROL }, 1],
    [{ 'CDN-Cache-Control': 'max-age="2000"', ...CONTROL }, 'no-lifetime'],
    [{ 'CDN-Cache-Control': 'other', Expires: 'Thu, 01 Jan 2099 00:00:00 GMT' }, 'no-lifetime'],
    [{ 'CDN-Cache-Control': 'private', ...CONTROL }, 'private'],
    [{ 'CDN-Cache-Control': 'no-store', ...CONTROL }, 'no-store'],
  ])('%j gives %s', async (headers, expected) => expect(await lifetimeOf(headers, { targetedHeaders })).toBe(expected))

  test('there are none by default', async () => {
    expect(await lifetimeOf({ 'CDN-Cache-Control': 'no-store', ...CONTROL })).toBe(1)
  })

  test('they may come as text, mark a response for sharing, and are sent on', async () => {
    const site = await world.site(counting({ 'CDN-Cache-Control': 'public' }), {
      targetedHeaders: ' X, cdn-cache-control ',
    })
    await site.get('/', { cookie: 'a' })
    expect(await site.get('/', { cookie: 'b' })).toMatchObject({
      text: '1',
      headers: { 'cdn-cache-control': 'public' },
    })
  })

  test.each([[['a b']], [['Cache-Control']], [[7]], [true]])('%j is refused', (targetedHeaders) => {
    expect(() => responseCache({ redis: world.redis, targetedHeaders })).toThrow('option targetedHeaders')
  })
})

test("beside a cache, hashTag has to be the cache's", async () => {
  const common = { ...world.common(world.redis), hashTag: ' Last' }
  const site = await world.site(counting(), { ...common, cache: undefined })
  responseCache({ cache: createCache(common), hashTag: 'last' })
  expect(() => responseCache({ cache: site.cache, hashTag: 'last' })).toThrow('option hashTag must be left out')
})

test('a 416 has no header that would let a browser or a CDN keep it', async () => {
  const lifetimes = {
    'cache-control': 'max-age=60',
    'cdn-cache-control': 'max-age=60',
    'surrogate-control': 'max-age=60',
  }
  const site = await world.site(counting(lifetimes))
  await site.get()
  const { status, headers } = await site.get('/', { range: 'bytes=9-' })
  expect([status, Object.keys(lifetimes).filter((name) => name in headers)]).toEqual([416, []])
})
