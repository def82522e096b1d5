// Settings as env files save them, through the public API of every part.
const { inspect } = require('node:util')
const kit = require('express-redis-kit')
const { Browser, serveLimiter, signIn, startApp, statuses, useRedis } = require('./support')

const world = useRedis()

const NEEDED = {
  session: { secret: 'a secret' },
  rateLimit: {},
  createLimiter: { limit: 1 },
  concurrencyLimit: { limit: 1 },
  createSemaphore: { limit: 1 },
  createCache: {},
  responseCache: {},
  leaderboard: { name: 'a' },
  uniqueCounter: { name: 'a' },
  writeBehind: { name: 'a', flush() {} },
  connectRedisSessions: { phase: 'move' },
}

function refusalOf(part, options) {
  try {
    kit[part]({ redis: world.redis, ...NEEDED[part], ...options })
  } catch (error) {
    expect(error.code).toBe('ERK_BAD_OPTION')
    return inspect(error)
  }
}

describe.each([
  ['in quotes', (value) => `"${value}"`],
  ['in single quotes, from a CRLF file', (value) => `'${value}'\r`],
  ['after a byte order mark', (value) => `\uFEFF${value}\r\n`],
])('settings %s', (_, save) => {
  const saved = (options) => Object.fromEntries(Object.entries(options).map(([name, value]) => [name, save(value)]))

  test('limit a rate', async () => {
    const options = { limit: 2, window: '1h', algorithm: 'fixed-window', statusCode: 403, standardHeaders: 'draft-7' }
    const more = { ipv6Subnet: false, dryRun: false, timeout: '5s' }
    const app = await serveLimiter(kit.rateLimit({ ...world.common(world.redis), ...saved({ ...options, ...more }) }))
    expect((await app.get('/')).headers.ratelimit).toBe('limit=2, remaining=1, reset=3600')
    expect(await statuses(2, () => app.get('/'))).toEqual([200, 403])
    expect(refusalOf('createLimiter', saved({ limit: Infinity }))).toBeUndefined()
  })

  test("shape a session's cookie", async () => {
    const cookie = saved({ path: '/', domain: '', sameSite: 'strict', secure: 'auto', httpOnly: false, maxAge: '' })
    const app = await startApp(world.redis, { cookie, ...saved({ saveUninitialized: true, idleTimeout: '5m' }) })
    const { setCookie } = await new Browser(app).visit(() => {})
    expect(`${setCookie}`).toMatch(/^connect\.sid=[^;]+; Path=\/; SameSite=Strict$/)
  })

  test('time a cache', async () => {
    const cache = kit.createCache({ ...world.common(world.redis), ...saved({ local: false, maxSize: 1000 }) })
    await cache.getOrLoad('a', () => 'stored', { ttl: save('1h') })
    await cache.getOrLoad('b', () => 'stored', { ttl: () => save('1h') })
    expect([await cache.get('a'), await cache.get('b')]).toEqual(['stored', 'stored'])
    const options = saved({ scope: 'public', targetedHeaders: 'CDN-Cache-Control, Other' })
    expect(refusalOf('responseCache', options)).toBeUndefined()
  })
})

describe('a duration that is ambiguous', () => {
  const PERIODS = [
    ['rateLimit', 'window'],
    ['rateLimit', 'blockFor'],
    ['createLimiter', 'window'],
    ['createLimiter', 'blockFor'],
    ['session', 'idleTimeout'],
    ['session', 'absoluteTimeout'],
  ]

  test.each(PERIODS)('%s() needs a unit for a short %s', (part, name) => {
    for (const value of [60, '60', '"60"\r'])
      expect(refusalOf(part, { [name]: value })).toMatch(new RegExp(`option ${name} must .*'60s' or '60ms'`))
    for (const value of ['60ms', 1000, '1000']) expect(refusalOf(part, { [name]: value })).toBeUndefined()
  })

  test("so does a cookie's maxAge, and an entry of limits", () => {
    expect(refusalOf('session', { cookie: { maxAge: 600 } })).toMatch(/maxAge must .*'600s'/)
    expect(refusalOf('rateLimit', { limits: [{ limit: 1, window: 60 }] })).toMatch(/window must .*'60s'/)
  })

  test.each([...PERIODS, ['rateLimit', 'windowMs'], ['responseCache', 'ttl'], ['leaderboard', 'ttl']])(
    "%s() refuses a %s of '1M'",
    (part, name) => expect(refusalOf(part, { [name]: '1M' })).toMatch(new RegExp(`option ${name} must .*months`)),
  )

  test("a function's result is held to the same, and windowMs names its unit", async () => {
    const answer = async (options) =>
      (await serveLimiter(kit.rateLimit({ ...world.common(world.redis), name: 'a', ...options }))).get('/')
    expect((await answer({ window: () => 60 })).body.message).toMatch("'60s'")
    expect((await answer({ window: () => '1M' })).body.message).toMatch('months')
    for (const windowMs of [500, () => 500]) expect((await answer({ windowMs })).status).toBe(200)
  })
})

describe('a secret', () => {
  const SAVED = [
    ['hunter2\r', 'carriage return'],
    ['hunter2\n', 'line break'],
    ['\uFEFFhunter2', 'byte order mark'],
    ['"hunter2"', 'quotes'],
    ['hunter2 ', 'white space'],
  ]

  test.each(SAVED)('saved as %j is refused by its cause, and never shown', (saved, cause) => {
    for (const secret of [saved, ['new', saved]]) {
      expect(refusalOf('session', { secret })).toMatch(new RegExp(`option secret must .*${cause}.*Buffer.from`))
      expect(refusalOf('session', { secret })).not.toMatch('hunter2')
    }
  })

  test("from cookie-parser is taken as it is, and as a Buffer it verifies that secret's cookies", async () => {
    const secret = '"hunter2"\r'
    const before = [require('cookie-parser')(secret)]
    const sessions = kit.session(world.common(world.redis))
    const old = await startApp(world.redis, { secret: 'unused' }, { before: [...before, sessions] })
    const next = await startApp(world.redis, { secret: ['hunter2', Buffer.from(secret)], prefix: world.prefix })
    expect(await (await signIn(old, 1)).read({ app: next })).toEqual({ userId: 1 })
  })
})

describe('a name that data is stored under', () => {
  test.each([
    ...Object.keys(NEEDED).map((part) => [part, 'prefix']),
    ...Object.keys(NEEDED).flatMap((part) => (/cache|connect/i.test(part) ? [] : [[part, 'name']])),
  ])('%s() refuses a %s in quotes', (part, name) => {
    expect(refusalOf(part, { [name]: '"app"\r' })).toMatch(new RegExp(`option ${name} must be without quotes`))
  })

  test.each([
    ['app:\r', 'app:'],
    ['', ''],
    [`'"app:"'`, '"app:"'],
  ])('the prefix %j is %j', async (prefix, stored) => {
    await kit.leaderboard({ ...world.common(world.redis), prefix, name: 'scores\r' }).add('ann', 1)
    expect(await world.redis.del(`${stored}lb1:{scores}`)).toBe(1)
  })
})
