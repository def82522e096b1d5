// The first calls to a Cluster or Sentinel wait while the client asks where the masters are.
const { randomUUID } = require('node:crypto')
const { setTimeout: sleep } = require('node:timers/promises')
const slotOf = require('cluster-key-slot')
const { Cluster } = require('ioredis')
const { createLimiter, createRedis } = require('express-redis-kit')
const { atEnd, ownerOf, selfSignedCertificate, startCluster, startProxy, times, until } = require('../support')
const { startSentinel } = require('../topologies/stand-ins')

function open(options) {
  const redis = createRedis({ connectionName: randomUUID(), ...options })
  atEnd(() => redis.quit())
  return redis
}

/** A limiter that denies if Redis counts as down. */
const limiterOn = (redis, options) =>
  createLimiter({ redis, name: randomUUID(), limit: 5, window: '1h', onOutage: 'deny', onError() {}, ...options })

const expectFirstCallToCount = async (limiter) =>
  expect(await limiter.consume('a')).toMatchObject({ allowed: true, remaining: 4 })

async function distantAddressOf(server, latency) {
  const { host, port } = Object.assign(await startProxy({ url: '', ...server }), { latency })
  return { host, port }
}

// The proxy cannot delay TCP's own handshake, so these tests make the other round trips longer.
describe('a distant Cluster with TLS and a password', () => {
  let cluster
  let natMap
  let redisOptions
  beforeAll(async () => {
    const { args, ca } = selfSignedCertificate()
    const { nodes } = await startCluster({ args: (port) => [...args(port), '--tls-cluster', 'yes'], tls: { ca } })
    for (const { admin } of nodes) await admin.config('SET', 'requirepass', 'secret')
    cluster = await times(nodes.length, (index) => distantAddressOf(nodes[index], 400))
    natMap = Object.fromEntries(nodes.map(({ host, port }, index) => [`${host}:${port}`, cluster[index]]))
    redisOptions = { password: 'secret', tls: { ca } }
  })

  test('answers the first call, and the client from createRedis connects too', async () => {
    const redis = open({ cluster, natMap, ...redisOptions })
    await expectFirstCallToCount(limiterOn(redis, { timeout: '1s' }))
    await until(() => redis.status === 'ready')
  })

  test("answers a late first call on the app's own lazy client", async () => {
    const redis = new Cluster(cluster, { natMap, redisOptions, lazyConnect: true })
    atEnd(() => redis.disconnect())
    const limiter = limiterOn(redis, { timeout: '1s' })
    await sleep(2100) // Longer than the time that finding the masters gets.
    await expectFirstCallToCount(limiter)
  })
})

test('a Sentinel that is slow to connect to is not passed over', async () => {
  const { place } = await startSentinel()
  const sentinels = [await distantAddressOf(place.sentinels[0], 600)]
  await expectFirstCallToCount(limiterOn(open({ ...place, sentinels }), { timeout: '1s' }))
})

describe('a Cluster with a frozen master', () => {
  let healthy
  let frozen
  beforeAll(async () => {
    const { nodes } = await startCluster({ masters: 2, nodeTimeout: 60_000 })
    const owner = await ownerOf(slotOf('healthy'), nodes)
    const other = nodes.find((node) => node !== owner)
    other.child.kill('SIGSTOP')
    ;[healthy, frozen] = [owner, other].map(({ host, port }) => ({ host, port }))
  })

  test("serves the other master's keys to every instance that starts", async () => {
    const options = { prefix: '{healthy}:', timeout: '5s' }
    await times(12, () => expectFirstCallToCount(limiterOn(open({ cluster: [healthy, frozen] }), options)))
  })

  test('is an outage, which names the silence, if that master is the only address', async () => {
    const onError = jest.fn()
    await limiterOn(open({ cluster: [frozen] }), { onError }).consume('a')
    expect(onError.mock.calls[0][0].message).toMatch('is unavailable (no answer within 1000 ms)')
  })
})
