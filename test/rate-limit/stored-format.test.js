const { createLimiter, createSemaphore } = require('express-redis-kit')
const { quotaAt } = require('./clock')
const { ALGORITHMS, until, useLimiters } = require('../support')

const kit = useLimiters()
const TIME = 1_800_000_000_000
const bytes = (hex) => Buffer.from(hex.replaceAll(' ', ''), 'hex')

/** A section: its label, its expiry, the size of its state or ffff for the last, and the state. */
const section = (label, hex) => Buffer.concat([Buffer.from(`\n${label}\n`), bytes(hex)])

/** Under 10 a minute: 4 were spent at TIME, 2 at TIME + 40 s and 3 at TIME + 61 s. Then what is in use at TIME + 70 s. */
const FIXTURES = [
  ['fixed-window', section('\tfixed 60000\t\t', '00808ae285317a42 ffff 0080e4d385317a42 0000000000000840'), 3],
  [
    'sliding-log',
    section(
      '\tlog 60000\t\t',
      '0000bde485317a42 ffff 000000c585317a42 0004 c0b80202 0000000000001440 0080e4d385317a42 0000000000000840 0200',
    ),
    5,
  ],
  [
    'sliding-counter',
    section('\tcounter 60000\t\t', '0000f2f085317a42 ffff 0000a6d385317a42 0000000000000840 0000000000001840'),
    7,
  ],
  [
    'token-bucket',
    section(
      '\tbucket 60000\t\t',
      '00809cdf85317a42 ffff 0080e4d385317a42 0000000000000000 0000000000002440 0080e4d385317a42 0000000000000840',
    ),
    2,
  ],
]

test.each(FIXTURES)('%s opens and writes its fixture', async (algorithm, fixture, used) => {
  const [opened, written] = ['old', 'new'].map((key) =>
    quotaAt(kit.redis, key, { algorithm, limit: 10, window: 60_000 }),
  )
  await written.consume(TIME, 4)
  await written.consume(TIME + 40_000, 2)
  await written.consume(TIME + 61_000, 3)
  expect((await kit.redis.getBuffer('new')).toString('hex')).toBe(fixture.toString('hex'))

  await kit.redis.set('old', fixture)
  expect(await opened.peek(TIME + 70_000)).toMatchObject({ used, corrupt: 0 })
})

test('keys and labels keep their names', async () => {
  const limits = [
    { name: 'e\tmail', limit: 1 },
    { limit: 2 },
    { limit: 3, window: 'calendar-week', timeZone: 'Europe/Paris' },
  ]
  const limiter = kit.limiter({ name: 'api', limits })
  await limiter.consume('a')
  await limiter.block({ 'e\tmail': 'é' }, '1h')
  await createLimiter({ redis: kit.redis, timeout: '10s', limit: 3 }).consume('a')
  await (await kit.serve({ name: 'api', keyGenerator: () => 'a', dryRun: true, limit: () => 7 })).get('/')
  const members = await createSemaphore(kit.options({ name: 'jobs', limit: 1 })).run('a', () =>
    kit.redis.zrange('erk:rs1:{a}{jobs}', 0, -1),
  )
  expect(members).toEqual([expect.stringMatching(/^h[\w-]{16}$/)])

  const labelsOf = async (key) => (await kit.redis.get(key)).match(/(?<=\n)[ -~]*\t[ -~]+\t[ -~]*\t.*(?=\n)/g)
  const stored = await Promise.all((await kit.clientKeys()).map(async (key) => [key, await labelsOf(key)]))
  expect(Object.fromEntries(stored)).toEqual({
    'erk:rq1:{a}{api}': [
      '/e\\tmail\tlog 60000\t\t',
      '=rc1/60000/2\tlog 60000\t\t',
      '=rf1/calendar-week@europe/paris/3\tfixed calendar-week@europe/paris\t\t',
    ],
    'erk:rq1:{#Y-PIB_k_ZpomJfN-5nNybDbvPpm2t9sCyRC-JQh-D5w}{api}': ['/e\\tmail\tblock\t\té'],
    'erk:rq1:{a}{rc1/60000/3/1}': ['\tlog 60000\t\t'],
    'erk:rq1:{a}{api (dry run)}': ['\tlog 60000\t7 7 1\t'],
  })
  expect(await kit.redis.hget('erk:rd1:{limiters}', 'api (dry run)')).toMatch(
    /^\d+ \d+ {"hashTag":"first","limits":\[{"name":"api","limit":"per request","subnet":"any","isListed":false}]}$/,
  )
})

test('a block and the terms of a plan open', async () => {
  const farFuture = '00008024f25ea042'
  const sections = [
    section('\tblock\t\t', `${farFuture} 0000`),
    section('\tbucket 3600000\t7 9 1\t', `${farFuture} ffff`),
  ]
  await kit.redis.set('erk:rq1:{a}{api}', Buffer.concat(sections))
  const functions = { limit: () => 1, window: () => '1s', burst: () => 1 }
  const [status] = await kit.middleware({ name: 'api', algorithm: 'token-bucket', ...functions }).inspect('a')
  expect([status.limit, status.blockedMs > 1e12, kit.errors]).toEqual([9, true, []])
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

describe.each(FIXTURES)('%s', (algorithm, fixture) => {
  const consumeFrom = async (damaged) => {
    await kit.redis.set('key', damaged)
    return quotaAt(kit.redis, 'key', { algorithm, limit: 10, window: 60_000 }).consume(TIME + 70_000)
  }

  test.each([-1, 0.5, 1e300, Infinity, Number.NaN])('reports %d in any one field, and starts again', async (damage) => {
    const [first, end] =
      algorithm === 'sliding-log'
        ? [fixture.length - 26, fixture.length - 2]
        : [fixture.indexOf('\n', 1) + 11, fixture.length]
    for (let offset = first; offset < end; offset += 8) {
      const damaged = Buffer.from(fixture)
      damaged.writeDoubleLE(damage, offset)
      expect(await consumeFrom(damaged)).toMatchObject({ used: 1, corrupt: 1 })
    }
  })

  test('answers, wherever its value is cut or a byte of it is changed', async () => {
    for (let at = 1; at < fixture.length; at++)
      for (const damaged of [fixture.subarray(0, at), Buffer.from(fixture).fill(0xff, at, at + 1)])
        expect((await consumeFrom(damaged)).used).toBeGreaterThanOrEqual(1)
  })
})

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
    const key = (await kit.clientKeys())[0]
    await kit.redis.del(key)
    await corrupt(key)
    await limiter.consume('a')
    expect([(await limiter.consume('a')).remaining, kit.codes()]).toEqual([3, ['ERK_CORRUPT_LIMIT']])
  })
})
