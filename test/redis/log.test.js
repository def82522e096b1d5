const { Log } = require('../../dist/redis/log')
const { ScopedClient } = require('../../dist/redis/scoped-client')
const { connect, startRedis } = require('../support')

let redis
let log
beforeAll(async () => {
  redis = await connect((await startRedis()).url)
  log = new Log(new ScopedClient({ redis, prefix: 'erk:', timeout: 5000 }), 'log')
})
beforeEach(() => redis.flushall())

const included = async (position, ...subjects) => subjects.filter((await log.readSince(position)).mayInclude)

test('a reader learns what was appended since its position, and nothing is stored before it reads', async () => {
  await log.append(['unread'])
  expect(await redis.dbsize()).toBe(0)
  const { position: first } = await log.readSince()
  await log.append(['a', 'b'])
  const { position: second } = await log.readSince(first)
  await log.append(['a', 'c'])
  expect(await included(first, 'a', 'b', 'c', 'd')).toEqual(['a', 'b', 'c'])
  expect(await included(second, 'a', 'b', 'c', 'd')).toEqual(['a', 'c'])
  expect(await redis.pttl('log')).toBeGreaterThan(0)
})

test.each([
  ['deleted', () => redis.del('log')],
  ['deleted and begun again', () => redis.del('log').then(() => log.readSince())],
  ['replaced by another type', () => redis.set('log', 'text')],
  ['overrun', () => log.append(Array.from({ length: 20_000 }, (_, subject) => `${subject}`))],
])('a log that was %s may include anything, and then works again', async (_, spoil) => {
  const { position } = await log.readSince()
  await spoil()
  expect(await included(position, 'anything')).toEqual(['anything'])
  await log.readSince()
  const { position: next } = await log.readSince()
  await log.append(['a'])
  expect(await included(next, 'a', 'b')).toEqual(['a'])
  expect(await redis.zcard('log')).toBeLessThan(6500)
})
