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

  test('the log of logouts', async () => {
    await redis.rpush('erk:sl1:{logouts}', '1700000000000000')
    await (await startApp(redis, options)).sessions.logoutAll(42)
    expect(await redis.lrange('erk:sl1:{logouts}', 0, -1)).toEqual([
      '1700000000000000',
      '1700000000000001 6j_UO-HlfWLhY9rh',
    ])
  })
})
