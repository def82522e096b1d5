// Several shards behind one address, with a client for one server.
const slotOf = require('cluster-key-slot')
const { createCache, createRedis, session, uniqueCounter } = require('express-redis-kit')
const { createClient } = require('redis')
const request = require('supertest')
const { atEnd, connect, countCommands, plainClient, startRedis, until } = require('../support')
const { expectEveryPartToWork, expectPromisesUnderLoad, signIn, twoInstances, whoIs } = require('./every-part')
const { startLastTagProxy } = require('./last-tag-proxy')
const { NO_HANDSHAKE, startOneNodeCluster, startShardedTwemproxy, startShards, withProgram } = require('./stand-ins')

const KINDS = ['s1', 'u1', 'rq1', 'c2']
const secret = 'a secret that only the tests know'

async function expectEverything(instances) {
  await expectPromisesUnderLoad(instances)
  await expectEveryPartToWork(instances)
}

/** Uses many new keys of each part that `KINDS` names. */
async function fillKeys({ a }) {
  const use = async (id) => {
    await signIn(a, id)
    for (const path of ['limit/sliding-log', 'cached/value']) await request(a).get(`/${path}/${id}`).expect(200)
  }
  await Promise.all(Array.from({ length: 45 }, (_, id) => use(id)))
}

async function expectKeysOnEachShard(instances, shards) {
  await fillKeys(instances)
  for (const { admin } of shards) {
    const kinds = (await admin.keys('erk:*')).map((key) => key.split(':')[1])
    expect([...new Set(kinds)]).toEqual(expect.arrayContaining(KINDS))
  }
}

describe('a server that refuses commands across slots', () => {
  test('every part works with no setting, and keys spread over the slots', async () => {
    const { url, admin } = await startOneNodeCluster()
    const instances = await twoInstances(() => connect(url))
    await expectEverything(instances)
    await fillKeys(instances)
    for (const kind of KINDS)
      expect(new Set((await admin.keys(`erk:${kind}:*`)).map((key) => slotOf(key))).size).toBeGreaterThan(20)
  })

  test('the local tier is used, since it hears of every key', async () => {
    const { url, admin } = await startOneNodeCluster()
    const common = { redis: await connect(url), timeout: '5s' }
    const read = (cache, key) => cache.getOrLoad(key, () => key, { ttl: '1h' })
    await read(createCache(common), 'first')
    const local = createCache({ ...common, local: true })
    await until(async () => !(await countCommands(admin, () => read(local, 'first'))).mget)
  })
})

withProgram('nutcracker')('twemproxy', () => {
  const hashTag = { hash_tag: '"{}"' }

  test.each([
    ['', undefined],
    [', even if its servers have no INFO', 'save ""\nrename-command INFO ""'],
  ])('with hash_tag, every part works on every shard%s', async (_title, config) => {
    const { url, shards } = await startShardedTwemproxy(hashTag, config)
    const instances = await twoInstances(() => connect(url, NO_HANDSHAKE), {}, { lacksTracking: true })
    await expectEverything(instances)
    await expectKeysOnEachShard(instances, shards)
    expect(instances.refusals.map(({ message }) => message)).toEqual(
      Array(2).fill(expect.stringMatching('lacks CLIENT TRACKING')),
    )
  })

  test('without hash_tag, a call either keeps its promise or names the setting', async () => {
    const { url } = await startShardedTwemproxy()
    const errors = []
    const common = { redis: await connect(url, NO_HANDSHAKE), timeout: '5s', onError: (error) => errors.push(error) }
    const instances = await twoInstances(() => common.redis, {}, { lacksTracking: true })
    const { a, b } = instances
    // A session and its user's index are read in calls of their own, so they need no hash tag.
    const cookies = await Promise.all(Array.from({ length: 30 }, (_, user) => signIn(a, user)))
    await Promise.all(cookies.map((_, user) => request(b).post(`/logout-all/${user}`).expect(200)))
    await Promise.all(cookies.map((cookie) => whoIs(a, cookie).expect(200, {})))
    expect(instances.errors).toEqual([])

    const cache = createCache(common)
    expect(await cache.getOrLoad('a', () => 1)).toBe(1)
    expect(await cache.getOrLoad('a', () => 2)).toBe(1)
    await cache.clear()
    expect([await cache.getOrLoad('a', () => 3), errors]).toEqual([3, []])
  })

  test("with createRedis's defaults, the error names the settings", async () => {
    const redis = createRedis((await startShardedTwemproxy(hashTag)).url)
    atEnd(() => redis.quit())
    await expect(createCache({ redis, timeout: '5s' }).invalidate('a')).rejects.toThrow(
      'protocol: 2, enableReadyCheck: false and disableClientInfo: true',
    )
  })

  test('a client of the redis package works, and waitForReplicas says that WAIT is lacking', async () => {
    const { url } = await startShardedTwemproxy(hashTag)
    const redis = await createClient({ url, RESP: 2, disableClientInfo: true }).connect()
    atEnd(() => redis.destroy())
    await session({ redis, secret, timeout: '5s' }).logoutAll('ada')
    await expect(session({ redis, secret, timeout: '5s', waitForReplicas: 1 }).logoutAll('ada')).rejects.toMatchObject({
      code: 'ERK_NOT_REPLICATED',
      message: expect.stringMatching('lacks WAIT'),
    })
  })
})

describe('a proxy that hashes the last {...}', () => {
  test("with hashTag: 'last', every part works on every shard, and the local tier says why it is bypassed", async () => {
    const { url, shards } = await startLastTagProxy(await startShards())
    const instances = await twoInstances(() => connect(url), {}, { hashTag: 'last', lacksTracking: true })
    await expectEverything(instances)
    await expectKeysOnEachShard(instances, shards)
    await until(() => instances.refusals.length === 2)
    expect(instances.refusals[0].message).toMatch('several shards, and CLIENT TRACKING misses some')
  })

  test('without it, a call whose keys would not meet names the setting', async () => {
    const { url } = await startLastTagProxy(await startShards())
    const visitors = uniqueCounter({ redis: await connect(url), name: 'visitors', ttl: '1h', timeout: '5s' })
    await expect(visitors.count('monday', 'tuesday')).rejects.toThrow("set the option hashTag to 'last'")
  })

  test('a WAIT that reached another shard confirms nothing', async () => {
    const shards = await startShards('save ""\nrepl-diskless-sync-delay 0')
    const replica = await startRedis({ args: ['--replicaof', shards[0].host, `${shards[0].port}`] })
    const replicaAdmin = plainClient(replica.url)
    await until(async () => /link_status:up/.test(await replicaAdmin.info('replication')))
    const { url } = await startLastTagProxy(shards)
    const sessions = session({ redis: await connect(url), secret, hashTag: 'last', timeout: '5s', waitForReplicas: 1 })

    const users = Array.from({ length: 24 }, (_, index) => `user-${index}`)
    const outcomes = []
    for (const user of users)
      outcomes.push(
        await sessions.logoutAll(user).then(
          () => 'confirmed',
          ({ message }) => message,
        ),
      )
    // A logout changes the user's index and version.
    const tagsOf = (user) => [user, String(slotOf(user) % 256)]
    const isReplicated = (user) => tagsOf(user).every((tag) => slotOf(tag) % shards.length === 0)
    expect(new Set(users.map(isReplicated)).size).toBe(2)
    expect(outcomes).toEqual(
      users.map((user) => expect.stringMatching(isReplicated(user) ? 'confirmed' : 'several shards')),
    )
  })
})
