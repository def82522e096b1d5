const { randomUUID } = require('node:crypto')
const {
  Browser,
  call,
  connect,
  sessionKey,
  signIn,
  startApp,
  startProxy,
  startRedis,
  startStoreApp,
  until,
  userKey,
} = require('../support')

let server
let redis
beforeAll(async () => {
  server = await startRedis()
  redis = await connect(server.url)
})

/** Signs in so that the next sign-in falls in a later millisecond. */
async function signInInTurn(app, agent) {
  const browser = await signIn(app, 1, { headers: { 'User-Agent': agent } })
  const now = Date.now()
  await until(() => Date.now() > now)
  return browser
}

describe.each([
  ['session()', startApp],
  ['RedisStore', startStoreApp],
])('%s', (_name, start) => {
  test('list shows each session, and revoke ends one of that user only', async () => {
    const app = await start(redis)
    const [phone, laptop] = [await signInInTurn(app, 'Phone, 1'), await signInInTurn(app, 'Laptop')]
    const list = await app.sessions.list(1)
    const times = { createdAt: expect.any(Date), lastSeenAt: expect.any(Date) }
    const shown = (userAgent) => ({ handle: expect.any(String), ...times, ip: '127.0.0.1', userAgent })
    expect(list).toEqual([shown('Phone, 1'), shown('Laptop')])
    expect(Math.abs(list[0].createdAt - Date.now())).toBeLessThan(60_000)
    expect(phone.id).not.toContain(list[0].handle)
    expect(await redis.hgetall(userKey(app, 1)).then(JSON.stringify)).not.toContain(phone.id)

    const revoke = (user) => app.sessions.revoke(user, list[0].handle)
    expect([await revoke(2), await revoke(1), await revoke(1)]).toEqual([false, true, false])
    expect([await phone.read(), await laptop.read()]).toEqual([{}, { userId: 1 }])
    await laptop.visit(call('destroy'))
    expect(await app.sessions.list(1)).toEqual([])
  })

  test("list marks the request's own session", async () => {
    const app = await start(redis)
    const [phone, laptop] = [await signInInTurn(app, 'Phone'), await signInInTurn(app, 'Laptop')]
    const list = async (req, res) =>
      res.json((await app.sessions.list(1, { current: req })).map(({ current }) => current))
    const answers = await Promise.all([phone, laptop, new Browser(app)].map((browser) => browser.visit(list)))
    expect(answers.map(({ body }) => body)).toEqual([
      [true, false],
      [false, true],
      [false, false],
    ])
    await expect(app.sessions.list(1, { current: 'an id' })).rejects.toThrow('option current')
  })

  test('maxPerUser ends the oldest', async () => {
    const app = await start(redis, { maxPerUser: 2 })
    const browsers = [await signInInTurn(app, 'a'), await signInInTurn(app, 'b'), await signInInTurn(app, 'c')]
    expect(await Promise.all(browsers.map((browser) => browser.read()))).toEqual([{}, { userId: 1 }, { userId: 1 }])
  })
})

test('maxPerUser holds for sign-ins at once', async () => {
  const app = await startApp(redis, { maxPerUser: 3 })
  const browsers = await Promise.all(Array.from({ length: 20 }, () => signIn(app, 1)))
  const reads = await Promise.all(browsers.map((browser) => browser.read()))
  expect(reads.filter(({ userId }) => userId)).toHaveLength(3)
})

test('of two sign-ins that overlap, maxPerUser keeps the later, whose cookie a double click leaves', async () => {
  const prefix = `${randomUUID()}:`
  const clicks = []
  for (const count of [1, 2]) {
    const proxy = await startProxy(server)
    const app = await startApp(await connect(proxy.url), { prefix, maxPerUser: 1 })
    await signIn(app, 'loads the scripts')
    proxy.hold('replies')
    clicks.push({ proxy, answer: signIn(app, 1) })
    await until(async () => (await redis.hlen(userKey(app, 1))) === count)
    const addedBy = Date.now()
    await until(() => Date.now() > addedBy)
  }
  const browsers = []
  for (const { proxy, answer } of clicks) {
    proxy.restore()
    browsers.push(await answer)
  }
  expect(await Promise.all(browsers.map((browser) => browser.read()))).toEqual([{}, { userId: 1 }])
})

test('maxPerUser ends a session from before the clock was set back', async () => {
  const app = await startApp(redis, { maxPerUser: 1 })
  const future = Date.now() + 3_600_000
  await redis.hset(userKey(app, 1), 'earlier', `${future},${future},${future},\n`)
  await signIn(app, 1)
  expect(await redis.hexists(userKey(app, 1), 'earlier')).toBe(0)
})

test('expired sessions do not count towards maxPerUser, and do not pile up', async () => {
  const app = await startApp(redis, { maxPerUser: 2 })
  const first = await signIn(app, 1)
  const expired = Object.fromEntries(['a', 'b', 'c'].map((handle) => [handle, `${Date.now() + 1000},1,1,\n`]))
  await redis.hset(userKey(app, 1), expired)
  await signIn(app, 1)
  expect(await first.read()).toEqual({ userId: 1 })

  await redis.hset(userKey(app, 1), expired)
  await signIn(await startApp(redis, { prefix: app.prefix }), 1)
  expect(await redis.hlen(userKey(app, 1))).toBe(3)
})

test('lastSeenAt follows use', async () => {
  const app = await startApp(redis, { idleTimeout: '30s' })
  const browser = await signIn(app, 1)
  const [{ createdAt }] = await app.sessions.list(1)
  const [seen] = await until(async () => {
    await browser.read()
    const list = await app.sessions.list(1)
    return list[0].lastSeenAt > createdAt && list
  })
  expect(seen.createdAt).toEqual(createdAt)
})

test('a session that was evicted leaves the list when its browser returns', async () => {
  const app = await startApp(redis)
  const browser = await signIn(app, 1)
  await redis.del(sessionKey(app, browser))
  await browser.read()
  await until(async () => (await app.sessions.list(1)).length === 0)
})

test('list pages through a long list', async () => {
  const app = await startApp(redis)
  await signIn(app, 1)
  const [device] = await redis.hvals(userKey(app, 1))
  await redis.hset(userKey(app, 1), Object.fromEntries(Array.from({ length: 1999 }, (_, n) => [n, device])))
  expect(await app.sessions.list(1)).toHaveLength(2000)
})

test("a user's key of another type signs out, and does not stop a sign-in", async () => {
  const app = await startApp(redis)
  const browser = await signIn(app, 1)
  await redis.set(userKey(app, 1), 'nonsense')
  expect(await browser.read({ app: await startApp(redis, { prefix: app.prefix }) })).toEqual({})
  expect(await (await signIn(app, 1)).read()).toEqual({ userId: 1 })
})

class ObjectId {
  #hex = '507f1f77bcf86cd799439011'
  toString() {
    return this.#hex
  }
}

/** As a Mongoose document, whose `toString` prints all its fields. */
class Model {
  id = 'ada'
  toString = () => "{ _id: 'ada', name: 'Ada' }"
  toJSON = () => ({ _id: 'ada', name: 'Ada' })
}

test.each([
  [{ userId: 0 }, '0'],
  [{ userId: 'a}{\n"b\u2028' }, 'a}{\n"b\u2028'],
  [{ userId: new ObjectId() }, '507f1f77bcf86cd799439011'],
  [{ passport: { user: 42 } }, 42n],
  [{ passport: { user: new ObjectId() } }, new ObjectId()],
  [{ passport: { user: { id: 'ada', name: 'Ada' } } }, 'ada'],
  [{ passport: { user: new Model() } }, 'ada'],
  [{ user: { id: 42 } }, 42],
  [{ user: 'ada' }, 'ada'],
  [{ user: 42 }, '42'],
  [{ user_id: 42 }, 42],
  [{ userID: 42 }, 42],
  [{ uid: 'a1' }, 'a1'],
  [{ account: { id: 7 } }, 7],
  [{ uid: {}, user: true, account: { _id: 'a' } }, 'a'],
  [{ userId: 1, account: { id: 7 } }, 1],
  [{ account: { number: 7 } }, 7, (data) => data.account?.number],
])('the user of %j is found', async (fields, user, ...[userId]) => {
  const app = await startApp(redis, { userId })
  const browser = await new Browser(app).write({ cart: [1] })
  const anonymousId = browser.id
  const { id } = await browser.write(fields)
  expect(id).not.toBe(anonymousId)
  await browser.write({ later: true })
  expect([browser.id, (await browser.read()).later]).toEqual([id, true])
  expect(await app.sessions.logoutAll(user)).toBe(1)
  expect(await browser.read()).toEqual({})
})

test('removing a model object is a final logout, though only its _id was stored', async () => {
  const browser = await new Browser(await startApp(redis)).write({ user: new Model() })
  const finish = await browser.begin((req) => Object.assign(req.session.user, { name: 'Ada L.' }))
  await browser.write({ user: null })
  await finish()
  expect(await browser.read()).toEqual({ user: null })
})

test.each([[undefined], [null], [''], [{ id: 1 }], [Object.create(null)], [[1]], [Number.NaN], [true]])(
  '%j names no user',
  async (user) => {
    const { sessions } = await startApp(redis)
    for (const method of ['logoutAll', 'list', 'revoke']) {
      await expect(sessions[method](user)).rejects.toMatchObject({ code: 'ERK_BAD_USER_ID' })
    }
  },
)

test('except takes only a request', async () => {
  const { sessions } = await startApp(redis)
  await expect(sessions.logoutAll(1, { except: 'an id' })).rejects.toThrow('option except')
  await expect(sessions.logoutAll(1, { exept: {} })).rejects.toThrow('Did you mean except')
})

test('except spares one of thousands of sessions', async () => {
  const app = await startApp(redis)
  const browser = await signIn(app, 1)
  const [device] = await redis.hvals(userKey(app, 1))
  await redis.hset(userKey(app, 1), Object.fromEntries(Array.from({ length: 2500 }, (_, n) => [n, device])))
  await browser.visit((req) => app.sessions.logoutAll(1, { except: req }))
  expect([await redis.hlen(userKey(app, 1)), await browser.read()]).toEqual([1, { userId: 1 }])
})

describe.each([
  ['session()', startApp],
  ['RedisStore', startStoreApp],
])('under %s, with the user in a field that the kit does not know', (_name, start) => {
  const refusal = { code: 'ERK_NO_USER_FOUND', message: expect.stringContaining('userId option') }
  const userId = (data) => data.member

  test('logoutAll, list and revoke name the option, also in a process that serves no requests', async () => {
    const app = await start(redis)
    expect(await app.sessions.logoutAll(1)).toBe(0)
    await new Browser(app).write({ member: 1 })
    for (const { sessions } of [app, await start(redis, { prefix: app.prefix })]) {
      await expect(sessions.logoutAll(1)).rejects.toMatchObject(refusal)
      await expect(sessions.list(1)).rejects.toMatchObject(refusal)
      await expect(sessions.revoke(1, 'a')).rejects.toMatchObject(refusal)
    }
  })

  test('one user on any instance ends that for good', async () => {
    const app = await start(redis)
    await new Browser(app).write({ cart: [1] })
    await (await signIn(await start(redis, { prefix: app.prefix }), 2)).visit(call('destroy'))
    expect([await app.sessions.logoutAll(1), await app.sessions.list(1)]).toEqual([0, []])
  })

  test('the option then reaches the sessions from before it, whether or not they have been used since', async () => {
    const before = await start(redis)
    const [used, unused, other] = await Promise.all([1, 1, 2].map((member) => new Browser(before).write({ member })))
    const app = await start(redis, { prefix: before.prefix, userId })
    await used.read({ app })
    expect(await app.sessions.list(1)).toHaveLength(1)
    await app.sessions.logoutAll(1)

    const reads = [used, unused, other].map((browser) => browser.read({ app }))
    expect(await Promise.all(reads)).toEqual([{}, {}, { member: 2 }])
  })

  test('an option that gives users other names keeps their data, and reaches them by the new name', async () => {
    const before = await start(redis)
    const open = () => new Browser(before).write({ userId: 1, tenant: 'a', cart: [1] })
    const [written, read] = [await open(), await open()]
    const app = await start(redis, {
      prefix: before.prefix,
      userId: (data) => data.userId && `${data.tenant}:${data.userId}`,
    })
    await written.write({ theme: 'dark' }, { app })
    expect([await written.read({ app }), await read.read({ app })]).toMatchObject([{ cart: [1] }, { cart: [1] }])
    await app.sessions.logoutAll('a:1')
    expect([await written.read({ app }), await read.read({ app })]).toEqual([{}, {}])
  })
})
