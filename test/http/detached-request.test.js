const { once } = require('node:events')
const http2 = require('node:http2')
const { Readable } = require('node:stream')
const serverlessExpress = require('@codegenie/serverless-express')
const compression = require('compression')
const express = require('express')
const { copyRequest, isDetached } = require('../../dist/http/detached-request')
const { until } = require('../support')
const { atEnd } = require('../support/cleanup')
const { PROTOCOLS } = require('../support/protocols')
const { selfSignedCertificate } = require('../support/tls')

const timeout = 20_000
const describeRequest = (req) => {
  const { ip, secure, hostname, originalUrl, baseUrl, params, query, visits } = req
  return { ip, secure, hostname, originalUrl, baseUrl, params: { ...params }, query: { ...query }, visits }
}

/** A handler that sends a copy of the client's request, and keeps both requests in `seen`. `detached` answers the copy. */
function copying({ detached = (res) => res.status(203).end(), ...options } = {}) {
  const seen = []
  const handler = async (req, res) => {
    seen.push({ ...describeRequest(req), method: req.method, headers: { ...req.headers } })
    if (isDetached(req)) return detached(res, req)
    const sending = copyRequest(req).send({ timeout, ...options })
    res.send(`${await sending.catch((error) => error.message)}`)
  }
  return Object.assign(handler, { seen })
}

function expectSameRequest({ seen }, expected) {
  const [original, copy] = seen.map(({ headers, ...rest }) => rest)
  expect(copy).toEqual(original)
  expect(copy).toMatchObject(expected)
}

const visit = (req, _res, next) => {
  req.visits = (req.visits ?? 0) + 1
  next()
}

describe.each(Object.keys(PROTOCOLS))('over %s', (protocol) => {
  const { createApp, serve } = PROTOCOLS[protocol]
  const get = async (app, path = '/', options) => (await serve(app))(path, options).answer

  test('the copy passes all middleware, and has the address, host and path of the original', async () => {
    const handler = copying()
    const app = createApp()
      .use(visit)
      .use('/:lang', express.Router({ mergeParams: true }).get('/p/:id', handler))
    expect((await get(app, '/en/p/a%20b?q=1')).text).toBe('203')
    const expected = { ip: '127.0.0.1', secure: false, hostname: 'shop.test', visits: 1 }
    expectSameRequest(handler, { ...expected, params: { lang: 'en', id: 'a b' }, query: { q: '1' } })
  })

  test('behind a proxy, it has the forwarded address and protocol', async () => {
    const handler = copying()
    const headers = { 'x-forwarded-for': '203.0.113.9', 'x-forwarded-proto': 'https' }
    await get(createApp().set('trust proxy', 'loopback').use(handler), '/', { headers })
    expectSameRequest(handler, { ip: '203.0.113.9', secure: true })
  })

  test('it has the headers that the client sent, with the chosen ones changed', async () => {
    const handler = copying({ headers: { 'if-none-match': '"new"', range: undefined, 'x-added': '1' } })
    const append = (req, _res, next) => next(void Object.assign(req.headers, { 'x-a': `${req.headers['x-a']}!` }))
    const sent = { 'If-None-Match': '"old"', Range: 'bytes=0-1', 'X-A': 'a', cookie: 'a=1; b=2', host: 'other.test' }
    await get(createApp().use(append, handler), '/', { headers: sent })
    const { connection, ...headers } = handler.seen[1].headers
    expect(headers).toEqual({
      'if-none-match': '"new"',
      'x-added': '1',
      'x-a': 'a!',
      cookie: 'a=1; b=2',
      host: 'other.test',
    })
  })

  test('a copy of a HEAD is a GET', async () => {
    const handler = copying()
    await get(createApp().use(handler), '/', { method: 'HEAD' })
    await until(() => handler.seen[1])
    expect(handler.seen.map(({ method }) => method)).toEqual(['HEAD', 'GET'])
  })

  test('it can be sent after the client has left', async () => {
    const seen = []
    const app = createApp().use((req, res) => {
      if (isDetached(req)) res.end(void seen.push(req.ip))
      else seen.push({ copy: copyRequest(req), res })
    })
    const { leave } = (await serve(app))('/')
    const { copy, res } = await until(() => seen[0])
    leave()
    await once(res, 'close')
    expect([await copy.send({ timeout }), seen[1]]).toEqual([200, '127.0.0.1'])
  })
})

describe('on a server', () => {
  const get = async (app, path = '/', options) => (await PROTOCOLS['HTTP/1.1'].serve(app))(path, options).answer

  test.each([
    ['an app', (shop) => express().use('/shop', shop)],
    ['a router', (shop) => express.Router().use('/shop', shop)],
  ])('the copy starts at the root, for an app that is mounted on %s', async (_, mount) => {
    const handler = copying()
    const root = express()
      .use(visit)
      .use('/en', mount(express().get('/:id', handler)))
    expect((await get(root, '/en/shop/7')).text).toBe('203')
    expectSameRequest(handler, { baseUrl: '/en/shop', params: { id: '7' }, visits: 1 })
  })

  test.each([
    ['plain', []],
    ['compressed', [compression()]],
  ])('a long %s stream is read to its end, and its response closes', async (_, earlier) => {
    const events = []
    const detached = (res, req) => {
      req.socket.setTimeout(0).setNoDelay(true).setKeepAlive(true)
      for (const event of ['finish', 'close']) res.on(event, () => events.push(event))
      Readable.from(Array(200).fill('x'.repeat(50_000))).pipe(res.type('text'))
    }
    const app = express().use(...earlier, copying({ detached }))
    expect((await get(app, '/', { headers: { 'accept-encoding': 'gzip' } })).text).toBe('200')
    await until(() => events.length === 2)
    expect(events).toEqual(['finish', 'close'])
  })

  test.each([
    ['before its head', (res) => res.destroy()],
    ['halfway', (res) => res.write('part', () => res.destroy())],
    ['short of its length', (res) => res.set('Content-Length', 9).end('part')],
  ])('a response that stops %s rejects', async (_, detached) => {
    expect((await get(express().use(copying({ detached })))).text).toMatch(/^(aborted|socket hang up)$/)
  })

  test.each([
    ['is silent', () => {}],
    ['never ends', (res) => res.write('part')],
    ['keeps writing', (res) => Readable.from(endless()).pipe(res)],
  ])('at the deadline it rejects, and a handler that %s sees a hang-up', async (_, answer) => {
    const closed = []
    const detached = (res) => answer(res.on('close', () => closed.push(res.writableEnded)))
    expect((await get(express().use(copying({ detached, timeout: 50 })))).text).toMatch('did not end within 50 ms')
    await until(() => closed.length)
    expect(closed).toEqual([false])
  })

  function* endless() {
    for (;;) yield 'x'.repeat(20_000)
  }
})

test('over TLS, the copy is secure', async () => {
  const { ca, key } = selfSignedCertificate()
  const handler = copying()
  const app = PROTOCOLS['HTTP/2'].createApp().use(handler)
  const server = http2.createSecureServer({ cert: ca, key }, app).listen(0, '127.0.0.1')
  await once(server, 'listening')
  const client = http2.connect(`https://127.0.0.1:${server.address().port}`, { ca })
  atEnd(() => {
    client.close()
    server.close()
  })
  await once(client.request({ ':path': '/' }).end().resume(), 'close')
  expectSameRequest(handler, { ip: '127.0.0.1', secure: true })
})

test('on Lambda, the copy starts at the root, with the address that the gateway gave', async () => {
  const handler = copying()
  const app = express().set('trust proxy', true).use(visit).use('/shop', express().get('/:id', handler))
  const headers = { host: 'shop.test', 'x-forwarded-for': '198.51.100.1' }
  const requestContext = { http: { method: 'GET', sourceIp: '203.0.113.9' } }
  const event = { version: '2.0', rawPath: '/shop/7', rawQueryString: 'q=1', headers, requestContext }
  expect((await serverlessExpress({ app })(event, {})).body).toBe('203')
  expectSameRequest(handler, { ip: '203.0.113.9', secure: true, hostname: 'shop.test', params: { id: '7' }, visits: 1 })
})
