const { createLimiter, createSemaphore } = require('express-redis-kit')
const { quotaAt } = require('./clock')
const { ALGORITHMS, until, useLimiters } = require('../support')

const kit = useLimiters()
const TIME = 1_800_000_000_000
const bytes = (hex) => Buffer.from(hex.replaceAll(' ', ''), 'hex')

/** Under 10 a minute: 4 were spent at TIME and 3 at TIME + 61 s. Then what is in use at TIME + 70 s. */
const FIXTURES = [
  ['fixed-window', bytes('0080e4d385317a42 0000000000000840'), 3],
  ['sliding-log', ['1800000061000', '1800000061000', '1800000061000'], 3],
  ['sliding-counter', bytes('0000a6d385317a42 0000000000000840 0000000000001040'), 6],
  ['token-bucket', bytes('0080e4d385317a42 0000000000f90541 0000000000002440 0080e4d385317a42'), 2],
]

test.each(FIXTURES)('%s opens and writes its fixture', async (algorithm, fixture, used) => {
  const [opened, written] = ['old', 'new'].map((key) =>
    quotaAt(kit.redis, key, { algorithm, limit: 10, window: 60_000 }),
  )
  const isList = Array.isArray(fixture)
  await (isList ? kit.redis.rpush('old', ...fixture) : kit.redis.set('old', fixture))
  expect(await opened.peek(TIME + 70_000)).toMatchObject({ used, corrupt: 0 })

  await written.consume(TIME, 4)
  await written.consume(TIME + 61_000, 3)
  expect(await (isList ? kit.redis.lrange('new', 0, -1) : kit.redis.getBuffer('new'))).toEqual(fixture)
})

test('keys keep their names', async () => {
  const limits = [{ name: 'email', limit: 1 }, { limit: 2 }]
  for (const algorithm of ALGORITHMS) await kit.limiter({ name: 'api', algorithm, limit: 1 }).consume('a')
  await kit.limiter({ name: 'api', limits }).consume('a')
  await createLimiter({ redis: kit.redis, timeout: '10s', limit: 3 }).consume('a')
  expect((await kit.redis.keys('*')).sort()).toEqual([
    'erk:rc1:{api}{60000/email}{a}',
    'erk:rc1:{api}{60000=2}{a}',
    'erk:rc1:{a}{60000/api}',
    'erk:rc1:{a}{60000/rc1/60000/3/1}',
    'erk:rf1:{a}{60000/api}',
    'erk:rl1:{a}{60000/api}',
    'erk:rt1:{a}{60000/api}',
  ])
})

test('a token bucket that lacks too many parts for one number opens and writes its fixture', async () => {
  const fixture = bytes('000000c585317a42 0000000000000000 000000a2941a6d42 000000c585317a42 000000a2941a5d42')
  const [opened, written] = ['old', 'new'].map((key) =>
    quotaAt(kit.redis, key, { algorithm: 'token-bucket', limit: 1e12, window: 1e9 }),
  )
  await kit.redis.set('old', fixture)
  await written.consume(TIME, 5e11)
  expect(await kit.redis.getBuffer('new')).toEqual(fixture)
  expect(await opened.peek(TIME + 1)).toMatchObject({ used: 5e11 - 1000, corrupt: 0 })
})

test('calendar windows, dry runs, plans, sole limits and slots keep their names and values', async () => {
  await kit.limiter({ name: 'api', limit: 1, window: 'calendar-day', timeZone: 'Europe/Paris' }).consume('a')
  await (await kit.serve({ name: 'api', keyGenerator: () => 'a', dryRun: true, limit: () => 7 })).get('/')
  await kit.limiter({ name: 'sole', limits: [{ name: 'email', limit: 1 }] }).consume('a')
  const members = await createSemaphore(kit.options({ name: 'jobs', limit: 1 })).run('a', () =>
    kit.redis.zrange('erk:rs1:{a}{jobs}', 0, -1),
  )
  expect(members).toEqual([expect.stringMatching(/^h[\w-]{16}$/)])
  expect((await kit.redis.keys('*')).sort()).toEqual([
    'erk:rc1:{a}{60000/api (dry run)}',
    'erk:rc1:{a}{60000/sole}',
    'erk:rf1:{a}{calendar-day@europe/paris/api}',
    'erk:ro1:{sole}',
    'erk:rp1:{a}{api (dry run)}{api}',
  ])
  expect(await kit.redis.get('erk:ro1:{sole}')).toBe('/email')
  expect(await kit.redis.hgetall('erk:rp1:{a}{api (dry run)}{api}')).toEqual({ last: '60000 7 7', 60000: '60000 7 7' })
})

test('the plans of a client open, for inspect and for a reset under each window', async () => {
  const plans = { last: '3600000 7 9', 3600000: '3600000 7 9', 'calendar-day@utc': 'calendar-day@utc 5 5' }
  await kit.redis.hset('erk:rp1:{a}{api}{api}', plans)
  const functions = { limit: () => 1, window: () => '1s', burst: () => 1 }
  const middleware = kit.middleware({ name: 'api', algorithm: 'token-bucket', ...functions })
  expect(await middleware.inspect('a')).toMatchObject([{ limit: 9, remaining: 9 }])

  await kit.redis.mset('erk:rt1:{a}{3600000/api}', 'a count', 'erk:rf1:{a}{calendar-day@utc/api}', 'a count')
  await middleware.resetKey('a')
  expect(await kit.redis.keys('*')).toEqual(['erk:rp1:{a}{api}{api}'])
})

test.each([
  ['/email', [0, 1, 0]],
  ['=7', [0, 0, 1]],
])('the record that the sole limit was %s opens, and gives that limit the count', async (id, used) => {
  await kit.limiter({ name: 'api', limit: 5 }).consume('a')
  await kit.redis.set('erk:ro1:{api}', id)
  const limits = [{ name: 'ip', limit: 5 }, { name: 'email', limit: 5 }, { limit: 7 }]
  expect((await kit.limiter({ name: 'api', limits }).inspect('a')).map((status) => status.used)).toEqual(used)
})

test('the slots of a key open with their holders and waiters, and a new waiter is written behind them', async () => {
  const key = 'erk:rs1:{a}{jobs}'
  const live = ['9000000000000', 'hHolder', '290474976710656', 'wWaiter', '562949953421314', 'qWaiter']
  const expired = ['1700000000000', 'hDead', '283174976710656', 'wDead', '562949953421313', 'qDead']
  await kit.redis.zadd(key, ...live, ...expired)
  const run = (options) => createSemaphore(kit.options({ name: 'jobs', ...options })).run('a', () => 'ran')
  await expect(run({ limit: 2 })).rejects.toMatchObject({ code: 'ERK_NO_SLOT' })
  expect(await run({ limit: 3 })).toBe('ran')

  const waiting = run({ limit: 2, wait: '1m' })
  await until(async () => (await kit.redis.zcard(key)) === 5)
  const [place] = await kit.redis.zrangebyscore(key, '562949953421315', '562949953421315')
  expect(await kit.redis.zrange(key, 0, -1)).toEqual(['hHolder', `w${place.slice(1)}`, 'wWaiter', 'qWaiter', place])
  await kit.redis.zrem(key, 'hHolder')
  expect(await waiting).toBe('ran')
})

test('a block is a key that has not expired', async () => {
  await kit.redis.set('erk:rb1:{a}{60000/api}', '1', 'PX', 3_600_000)
  expect((await kit.limiter({ name: 'api', limit: 1, blockFor: '1h' }).consume('a')).allowed).toBe(false)
})

describe.each(FIXTURES.filter(([, fixture]) => Buffer.isBuffer(fixture)))('%s', (algorithm, fixture) => {
  test.each([-1, 0.5, 1e300, Infinity, Number.NaN])('reports %d in any one field, and starts again', async (damage) => {
    for (let offset = 0; offset < fixture.length; offset += 8) {
      const damaged = Buffer.from(fixture)
      damaged.writeDoubleLE(damage, offset)
      await kit.redis.set('key', damaged)
      const quota = quotaAt(kit.redis, 'key', { algorithm, limit: 10, window: 60_000 })
      expect(await quota.consume(TIME + 70_000)).toMatchObject({ used: 1, corrupt: 1 })
    }
  })
})

test.each([`${TIME}.5`, '-1', '1e300', 'inf', 'nan'])(
  'a log reports %s as a time, and starts again',
  async (damage) => {
    await kit.redis.rpush('key', damage)
    const quota = quotaAt(kit.redis, 'key', { algorithm: 'sliding-log', limit: 10, window: 60_000 })
    expect(await quota.consume(TIME + 1)).toMatchObject({ used: 1, corrupt: 1 })
  },
)

describe.each(ALGORITHMS)('%s', (algorithm) => {
  test.each([
    ['text', (key) => kit.redis.set(key, '12 nonsense')],
    ...[16, 24, 32].map((length) => [`${length} digits`, (key) => kit.redis.set(key, '1'.repeat(length))]),
    ['long text', (key) => kit.redis.set(key, 'x'.repeat(100))],
    ['a hash', (key) => kit.redis.hset(key, 'a', 1)],
    ['a list of text', (key) => kit.redis.rpush(key, 'nonsense')],
  ])('reports and replaces %s', async (_, corrupt) => {
    const limiter = kit.limiter({ algorithm, limit: 5, window: '1h' })
    await limiter.consume('a')
    const key = await kit.redis.randomkey()
    await kit.redis.del(key)
    await corrupt(key)
    await limiter.consume('a')
    expect([(await limiter.consume('a')).remaining, kit.codes()]).toEqual([3, ['ERK_CORRUPT_LIMIT']])
  })
})
