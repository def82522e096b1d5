const { uniqueCounter } = require('express-redis-kit/counters')
const { countCommands, startTestRedis, until } = require('../support')

const range = (from, to) => Array.from({ length: to - from }, (_, index) => from + index)

let redis
const open = (options) => uniqueCounter({ redis, name: 'visitors', timeout: '10s', ...options })
beforeAll(async () => {
  redis = (await startTestRedis()).redis
})
beforeEach(() => redis.flushall())

test('a member counts once, under one key or several', async () => {
  const visitors = open()
  await visitors.add('monday', 'ann', 'bob', 'ann', 7)
  await visitors.add('tuesday', 'bob', '7', 'cy')
  expect(await visitors.count('monday')).toBe(3)
  expect(await visitors.count('monday', 'tuesday', 'sunday')).toBe(4)
  expect(await open({ name: 'buyers' }).count('monday')).toBe(0)
})

test('no members add nothing, and no keys count nothing', async () => {
  await open().add('monday')
  expect(await open().count()).toBe(0)
  expect(await redis.dbsize()).toBe(0)
})

test('50,000 members go in bounded commands, and are counted closely in a small key', async () => {
  const commands = await countCommands(redis, () => open().add('monday', ...range(0, 50_000)))
  expect(commands.pfadd).toBe(50)
  expect(Math.abs((await open().count('monday')) / 50_000 - 1)).toBeLessThan(0.025)
  expect(await redis.strlen((await redis.keys('*'))[0])).toBeLessThan(12_500)
})

test('no name or key reaches another', async () => {
  const places = [
    ['a', 'b:c'],
    ['a:b', 'c'],
    ['a}{b', 'c'],
    ['a', 'b}{c'],
    ['a', ''],
    ['a', 'x'.repeat(10_000)],
  ]
  for (const [index, [name, key]] of places.entries()) await open({ name }).add(key, index)
  for (const [name, key] of places) expect(await open({ name }).count(key)).toBe(1)
})

test("ttl runs from each key's first member, and without it a key is kept", async () => {
  await open().add('kept', 'ann')
  await open({ ttl: '1h' }).add('hour', 'ann')
  await open({ ttl: '9h' }).add('hour', 'bob')
  await open({ ttl: '20ms' }).add('brief', 'ann')
  await until(async () => (await open().count('brief')) === 0)
  const [hour, kept] = await Promise.all((await redis.keys('*')).sort().map((key) => redis.ttl(key)))
  expect([Math.ceil(hour / 100), kept]).toEqual([36, -1])
})

test('bad input is refused before anything is counted', async () => {
  await expect(open().add('monday', ...range(0, 1500), undefined)).rejects.toThrow('member must be text or a number')
  await expect(open().add('monday', ['ann', 'bob'])).rejects.toThrow('not an array')
  await expect(open().add(undefined, 'ann')).rejects.toThrow('key must be text or a number')
  await expect(open().count(...range(0, 1001))).rejects.toThrow('1000 at most')
  expect(() => open({ ttl: 60 })).toThrow("'60s' or '60ms'")
  expect(() => open({ ttl: 0 })).toThrow('uniqueCounter() option ttl')
  expect(await open().count(...range(0, 1000))).toBe(0)
  expect(await redis.dbsize()).toBe(0)
})
