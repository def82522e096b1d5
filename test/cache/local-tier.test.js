const { setImmediate } = require('node:timers/promises')
const { createCache } = require('express-redis-kit')
const {
  connect,
  plainClient,
  startCluster,
  startInstance,
  startProxy,
  startRedis,
  times,
  until,
  useCaches,
} = require('../support')

const world = useCaches()

/** No command is sent until the tick ends. A failed read is as quick as a local hit, but it is reported. */
async function isLocal(cache, key = 'k', value = 'old') {
  const errors = world.errors.length
  const turn = setImmediate(false)
  const call = cache.getOrLoad(key, () => value, { tags: [key] })
  const atOnce = await Promise.race([call.then(() => true), turn])
  await call
  return atOnce && world.errors.length === errors
}
const warm = (cache, key, value) => until(() => isLocal(cache, key, value))
const becomesNew = (cache, key = 'k') =>
  until(async () => (await cache.getOrLoad(key, () => 'new', { tags: [key] })) === 'new')

/** An invalidation from another process, which this one can only hear of through Redis. */
const removeTag = (redis, tag = 'k') => redis.del(`${world.prefix}ct2:{${tag}}`)

test('a local hit sends nothing', async () => {
  const proxy = await startProxy(world.server)
  const cache = await world.open({ at: proxy.url, local: 'true' })
  await warm(cache)
  proxy.sent.length = 0
  expect(await times(100, () => cache.getOrLoad('k', () => 'miss'))).toEqual(Array(100).fill('old'))
  await setImmediate()
  // The tracking connection's heartbeat goes on.
  expect(proxy.sent.join('').replaceAll('*1\r\n$4\r\nping\r\n', '')).toBe('')
})

test.each([
  ['a tag', () => removeTag(world.redis)],
  ['the entry', async () => world.redis.del(await world.keys('c2'))],
  ['the token of clear', () => world.redis.del(`${world.prefix}ca2:{0}`)],
  ['everything', () => world.redis.flushall()],
])('it hears that %s is gone', async (_, remove) => {
  const cache = await world.open({ local: true })
  await warm(cache)
  await remove()
  await becomesNew(cache)
})

test("it hears of another process's write, with a keyPrefix and a client of the user's own", async () => {
  const settings = { url: world.server.url, prefix: world.prefix }
  const redis = plainClient(settings.url, { keyPrefix: 'app:' })
  const cache = createCache({ ...world.common(redis), local: true })
  const instance = await startInstance(({ url, prefix }) => {
    const { createCache, createRedis } = require('express-redis-kit')
    const cache = createCache({ redis: createRedis(url, { keyPrefix: 'app:' }), prefix, timeout: '10s' })
    return require('express')().use(async (_req, res) => res.send(await cache.writeThrough('k', () => 'written')))
  }, settings)
  await warm(cache)
  await fetch(instance.url)
  await until(async () => (await cache.getOrLoad('k', () => 'miss')) === 'written')
})

test.each([
  ['invalidate', (cache) => cache.invalidate('k')],
  ['invalidateTags', (cache) => cache.invalidateTags(['k'])],
  ['clear', (cache) => cache.clear()],
  ['writeThrough', (cache) => cache.writeThrough('k', () => 'new')],
])('%s in this process counts before any message arrives', async (_, invalidate) => {
  const proxy = await startProxy(world.server)
  const [cache, other] = await Promise.all([world.open({ at: proxy.url, local: true }), world.open()])
  await warm(cache)
  proxy.hold('replies')
  await invalidate(other)
  const call = cache.getOrLoad('k', () => 'new')
  proxy.restore()
  expect(await call).toBe('new')
})

test('a reply that an invalidation has overtaken is not kept', async () => {
  const { LocalTier } = require('../../dist/cache/local-tier')
  const tier = new LocalTier({ prefix: '', track: () => ({ trusted: true }) }, 10_000)
  const keys = ['c2:kept', 'c2:overtaken', 'other prefix:c2:k']
  const reading = tier.keep(keys, async () => Array(3).fill(Buffer.from('1')))
  tier.changed('c2:overtaken')
  await reading
  expect(keys.filter((key) => tier.get(key))).toEqual(['c2:kept'])
})

test('a copy goes stale with its entry', async () => {
  const cache = await world.open({ local: true })
  await warm(cache, 'warm')
  await cache.getOrLoad('k', () => 'old', { ttl: 300, staleIfError: '1h', tags: ['k'] })
  await becomesNew(cache)
})

test('it is bounded by bytes', async () => {
  const cache = await world.open({ local: { maxSize: 50_000 } })
  const value = 'x'.repeat(10_000)
  for (let key = 0; key < 10; key++) await warm(cache, `k${key}`, value)
  const kept = await times(10, (key) => isLocal(cache, `k${key}`, value))
  expect(kept.slice(0, 5)).toEqual(Array(5).fill(false))
})

test.each(['dropConnections', 'swallow'])('after %s it is bypassed, and comes back empty', async (fault) => {
  const proxy = await startProxy(world.server)
  const cache = await world.open({ at: proxy.url, local: true, timeout: '1s' })
  await warm(cache)
  await warm(cache, 'untouched')
  proxy[fault]()
  await removeTag(world.redis)
  await removeTag(world.redis, 'untouched')
  await becomesNew(cache)
  proxy.restore()
  await warm(cache, 'probe')
  expect(await cache.getOrLoad('untouched', () => 'new')).toBe('new')
  await removeTag(world.redis, 'probe')
  await becomesNew(cache, 'probe')
})

test.each([['-client|tracking', '-client'], ['resetchannels']])(
  'under the ACL rule %s it is bypassed, and says so',
  async (rule, older = rule) => {
    const user = world.prefix.slice(0, -1)
    const allow = (last) => world.redis.acl('SETUSER', user, 'on', '>pw', '~*', '&*', '+@all', last)
    await allow(rule).catch(() => allow(older))
    const cache = await world.open({ at: world.server.url.replace('//', `//${user}:pw@`), local: true })
    await until(() => world.errors.length)
    for (const _ of [1, 2, 3]) expect(await isLocal(cache)).toBe(false)
    expect(await cache.getOrLoad('k', () => 'miss')).toBe('old')
    expect(world.codes()).toEqual(['ERK_TRACKING_REFUSED'])
  },
)

test('its connection closes with the client', async () => {
  const redis = await connect(world.server.url)
  await warm(createCache({ ...world.common(redis), local: true }))
  const connections = async () => (await world.redis.client('LIST')).split(redis.options.connectionName).length - 1
  // The app's, the kit's main and bulk connections, and the local tier's.
  expect(await connections()).toBe(4)
  await redis.quit()
  await until(async () => (await connections()) === 0)
})

test('a thousand caches share their connections', async () => {
  const redis = await connect(world.server.url)
  const caches = Array.from({ length: 1000 }, () => createCache({ ...world.common(redis), local: true }))
  await warm(caches[999])
  expect((await world.redis.client('LIST')).split(redis.options.connectionName).length - 1).toBe(4)
  await redis.quit()
})

test('on Cluster it hears from every master, and follows a failover', async () => {
  const cluster = await startCluster({ replicas: 1 })
  const [redis, cache] = await Promise.all([
    connect(cluster.place),
    world.open({ at: cluster.place, local: true, timeout: '1s' }),
  ])
  const hearsAll = async (round) => {
    for (let n = 0; n < 12; n++) {
      const key = `${round}-${n}`
      await warm(cache, key)
      await until(() => removeTag(redis, key).then(() => true))
      await becomesNew(cache, key)
    }
  }
  await hearsAll('before')
  cluster.masters[0].child.kill('SIGKILL')
  await until(async () => /role:master/.test(await cluster.nodes[3].admin.info('replication')))
  await hearsAll('after')
})

test('it follows a Sentinel failover', async () => {
  const master = await startRedis({ args: ['--repl-diskless-sync-delay', '0'] })
  const replica = await startRedis({ args: ['--replicaof', master.host, `${master.port}`] })
  const next = await connect(replica.url)
  await until(async () => /link_status:up/.test(await next.info('replication')))
  const sentinel = await startRedis({
    config: `sentinel monitor main ${master.host} ${master.port} 1`,
    args: ['--sentinel'],
  })
  const place = { sentinels: [{ host: sentinel.host, port: sentinel.port }], name: 'main' }
  const cache = await world.open({ at: place, local: true })
  await warm(cache)
  const admin = plainClient(sentinel.url)
  await until(() => admin.call('SENTINEL', 'FAILOVER', 'main'))
  await until(async () => /tracking_clients:1/.test(await next.info('clients')))
  await warm(cache, 'after')
  await until(() => removeTag(next, 'after'))
  await becomesNew(cache, 'after')
})

test('it starts once a Redis that was full has room', async () => {
  const server = await startRedis({ args: ['--maxmemory', '1'] })
  const admin = plainClient(server.url)
  const errors = []
  const cache = createCache({
    redis: await connect(server.url),
    local: true,
    onError: (error) => errors.push(error.code),
  })
  await until(async () => /cmdstat_subscribe/.test(await admin.info('commandstats')))
  await admin.config('SET', 'maxmemory', 0)
  await warm(cache)
  expect(errors).toEqual([])
})
