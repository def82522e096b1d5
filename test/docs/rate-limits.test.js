const { unsubscribe } = require('node:diagnostics_channel')
const express = require('express')
const request = require('supertest')
const { listen, repeat, statuses, until, useLimiters } = require('../support')
const { runExample } = require('./run-example')

const kit = useLimiters()

/** Runs an example in an app that takes `res.locals` from a header, and answers 200 to whatever the example passes on. */
async function serve(page, heading, globals) {
  const app = express().use((req, res, next) => {
    Object.assign(res.locals, JSON.parse(req.get('Locals') ?? '{}'))
    next()
  })
  await runExample(`docs/${page}.md`, heading, { app, redis: kit.redis, ...globals })
  return { app, client: request(await listen(app.use((_req, res) => res.end()))) }
}
const as = (locals) => ({ Locals: JSON.stringify(locals) })
const thenDenied = (count, status = 200) => [...Array(count).fill(status), 429]

describe('rate limits', () => {
  test('Limit every client', async () => {
    const { client } = await serve('rate-limits', 'Limit every client')
    const get = (ip) => client.get('/').set('X-Forwarded-For', ip)
    expect(await statuses(101, () => get('192.0.2.1'))).toEqual(thenDenied(100))
    expect(Number((await get('192.0.2.1')).headers['retry-after'])).toBeGreaterThan(0)
    await get('192.0.2.2').expect(200)
  })

  test('Protect a sign-in', async () => {
    const checkPassword = async (req) => req.body.password === 'right'
    const { app, client } = await serve('rate-limits', 'Protect a sign-in', { checkPassword })
    app.set('trust proxy', 1)
    const signIn = (ip, email, password) =>
      client.post('/sign-in').set('X-Forwarded-For', `192.0.2.${ip}`).send({ email, password })
    expect(await statuses(6, (ip) => signIn(ip, ip % 2 ? ' Ada' : 'ada'))).toEqual(thenDenied(5, 401))

    await client.post('/sign-in').type('form').send({ email: 'ADA' }).expect(429)

    const fiveAttempts = () => statuses(5, (index) => signIn(9, 'Bob', index === 4 ? 'right' : 'wrong'))
    expect(await repeat(4, fiveAttempts)).toEqual(Array(4).fill([401, 401, 401, 401, 204]))
    await signIn(9, 'bob', 'right').expect(429).expect('Retry-After', '3600')
  })

  test('Slow a client down before denying it', async () => {
    const delays = []
    const setTimeout = (callback, ms) => {
      delays.push(ms)
      callback()
    }
    const { client } = await serve('rate-limits', 'Slow a client down before denying it', { setTimeout })
    expect(await statuses(21, () => client.get('/'))).toEqual(thenDenied(20))
    expect(delays).toEqual([100, 200, 300, 400, 500, 600, 700, 800, 900, 1000])
  })

  test('Inspect, reset or block a client', async () => {
    const app = express()
    const { api, statuses } = await runExample('docs/rate-limits.md', 'Inspect, reset or block a client', {
      app,
      redis: kit.redis,
    })
    expect(statuses).toMatchObject([{ name: 'api', limit: 100, used: 0, remaining: 0 }])
    expect(await api.inspect(7)).toMatchObject([{ remaining: 100, blockedMs: 0 }])
  })

  test('Try a limit before you enforce it', async () => {
    const subscribe = jest.spyOn(require('node:diagnostics_channel'), 'subscribe')
    const log = jest.fn()
    const { client } = await serve('rate-limits', 'Try a limit before you enforce it', { console: { log } })
    expect(await statuses(51, () => client.get('/'))).toEqual(Array(51).fill(200))
    unsubscribe(...subscribe.mock.lastCall)
    subscribe.mockRestore()
    expect(log.mock.calls).toEqual([
      [{ limiter: 'trial', limit: 'trial', retryAfterMs: expect.any(Number), dryRun: true }],
    ])
  })

  test('Limit work outside HTTP', async () => {
    const { limiter, result, preview } = await runExample('docs/rate-limits.md', 'Limit work outside HTTP', {
      redis: kit.redis,
    })
    expect([result, preview]).toMatchObject(Array(2).fill({ allowed: true, remaining: 3, retryAfterMs: 0 }))
    expect(await limiter.peek('customer-7')).toMatchObject({ remaining: 5 })
  })

  test('Allow a burst, then a steady rate', async () => {
    const { client } = await serve('rate-limits', 'Allow a burst, then a steady rate')
    expect(await statuses(6, () => client.get('/'))).toEqual(thenDenied(5))
    expect(Number((await client.get('/')).headers['retry-after'])).toBeLessThanOrEqual(10)
  })
})

describe('quotas', () => {
  test('Give each plan its own limit', async () => {
    const { client } = await serve('quotas', 'Give each plan its own limit')
    const search = (id, requests) =>
      client.get('/search').set(as({ account: { id, plan: { requests, window: '1h' } } }))
    expect(await statuses(2, () => search('free', 5))).toEqual(thenDenied(1))
    expect(await statuses(4, () => search('paid', 15))).toEqual(thenDenied(3))
    expect((await search('free', 'Infinity').expect(200)).headers['x-ratelimit-limit']).toBeUndefined()
  })

  test('Set a monthly quota', async () => {
    const { client } = await serve('quotas', 'Set a monthly quota')
    const { headers } = await client
      .get('/')
      .set(as({ account: { id: 7, billingDay: 17 } }))
      .expect('X-RateLimit-Remaining', '49999')
    const reset = new Date(headers['x-ratelimit-reset'] * 1000)
    expect(reset.toLocaleString('sv', { timeZone: 'Europe/Paris' })).toMatch(/-17 00:00:/)
  })

  test('Charge for what a request used', async () => {
    const complete = async () => ({ text: 'done', tokens: 400_000 })
    const { client } = await serve('quotas', 'Charge for what a request used', { complete })
    const account = { id: 7 }
    const post = () => client.post('/complete').set(as({ account })).send({ maxTokens: 0 })
    expect(await statuses(4, post)).toEqual(thenDenied(3))
  })

  test('Meter a background job', async () => {
    const { limiter } = await runExample('docs/quotas.md', 'Meter a background job', { redis: kit.redis })
    expect(await limiter.inspect('tenant-7')).toMatchObject([{ used: 1234 }])
  })

  test('Cap parallel requests', async () => {
    const running = []
    const { client } = await serve('quotas', 'Cap parallel requests', { handler: (_req, res) => running.push(res) })
    const answers = Promise.all([1, 2, 3].map(() => client.post('/export').expect(200)))
    // Redis has a member for each of the two holders, and two for the waiter.
    await until(async () => running.length >= 2 && (await kit.redis.zcard((await kit.redis.keys('*'))[0])) === 4)
    expect(running).toHaveLength(2)
    running[0].end()
    await until(() => running.length === 3)
    for (const res of running.slice(1)) res.end()
    await answers
  })

  test('Cap parallel jobs', async () => {
    const findProduct = async (id) => ({ id, slotsHeld: (await kit.redis.keys('*')).length })
    const { product } = await runExample('docs/quotas.md', 'Cap parallel jobs', {
      redis: kit.redis,
      id: 7,
      findProduct,
    })
    expect([product, await kit.redis.keys('*')]).toEqual([{ id: 7, slotsHeld: 1 }, []])
  })
})
