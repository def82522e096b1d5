const { leaderboard, uniqueCounter, writeBehind } = require('express-redis-kit')
const { startTestRedis } = require('../support')

const ID = '3f0c8a52-6d1e-4b7a-9c35-0e2f7a41d9b8'

let options
let redis
beforeAll(async () => {
  redis = (await startTestRedis()).redis
  options = { redis, name: 'shop', timeout: '10s' }
})

test('write-behind counts of format 1 open, oldest first', async () => {
  await redis.rpush('erk:wb1:{shop}{batch}', ID, 'tea', '3', 'milk', '0.5')
  await redis.hset('erk:wb1:{shop}{sealed}', 'tea', '20')
  await redis.hset('erk:wb1:{shop}{open}', 'tea', '100')
  const batches = []
  await writeBehind({ ...options, flush: (batch) => batches.push(batch) }).stop()
  expect(batches[0].id).toBe(ID)
  expect(batches.map(({ counts }) => Object.fromEntries(counts))).toEqual([
    { tea: 3, milk: 0.5 },
    { tea: 20 },
    { tea: 100 },
  ])
})

test('single, rejected and held counts of format 1 open', async () => {
  const other = ID.replace('3f', '4e')
  await redis.hset('erk:wb1:{shop}{singles}', ID, `${ID} 0.5 green tea`)
  await redis.hset('erk:wb1:{shop}{rejected}', 'milk', `${other} 2 milk`)
  await redis.hset('erk:wb1:{shop}{held}', 'milk', '10')
  const batches = []
  const views = writeBehind({ ...options, flush: ({ id, counts }) => batches.push([id, ...counts]) })
  expect(await views.rejected()).toEqual(new Map([['milk', 12]]))
  await views.stop()
  expect(batches).toEqual([
    [other, ['milk', 2]],
    [expect.any(String), ['milk', 10]],
    [ID, ['green tea', 0.5]],
  ])
})

test('a corrupt count is reported and holds up no other', async () => {
  await redis.rpush('erk:wb1:{shop}{batch}', ID, 'tea', 'three', 'milk', '1')
  const [flush, onError] = [jest.fn(), jest.fn()]
  await writeBehind({ ...options, flush, onError }).stop()
  expect(flush.mock.calls).toEqual([[{ id: ID, counts: new Map([['milk', 1]]) }]])
  expect(onError.mock.calls).toEqual([[expect.objectContaining({ code: 'ERK_CORRUPT_COUNT' })]])
})

test('a leaderboard of format 1 opens', async () => {
  await redis.zadd('erk:lb1:{shop}', 3, 'tea')
  expect(await leaderboard(options).top()).toEqual([{ member: 'tea', score: 3 }])
})

test('a unique count of format 1 opens, and knows its members', async () => {
  await redis.pfadd('erk:uc1:{shop}{monday}', 'ann', '42')
  await uniqueCounter(options).add('monday', 'ann', 42, 'bob')
  expect(await uniqueCounter(options).count('monday')).toBe(3)
})
