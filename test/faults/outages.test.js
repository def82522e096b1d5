const { randomUUID } = require('node:crypto')
const request = require('supertest')
const { createRedis } = require('express-redis-kit')
const { atEnd, listen, plainClient, startProxy, startRedis, until } = require('../support')
const { kitApp } = require('../support/kit-app')

const timeout = 500

async function restart(world) {
  world.server = await startRedis({ port: world.server.port })
}

/** How each outage begins and ends. `keepsData: false` means that Redis comes back empty. */
const OUTAGES = {
  frozen: { begin: ({ server }) => server.child.kill('SIGSTOP'), end: ({ server }) => server.child.kill('SIGCONT') },
  'killed and restarted empty': { begin: ({ server }) => server.stop(), end: restart, keepsData: false },
  unreachable: { begin: ({ proxy }) => proxy.cut(), end: ({ proxy }) => proxy.restore() },
  'silently unreachable': { begin: ({ proxy }) => proxy.swallow(), end: ({ proxy }) => proxy.restore() },
  slow: { begin: ({ proxy }) => Object.assign(proxy, { latency: timeout + 300 }), end: ({ proxy }) => proxy.restore() },
  'read-only': {
    // Its "master" is a proxy that refuses every connection.
    begin: async ({ admin, server }) => {
      const nowhere = await startProxy(server)
      nowhere.cut()
      await admin.replicaof('127.0.0.1', nowhere.port)
    },
    end: ({ admin }) => admin.replicaof('NO', 'ONE'),
  },
  'given a new password': {
    begin: async ({ admin, proxy }) => {
      await admin.config('SET', 'requirepass', 'another')
      proxy.dropConnections()
    },
    end: ({ admin }) => admin.config('SET', 'requirepass', ''),
  },
}

let warnings
beforeEach(() => {
  warnings = jest.spyOn(process, 'emitWarning').mockImplementation(() => {})
})
afterEach(() => warnings.mockRestore())

async function open(server) {
  const proxy = await startProxy(server)
  const redis = createRedis(proxy.url)
  atEnd(() => redis.quit())
  return { proxy, redis, url: await listen(kitApp({ redis, timeout })) }
}

const serves = (url) => until(() => request(url).get(`/outage/deny/${randomUUID()}`).expect(200))

async function expectOutagePolicies(url, cookie, answersReads = false) {
  const key = randomUUID()
  const statuses = async (path) => {
    const seen = []
    for (let count = 0; count < 3; count++) seen.push((await request(url).get(path)).status)
    return seen
  }
  const me = await request(url).get('/me').set('Cookie', cookie)
  expect(answersReads ? [200, 503] : [503]).toContain(me.status)
  expect(me.headers['set-cookie']).toBeUndefined()
  await request(url).post('/sign-in/bob').expect(503)
  await request(url).get('/me').expect(200, {})
  expect((await request(url).post('/logout-all/ada')).body.code).toBe('ERK_REDIS_UNAVAILABLE')

  expect(await statuses(`/outage/local/${key}`)).toEqual([200, 200, 429])
  expect(await statuses(`/outage/allow/${key}`)).toEqual([200, 200, 200])
  expect(await statuses(`/outage/deny/${key}`)).toEqual([503, 503, 503])

  for (const kind of ['value', 'local', 'page']) {
    expect((await request(url).get(`/cached/${kind}/${key}`).expect(200)).body.load).toBeDefined()
    expect((await request(url).post(`/invalidate/${kind}/${key}/by/key`)).body.code).toBe('ERK_REDIS_UNAVAILABLE')
  }
}

test.each(Object.keys(OUTAGES))(
  'Redis is %s: each part follows its policy, warns once and comes back',
  async (name) => {
    const { begin, end, keepsData = true } = OUTAGES[name]
    const server = await startRedis()
    const { proxy, redis, url } = await open(server)
    const world = { server, proxy, admin: plainClient(server.url) }
    await serves(url)
    const signIn = async (user) => {
      const { headers } = await until(() => request(url).post(`/sign-in/${user}`).expect(200))
      return headers['set-cookie'][0].split(';')[0]
    }

    for (const _outage of ['first', 'second']) {
      const [cookie, bystander] = [await signIn('ada'), await signIn('eve')]
      warnings.mockClear()
      await begin(world)
      await expectOutagePolicies(url, cookie, name === 'read-only')
      expect(warnings.mock.calls.map(([, { code }]) => code)).toEqual(['ERK_REDIS_UNAVAILABLE'])

      await end(world)
      await serves(url)
      // The logoutAll that rejected in the outage has been repeated.
      await request(url).get('/me').set('Cookie', cookie).expect(200, {})
      await request(url)
        .get('/me')
        .set('Cookie', bystander)
        .expect(200, keepsData ? { user: 'eve' } : {})
    }
    await redis.quit()
  },
)

test('Redis is down at start: the app starts, follows the policies, and finds Redis when it comes', async () => {
  const server = await startRedis()
  const earlier = await open(server)
  const { headers } = await until(() => request(earlier.url).post('/sign-in/ada').expect(200))
  await earlier.redis.quit()
  await server.stop()

  const { url, redis } = await open(server)
  await expectOutagePolicies(url, headers['set-cookie'][0].split(';')[0])
  await restart({ server })
  await serves(url)
  await redis.quit()
})

test('nothing queues up in an outage, however many calls are made', async () => {
  const server = await startRedis()
  const { proxy, redis, url } = await open(server)
  await serves(url)
  server.child.kill('SIGSTOP')
  await request(url).get('/outage/deny/a').expect(503)

  proxy.sent.length = 0
  for (let count = 0; count < 100; count++) await request(url).get('/outage/allow/flood').expect(200)
  expect(Buffer.concat(proxy.sent).includes('flood')).toBe(false)
  server.child.kill('SIGCONT')
  await serves(url)
  expect((await request(url).get('/outage/allow/flood')).headers['x-ratelimit-remaining']).toBe('1')
  await redis.quit()
})
