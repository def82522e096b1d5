const { subscribe, unsubscribe } = require('node:diagnostics_channel')
const { inspect } = require('node:util')
const { createCache, createRedis, uniqueCounter } = require('express-redis-kit')
const { ScopedClient } = require('../../dist/redis/scoped-client')
const { defineScript } = require('../../dist/redis/script')
const { atEnd, connect, plainClient, stall, startProxy, startRedis, until } = require('../support')

const increment = defineScript(`return redis.call('INCR', KEYS[1])`)
const linkTo = (redis, options) => new ScopedClient({ redis, prefix: 'erk:', timeout: 400, ...options })
const unavailable = { code: 'ERK_REDIS_UNAVAILABLE' }
const recovered = (link) => until(() => link.evalScript(increment, ['warm']))
const nextTurn = () => new Promise((resolve) => setImmediate(resolve, 'still waiting'))

let server
let admin
beforeAll(async () => {
  server = await startRedis()
  admin = await connect(server.url)
})

describe.each([
  ['a client from createRedis', (url) => connect(url)],
  ['a client with retry options', (url) => connect(url, { maxRetriesPerRequest: null })],
  ["the user's own client", (url) => plainClient(url)],
])('%s', (_, open) => {
  let proxy
  let redis
  let link
  beforeEach(async () => {
    await admin.flushall()
    proxy = await startProxy(server)
    redis = await open(proxy.url)
    link = linkTo(redis)
    await recovered(link)
  })

  test('a call fails at its deadline, the next fails at once, and service returns by itself', async () => {
    const events = []
    const record = (_message, name) => events.push(name)
    const channels = ['express-redis-kit:redis:outage', 'express-redis-kit:redis:recovery']
    for (const name of channels) subscribe(name, record)

    proxy.hold('replies')
    await expect(link.evalScript(increment, ['a'])).rejects.toMatchObject({
      ...unavailable,
      cause: { name: 'Timeout' },
    })
    await expect(Promise.race([link.evalScript(increment, ['b']), nextTurn()])).rejects.toMatchObject(unavailable)
    proxy.restore()

    await until(() => events.length === 2)
    expect(await link.evalScript(increment, ['b'])).toBe(1)
    expect(events).toEqual(channels)
    for (const name of channels) unsubscribe(name, record)
  })

  test('a call whose reply was lost is not sent again', async () => {
    proxy.loseNextReply()
    await expect(link.evalScript(increment, ['n'])).rejects.toMatchObject(unavailable)
    await recovered(link)
    expect(await admin.get('n')).toBe('1')
  })

  test('a call that timed out while the client was connecting is not sent later', async () => {
    const handshake = proxy.hold('replies')
    proxy.dropConnections()
    await until(() => handshake.length)
    await expect(link.evalScript(increment, ['late'])).rejects.toMatchObject(unavailable)
    proxy.restore()
    await recovered(link)
    expect(await admin.get('late')).toBeNull()
  })

  test('a connection that swallowed a call is replaced, so no reply goes to the wrong call', async () => {
    proxy.swallow()
    await expect(link.evalScript(increment, ['n'])).rejects.toMatchObject(unavailable)
    proxy.restore()
    await recovered(link)
    await admin.set('n', 41)
    expect(await link.evalScript(increment, ['n'])).toBe(42)
  })

  test('a stalled event loop is no outage, even when the script has to be sent again', async () => {
    await admin.script('FLUSH')
    const call = link.evalScript(increment, ['n'])
    await nextTurn()
    stall(900)
    expect(await call).toBe(1)
  })

  test('closing the client closes every connection, and fails later calls', async () => {
    await redis.quit()
    await expect(link.evalScript(increment, ['n'])).rejects.toMatchObject({ code: 'ERK_REDIS_CLOSED' })
    await until(() => proxy.connections.size === 0)
  })

  test('a closed client may be connected again', async () => {
    await redis.quit()
    await until(() => redis.status === 'end' && proxy.connections.size === 0)
    await redis.connect()
    expect(await link.evalScript(increment, ['n'])).toBe(1)
  })
})

test("parts share one duplicate of the app's client, which is left as it is", async () => {
  for (const open of [connect, plainClient]) {
    const proxy = await startProxy(server)
    const redis = await open(proxy.url)
    const options = { ...redis.options }
    await Promise.all([redis.ping(), recovered(linkTo(redis)), recovered(linkTo(redis, { timeout: 900 }))])
    expect(proxy.connections.size).toBe(2)
    expect(redis.options).toEqual(options)
  }
})

test('a hasty part does not open the breaker for a patient one', async () => {
  const proxy = await startProxy(server)
  const redis = await connect(proxy.url)
  const patient = linkTo(redis, { timeout: 20_000 })
  proxy.hold('replies')
  await expect(linkTo(redis, { timeout: 20 }).evalScript(increment, ['hasty'])).rejects.toMatchObject(unavailable)
  const call = patient.evalScript(increment, ['patient'])
  proxy.restore()
  expect(await call).toBe(1)
})

test('a call made in the same turn as quit still runs', async () => {
  const redis = await connect(server.url)
  const link = linkTo(redis, { timeout: 5000 })
  await admin.script('FLUSH')
  expect(await Promise.all([link.evalScript(increment, ['last']), redis.quit()])).toEqual([1, 'OK'])
})

test('a wrong password is named, and not shown', async () => {
  const guarded = await startRedis({ args: ['--requirepass', 'right'] })
  const redis = createRedis(guarded.url, { password: 'hunter2' })
  atEnd(() => redis.quit())
  const error = await linkTo(redis, { timeout: 5000 })
    .evalScript(increment, ['n'])
    .catch((failure) => failure)
  expect(error).toMatchObject({ ...unavailable, message: expect.stringMatching('WRONGPASS') })
  expect(inspect(error, { depth: null })).not.toMatch('hunter2')
})

test('an onError that throws or rejects becomes a warning', async () => {
  const warn = jest.spyOn(process, 'emitWarning').mockImplementation(() => {})
  const throws = () => {
    throw new Error('broken logger')
  }
  linkTo(admin, { onError: throws }).report({ code: 'ERK_A', message: 'a' })
  linkTo(admin, { onError: async () => throws() }).report({ code: 'ERK_B', message: 'b' })
  await until(() => warn.mock.calls.length === 2)
  expect(warn.mock.calls.map(([message]) => message)).toEqual(['a', 'b'])
  warn.mockRestore()
})

test.each(['before the first call', 'later'])(
  'a proxy whose Redis goes down %s is not taken for twemproxy',
  async (when) => {
    const proxy = await startProxy(await startRedis())
    if (when !== 'later') proxy.cut()
    const redis = createRedis(proxy.url)
    atEnd(() => redis.quit())
    const cache = createCache({ redis, timeout: '5s' })
    if (when === 'later') await cache.invalidate('a')
    proxy.cut()
    const message = await until(() =>
      cache.invalidate('a').catch(({ message }) => /is unavailable/.test(message) && message),
    )
    expect(message).not.toMatch('twemproxy')
  },
)

test("with hashTag: 'last', a probe deletes no key that a client's text can name", async () => {
  const proxy = await startProxy(await startRedis())
  const visitors = uniqueCounter({ redis: await connect(proxy.url), hashTag: 'last', name: 'n' })
  await visitors.add('a:probe', 'ada')
  proxy.cut()
  await until(() => visitors.count('a').catch(({ message }) => /is unavailable/.test(message)))
  proxy.restore()
  expect(await until(async () => [await visitors.count('a:probe')])).toEqual([1])
})
