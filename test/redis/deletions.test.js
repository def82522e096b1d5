// What a process deleted stays deleted, although a failover or an outage comes between.
const { once } = require('node:events')
const slotOf = require('cluster-key-slot')
const { createCache } = require('express-redis-kit')
const { Deletions, unlinkKey } = require('../../dist/redis/deletions')
const { Pipeline } = require('../../dist/redis/pipeline')
const { ScopedClient } = require('../../dist/redis/scoped-client')
const {
  acceptWrites,
  connect,
  countCommands,
  ownerOf,
  plainClient,
  refuseWrites,
  startCluster,
  startProxy,
  startRedis,
  times,
  until,
} = require('../support')

const linkTo = (redis) => new ScopedClient({ redis, prefix: 'erk:', timeout: 2000, onError() {} })
const read = async (link, key) => (await link.mgetText([key]))[0]
/** The first answer after an outage, as text. */
const firstRead = async (link, key) => (await until(async () => [await read(link, key)]))[0]

describe('on one server', () => {
  let admin
  let proxy
  let link
  beforeEach(async () => {
    const server = await startRedis()
    ;[admin, proxy] = [plainClient(server.url), await startProxy(server)]
    link = linkTo(await connect(proxy.url))
    await admin.mset('a', 'old', 'b', 'other')
    await read(link, 'a')
  })

  test('a deletion that failed is made before its key is read again', async () => {
    proxy.cut()
    await expect(link.unlink('a')).rejects.toMatchObject({ code: 'ERK_REDIS_UNAVAILABLE' })
    proxy.restore()
    expect([await firstRead(link, 'a'), await read(link, 'b')]).toEqual([null, 'other'])
  })

  test.each([
    ['failed', () => proxy.cut(), () => proxy.restore()],
    ['was undone', () => {}, () => admin.set('a', 'old').then(proxy.dropConnections)],
  ])('an idle process repeats a deletion that %s, for the other processes', async (_, before, after) => {
    before()
    await link.unlink('a').catch(() => {})
    await after()
    await until(async () => !(await admin.exists('a')))
  })

  test.each(['mgetText', 'mget'])(
    'a read by %s that is sent again after a drop waits for the repeat',
    async (method) => {
      await link[method](['a'])
      await link.unlink('a')
      await admin.set('a', 'old')
      const held = proxy.hold('requests')
      const reading = link[method](['a'])
      await until(() => held.length)
      held.length = 0
      // A repeat that has to load its script is slower than the read.
      await admin.script('FLUSH')
      proxy.dropConnections()
      proxy.restore()
      expect(await reading).toEqual([null])
    },
  )

  test('a deletion is repeated once for each reconnect, however often it was made', async () => {
    await times(50, () => link.unlink('a'))
    await admin.set('a', 'old')
    const counts = await countCommands(admin, async () => {
      proxy.dropConnections()
      await until(async () => !(await admin.exists('a')))
      await admin.set('a', 'new')
      expect(await read(link, 'a')).toBe('new')
    })
    expect(counts.unlink).toBe(1)
  })

  test('while Redis refuses writes, only the key with a failed deletion cannot be read', async () => {
    await refuseWrites(admin)
    await expect(link.unlink('a')).rejects.toThrow('MISCONF')
    await expect(read(link, 'a')).rejects.toThrow('MISCONF')
    expect(await read(link, 'b')).toBe('other')
    await acceptWrites(admin)
    expect(await read(link, 'a')).toBeNull()
  })

  test.each([
    ['createRedis', connect],
    ['ioredis', plainClient],
  ])('closing a client from %s makes the deletion that had failed, and takes no new one', async (_, open) => {
    const redis = await open(proxy.url)
    const own = linkTo(redis)
    await Promise.all([read(own, 'a'), redis.ping()])
    await refuseWrites(admin)
    await expect(own.unlink('a')).rejects.toThrow('MISCONF')
    await acceptWrites(admin)
    await redis.quit()
    await expect(own.unlink('b')).rejects.toMatchObject({ code: 'ERK_REDIS_CLOSED' })
    await until(async () => !(await admin.exists('a')))
    expect(await admin.get('b')).toBe('other')
  })

  test('closing a client repeats no deletion that Redis has confirmed', async () => {
    const redis = await connect(proxy.url)
    const deletion = jest.fn(unlinkKey)
    await linkTo(redis).runDeletion(['a'], deletion)
    const { client } = Pipeline.of(redis).main
    await Promise.all([once(client, 'end'), redis.quit()])
    expect(deletion).toHaveBeenCalledTimes(1)
  })

  test('more failed deletions than are remembered end in the deletion of the fallback', async () => {
    await admin.set('everything', 'old')
    link.unlinkOnOverflow(['everything'])
    proxy.cut()
    await link.unlink('a').catch(() => {})
    await Promise.allSettled(Array.from({ length: 25_000 }, (_, key) => link.unlink(`${key}`)))
    const counts = await countCommands(admin, async () => {
      proxy.restore()
      expect(await firstRead(link, 'everything')).toBeNull()
      expect(await read(link, '24999')).toBeNull()
    })
    expect(counts.unlink).toBeLessThanOrEqual(10_001)
  })

  test('as many deletions that succeed leave the fallback alone, until a reconnect', async () => {
    await admin.set('everything', 'old')
    link.unlinkOnOverflow(['everything'])
    await times(12_000, (key) => link.unlink(`${key}`))
    expect(await read(link, 'everything')).toBe('old')
    proxy.dropConnections()
    await until(async () => !(await admin.exists('everything')))
  })
})

test('a confirmed deletion is forgotten after a minute, and a failed one is not', async () => {
  const ran = []
  let fails = true
  const evalScript = async (_script, [key]) => {
    if (key === 'failed' && fails) throw new Error('refused')
    ran.push(key)
  }
  const deletions = new Deletions()
  const run = (key) => deletions.run({ evalScript }, [key], unlinkKey, unlinkKey).catch(() => {})
  await Promise.all([run('failed'), run('old')])
  deletions.tick(30_000)
  await run('recent')
  deletions.tick(30_000)
  await new Promise(setImmediate)

  fails = false
  ran.length = 0
  deletions.doubt()
  await new Promise(setImmediate)
  expect(ran).toEqual(['failed', 'recent'])

  // The minute of one that failed starts when it is confirmed.
  deletions.tick(30_000)
  ran.length = 0
  deletions.doubt()
  await new Promise(setImmediate)
  expect(ran).toEqual(['failed'])
})

test('a short outage every half minute keeps no deletion for good', async () => {
  let fails = false
  const deletion = jest.fn(async () => {
    if (fails) throw new Error('down')
  })
  const deletions = new Deletions()
  await deletions.run({}, ['key'], deletion, deletion)
  const repeatsInOutage = async () => {
    deletions.tick(30_000)
    deletion.mockClear()
    fails = true
    deletions.doubt()
    await new Promise(setImmediate)
    fails = false
    deletions.tick(1000)
    await new Promise(setImmediate)
    return deletion.mock.calls.length
  }
  expect([await repeatsInOutage(), await repeatsInOutage()]).toEqual([2, 0])
})

test('a Cluster replica that takes over without the latest invalidation serves no old value', async () => {
  const { nodes, place } = await startCluster({ replicas: 1, nodeTimeout: 30_000 })
  const cache = createCache({ redis: await connect(place), prefix: '{one}:', timeout: '5s' })
  const master = await ownerOf(slotOf('one'), nodes)
  const replica = nodes.find((node) => node.master === master)
  await cache.getOrLoad('price', () => 'old', { tags: ['prices'] })
  await until(async () => (await replica.admin.dbsize()) === (await master.admin.dbsize()))
  // The replica cannot log in again, and so misses all that follows.
  await replica.admin.config('SET', 'masteruser', 'nobody')
  await replica.admin.config('SET', 'masterauth', 'wrong')
  await master.admin.client('KILL', 'TYPE', 'replica')

  await cache.invalidateTags(['prices'])
  await replica.admin.cluster('FAILOVER', 'TAKEOVER')
  await until(async () => /role:slave/.test(await master.admin.info('replication')))
  expect(await cache.getOrLoad('price', () => 'new', { tags: ['prices'] })).toBe('new')
})
