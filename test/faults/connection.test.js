// Faults of the connection that are neither silence nor a dead server.
const { randomUUID } = require('node:crypto')
const { subscribe } = require('node:diagnostics_channel')
const request = require('supertest')
const kit = require('express-redis-kit')
const { version } = require('ioredis/package.json')
const support = require('../support')
const { expectEveryPartToWork, signIn, twoInstances, whoIs } = require('../topologies/every-part')

const { atEnd, connect, countCommands, plainClient, startCluster, startProxy, startRedis, until } = support

const withMaintenance = /^6\.[1-9]/.test(version) ? test : test.skip

withMaintenance.each([
  ['createRedis', (url) => connect(url)],
  ['createRedis with credentials', (url) => connect(url, { credentials: () => ({ password: '' }) })],
  ["the app's own client", (url) => plainClient(url)],
])('after a maintenance handoff, the connections of %s come back from a drop', async (_, open) => {
  const server = await startRedis()
  const [old, next] = [await startProxy(server), await startProxy(server)]
  const redis = await open(old.url)
  const url = await support.listen(support.kitApp({ redis, timeout: '5s' }))
  const cookie = await signIn(url, 'ada')
  await request(url).get('/cached/value/a').expect(200)

  // Redis Cloud's push: a sequence number, the seconds that are left, and the new address.
  const address = `127.0.0.1:${next.port}`
  const push = `>4\r\n+MOVING\r\n:1\r\n:15\r\n$${address.length}\r\n${address}\r\n`
  for (const socket of old.connections) socket.write(push)
  await until(() => next.connections.size >= 3)
  await whoIs(url, cookie).expect(200, { user: 'ada' })
  await until(async () => (await redis.ping()) && redis.options.port === next.port)

  next.dropConnections()
  await until(() => whoIs(url, cookie).expect(200, { user: 'ada' }))
  await until(() => redis.ping())
})

const REFUSALS = {
  NOREPLICAS: {
    begin: (admin) => admin.config('SET', 'min-replicas-to-write', '1'),
    end: (admin) => admin.config('SET', 'min-replicas-to-write', '0'),
  },
  MISCONF: { begin: support.refuseWrites, end: support.acceptWrites },
}

if (!support.scriptsMeetNoReplicas) delete REFUSALS.NOREPLICAS

test.each(Object.keys(REFUSALS))('under %s reads work, events tell of it, and all recovers', async (refusal) => {
  const server = await startRedis()
  const admin = plainClient(server.url)
  const instances = await twoInstances(() => connect(server.url))
  const { a, common } = instances
  const cookie = await signIn(a, 'ada')
  const loadAt = async (kind) => (await request(a).get(`/cached/${kind}/key`).expect(200)).body.load
  const loads = [await loadAt('value'), await loadAt('page')]
  const events = []
  subscribe('express-redis-kit:redis:outage', ({ error }) => events.push(error.message))
  subscribe('express-redis-kit:redis:recovery', () => events.push('recovery'))

  await REFUSALS[refusal].begin(admin)
  await request(a).post('/sign-in/bob').expect(503)
  const local = kit.createCache({ ...common, local: true, prefix: 'started-meanwhile:' })
  await whoIs(a, cookie).expect(200, { user: 'ada' })
  expect([await loadAt('value'), await loadAt('page')]).toEqual(loads)
  expect(events).toEqual([expect.stringMatching(refusal)])

  await REFUSALS[refusal].end(admin)
  await until(() => events[1] === 'recovery')
  await expectEveryPartToWork(instances)
  const get = () => local.getOrLoad('key', () => 1, { ttl: '1h' })
  await until(async () => {
    const { mget, evalsha } = await countCommands(admin, get)
    return !mget && !evalsha
  })
})

test("the app's own commands leave a node that a failover has made a replica", async () => {
  const [first, second] = await Promise.all([startRedis(), startRedis()])
  // The proxy stands for a provider's DNS name, which leads to the new master from the next connection on.
  const proxy = await startProxy(first)
  const redis = await connect(proxy.url)
  proxy.leadTo(second)
  await plainClient(first.url).replicaof(second.host, second.port)
  await expect(redis.set('key', 'lost')).rejects.toThrow('READONLY')
  await until(() => redis.set('key', 'kept'))
  expect(await plainClient(second.url).get('key')).toBe('kept')
})

test.each(['one server', 'Cluster'])(
  'on %s, a client from another copy of ioredis gets its own commands',
  async (name) => {
    let other
    jest.isolateModules(() => {
      const { Cluster, Command, Redis } = require('ioredis')
      other = { Cluster, Command, Redis }
    })
    const redis =
      name === 'Cluster'
        ? new other.Cluster((await startCluster()).place.cluster)
        : new other.Redis((await startRedis()).url)
    atEnd(() => redis.disconnect())
    // Each major version of ioredis calls methods that the commands of an earlier one lack.
    const sendCommand = jest.spyOn(other.Redis.prototype, 'sendCommand')
    const limiter = kit.createLimiter({
      redis,
      name: randomUUID(),
      limit: 5,
      window: '1h',
      onOutage: 'deny',
      timeout: '5s',
    })
    expect(await limiter.consume('a')).toMatchObject({ allowed: true, remaining: 4 })
    const scripts = sendCommand.mock.calls.map(([command]) => command).filter(({ name }) => name === 'evalsha')
    expect(new Set(scripts.map((command) => command instanceof other.Command))).toEqual(new Set([true]))
  },
)

test('caches with a local tier share one connection for tracking, whatever their prefixes', async () => {
  const server = await startRedis()
  const [admin, redis] = [plainClient(server.url), await connect(server.url)]
  const caches = Array.from({ length: 200 }, (_, index) =>
    kit.createCache({ redis, local: true, prefix: `p${index % 9}:` }),
  )
  const get = (cache, value) => cache.getOrLoad('key', () => value, { ttl: '1h' })
  const isLocal = async (cache) => !(await countCommands(admin, () => get(cache, 'old'))).mget
  await until(() => isLocal(caches[0]))
  const late = kit.createCache({ redis, local: true, prefix: 'late:' })
  await until(() => isLocal(late))
  expect((await admin.client('LIST')).trim().split('\n')).toHaveLength(5)

  await kit.createCache({ redis: await connect(server.url), prefix: 'late:' }).invalidate('key')
  await admin.unlink(await admin.keys('p0:*'))
  for (const cache of [late, caches[0]]) await until(async () => (await get(cache, 'new')) === 'new')
})
