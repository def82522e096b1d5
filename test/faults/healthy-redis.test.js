// Conditions that make calls slow while Redis keeps answering. None of them may count as an outage.
const { randomUUID } = require('node:crypto')
const { subscribe, unsubscribe } = require('node:diagnostics_channel')
const { setTimeout: sleep } = require('node:timers/promises')
const slotOf = require('cluster-key-slot')
const express = require('express')
const request = require('supertest')
const { createCache, createLimiter, createRedis, responseCache } = require('express-redis-kit')
const support = require('../support')

const { atEnd, connect, kitApp, LIMIT, listen, moveSlot, ownerOf, startCluster, startInstance } = support
const { selfSignedCertificate, stall, startProxy, startRedis, until } = support

const MB = 1_000_000
const nextTurn = () => new Promise(setImmediate)

let server
let failures
const onError = (error) => failures.push(error.message)
const onOutage = ({ error }) => failures.push(`outage: ${error.message}`)
beforeAll(async () => {
  server = await startRedis()
})
beforeEach(() => {
  failures = []
  subscribe('express-redis-kit:redis:outage', onOutage)
})
afterEach(() => unsubscribe('express-redis-kit:redis:outage', onOutage))

const limiterOn = (redis) =>
  createLimiter({ redis, name: randomUUID(), limit: 100, window: '1h', onOutage: 'deny', onError })

async function signIn(url) {
  const { headers } = await request(url).post('/sign-in/ada').expect(200)
  return headers['set-cookie'][0].split(';')[0]
}

describe('large values on a slow link', () => {
  test('sessions and limits answer while pages are in transit, and no page is made twice', async () => {
    const proxy = await startProxy(server)
    proxy.bytesPerSecond = 10 * MB
    const redis = await connect(proxy.url)
    const url = await listen(kitApp({ redis, onError }))
    const handler = jest.fn((_req, res) => res.send(Buffer.alloc(3 * MB)))
    const pages = await listen(express().use(responseCache({ redis, ttl: '1h', onError }), handler))
    const cookie = await signIn(url)

    const visit = async (path) => {
      for (let count = 0; count < 3; count++) await request(pages).get(path).expect(200)
    }
    let isVisiting = true
    const visits = Promise.all(['/a', '/b', '/c'].map(visit)).finally(() => (isVisiting = false))
    const statuses = []
    while (isVisiting || statuses.length <= LIMIT) {
      await request(url).get('/me').set('Cookie', cookie).expect(200, { user: 'ada' })
      statuses.push((await request(url).get('/limit/fixed-window/visitor')).status)
    }
    await visits
    expect(statuses).toEqual(statuses.map((_, index) => (index < LIMIT ? 200 : 429)))
    expect(handler).toHaveBeenCalledTimes(3)
    expect(failures).toEqual([])
  })

  test('a limit does not queue behind a value', async () => {
    const proxy = await startProxy(server)
    const redis = await connect(proxy.url)
    const [cache, limiter] = [createCache({ redis, onError }), limiterOn(redis)]
    await cache.getOrLoad('queue', () => 'x'.repeat(3 * MB))
    proxy.bytesPerSecond = MB / 10
    proxy.sent.length = 0
    const value = cache.getOrLoad('queue', () => 'loaded again')
    await until(() => Buffer.concat(proxy.sent).includes('mget'))
    expect(await Promise.race([limiter.consume('a'), value])).toMatchObject({ allowed: true })
    proxy.restore()
    expect(await value).toHaveLength(3 * MB)
    expect(failures).toEqual([])
  })

  test('a value that takes several timeouts to send is stored', async () => {
    const proxy = await startProxy(server)
    proxy.bytesPerSecond = MB
    const cache = createCache({ redis: await connect(proxy.url), onError })
    await cache.getOrLoad('upload', () => 'x'.repeat(2 * MB))
    expect(await cache.getOrLoad('upload', () => 'loaded again')).toHaveLength(2 * MB)
    expect(failures).toEqual([])
  })

  test('a value that never finishes arriving fails its own call at the bound, and is no outage', async () => {
    const proxy = await startProxy(server)
    const redis = await connect(proxy.url)
    const cache = createCache({ redis, onError })
    await cache.getOrLoad('trickle', () => 'x'.repeat(3 * MB))
    proxy.bytesPerSecond = 20_000
    expect(await cache.getOrLoad('trickle', () => 'loaded again')).toBe('loaded again')
    expect(await limiterOn(redis).consume('a')).toMatchObject({ allowed: true })
    expect(failures).toEqual([expect.stringMatching('still in transit after 10500 ms')])
  })

  test('a Redis that freezes while a value is being sent is an outage', async () => {
    const frozen = await startRedis()
    const cache = createCache({ redis: await connect(frozen.url), onError })
    const loader = () => frozen.child.kill('SIGSTOP') && 'x'.repeat(3 * MB)
    expect(await cache.getOrLoad('k', loader)).toHaveLength(3 * MB)
    expect(failures[0]).toMatch(/^outage.*no answer within 500 ms/)
  })
})

describe('a busy event loop', () => {
  test('does not keep the circuit breaker open once Redis is back', async () => {
    const frozen = await startRedis()
    const limiter = limiterOn(await connect(frozen.url))
    await limiter.consume('a')
    frozen.child.kill('SIGSTOP')
    await limiter.consume('a').catch(() => {})
    expect(failures[0]).toMatch(/^outage/)
    frozen.child.kill('SIGCONT')

    let hasRecovered = false
    const onRecovery = () => (hasRecovered = true)
    subscribe('express-redis-kit:redis:recovery', onRecovery)
    for (let turn = 0; turn < 10 && !hasRecovered; turn++) await nextTurn().then(() => stall(700))
    unsubscribe('express-redis-kit:redis:recovery', onRecovery)
    expect(hasRecovered).toBe(true)
  })

  test.each([450, 500, 550, 1200])("fails nothing by stalling %i ms in a script's first run", async (milliseconds) => {
    const proxy = await startProxy(server)
    const redis = await connect(proxy.url)
    const limiter = limiterOn(redis)
    await limiter.consume('a')
    await redis.script('FLUSH')
    proxy.latency = 20
    const result = limiter.consume('a')
    await nextTurn()
    stall(milliseconds)
    expect(await result).toMatchObject({ allowed: true, remaining: 98 })
    expect(failures).toEqual([])
  })
})

test('a cold start over TLS, with Redis 200 ms away, fails nothing', async () => {
  const { args, ca } = selfSignedCertificate()
  const proxy = await startProxy(await startRedis({ args }))
  proxy.latency = 200
  const redis = createRedis(`rediss://127.0.0.1:${proxy.port}`, { tls: { ca } })
  atEnd(() => redis.quit())
  const results = [limiterOn(redis).consume('a'), createCache({ redis, onError }).getOrLoad('k', () => 1)]
  expect(await Promise.all(results)).toMatchObject([{ allowed: true }, 1])
  expect(failures).toEqual([])
})

test.each([
  ['BLPOP', (redis) => redis.blpop('nothing', 0).catch(() => {})],
  ['SUBSCRIBE', (redis) => redis.subscribe('news')],
])("the app's %s on the same client does not affect the kit", async (_, block) => {
  const options = { connectionName: randomUUID(), protocol: 2 }
  const redis = await connect(server.url, options)
  const url = await listen(kitApp({ redis, onError }))
  const cookie = await signIn(url)
  expect(createRedis(server.url, options)).toBe(redis)
  void block(redis)
  await request(url).get('/me').set('Cookie', cookie).expect(200, { user: 'ada' })
  expect(failures).toEqual([])
})

describe('Redis closes the connections of a paused process', () => {
  const createApp = ({ url }) => require('./kit-app').kitApp({ redis: require('express-redis-kit').createRedis(url) })

  test.each(['at once', 'only when it writes'])('which learns of that %s', async (when) => {
    const own = await startRedis()
    const proxy = await startProxy(own)
    const { url, child } = await startInstance(createApp, { url: proxy.url })
    const cookie = await signIn(url)
    await request(url).get('/limit/fixed-window/a').expect(200)

    child.kill('SIGSTOP')
    if (when === 'at once') proxy.dropConnections()
    else for (const socket of proxy.connections) socket.removeAllListeners('data').on('data', () => socket.destroy())
    const reads = Array.from({ length: 20 }, async () => (await request(url).get('/me').set('Cookie', cookie)).body)
    const checks = Array.from({ length: LIMIT }, async () => (await request(url).get('/limit/fixed-window/a')).status)
    // The pause itself is the condition here. Redis closes no connection that was idle for under a second.
    await sleep(1100)
    child.kill('SIGCONT')

    expect(await Promise.all(reads)).toEqual(Array(20).fill({ user: 'ada' }))
    expect((await Promise.all(checks)).sort()).toEqual([...Array(LIMIT - 1).fill(200), 429])
  })
})

test('a dropped connection fails only the call whose reply was lost', async () => {
  const proxy = await startProxy(server)
  const limiter = limiterOn(await connect(proxy.url))
  await limiter.consume('a')
  proxy.loseNextReply()
  await limiter.consume('a').catch(() => {})
  expect(await limiter.consume('a')).toMatchObject({ allowed: true, remaining: 97 })
  expect(failures.filter((failure) => failure.startsWith('outage'))).toEqual([])
})

test('a slot that stays in migration is no outage, and its calls with one key work', async () => {
  const cluster = await startCluster()
  const redis = await connect(cluster.place)
  // The prefix's hash tag puts the cache's keys and the moving limiters' keys in one slot.
  const moving = { redis, prefix: '{moving}:', onError() {} }
  const cache = createCache(moving)
  const inSlot = createLimiter({ ...moving, name: 'n', limit: 5, window: '1h', onOutage: 'deny' })
  const elsewhere = limiterOn(redis)
  const keys = Array.from({ length: 12 }, (_, key) => key)
  await Promise.all(keys.slice(0, 6).map((key) => inSlot.consume(key)))

  const from = await ownerOf(slotOf('moving'), cluster.nodes)
  const to = cluster.masters.find((master) => master !== from)
  await moveSlot(slotOf('moving'), from, to, async () => {
    const loader = jest.fn(() => sleep(100, 'value'))
    const values = await Promise.all(Array.from({ length: 80 }, () => cache.getOrLoad('cold', loader)))
    expect([new Set(values), loader.mock.calls.length]).toEqual([new Set(['value']), 1])
    expect(await cache.get('cold')).toBe('value')
    const results = await Promise.all(keys.map((key) => inSlot.consume(key)))
    expect(results.map(({ remaining }) => remaining)).toEqual([...Array(6).fill(3), ...Array(6).fill(4)])
    for (const key of keys) expect(await elsewhere.consume(key)).toMatchObject({ allowed: true, remaining: 99 })
  })
  expect(failures).toEqual([])
})
