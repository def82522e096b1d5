const { counting, useSites } = require('../support')

const world = useSites()
const keyOf = (kind) => `${world.prefix}${kind}:{value k}`

test('keys have plain names, and every one expires', async () => {
  const site = await world.site(counting(), { scope: 'public' })
  await site.cache.getOrLoad('outer', () => site.cache.getOrLoad('k', () => 'x'.repeat(20_000), { tags: ['a b'] }))
  await site.get('/Path?q')
  const keys = (await world.keys('*')).sort()
  expect(keys.map((key) => key.slice(world.prefix.length))).toEqual([
    'c2:{page http shop.test /Path?q public}',
    'c2:{value k}',
    'c2:{value outer}',
    'ca2:{0}',
    'cb2:{value k}',
    'cb2:{value outer}',
    'ci2:{log}',
    'ck2:{value k}',
    'cp2:{/path}',
    'ct2:{a%20b}',
  ])
  for (const key of keys) expect(await world.redis.pttl(key)).toBeGreaterThan(0)
})

test('an entry of format 2 opens, and answers to its tag', async () => {
  world.prefix = 'erk:'
  const header = '[4102444800000,60000,0,0,0,12,17,"",["erk:ct2:{t}"],null]'
  const entry = `${'-'.repeat(29)}LAAAAAAA000000002h1_KmeKU-yXkJD_DwuYP_TF6-I${header}\n\${"$":["Date",5]}LAAAAAAA00000001`
  await world.redis.mset('erk:c2:{value k}', entry, 'erk:ct2:{t}', 'LAAAAAAA00000001')
  const cache = await world.open()
  expect(await cache.get('k')).toEqual(new Date(5))
  await cache.invalidateTags(['t'])
  expect([await cache.get('k'), world.errors]).toEqual([undefined, []])
})

test('a change to any one byte of an entry is a miss, also in a process that has read it', async () => {
  const cache = await world.open()
  await cache.set('k', { price: 100 }, { tags: ['t'] })
  const bytes = await world.redis.getBuffer(keyOf('c2'))
  for (let index = 0; index < bytes.length; index++) {
    await world.redis.set(keyOf('c2'), bytes)
    expect(await cache.get('k')).toEqual({ price: 100 })
    await world.redis.setrange(keyOf('c2'), index, Buffer.from([bytes[index] ^ 1]))
    expect([index, await cache.get('k')]).toEqual([index, undefined])
  }
})

test.each([
  ['other bytes', (redis, key) => redis.set(key, Buffer.from([255, 0, 10, 200]))],
  ['many other bytes', (redis, key) => redis.set(key, Buffer.alloc(100, 255))],
  ['an empty string', (redis, key) => redis.set(key, '')],
  ['a truncated entry', async (redis, key) => redis.set(key, (await redis.getBuffer(key)).subarray(0, -1))],
  ['a longer entry', (redis, key) => redis.append(key, '0')],
  ["another key's entry", (redis, key) => redis.rename(key.replace('value k', 'value other'), key)],
  ['a key of another type', (redis, key) => redis.multi().del(key).lpush(key, 'x').exec()],
])('%s is a miss, reported and replaced', async (_, damage) => {
  const cache = await world.open()
  for (const key of ['k', 'other']) await cache.set(key, 0)
  await damage(world.redis, keyOf('c2'))
  expect([await cache.getOrLoad('k', () => 1), await cache.getOrLoad('k', () => 2)]).toEqual([1, 1])
  expect(world.codes()).toEqual(['ERK_CORRUPT_ENTRY'])
})

test.each([
  ['damaged', (redis, key) => redis.setrange(key, 5000, 'y'), ['ERK_CORRUPT_ENTRY']],
  ['evicted', (redis, key) => redis.del(key), []],
])('a large body that is %s is a miss, for a value and for a page', async (_, damage, codes) => {
  const large = (run) => `${run}`.repeat(20_000)
  const site = await world.site((_req, res, run) => res.send(large(run)))
  await site.cache.set('k', large(0))
  await site.get()
  for (const key of await world.keys('cb2')) await damage(world.redis, key)
  for (const run of [1, 2]) expect(await site.cache.getOrLoad('k', () => large(run))).toBe(large(1))
  for (const _ of [1, 2]) expect(await site.text()).toBe(large(2))
  expect(world.codes()).toEqual(codes)
})

test('a damaged tag, log or lease is replaced', async () => {
  const cache = await world.open()
  await world.redis.lpush(`${world.prefix}ct2:{list}`, 'x')
  await world.redis.mset(`${world.prefix}ci2:{log}`, 'x', keyOf('c2'), `LAAAAAAA00000000${'9'.repeat(13)}`)
  for (const value of [1, 2]) expect(await cache.getOrLoad('k', () => value, { tags: ['list'] })).toBe(1)
})
