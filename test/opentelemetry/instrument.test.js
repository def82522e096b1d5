const request = require('supertest')
const { LIMIT, startInstance, startProxy, startRedis, until } = require('../support')

async function start(settings) {
  const proxy = await startProxy(await startRedis())
  const createApp = (given) => require('../opentelemetry/traced-app').tracedApp(given)
  const { url } = await startInstance(createApp, { url: proxy.url, requireParentSpan: true, ...settings })
  const app = request(url)
  const telemetry = async () => (await app.get('/telemetry')).body
  const { headers } = await app.post('/sign-in/ada').expect(200)
  return { app, proxy, telemetry, cookie: headers['set-cookie'][0].split(';')[0] }
}

const fromKit = ({ scope }) => scope === 'express-redis-kit'
const fromIoredis = ({ scope }) => scope.endsWith('ioredis')
const outcomes = (spans) => spans.filter(fromKit).map(({ name, attributes }) => `${name} ${attributes['erk.outcome']}`)

test.each([false, true])(
  'no span holds session data, an id or a cached value (instrument: %s)',
  async (instrumented) => {
    const { app, telemetry, cookie } = await start({ instrumented, requireParentSpan: false })
    await app.post('/note').set('Cookie', cookie).expect(200)
    const secrets = [/s%3A(.*)\./.exec(cookie)[1], 'userId']
    for (const kind of ['value', 'page']) secrets.push((await app.get(`/cached/${kind}/k`)).body.load)

    const { spans } = await telemetry()
    expect(spans.filter(fromIoredis).map(({ name }) => name)).toContain('evalsha')
    expect(spans.some(fromKit)).toBe(instrumented)
    for (const secret of secrets) expect(JSON.stringify(spans)).not.toContain(secret)
  },
)

test("of parallel requests each gets its own spans, and none gets the others' Redis commands", async () => {
  const { app, telemetry, cookie } = await start({ instrumented: true })
  await telemetry()
  await Promise.all(Array.from({ length: 6 }, () => app.get('/me').set('Cookie', cookie).expect(200)))
  await app.get('/own-command')

  const { spans } = await telemetry()
  const requests = spans.filter(({ attributes }) => Object.values(attributes).includes('/me'))
  const children = requests.map(({ spanId }) => outcomes(spans.filter(({ parentId }) => parentId === spanId)))
  expect(children).toEqual(Array(6).fill(['session.load found']))
  expect(spans.filter(fromIoredis).map(({ name }) => name)).toEqual(['get'])
})

test("the probes of an outage are in no request's trace", async () => {
  const { app, proxy, telemetry, cookie } = await start({ instrumented: true })
  proxy.cut()
  await app.get('/me').set('Cookie', cookie).expect(503)
  proxy.restore()
  await until(() => app.get('/me').set('Cookie', cookie).expect(200))
  expect((await telemetry()).spans.filter(fromIoredis)).toEqual([])
})

test('spans and metrics give the outcomes, until it is stopped', async () => {
  const { app, proxy, telemetry, cookie } = await start({ instrumented: true })
  for (const _visit of ['miss', 'hit']) for (const kind of ['value', 'page']) await app.get(`/cached/${kind}/k`)
  await app.post('/invalidate/value/k/by/tag')
  for (const _answer of [200, 429]) await app.get(`/limit/fixed-window/k?cost=${LIMIT}`)
  await app.post('/logout-all/ada')
  await app.get('/me').set('Cookie', cookie)
  proxy.cut()
  await app.get('/me').set('Cookie', cookie).expect(503)
  await app.get('/outage/allow/k').expect(200)

  const { spans, metrics } = await telemetry()
  expect(outcomes(spans)).toEqual([
    'session.save ok',
    'cache.getOrLoad miss',
    'response-cache.lookup miss',
    'cache.getOrLoad hit',
    'response-cache.lookup hit',
    'cache.invalidateTags ok',
    'rate-limit.check allowed',
    'rate-limit.check denied',
    'session.logoutAll ok',
    'session.load missing',
    'session.load error',
    'rate-limit.check outage',
  ])
  expect(spans.map(({ attributes }) => attributes['error.type'])).toContain('ERK_REDIS_UNAVAILABLE')
  const totals = Object.entries(metrics).map(([name, points]) => [
    name,
    points.reduce((sum, { value }) => sum + (value.count ?? value), 0),
  ])
  expect(Object.fromEntries(totals)).toEqual({
    'erk.operation.duration': 12,
    'erk.cache.lookups': 4,
    'erk.rate_limit.denials': 1,
    'erk.session.revocations': 1,
    'erk.redis.outages': 1,
    'erk.redis.open_breakers': 1,
  })

  await app.post('/stop')
  await app.get('/outage/allow/k').expect(200)
  expect(outcomes((await telemetry()).spans)).toEqual([])
})
