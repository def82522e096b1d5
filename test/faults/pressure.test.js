const { randomUUID } = require('node:crypto')
const request = require('supertest')
const { connect, listen, startProxy, startRedis, until } = require('../support')
const { ALGORITHMS, kitApp, LIMIT } = require('../support/kit-app')

const CACHES = ['value', 'late', 'local', 'page']

let admin
let proxy
let url
let errors
beforeEach(async () => {
  const server = await startRedis()
  admin = await connect(server.url)
  proxy = await startProxy(server)
  errors = []
  url = await listen(kitApp({ redis: await connect(proxy.url), timeout: 5000, onError: (error) => errors.push(error) }))
})

const signIn = async (user) =>
  (await request(url).post(`/sign-in/${user}`).expect(200)).headers['set-cookie'][0].split(';')[0]
const userOf = async (cookie) => (await request(url).get('/me').set('Cookie', cookie).expect(200)).body.user
const loadOf = async (kind, key) => (await request(url).get(`/cached/${kind}/${key}`).expect(200)).body.load

async function storedLoad(kind, key) {
  return until(async () => {
    const load = await loadOf(kind, key)
    return load === (await loadOf(kind, key)) && load
  })
}

test('out of memory: reads, logouts and invalidations work, and what cannot be stored follows its policy', async () => {
  const [ada, bob] = [await signIn('ada'), await signIn('bob')]
  const means = ['key', 'tag', 'clear']
  const stored = {}
  for (const kind of CACHES) for (const key of means) stored[kind + key] = await storedLoad(kind, key)
  await admin.config('SET', 'maxmemory-policy', 'noeviction')
  await admin.config('SET', 'maxmemory', 1)

  expect(await userOf(ada)).toBe('ada')
  await request(url).post('/sign-in/eve').expect(503)
  await request(url).post('/logout').set('Cookie', ada).expect(200)
  await request(url).post('/logout-all/bob').expect(200)
  expect([await userOf(ada), await userOf(bob)]).toEqual([undefined, undefined])

  for (const algorithm of ALGORITHMS) await request(url).get(`/limit/${algorithm}/a`).expect(503)
  await request(url).get('/outage/allow/a').expect(200)

  for (const key of means) {
    for (const kind of CACHES) expect(await loadOf(kind, key)).toBe(stored[kind + key])
    for (const kind of CACHES) await request(url).post(`/invalidate/${kind}/${key}/by/${key}`).expect(200)
    for (const kind of CACHES) expect(await loadOf(kind, key)).not.toBe(stored[kind + key])
  }
  expect(errors.map(({ message }) => message)).toContainEqual(expect.stringMatching('OOM'))
})

test('evicting: no session and no invalidated value comes back', async () => {
  const cookies = []
  const stale = []
  for (let index = 0; index < 20; index++) {
    cookies.push(await signIn(`user${index}`))
    await request(url).post(`/logout-all/user${index}`).expect(200)
    await signIn(`user${index}`)
    stale.push(await storedLoad('value', index))
    await request(url).post(`/invalidate/value/${index}/by/tag`).expect(200)
  }
  const evicted = async () => Number((await admin.info('stats')).match(/evicted_keys:(\d+)/)[1])
  const used = Number((await admin.info('memory')).match(/used_memory:(\d+)/)[1])
  await admin.config('SET', 'maxmemory-policy', 'allkeys-random')
  await admin.config('SET', 'maxmemory', used + 300_000)
  while ((await evicted()) < 60) await admin.set(randomUUID(), 'x'.repeat(5000))
  await admin.config('SET', 'maxmemory', 0)

  for (const [index, cookie] of cookies.entries()) {
    await signIn(`user${index}`)
    expect(await userOf(cookie)).toBeUndefined()
    expect(await loadOf('value', index)).not.toBe(stale[index])
  }
})

test('scripts flushed: nobody notices', async () => {
  const cookie = await signIn('ada')
  const load = await storedLoad('page', 'a')
  await request(url).get('/limit/sliding-log/a').expect(200)
  await admin.script('FLUSH')

  expect(await userOf(cookie)).toBe('ada')
  expect(await loadOf('page', 'a')).toBe(load)
  await request(url)
    .get('/limit/sliding-log/a')
    .expect('X-RateLimit-Remaining', `${LIMIT - 2}`)
  expect(errors).toEqual([])
})

test('a reply lost after the command ran: a request is counted once', async () => {
  for (const algorithm of ALGORITHMS) {
    await until(() => request(url).get(`/limit/${algorithm}/warm`).expect(200))
    proxy.hold('replies')
    const lost = request(url).get(`/limit/${algorithm}/a`).expect(503).then()
    await until(async () => (await admin.keys(`*{a}*${algorithm}*`)).length)
    proxy.dropConnections()
    proxy.restore()
    await lost
    const { headers } = await until(() => request(url).get(`/limit/${algorithm}/a`).expect(200))
    expect(headers['x-ratelimit-remaining']).toBe(`${LIMIT - 2}`)
  }
})
