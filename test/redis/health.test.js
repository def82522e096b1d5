const { createCache, createRedis, health } = require('express-redis-kit')
const {
  atEnd,
  connect,
  countCommands,
  plainClient,
  scriptsMeetNoReplicas,
  startCluster,
  startProxy,
  startRedis,
  until,
} = require('../support')
const { NO_HANDSHAKE, startShardedTwemproxy, withProgram } = require('../topologies/stand-ins')

const patient = { timeout: '5s' }
const becomes = (redis, status) => until(async () => (await health(redis)).status === status)

function open(...settings) {
  const redis = createRedis(...settings)
  atEnd(() => redis.quit())
  return redis
}

test('a healthy Redis is up at the first call, and a probe costs one write that expires', async () => {
  const { url } = await startRedis()
  const [redis, admin] = [open(url), plainClient(url)]
  expect(await health(redis, patient)).toEqual({ status: 'up' })
  expect(await countCommands(admin, () => health(redis, patient))).toEqual({ evalsha: 1, set: 1 })
  expect(await admin.keys('*')).toEqual(['erk:health:0'])
  expect(await admin.pttl('erk:health:0')).toBeGreaterThan(0)
})

test.each(
  [
    ['OOM', ['CONFIG', 'SET', 'maxmemory', '1'], ['CONFIG', 'SET', 'maxmemory', '0']],
    ['NOREPLICAS', ['CONFIG', 'SET', 'min-replicas-to-write', '1'], ['CONFIG', 'SET', 'min-replicas-to-write', '0']],
    ['READONLY', ['REPLICAOF', '127.0.0.1', 'nowhere'], ['REPLICAOF', 'NO', 'ONE']],
  ].filter(([refusal]) => refusal !== 'NOREPLICAS' || scriptsMeetNoReplicas),
)('a Redis that answers %s is degraded, for as long as it does', async (refusal, begin, end) => {
  const server = await startRedis()
  const nowhere = await startProxy(server)
  nowhere.cut()
  const [redis, admin] = [await connect(server.url), plainClient(server.url)]
  await admin.call(...begin.map((word) => (word === 'nowhere' ? nowhere.port : word)))
  for (let probe = 0; probe < 20; probe++)
    expect(await health(redis, patient)).toEqual({
      status: 'degraded',
      reason: expect.stringMatching(`^Redis refuses writes: ${refusal} .*$`),
    })
  await admin.call(...end)
  expect(await health(redis, patient)).toEqual({ status: 'up' })
})

test.each(['cut', 'swallow'])(
  'a Redis behind a link that is %s is down, and comes back with no other traffic',
  async (fault) => {
    const proxy = await startProxy(await startRedis())
    const redis = await connect(proxy.url)
    await becomes(redis, 'up')
    proxy[fault]()
    expect(await health(redis)).toEqual({ status: 'down', reason: expect.stringMatching('Redis') })
    proxy.restore()
    await becomes(redis, 'up')
    await redis.quit()
    expect(await health(redis)).toEqual({ status: 'down', reason: expect.stringMatching('closed') })
  },
)

test('an idle process finds the new master', async () => {
  const [first, second] = await Promise.all([startRedis(), startRedis()])
  const proxy = await startProxy(first)
  const redis = await connect(proxy.url)
  await becomes(redis, 'up')
  proxy.leadTo(second)
  await plainClient(first.url).replicaof(second.host, second.port)
  await becomes(redis, 'up')
})

test('a Cluster is degraded without one master, and down without all', async () => {
  const { masters, place } = await startCluster()
  const redis = open(place)
  expect(await health(redis, patient)).toEqual({ status: 'up' })
  for (const { child } of masters) {
    child.kill('SIGSTOP')
    expect((await health(redis, { timeout: '1s' })).status).toBe('degraded')
    child.kill('SIGCONT')
    await becomes(redis, 'up')
  }
  await masters[2].stop()
  for (const prefix of 'abcdef') {
    const cold = open({ cluster: place.cluster.slice(0, 2), connectionName: prefix })
    expect((await health(cold, { ...patient, prefix })).status).toBe('degraded')
  }
  for (const master of masters) await master.stop()
  expect((await health(redis)).status).toBe('down')
})

withProgram('nutcracker')('behind a proxy', () => {
  test('one full shard is seen', async () => {
    const { url, shards } = await startShardedTwemproxy({ hash_tag: '"{}"' })
    const redis = await connect(url, NO_HANDSHAKE)
    for (const { admin } of shards) {
      expect(await health(redis, patient)).toEqual({ status: 'up' })
      await admin.config('SET', 'maxmemory', '1')
      expect((await health(redis, patient)).status).toBe('degraded')
      await admin.config('SET', 'maxmemory', '0')
    }
  })
})

test("it keeps to the app's prefix, which is all that an ACL may allow", async () => {
  const { url } = await startRedis()
  await plainClient(url).acl('SETUSER', 'app', 'on', '>secret', '~shop:app:*', '+@all')
  const redis = await connect(url, { username: 'app', password: 'secret', keyPrefix: 'shop:' })
  createCache({ redis, prefix: 'app:' })
  expect(await health(redis, patient)).toEqual({ status: 'up' })
  expect((await health(redis, { ...patient, prefix: 'other:' })).status).toBe('degraded')
  await expect(health({ redis })).rejects.toThrow("health()'s first argument must be an ioredis client")
})
