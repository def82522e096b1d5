// What an app was told has ended stays ended, through sessions, both caches and the outbox.
const { setTimeout: sleep } = require('node:timers/promises')
const express = require('express')
const request = require('supertest')
const { createCache, responseCache } = require('express-redis-kit')
const { installOutbox, invalidateFromPostgres } = require('express-redis-kit/postgres')
const support = require('../support')
const { signIn, twoInstances, whoIs } = require('../topologies/every-part')
const { startSentinel } = require('../topologies/stand-ins')

const { atEnd, connect, listen, openPool, plainClient, repeat, startPostgres, startProxy, startRedis, times, until } =
  support

/** Each makes something through the instance `url`, and returns how to end it and how to see whether it is there. */
const THINGS = [
  ...['logout', 'logout-all'].map((route) => async (url, user) => {
    const cookie = await signIn(url, user)
    return {
      end: () =>
        request(url)
          .post(route === 'logout' ? '/logout' : `/logout-all/${user}`)
          .set('Cookie', cookie),
      isThere: async (at) => (await whoIs(at, cookie).expect(200)).body.user === user,
    }
  }),
  ...['value', 'late', 'local', 'page'].flatMap((kind) =>
    ['key', 'tag'].map((means) => async (url, key) => {
      const read = async (at) =>
        (await request(at).get(`/cached/${kind}/${key}`).set('Host', 'shop.test').expect(200)).body.load
      const load = await read(url)
      return {
        end: () => request(url).post(`/invalidate/${kind}/${key}/by/${means}`),
        isThere: async (at) => (await read(at)) === load,
      }
    }),
  ),
]

test('a planned Sentinel failover under a stream of logouts and invalidations undoes none', async () => {
  const { master, replica, replicaAdmin, sentinel, place } = await startSentinel()
  const masterAdmin = plainClient(master.url)
  const { a, b } = await twoInstances(() => connect(place))
  const things = await repeat(6 * THINGS.length, (index) => THINGS[index % THINGS.length](a, `thing-${index}`))
  const bystander = await signIn(a, 'bystander')
  await masterAdmin.set('replicated', '1')
  await until(() => replicaAdmin.exists('replicated'))
  const areThere = (at) => Promise.all(things.map(({ isThere }) => isThere(at)))
  expect(await areThere(b)).not.toContain(false)

  // Sentinel promotes the replica first, and tells the clients later. In between, the old master acknowledges in vain.
  const stream = [...things]
  const endSome = (count) => repeat(count, () => stream.shift().end().expect(200))
  await endSome(THINGS.length)
  // A replica that takes no more from its master makes sure that some are lost, however short that time is.
  await replicaAdmin.config('SET', 'masterauth', 'wrong')
  await masterAdmin.client('KILL', 'TYPE', 'replica')
  await endSome(3 * THINGS.length)
  await masterAdmin.set('lost', '1')
  await until(() => sentinel.call('SENTINEL', 'FAILOVER', 'main'))
  // One that fails here is repeated too, unless its request could not even read the session.
  for (const { end } of stream) await until(() => end().expect(200))
  await until(async () => (await sentinel.sentinel('MASTER', 'main')).includes(`${replica.port}`), 40_000)
  await until(async () => {
    const key = `probe-${Math.random()}`
    await request(a).get(`/outage/deny/${key}`).expect(200)
    return (await replicaAdmin.keys(`*${key}*`)).length
  }, 40_000)

  expect(await replicaAdmin.exists('lost')).toBe(0)
  expect(await areThere(a)).not.toContain(true)
  await until(async () => !(await areThere(b)).includes(true))
  for (const url of [a, b]) await whoIs(url, bystander).expect(200, { user: 'bystander' })
})

describe.each([
  ['is unreachable', ({ proxy }) => proxy.cut(), ({ proxy }) => proxy.restore()],
  ['refuses writes', ({ admin }) => support.refuseWrites(admin), ({ admin }) => support.acceptWrites(admin)],
])('while Redis %s', (_, breakIt, mendIt) => {
  let world
  beforeEach(async () => {
    const server = await startRedis()
    const proxy = await startProxy(server)
    world = { server, proxy, admin: plainClient(server.url) }
    world.common = { redis: await connect(proxy.url), timeout: '3s', onError() {} }
  })

  test("a PUT answers 200, and the old page is not its instance's first answer afterwards", async () => {
    let text = 'old'
    const pages = responseCache({ ...world.common, ttl: '1h', scope: 'public' })
    const app = express().use(pages, (req, res) => {
      if (req.method === 'PUT') text = 'new'
      res.send(text)
    })
    const url = await listen(app)
    const isHit = ({ headers }) => /; hit/.test(headers['cache-status'])
    await until(async () => isHit(await request(url).get('/').expect('old')))
    await breakIt(world)
    await request(url).put('/').expect(200)
    await request(url).get('/').expect('new')
    await mendIt(world)
    const texts = new Set()
    await until(async () => {
      const response = await request(url).get('/')
      return texts.add(response.text) && isHit(response)
    })
    expect([...texts]).toEqual(['new'])
  })

  test.each([1, 1200])('%i rows change, and none comes back before the relay has caught up', async (count) => {
    const pool = openPool((await startPostgres()).url)
    await pool.query(`CREATE TABLE products AS SELECT generate_series(1, ${count}) AS id, 10 AS price`)
    await installOutbox(pool, { products: ['product:{id}'] })
    const cache = createCache(world.common)
    const load = async () => (await pool.query(`SELECT price FROM products WHERE id = ${count}`)).rows[0].price
    const price = () => cache.getOrLoad('last', load, { ttl: '1h', tags: [`product:${count}`] })
    await until(async () => (await price()) && cache.get('last'))
    const onError = jest.fn()
    const relay = await invalidateFromPostgres({ pool, cache, onError })
    atEnd(relay.stop)

    await breakIt(world)
    await pool.query('UPDATE products SET price = 11')
    await until(() => onError.mock.calls.length > 1)
    await relay.stop()
    expect(await price()).toBe(11)
    await mendIt(world)
    await until(() => cache.invalidate('another').then(() => true))
    expect(await price()).toBe(11)
  })
})

test('the repeat of a logout ends the sessions that began before it, and spares the later ones', async () => {
  const server = await startRedis()
  const proxy = await startProxy(server)
  const urls = [proxy.url, server.url]
  const { a, b } = await twoInstances(() => connect(urls.shift()))
  const earlier = await times(2, (user) => signIn(a, user))
  await request(a).post('/logout-all/0').expect(200)
  proxy.cut()
  expect((await request(a).post('/logout-all/1')).body.code).toBe('ERK_REDIS_UNAVAILABLE')
  const later = await times(2, (user) => signIn(b, user))
  // The repeat asks Redis's clock when the logout was made. A late answer must not spare the session from just before it.
  let held
  proxy.sent.push = (chunk) => {
    if (/return now\(\)\s/.test(chunk)) held ??= proxy.hold('replies')
  }
  proxy.restore()
  await until(() => held.length)
  await sleep(1000)
  proxy.restore()
  await until(() => whoIs(b, earlier[1]).expect(200, {}))
  for (const url of [a, b]) {
    for (const [user, cookie] of later.entries()) await whoIs(url, cookie).expect(200, { user: `${user}` })
    for (const cookie of earlier) await whoIs(url, cookie).expect(200, {})
  }
})
