const diagnostics = require('node:diagnostics_channel')
const { once } = require('node:events')
const http = require('node:http')
const express = require('express')
const request = require('supertest')
const { concurrencyLimit } = require('express-redis-kit')
const { copyRequest } = require('../../dist/http/detached-request')
const { ALGORITHMS, gate, listen, repeat, serveLimiter, statuses, until, useLimiters } = require('../support')

const kit = useLimiters()
const hourly = (options, app) => kit.serve({ window: '1h', ...options }, app)

test('limits one route and leaves the others alone', async () => {
  const app = await serveLimiter(express.Router().post('/login', kit.middleware({ limit: 1 })))
  expect(await statuses(2, () => app.post('/login'))).toEqual([200, 429])
  expect(await statuses(2, () => app.get('/'))).toEqual([200, 200])
})

describe.each(ALGORITHMS)('%s', (algorithm) => {
  test('denies with 429, Retry-After and the limit headers', async () => {
    const app = await hourly({ algorithm, limit: 1 })
    expect((await app.get('/')).headers).not.toHaveProperty('retry-after')
    const { status, headers } = await app.get('/')
    expect(status).toBe(429)
    expect(headers).toMatchObject({ 'x-ratelimit-limit': '1', 'x-ratelimit-remaining': '0' })
    expect(headers['retry-after'] / 100).toBeCloseTo(36, 0)
    expect((headers['x-ratelimit-reset'] - Date.now() / 1000) / 100).toBeCloseTo(36, 0)
  })

  test('follows a plan and a cost that depend on the request', async () => {
    const limiter = kit.middleware({
      algorithm,
      window: '1h',
      keyGenerator: async () => 'a',
      limit: async (req) => (req.query.pro ? 10 : 3),
      cost: async (req) => req.query.cost ?? 1,
    })
    const app = await serveLimiter(limiter)
    expect(await statuses(2, () => app.get('/?cost=2'))).toEqual([200, 429])
    expect((await app.get('/?cost=2&pro=1')).body).toMatchObject({ limit: 10, used: 4, remaining: 6 })
    expect(await limiter.getKey('a')).toMatchObject({ totalHits: 4 })
  })

  test('refunds the whole cost to every limit, and nothing for a denial', async () => {
    const limiter = kit.middleware({
      algorithm,
      window: '1h',
      cost: 2,
      skipFailedRequests: true,
      limits: [{ limit: 4 }, { limit: 5 }],
    })
    const app = await serveLimiter(limiter)
    await app.get('/')
    for (const _ of [1, 2]) {
      expect((await app.get('/?status=500')).status).toBe(500)
      await until(async () => (await limiter.getKey('127.0.0.1')).totalHits === 2)
    }
    expect(await statuses(4, () => app.get('/'))).toEqual([200, 429, 429, 429])
  })
})

describe('refunds', () => {
  /** One request is held in its handler, and has spent the whole limit. */
  async function holdOne(options) {
    const held = gate()
    const limiter = kit.middleware({ limit: 1, window: '1h', ...options })
    const url = await listen(
      express().use(limiter, (req, res) => (req.query.hold ? held.pass().then(() => res.end()) : res.end())),
    )
    const client = http.get(`${url}/?hold=1`, (response) => response.resume()).on('error', () => {})
    await held.reached
    return { app: request(url), client, held, refunded: () => until(async () => !(await limiter.getKey('127.0.0.1'))) }
  }

  test('lift a denial at once', async () => {
    const { app, held, refunded } = await holdOne({ skipSuccessfulRequests: true })
    expect((await app.get('/')).status).toBe(429)
    held.open()
    await refunded()
    expect((await app.get('/')).status).toBe(200)
  })

  test.each([
    ['skipFailedRequests', 200, 1],
    ['skipFailedRequests', 500, undefined],
    ['skipSuccessfulRequests', 200, undefined],
    ['skipSuccessfulRequests', 401, 1],
  ])("with %s go by the handler's status of %d, though the client has left", async (option, status, hits) => {
    const [work, ended] = [gate(), gate()]
    const limiter = kit.middleware({ limit: 1, window: '1h', [option]: true })
    const app = express().use(limiter, async (_req, res) => {
      await once(res, 'close', client.destroy())
      await work.pass()
      ended.open(res.sendStatus(status))
    })
    const url = await listen(app)
    const client = http.get(url).on('error', () => {})
    await work.reached
    await request(url).get('/').expect(429)
    work.open()
    await ended.pass()
    // A refund would have been sent before the second of these.
    await limiter.getKey('127.0.0.1')
    await until(async () => (await limiter.getKey('127.0.0.1'))?.totalHits === hits)
  })

  test('are not made if requestWasSuccessful throws, which is reported', async () => {
    const requestWasSuccessful = () => Promise.reject(new Error('broken'))
    const app = await hourly({ limit: 1, skipFailedRequests: true, requestWasSuccessful })
    expect(await statuses(2, () => app.get('/'))).toEqual([200, 429])
    expect(kit.errors).toMatchObject([{ code: 'ERK_CALLBACK_FAILED', cause: { message: 'broken' } }])
  })
})

describe('several limits', () => {
  const limits = [
    { name: 'daily', limit: 10, window: '1d' },
    { name: 'email', limit: 3, keyGenerator: (req) => req.query.email },
  ]
  const first = async (standardHeaders) =>
    (await (await hourly({ algorithm: 'fixed-window', limits, standardHeaders })).get('/?email=a')).headers

  test('burn nothing of one when the other denies', async () => {
    const app = await hourly({ limits })
    await repeat(10, () => app.get('/?email=a'))
    expect(await statuses(8, (email) => app.get(`/?email=${email}`))).toEqual([...Array(7).fill(200), 429])
  })

  test('show the tightest in the headers, or all where the format allows', async () => {
    expect(await first('draft-6')).toMatchObject({
      'x-ratelimit-limit': '3',
      'x-ratelimit-remaining': '2',
      'ratelimit-policy': '10;w=86400, 3;w=3600',
      'ratelimit-limit': '3',
      'ratelimit-remaining': '2',
      'ratelimit-reset': '3600',
    })
    expect(await first('draft-7')).toMatchObject({ ratelimit: 'limit=3, remaining=2, reset=3600' })
    expect(await first('draft-8')).toMatchObject({
      'ratelimit-policy': '"daily";q=10;w=86400, "email";q=3;w=3600',
      ratelimit: '"daily";r=9;t=86400, "email";r=2;t=3600',
    })
  })

  test('resetKey and getKey find a key under whichever limit counts it', async () => {
    const limiter = kit.middleware({ window: '1h', limits })
    const app = await serveLimiter(limiter)
    await repeat(9, (index) => app.get(`/?email=${index % 3}`))
    await limiter.resetKey('1')
    const hits = async (key) => (await limiter.getKey(key))?.totalHits
    expect(await Promise.all([0, 1, '127.0.0.1'].map(hits))).toEqual([3, undefined, 9])
  })
})

test('a name stays text in a header, and a short window counts as a second', async () => {
  const app = await kit.serve({ window: '100ms', standardHeaders: 'draft-8', identifier: () => 'a"\\\r\né' })
  expect((await app.get('/')).headers['ratelimit-policy']).toBe('"a\\"\\\\%0D%0A%C3%A9";q=5;w=1')
})

test('a dry run reports what it would deny, and denies nothing', async () => {
  const messages = []
  const listener = (message) => messages.push(message)
  diagnostics.subscribe('express-redis-kit:rate-limit:denied', listener)
  const app = await hourly({ limit: 1, dryRun: true })
  const [, second] = await repeat(2, () => app.get('/'))
  diagnostics.unsubscribe('express-redis-kit:rate-limit:denied', listener)
  expect(second).toMatchObject({ status: 200, body: { limit: 1, used: 2, remaining: 0 } })
  expect(second.headers).not.toHaveProperty('retry-after')
  expect(messages).toMatchObject([{ dryRun: true }])
})

test('a cost that can never pass gets no Retry-After, and is reported', async () => {
  const { status, headers } = await (await hourly({ limit: 5, cost: () => 6 })).get('/')
  expect([status, headers['retry-after'], kit.codes()]).toEqual([429, undefined, ['ERK_COST_TOO_HIGH']])
})

test.each(['skip', 'keyGenerator', 'limit', 'cost'])('a failing %s is no way round the limit', async (option) => {
  for (const reason of [new Error('broken'), undefined]) {
    const app = await hourly({ [option]: () => Promise.reject(reason) })
    expect((await app.get('/')).status).toBe(500)
  }
})

test('sets no headers on a response that has begun', async () => {
  const begin = (_req, res, next) => res.write('a', () => next())
  const app = express().use(begin, kit.middleware({ limit: 1, standardHeaders: true }), (_req, res) => res.end('b'))
  const client = request(await listen(app))
  expect(await repeat(2, async () => (await client.get('/').buffer()).text)).toEqual(['ab', 'a'])
})

test('a detached request is charged no rate limit, but needs a slot', async () => {
  const limiter = kit.middleware({ limit: 1, window: '1h' })
  const slots = concurrencyLimit(kit.options({ limit: 1, statusCode: 503 }))
  let copy
  const app = express().use(limiter, slots, async (req, res) => {
    if (copy) return res.end()
    copy = copyRequest(req)
    res.json(await copy.send({ timeout: 10_000 }))
  })
  expect((await request(await listen(app)).get('/')).body).toBe(503)
  expect([await copy.send({ timeout: 10_000 }), (await limiter.getKey('127.0.0.1')).totalHits]).toEqual([200, 1])
})
