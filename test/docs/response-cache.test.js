const express = require('express')
const { createCache } = require('express-redis-kit')
const request = require('supertest')
const { age, listen, secret, until, useRedis } = require('../support')
const { runExample } = require('./run-example')

// The examples use the default prefix.
const world = useRedis()
beforeEach(() => world.redis.flushall())
const makeOlder = (ms) => age({ redis: world.redis, keys: (kind) => world.redis.keys(`*${kind}:*`) }, ms)

/** Runs a task's example. Its `handler` sends the number of its run, with the status in `site.status`. */
async function serve(heading, globals) {
  const site = { runs: 0, status: 200 }
  const app = express().use((req, _res, next) =>
    next(void Object.assign(req, { session: { userId: req.get('user') } })),
  )
  const handler = (_req, res) => res.status(site.status).send(`${++site.runs}`)
  site.names = await runExample('docs/response-cache.md', heading, {
    app,
    redis: world.redis,
    handler,
    secret,
    ...globals,
  })
  site.client = request(await listen(app))
  site.get = (path, headers = {}) => site.client.get(path).set(headers)
  site.text = async (path, headers) => (await site.get(path, headers)).text
  site.cacheStatus = async (path, headers) => (await site.get(path, headers)).get('Cache-Status')
  return site
}

test('a public page is loaded once, whatever the cookies', async () => {
  const findProduct = jest.fn(async (id) => ({ id }))
  const site = await serve('Cache a page that is the same for everyone', { findProduct })
  for (const cookie of ['a=1', 'a=2']) expect(await site.text('/products/7', { cookie })).toBe('{"id":"7"}')
  expect(findProduct).toHaveBeenCalledTimes(1)
})

test('each user has a page, and a visitor bypasses the cache', async () => {
  const site = await serve('Cache a page for each user')
  const texts = []
  for (const user of ['ann', 'bob', 'ann']) texts.push(await site.text('/dashboard', { user }))
  expect(texts).toEqual(['1', '2', '1'])
  expect(await site.cacheStatus('/dashboard')).toMatch('fwd=bypass; detail=no-scope')
})

test('a tag, a purge and clear each remove their pages and no others', async () => {
  const site = await serve('Remove a page when its data changes')
  const read = async () => [
    await site.text('/products/7'),
    await site.text('/products/7/reviews'),
    await site.text('/products/8'),
  ]
  expect(await read()).toEqual(['1', '2', '3'])
  await site.client.post('/admin/products/7').expect(204)
  expect(await read()).toEqual(['4', '5', '3'])
  await site.names.pages.purge('/Products/7/')
  expect(await read()).toEqual(['6', '5', '3'])
  await site.names.cache.clear()
  expect(await read()).toEqual(['7', '8', '9'])
})

test('a stale page is refreshed behind its answer, and replaces a 5xx until it is invalidated', async () => {
  const site = await serve('Answer at once, and survive a failing handler')
  await site.get('/prices')
  await makeOlder(61_000)
  expect(await site.text('/prices')).toBe('1')
  await until(async () => (await site.text('/prices')) === '2')
  await makeOlder(30 * 60_000)
  site.status = 503
  const stale = await site.get('/prices').expect(200, '2')
  expect(stale.get('Cache-Status')).toMatch('fwd-status=503; detail=stale-if-error')
  await createCache({ redis: world.redis }).clear()
  await site.get('/prices').expect(503)
})

test("the handler's Cache-Control gives the lifetime", async () => {
  const site = await serve('Let the handler set the lifetime')
  expect(await site.cacheStatus('/news')).toMatch('stored')
  expect(await site.cacheStatus('/news')).toMatch(/hit; ttl=\d\d$/)
  await makeOlder(61_000)
  expect(await site.cacheStatus('/news')).toMatch('hit; ttl=-')
})

test('a targeted header gives this cache a lifetime that browsers do not get', async () => {
  const site = await serve('Give browsers a different lifetime')
  await site.get('/catalog')
  const { headers } = await site.get('/catalog', { cookie: 'a=1' })
  expect(headers).toMatchObject({
    'cache-control': 'no-cache',
    'cache-status': expect.stringMatching(/hit; ttl=5\d\d$/),
  })
})

test('a page is compressed, and shared whatever the tracking parameters', async () => {
  const handler = (_req, res) => res.send('news '.repeat(1000))
  const site = await serve('Compress once, and ignore tracking parameters', { handler })
  await site.get('/news?utm_source=a')
  await site
    .get('/news?fbclid=b', { 'accept-encoding': 'gzip' })
    .expect('Cache-Status', /hit/)
    .expect('Content-Encoding', 'gzip')
})

test('the log names the reason for each page that is kept out', async () => {
  const lines = []
  const site = await serve('Find out why a page is not cached', { console: { log: (line) => lines.push(line) } })
  await site.client.head('/about')
  await site.get('/about')
  await site.get('/about', { cookie: 'a=1' })
  await until(() => lines.length >= 2)
  expect(lines).toEqual(['/about: head', '/about: credentials'])
})

test('only a reload with the token replaces the page', async () => {
  const site = await serve('Find out why a page is stale')
  await site.get('/report')
  await makeOlder(120_000)
  const reload = { 'cache-control': 'no-cache' }
  const hit = await site.get('/report', reload).expect('1')
  expect(Number(hit.get('Age'))).toBeGreaterThanOrEqual(120)
  expect(await site.cacheStatus('/report', { ...reload, 'x-reload-token': secret })).toMatch('fwd=request; stored')
  expect(await site.text('/report')).toBe('2')
})
