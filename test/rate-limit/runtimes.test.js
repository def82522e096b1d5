const { once } = require('node:events')
const http2 = require('node:http2')
const serverlessExpress = require('@codegenie/serverless-express')
const express = require('express')
const http2Express = require('http2-express')
const { concurrencyLimit } = require('express-redis-kit')
const { atEnd, connect, gate, startProxy, until, useLimiters } = require('../support')

const kit = useLimiters()
const common = { name: 'api', keyGenerator: () => 'a' }

/** Each takes a function that mounts the routes, and resolves with one that gives a request's status and body. */
const RUNTIMES = {
  async Lambda(mount) {
    const handler = serverlessExpress({ app: mount(express()) })
    const requestContext = { http: { method: 'GET', sourceIp: '192.0.2.1' } }
    return async () => {
      const { statusCode, body } = await handler({ version: '2.0', rawPath: '/', headers: {}, requestContext }, {})
      return [statusCode, body]
    }
  },
  async 'HTTP/2'(mount) {
    const session = await connectHttp2(mount)
    return async () => {
      const stream = session.request({ ':path': '/' })
      const [headers] = await once(stream, 'response')
      return [headers[':status'], Buffer.concat(await stream.toArray()).toString()]
    }
  },
}

async function connectHttp2(mount) {
  const server = http2.createServer(mount(http2Express(express))).listen(0, '127.0.0.1')
  await once(server, 'listening')
  const session = http2.connect(`http://127.0.0.1:${server.address().port}`)
  atEnd(() => server.close(session.destroy()))
  return session
}

describe.each(Object.keys(RUNTIMES))('under %s, the answer waits for', (runtime) => {
  /** Redis gets nothing after the handler has begun, until the test has seen that the answer is held. */
  async function expectHeld(createMiddleware, handler) {
    const proxy = await startProxy(kit.server)
    const middleware = createMiddleware({ ...common, redis: await connect(proxy.url) })
    let held
    const send = await RUNTIMES[runtime]((app) =>
      app.use(middleware, (req, res) => {
        held = proxy.hold('requests')
        handler(req, res)
      }),
    )
    let isAnswered = false
    const answer = send().finally(() => {
      isAnswered = true
    })
    await until(() => held.length > 0)
    await kit.redis.ping()
    expect(isAnswered).toBe(false)
    proxy.restore()
    expect([await answer, kit.errors]).toEqual([[200, 'ok'], []])
  }
  const limiterWith = (options) => (own) => kit.middleware({ ...own, limit: 100, window: '1h', ...options })
  const used = async () => (await limiterWith()(common).inspect('a'))[0].used

  test('a refund', async () => {
    await expectHeld(limiterWith({ skipSuccessfulRequests: true }), (_req, res) => res.send('ok'))
    expect(await used()).toBe(0)
  })

  test('a settlement that the handler does not await', async () => {
    await expectHeld(limiterWith(), (req, res) => req.rateLimit.settle(7) && res.send('ok'))
    expect(await used()).toBe(7)
  })

  test('a settlement of an estimate, just after the handler has answered', async () => {
    await expectHeld(limiterWith({ cost: () => 50 }), (req, res) => res.send('ok') && req.rateLimit.settle(7))
    expect(await used()).toBe(7)
  })

  test("a slot's release", async () => {
    await expectHeld(
      (own) => concurrencyLimit(kit.options({ ...own, limit: 1 })),
      (_req, res) => res.send('ok'),
    )
    expect(await kit.redis.dbsize()).toBe(0)
  })
})

describe('under HTTP/2', () => {
  test('a client that cancels before the head stays charged, and keeps its slot until the work ends', async () => {
    const [work, closed] = [gate(), gate()]
    const limiter = kit.middleware({ ...common, window: '1h', skipFailedRequests: true })
    const slots = concurrencyLimit(kit.options({ ...common, limit: 1 }))
    const handler = (_req, res) => res.once('close', closed.pass) && work.pass().then(() => res.end())
    const stream = (await connectHttp2((app) => app.use(limiter, slots, handler))).request({ ':path': '/' })
    await work.reached
    stream.close()
    await closed.reached
    await limiter.getKey('a')
    expect(await kit.redis.keys('erk:rs1:*')).toHaveLength(1)
    work.open()
    await until(async () => (await kit.redis.keys('erk:rs1:*')).length === 0)
    expect(await limiter.getKey('a')).toMatchObject({ totalHits: 1 })
  })

  test('a client that cancels a stream of events frees its slot', async () => {
    const slots = concurrencyLimit(kit.options({ ...common, limit: 1 }))
    const stream = (await connectHttp2((app) => app.use(slots, (_req, res) => res.write('a')))).request({
      ':path': '/',
    })
    await once(stream, 'response')
    stream.close()
    expect(await until(async () => (await kit.redis.dbsize()) === 0)).toBe(true)
  })

  test('a handler that throws in the middle of its answer frees its slot', async () => {
    const work = gate()
    const handler = (_req, res, next) => res.write('a') && work.pass().then(() => next(new Error('broken')))
    const session = await connectHttp2((app) =>
      app.use(concurrencyLimit(kit.options({ ...common, limit: 1 })), handler),
    )
    session.request({ ':path': '/' }).on('error', () => {})
    await work.reached
    work.open()
    expect(await until(async () => (await kit.redis.dbsize()) === 0)).toBe(true)
  })
})
