const { randomUUID } = require('node:crypto')
const slotOf = require('cluster-key-slot')
const { createCache } = require('express-redis-kit')
const { Cluster } = require('ioredis')
const request = require('supertest')
const { atEnd, connect, moveSlot, ownerOf, startCluster, until } = require('../support')
const { LIMIT } = require('../support/kit-app')
const { expectEveryPartToWork, signIn, twoInstances, whoIs } = require('./every-part')

/** A limiter key on each master. */
async function keysByMaster({ nodes, masters }) {
  const keys = new Map()
  while (keys.size < masters.length) {
    const key = randomUUID()
    keys.set(await ownerOf(slotOf(key), nodes), key)
  }
  return masters.map((master) => keys.get(master))
}

describe('three masters', () => {
  let cluster
  let instances
  beforeAll(async () => {
    cluster = await startCluster()
    instances = await twoInstances(() => connect(cluster.place))
  })

  test('every part works', () => expectEveryPartToWork(instances))

  test("every part works on the user's own Cluster client, with a keyPrefix", async () => {
    const ownClient = () => {
      const redis = new Cluster(cluster.place.cluster, { keyPrefix: 'app:', scaleReads: 'all' })
      atEnd(() => redis.disconnect())
      return redis
    }
    await expectEveryPartToWork(await twoInstances(ownClient))
  })

  test('each kind of key spreads over the masters', async () => {
    const uses = {
      sessions: (id) => signIn(instances.a, id),
      limits: (id) => request(instances.a).get(`/limit/sliding-counter/${id}`),
      values: (id) => request(instances.a).get(`/cached/value/${id}`),
      pages: (id) => request(instances.a).get(`/cached/page/${id}`),
    }
    for (const use of Object.values(uses)) {
      for (const { admin } of cluster.masters) await admin.flushall()
      for (let id = 0; id < 240; id += 20) await Promise.all(Array.from({ length: 20 }, (_, more) => use(id + more)))
      const sizes = await Promise.all(cluster.masters.map(({ admin }) => admin.dbsize()))
      expect(Math.min(...sizes)).toBeGreaterThan(Math.max(...sizes) / 2)
    }
  })

  test('a limit stays exact and a session stays signed in while their slots move', async () => {
    const { a, b, errors } = instances
    for (const { admin } of cluster.masters) await admin.flushall()
    const cookie = await signIn(a, 'ada')
    const pass = async (url) => [
      (await request(url).get('/limit/stacked/ada')).status,
      (await whoIs(url, cookie)).body.user,
    ]
    const answers = [pass(a)]
    await answers[0]

    const keys = (await Promise.all(cluster.masters.map(({ admin }) => admin.keys('*')))).flat()
    const redis = await connect(cluster.place)
    // No request waits for the limiters' definitions or the sessions' notes.
    for (const slot of new Set(keys.filter((key) => !/:(rd1|sn1):/.test(key)).map((key) => slotOf(key)))) {
      // Without its version, a session's read needs the index too.
      await redis.unlink(keys.find((key) => key.includes(':sv1:')))
      const from = await until(async () => {
        const owners = await Promise.all(cluster.nodes.map((node) => ownerOf(slot, [node, ...cluster.nodes])))
        return new Set(owners).size === 1 && owners[0]
      })
      const to = cluster.masters.find((master) => master !== from)
      const redirected = async () => /errorstat_(ASK|TRYAGAIN)/.test(await from.admin.info('errorstats'))
      await from.admin.config('RESETSTAT')
      await moveSlot(slot, from, to, async () => {
        answers.push(pass(a), pass(b))
        await until(redirected)
      })
      await Promise.all(answers)
    }
    while (answers.length < LIMIT + 3) answers.push(pass(b))

    const expected = [...Array(LIMIT).fill([200, 'ada']), ...Array(3).fill([429, 'ada'])]
    expect((await Promise.all(answers)).sort()).toEqual(expected)
    expect(errors).toEqual([])
    await expectEveryPartToWork(instances)
  })

  test('one frozen master does not open the breaker for the others', async () => {
    const keys = await keysByMaster(cluster)
    const statusOf = async (key) => (await request(instances.a).get(`/limit/fixed-window/${key}`)).status
    cluster.masters[0].child.kill('SIGSTOP')
    expect(await statusOf(keys[0])).toBe(503)
    expect(await Promise.all(keys.map(statusOf))).toEqual([503, 200, 200])
    cluster.masters[0].child.kill('SIGCONT')
    await until(async () => (await statusOf(keys[0])) === 200)
  })

  test('whichever master is frozen, the values on the others are still hits', async () => {
    const cache = createCache({ redis: await connect(cluster.place), prefix: 'hits:', timeout: 1000, onError() {} })
    const read = (value) => Promise.all(Array.from({ length: 30 }, (_, key) => cache.getOrLoad(key, () => value)))
    await read('stored')
    for (const { admin, child } of cluster.masters) {
      const lost = (await admin.keys('hits:c2:*')).length
      child.kill('SIGSTOP')
      const values = await read('loaded')
      child.kill('SIGCONT')
      expect(values.filter((value) => value === 'stored')).toHaveLength(30 - lost)
      await until(async () => !(await read('loaded')).includes('loaded'))
    }
  })
})

test('when a master dies the others go on, its replica takes over, and logouts hold', async () => {
  const cluster = await startCluster({ replicas: 1 })
  const instances = await twoInstances(() => connect(cluster.place))
  const careful = await twoInstances(() => connect(cluster.place), { waitForReplicas: 1 })
  const keys = await keysByMaster(cluster)
  const cookies = []
  for (const user of keys) {
    cookies.push(await signIn(careful.a, user))
    await request(careful.a).post(`/logout-all/${user}`).expect(200)
  }

  await cluster.masters[0].stop()
  const statusOf = async (url, key) => (await request(url).get(`/limit/fixed-window/${key}`)).status
  expect(await Promise.all(keys.map((key) => statusOf(instances.a, key)))).toEqual([503, 200, 200])
  for (const url of [instances.a, instances.b]) await until(async () => (await statusOf(url, keys[0])) === 200, 40_000)

  for (const cookie of cookies) await whoIs(instances.a, cookie).expect(200, {})
  await expectEveryPartToWork(instances)
})
