const { leaderboard, uniqueCounter, writeBehind } = require('express-redis-kit')
const { connect, plainClient, startCluster, startProxy, startRedis, startTestRedis, until } = require('../support')

const unavailable = { code: 'ERK_REDIS_UNAVAILABLE' }

let server
let admin
let batches
const stored = () => batches.map(({ counts }) => Object.fromEntries(counts))
const openViews = (options) =>
  writeBehind({ name: 'views', timeout: '10s', flush: (batch) => batches.push(batch), ...options })
const flushOnceBack = (views) => until(() => views.flush().then(() => true))

beforeAll(async () => {
  server = await startRedis()
  admin = plainClient(server.url)
})
beforeEach(async () => {
  batches = []
  await admin.flushall()
})

test('every call rejects while Redis is silent, and is not sent later', async () => {
  const proxy = await startProxy(server)
  const options = { redis: await connect(proxy.url), name: 'silent', timeout: 300 }
  const [views, board, visitors] = [openViews(options), leaderboard(options), uniqueCounter(options)]
  proxy.swallow()
  const calls = [views.add('a'), views.flush(), board.add('a'), board.top(), visitors.add('a', 1), visitors.count('a')]
  await Promise.all(calls.map((call) => expect(call).rejects.toMatchObject(unavailable)))
  proxy.restore()
  await flushOnceBack(views)
  expect([batches, await admin.dbsize()]).toEqual([[], 0])
})

test('an add whose reply is lost counts once', async () => {
  const proxy = await startProxy(server)
  const views = openViews({ redis: plainClient(proxy.url) })
  await views.add('a')
  proxy.loseNextReply()
  await expect(views.add('a', 10)).rejects.toMatchObject(unavailable)
  await flushOnceBack(views)
  expect(stored()).toEqual([{ a: 11 }])
})

test('a stored batch that Redis never heard back about comes again under its id', async () => {
  const proxy = await startProxy(server)
  const flush = (batch) => batches.push(batch) === 1 && proxy.cut()
  const views = openViews({ redis: await connect(proxy.url), flush })
  await views.add('a')
  await expect(views.flush()).rejects.toMatchObject(unavailable)
  proxy.restore()
  await flushOnceBack(views)
  expect(batches).toEqual([batches[0], batches[0]])
})

test('a full Redis refuses new counts, and can still be flushed', async () => {
  const redis = (await startTestRedis()).redis
  const views = openViews({ redis })
  await views.add('a')
  await redis.config('SET', 'maxmemory', 1)
  await expect(views.add('b')).rejects.toMatchObject({ code: 'ERK_REDIS_REFUSED' })
  await views.flush()
  expect([stored(), await redis.dbsize()]).toEqual([[{ a: 1 }], 0])
})

test.each([
  ['on Cluster', async () => connect((await startCluster()).place)],
  ['behind a keyPrefix', () => plainClient(server.url, { keyPrefix: 'app:' })],
])('every counter works %s', async (_, openClient) => {
  const options = { redis: await openClient(), name: 'shop', timeout: '10s' }
  const [views, board, visitors] = [openViews(options), leaderboard(options), uniqueCounter(options)]
  const days = ['mon', 'tue', 'wed', '{thu}', '{fri}']
  for (const [index, day] of days.entries()) {
    await Promise.all([views.add(day), board.add(day, index), visitors.add(day, 'ann', index)])
  }
  await views.stop()
  expect(stored()).toEqual([Object.fromEntries(days.map((day) => [day, 1]))])
  expect(await board.top(1)).toEqual([{ member: '{fri}', score: 4 }])
  expect(await visitors.count(...days)).toBe(6)
})
