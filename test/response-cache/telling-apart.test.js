// With a ttl and no scope, two requests share a page only if the page cannot tell them apart.
const { AsyncLocalStorage } = require('node:async_hooks')
const http = require('node:http')
const compression = require('compression')
const cors = require('cors')
const express = require('express')
const helmet = require('helmet')
const { answerTo, counting, gate, sendFile, until, useSites, waiting } = require('../support')

const world = useSites()
const earlier = (change) => ({ before: [(req, res, next) => next(void change(req, res))] })

class Locale {
  constructor(tag) {
    this.tag = tag
  }
  name() {
    return this.tag
  }
}

const LANGUAGE = 'accept-language'
const AGENT = 'user-agent'
const context = new AsyncLocalStorage()
const CASES = [
  ['an unknown header', 'x-auth-token', (req) => req.get('X-Auth-Token')],
  ["a proxy's header for the user", 'x-forwarded-user', (req) => req.headers['x-forwarded-user']],
  [
    'a field set from an unknown header',
    'x-tenant',
    (req) => req.account,
    earlier((req) => (req.account = req.get('x-tenant'))),
  ],
  ['Accept-Language', LANGUAGE, (req) => req.acceptsLanguages().join()],
  ['User-Agent', 'user-agent', (req) => req.get('User-Agent')],
  ['a copy of the headers', LANGUAGE, (req) => structuredClone(req.headers)[LANGUAGE]],
  ['the headers as fetch takes them', LANGUAGE, (req) => new Headers(req.headers).get(LANGUAGE)],
  ['a Proxy of the headers', LANGUAGE, (req) => new Proxy(req.headers, {})[LANGUAGE]],
  ['rawHeaders', LANGUAGE, (req) => req.rawHeaders.find((text) => /^10/.test(text))],
  [
    'a model that was made from an ordinary header',
    AGENT,
    (req) => req.locale.name(),
    earlier((req) => Object.assign(req, { locale: new Locale(req.get(AGENT)) })),
    'req.locale',
  ],
  [
    'a function for the language that earlier middleware has picked',
    LANGUAGE,
    (req) => req.t(),
    earlier((req) => {
      const language = req.get(LANGUAGE)
      Object.assign(req, { t: () => language })
    }),
  ],
  [
    'a country in an AsyncLocalStorage',
    'cf-ipcountry',
    () => context.getStore(),
    { before: [(req, _res, next) => context.run(req.get('cf-ipcountry'), next)] },
  ],
  ['a private field', 'x-forwarded-for', (req) => req._geo, earlier((req) => (req._geo = req.ip)), 'req._geo'],
  [
    'a hidden field',
    'x-forwarded-for',
    (req) => req.geo,
    earlier((req) => Object.defineProperty(req, 'geo', { value: req.ip, configurable: true })),
    'req.geo',
  ],
  ['a body that middleware made', AGENT, (req) => req.body, earlier((req) => (req.body = req.get(AGENT))), 'req.body'],
  [
    'a query that middleware changed',
    'x-forwarded-for',
    (req) => req.query.near,
    earlier((req) => Object.defineProperty(req, 'query', { value: { near: req.ip }, configurable: true })),
    'req.query',
  ],
  ['req.ip', 'x-forwarded-for', (req) => req.ip, {}, 'req.ip'],
  [
    'a field set from an ordinary header',
    AGENT,
    (req) => req.locale,
    earlier((req) => (req.locale = req.get(AGENT))),
    'req.locale',
  ],
  [
    'an object in res.locals',
    'x-forwarded-for',
    (req) => ({ ...req.res.locals }).geo.ip,
    earlier((req, res) => (res.locals.geo = { ip: req.ip })),
    'res.locals.geo',
  ],
]

describe.each(CASES)('a page that goes by %s', (...[, header, read, options = {}, named = header]) => {
  const [ann, bob] = ['10.0.0.1', '10.0.0.2']

  test('is stored for each value, and Cache-Status says why', async () => {
    const site = await world.site((req, res) => res.send(read(req)), options)
    for (const value of [ann, bob, ann, bob])
      expect(await site.get('/', { [header]: value })).toMatchObject({
        text: value,
        cache: expect.stringMatching(`key="[^"]*${named}`),
      })
    expect(site.runs).toBe(2)
  })

  test('is not given to a request that waited', async () => {
    const first = gate()
    const site = await world.site((req, res) => first.pass().then(() => res.send(read(req))), options)
    const leader = site.text('/', { [header]: ann })
    await first.reached
    const waiter = site.text('/', { [header]: bob })
    // A header that is in the key from the start gives Bob an entry of his own, so he does not wait.
    if (named !== header || !(/^x-/.test(header) || options.before)) await waiting(world, () => waiter)
    first.open()
    expect([await leader, await waiter]).toEqual([ann, bob])
  })

  test("is shared under scope 'public'", async () => {
    const site = await world.site((req, res) => res.send(read(req)), { ...options, scope: 'public' })
    for (const value of [ann, bob]) expect(await site.text('/', { [header]: value })).toBe(ann)
  })
})

test.each([
  ['a header that the first request lacks', (req, res) => res.send(req.get(LANGUAGE) ?? 'none'), {}],
  ['a header that is read after the head', (req, res) => res.writeHead(200).end(req.get(LANGUAGE) ?? 'none'), {}],
  [
    'a field that the first request lacks',
    (req, res) => res.send(req.locale ?? 'none'),
    earlier((req) => req.get(LANGUAGE) && Object.assign(req, { locale: 'de' })),
  ],
])('%s counts', async (_, handler, options) => {
  const site = await world.site(handler, options)
  expect([await site.text(), await site.text('/', { [LANGUAGE]: 'de' }), await site.text()]).toEqual([
    'none',
    'de',
    'none',
  ])
})

test('so does a field that cannot be redefined', async () => {
  const hide = earlier((req) => Object.defineProperty(req, 'geo', { value: req.ip }))
  const site = await world.site((req, res) => res.send(req.geo), hide)
  for (const ip of ['10.0.0.1', '10.0.0.2']) expect(await site.text('/', { 'x-forwarded-for': ip })).toBe(ip)
})

test.each([undefined, 'public'])('with scope %s, a rewritten URL is another page', async (scope) => {
  const rewrite = earlier((req) => (req.url = `/${req.get(AGENT)}`))
  const site = await world.site((req, res) => res.send(req.url), { ...rewrite, scope })
  for (const agent of ['phone', 'desk', 'phone']) expect(await site.text('/', { [AGENT]: agent })).toBe(`/${agent}`)
  expect(site.runs).toBe(2)
})

test('a refresh finds the page of its language', async () => {
  const before = [(req, _res, next) => context.run(req.get(LANGUAGE), next)]
  const handler = (_req, res, run) => res.send(`${context.getStore()} ${Math.min(run, 2)}`)
  const site = await world.site(handler, { before, ttl: '50ms', staleWhileRevalidate: '1h' })
  await until(async () => (await site.text('/', { [LANGUAGE]: 'de' })) === 'de 2')
})

test("so does the socket's address", async () => {
  const site = await world.site((req, res) => res.send(req.socket.remoteAddress))
  for (const localAddress of ['127.0.0.1', '127.0.0.2', '127.0.0.1'])
    expect((await answerTo(http.get(site.url, { localAddress, agent: false }))).text).toMatch(localAddress)
  expect(site.runs).toBe(2)
})

test.each([undefined, 'public'])('with scope %s, a GET with a body bypasses the cache', async (scope) => {
  const site = await world.site((req, res) => res.json(req.body), { after: [express.json()], scope })
  for (const body of ['["ann"]', '["bob"]']) {
    const headers = { 'content-type': 'application/json', 'content-length': body.length }
    expect(await answerTo(http.request(site.url, { headers }).end(body))).toMatchObject({
      text: body,
      cache: 'fwd=bypass; detail=body',
    })
  }
})

test.each([
  ['sent', (res, text) => res.send(text)],
  ['streamed', (res, text) => res.type('text').write(text, () => res.end())],
])('an ordinary page that is %s hits for different browsers behind proxies', async (_, send) => {
  let requests = 0
  const log = (req, res, next) => {
    Object.assign(req, { id: ++requests, _startAt: performance.now(), receivedAt: performance.now(), from: req.ip })
    res.on('finish', () => [req.get('user-agent'), req.get('referer')])
    next()
  }
  const handler = (req, res) => send(res, `${req.protocol} ${req.hostname} ${req.secure} ${req.id}`.padEnd(2000))
  const site = await world.site(handler, {
    before: [log, helmet(), cors({ origin: true }), compression()],
    after: [express.json()],
  })
  const names = `accept accept-encoding accept-language user-agent referer origin sec-ch-ua sec-fetch-site priority dnt via
    x-forwarded-for x-real-ip cf-ray cf-connecting-ip x-amzn-trace-id x-request-id traceparent x-b3-traceid sentry-trace
    x-client-ip x-client-port x-vercel-forwarded-for x-vercel-ip-city rndr-id`
  const browser = (value) => Object.fromEntries(names.split(/\s+/).map((name) => [name, value]))
  await site.get('/', browser('10.0.0.1'))
  for (const headers of [browser('10.0.0.2'), {}])
    expect((await site.get('/', headers)).cache).toMatch(/^hit; ttl=\d+$/)
})

test("without ttl, the response's own headers decide", async () => {
  const site = await world.site(counting({ 'Cache-Control': 'max-age=60' }), { ttl: undefined })
  for (const tenant of ['a', 'b']) expect(await site.text('/', { 'x-tenant': tenant })).toBe('1')
})

test('no key holds the value of a header', async () => {
  const site = await world.site(counting({ Vary: 'User-Agent' }))
  await site.get('/', { 'x-auth-token': 'secret', 'user-agent': 'secret' })
  const [key] = await world.keys('c2')
  expect(key + (await world.redis.get(key))).not.toMatch('secret')
})

describe.each([undefined, '1m'])('with ttl %s, a file', (ttl) => {
  const signedIn = { cookie: 'a=1' }

  test.each([{}, { immutable: true }, { acceptRanges: false }])(
    'is not shared by the public that sendFile adds (%j)',
    async (options) => {
      const site = await world.site((_req, res) => sendFile(res, __filename, { maxAge: '1d', ...options }), { ttl })
      await site.get()
      const { cache, headers } = await site.get('/', signedIn)
      expect([cache, headers['cache-control']]).toEqual([
        'fwd=uri-miss; detail=credentials',
        expect.stringMatching(/^private, max-age=86400/),
      ])
    },
  )

  test("is shared by the app's own", async () => {
    const site = await world.site((_req, res) => sendFile(res.set('Cache-Control', 'public, max-age=60'), __filename), {
      ttl,
    })
    await site.get('/', signedIn)
    expect((await site.get('/', { cookie: 'b=1' })).cache).toMatch(/^hit/)
  })
})

test.each([
  [{}, 'private'],
  [{ 'Cache-Control': 'private, max-age=5' }, 'private, max-age=5'],
  [{ 'Cache-Control': 'public, s-maxage=60, max-age=5', 'CDN-Cache-Control': 'max-age=60' }, 'private, max-age=5'],
])('under a scope function, a page with %j is stored, and goes out as %s', async (headers, expected) => {
  const site = await world.site(counting(headers), { scope: () => 'ann' })
  for (const request of [{}, {}, { 'if-none-match': '*' }, { 'if-match': '*' }]) {
    const answer = await site.get('/', request)
    expect([answer.headers['cache-control'], answer.headers['cdn-cache-control']]).toEqual([expected, undefined])
  }
  expect(site.runs).toBe(2)
})
