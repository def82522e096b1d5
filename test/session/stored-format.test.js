const { connectRedisSessions, storeSessions } = require('express-redis-kit')
const { MemoryStore } = require('express-session')
const { Browser, startApp, startTestRedis, startStoreApp } = require('../support')

const ID = 'tGd0vVh3Xq1mJ8nYw5sKpB2cLr7eUa9z'
const COOKIE = 'connect.sid=s%3AtGd0vVh3Xq1mJ8nYw5sKpB2cLr7eUa9z.%2B9BjccCfzW27iqXaanvnZCus6ltJ%2BJo25mF%2B0S3LyB0'
const KEY = `erk:s1:{${ID}}`
const DEVICE = '1700000000000,1700000060000,9000000000000,203.0.113.7\nFirefox'

let redis
beforeAll(async () => {
  redis = (await startTestRedis()).redis
})
beforeEach(() => redis.flushall())

const options = { prefix: 'erk:', absoluteTimeout: '100y' }

describe.each([
  ['session()', startApp],
  ['RedisStore', startStoreApp],
])('%s opens', (_name, start) => {
  test('an anonymous session', async () => {
    await redis.set(KEY, '1700000000000,,,\n{"cart":[1]}')
    expect(await new Browser(await start(redis, options), COOKIE).read()).toEqual({ cart: [1] })
  })

  test('a signed-in session with timeouts and a cookie of its own, and its device', async () => {
    const head = '1700000000000,604800000,0,b["Zk3vQ8xW1mPa","42"]'
    await redis.set(KEY, `${head}\n{"userId":42,"cookie":{"originalMaxAge":604800000}}`)
    await redis.hset('erk:u1:{42}', 'Zk3vQ8xW1mPa', DEVICE)
    const app = await start(redis, options)

    const times = { createdAt: new Date(1700000000000), lastSeenAt: new Date(1700000060000) }
    const device = { handle: 'Zk3vQ8xW1mPa', ...times, ip: '203.0.113.7', userAgent: 'Firefox' }
    expect(await app.sessions.list(42)).toEqual([device])
    const { body } = await new Browser(app, COOKIE).visit((req, res) => res.json(req.session))
    expect(body).toMatchObject({ userId: 42, cookie: { originalMaxAge: 604800000 } })
    expect(await redis.pttl(KEY)).toBeGreaterThan(604_000_000)
  })

  test('a session of connect-redis that a move locked and left', async () => {
    await redis.set(`sess:${ID}`, '!1700000000000!{"cookie":{"originalMaxAge":null},"cart":[1]}')
    const migrateFrom = connectRedisSessions({ redis, phase: 'move', timeout: '10s' })
    expect(await new Browser(await start(redis, { migrateFrom }), COOKIE).read()).toEqual({ cart: [1] })
  })
})

describe('session() opens', () => {
  test.each([
    ['["~readable:Zk3vQ8xW1mPa","42"]', { cart: [1] }],
    ['["~closed:Zk3vQ8xW1mPa","42"]', {}],
    ['["~anonymous","-"]', {}],
    ['["~pending","-"]', {}],
  ])('the record of a replaced id with %s', async (entry, data) => {
    await redis.set(KEY, `${Date.now()},10000,10000,${entry}\n{"cart":[1]}`)
    await redis.hset('erk:u1:{42}', 'Zk3vQ8xW1mPa', DEVICE)
    const answer = await new Browser(await startApp(redis, options), COOKIE).visit((req) =>
      Object.assign(req.session, { a: 1 }),
    )
    expect([answer.body, answer.setCookie]).toEqual([{ ...data, a: 1 }, undefined])
  })

  test.each([
    ['erk:sx1:{42}', '1'],
    [`erk:sm1:{${ID}}`, 'moved'],
  ])('the note %s, which ends a session in another store', async (key, value) => {
    const store = new MemoryStore()
    store.set(ID, { cookie: {}, userId: 42 })
    await redis.set(key, value)
    const app = await startApp(redis, { ...options, migrateFrom: storeSessions({ store }) })
    expect(await new Browser(app, COOKIE).read()).toEqual({})
  })

  test.each([
    ['Qp7nB2kLx9Ts', { userId: 42 }],
    ['AnotherLogin', {}],
  ])(
    'the record of a change of user from %s, which only a second click of that change joins',
    async (previous, data) => {
      await redis.set(KEY, '1700000000000,,,["Qp7nB2kLx9Ts","1"]\n{"userId":1}')
      await redis.hset('erk:u1:{1}', 'Qp7nB2kLx9Ts', DEVICE)
      const browser = new Browser(await startApp(redis, options), COOKIE)
      const secondClick = await browser.begin((req) => Object.assign(req.session, { userId: 42 }))

      await redis.set(KEY, `${Date.now()},10000,10000,["~closed:Zk3vQ8xW1mPa","42"]\n{"previous":"${previous}"}`)
      await redis.del('erk:u1:{1}')
      await redis.hset('erk:u1:{42}', 'Zk3vQ8xW1mPa', DEVICE)
      await secondClick()
      expect([await browser.read(), await redis.hkeys('erk:u1:{42}')]).toEqual([data, ['Zk3vQ8xW1mPa']])
    },
  )

  test('a signed-in session, and writes that record when its user changes', async () => {
    await redis.set(KEY, '1700000000000,,,["Qp7nB2kLx9Ts","1"]\n{"userId":1}')
    await redis.hset('erk:u1:{1}', 'Qp7nB2kLx9Ts', DEVICE)
    await new Browser(await startApp(redis, options), COOKIE).write({ userId: 42 })
    const [handle] = await redis.hkeys('erk:u1:{42}')
    const tail = (await redis.get(KEY)).replace(/^\d+/, '')
    expect(tail).toBe(`,10000,10000,["~closed:${handle}","42"]\n{"previous":"Qp7nB2kLx9Ts"}`)
  })

  test('plain JSON that looks like a wrapped Date, and a marked record with one', async () => {
    const browser = new Browser(await startApp(redis, options), COOKIE)
    const showAt = (req, res) => res.json(req.session.at.getTime?.() ?? req.session.at)
    await redis.set(KEY, '1700000000000,,,\n{"at":{"$":["Date",5]}}')
    expect((await browser.visit(showAt)).body).toEqual({ $: ['Date', 5] })
    await browser.write({ other: 1 })
    expect((await browser.visit(showAt)).body).toEqual({ $: ['Date', 5] })
    await redis.set(KEY, ['1700000000000,,,\n#17:abcd\n$', '{"at":{"$":["Date",5]}}'].join(''))
    expect((await browser.visit(showAt)).body).toBe(5)
  })

  test('a session that is nested deeper than a new one may be', async () => {
    await redis.set(KEY, `1700000000000,,,\n${'{"a":'.repeat(1000)}1${'}'.repeat(1000)}`)
    const browser = new Browser(await startApp(redis, options), COOKIE)
    expect(await browser.visit((req, res) => res.json(typeof req.session.a.a))).toMatchObject({
      status: 200,
      body: 'object',
    })
  })

  test('a session with fields named update and rotate', async () => {
    await redis.set(KEY, '1700000000000,,,\n{"update":1,"rotate":2}')
    const browser = await new Browser(await startApp(redis, options), COOKIE).write({ rotate: 3 })
    expect(await browser.read()).toEqual({ update: 1, rotate: 3 })
  })

  test.each([
    ['signed in', '"42"', 'erk:u1:{42}', '"userId":42,'],
    ['anonymous', '""', 'erk:sa1:{Zk3vQ8xW1mPa}', ''],
  ])('a session that is %s and in an index', async (_, user, deviceKey, field) => {
    const more = '{"indexed":[["tenant","acme","Qp7nB2kLx9Ts"]]}'
    await redis.set(KEY, `1700000000000,,,["Zk3vQ8xW1mPa",${user},${more}]\n{${field}"tenant":"acme"}`)
    await redis.hset(deviceKey, 'Zk3vQ8xW1mPa', DEVICE)
    await redis.hset('erk:si1:{acme}{tenant}', 'Qp7nB2kLx9Ts', `1,1,9000000000000,Zk3vQ8xW1mPa\n${JSON.parse(user)}`)
    const app = await startApp(redis, { ...options, indexes: { tenant: ({ tenant }) => tenant } })
    const browser = new Browser(app, COOKIE)
    expect(await browser.read()).toMatchObject({ tenant: 'acme' })
    expect([await app.sessions.logoutBy('tenant', 'acme'), await browser.read()]).toEqual([1, {}])
  })

  test('a session that a user has signed out of', async () => {
    await redis.set(KEY, '1700000000000,,,["","",{"left":["c0dctApWjo2ooEXO","role"]}]\n{"role":"admin","cart":[1]}')
    const browser = await new Browser(await startApp(redis, options), COOKIE).write({ userId: 7 })
    expect(await browser.read()).toEqual({ cart: [1], userId: 7 })
  })
})

test('the notes tell a process without a secret that there are users, and a migration', async () => {
  const migrateFrom = storeSessions({ store: new MemoryStore() })
  await new Browser(await startApp(redis, { ...options, migrateFrom })).write({ userId: 42 })
  expect(await redis.hgetall('erk:sn1:{notes}')).toEqual({ users: '1', migrating: '1' })
  await new Browser(await startApp(redis, options)).write({ cart: [1] })
  expect(await redis.hgetall('erk:sn1:{notes}')).toEqual({ users: '1', migrating: '0' })
})
