const { atEnd, connect, plainClient, secret, startProxy, startRedis, until } = require('../support')
const { runExample } = require('./run-example')

let server
beforeEach(async () => {
  server = await startRedis()
  process.env.REDIS_URL = server.url
})
afterEach(() => delete process.env.REDIS_URL)

test('connect, and shut down', async () => {
  const { redis, cache } = await runExample('docs/connection.md', 'Connect')
  expect([await cache.getOrLoad('k', () => 1), await cache.getOrLoad('k', () => 2)]).toEqual([1, 1])
  const pending = cache.invalidate('k')
  await runExample('docs/connection.md', 'Shut down', { redis })
  await pending
  await expect(cache.invalidate('k')).rejects.toMatchObject({ code: 'ERK_REDIS_CLOSED' })
})

test('credentials that expire', async () => {
  await plainClient(server.url).acl('SETUSER', 'app', 'on', '>token', '~*', '+@all')
  const { redis } = await runExample('docs/connection.md', 'Credentials that expire', { getToken: () => 'token' })
  atEnd(() => redis.quit())
  expect(await redis.acl('WHOAMI')).toBe('app')
})

test('your own client', async () => {
  const { redis, sessions } = await runExample('docs/connection.md', 'Your own client')
  expect(await sessions.list('ada')).toEqual([])
  redis.destroy()
  await until(() =>
    sessions.list('ada').then(
      () => false,
      ({ code }) => code === 'ERK_REDIS_CLOSED',
    ),
  )
})

test('a serverless handler has saved the session when it returns', async () => {
  const { redis, handler } = await runExample('docs/deployment.md', 'Run on a serverless platform', { secret })
  atEnd(() => redis.quit())
  const event = {
    version: '2.0',
    rawPath: '/',
    rawQueryString: '',
    headers: {},
    requestContext: { http: { method: 'GET' } },
  }
  const first = await handler(event, {})
  const second = await handler({ ...event, cookies: [first.cookies[0].split(';')[0]] }, {})
  expect([first.body, second.body]).toEqual(['1', '2'])
})

test('watching for outages', async () => {
  const console = { error: jest.fn(), info: jest.fn() }
  await runExample('docs/monitoring.md', 'Watching it', { console })
  const proxy = await startProxy(server)
  const cache = require('express-redis-kit').createCache({ redis: await connect(proxy.url) })
  proxy.cut()
  await until(() => cache.invalidate('k').catch(() => console.error.mock.calls.length))
  proxy.restore()
  await until(() => console.info.mock.calls.length)
  expect(console.error).toHaveBeenCalledWith(expect.stringMatching('is unavailable'))
})
