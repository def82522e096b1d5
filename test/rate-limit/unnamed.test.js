const { concurrencyLimit, createLimiter, createSemaphore, rateLimit } = require('express-redis-kit')
const { gate, repeat, serveLimiter, statuses, times, until, useLimiters } = require('../support')

const kit = useLimiters()
const unnamed = (options) => kit.options({ prefix: kit.prefix, name: undefined, limit: 4, ...options })
const keyGenerator = (req) => req.query.key ?? 'ann'

describe.each([
  ['rateLimit()', () => rateLimit(unnamed({ window: '1h', keyGenerator }))],
  [
    'createLimiter()',
    () => {
      const limiter = createLimiter(unnamed({ window: '1h' }))
      return async (req, res, next) =>
        (await limiter.consume(keyGenerator(req))).allowed ? next() : res.sendStatus(429)
    },
  ],
])('an unnamed %s', (_, create) => {
  test.each([
    ['in a handler', (req, res, next) => create()(req, res, next)],
    ['after an await', (req, res, next) => kit.redis.ping().then(() => create()(req, res, next))],
  ])('that is created %s for every request simply limits', async (_, handler) => {
    const app = await serveLimiter(handler)
    expect(await statuses(6, () => app.get('/'))).toEqual([200, 200, 200, 200, 429, 429])
    expect([(await app.get('/?key=bob')).status, kit.errors]).toEqual([200, []])
  })

  test("counts apart from its twin, at start-up and at the next after the test helper's reset", async () => {
    for (const _ of [1, 2]) {
      const app = await serveLimiter([create(), create()])
      expect(await statuses(5, () => app.get('/'))).toEqual([200, 200, 200, 200, 429])
      await kit.server.reset()
    }
  })
})

test.each([
  [
    'concurrencyLimit()',
    (work) => [
      (req, res, next) => concurrencyLimit(unnamed())(req, res, next),
      (_req, _res, next) => work().then(next),
    ],
  ],
  ['createSemaphore()', (work) => (_req, _res, next) => createSemaphore(unnamed()).run('ann', work).then(next, next)],
])('an unnamed %s for every request simply limits', async (_, toHandlers) => {
  let running = 0
  const finished = gate()
  const app = await serveLimiter(toHandlers(() => (running++ < 4 ? finished.pass() : Promise.resolve())))
  const get = async () => (await app.get('/')).status
  const holders = [get(), get(), get(), get()]
  await until(() => running === 4)
  const fifth = await get()
  finished.open()
  expect([fifth, ...(await Promise.all(holders)), await get()]).toEqual([429, 200, 200, 200, 200, 200])
})

test('the first requests share a count, though they come at once and wait for their keys', async () => {
  const lookup = gate()
  let arrived = 0
  const keyGenerator = () => (++arrived === 9 ? lookup.open() : lookup.pass())?.then(() => 'ann') ?? 'ann'
  const app = await serveLimiter((req, res, next) => rateLimit(unnamed({ keyGenerator }))(req, res, next))
  expect((await times(9, () => app.get('/'))).filter(({ ok }) => ok)).toHaveLength(4)
})

describe('a day or more needs a name', () => {
  const refusal = expect.objectContaining({ code: 'ERK_UNNAMED_QUOTA' })

  test.each([
    { window: '1d' },
    { window: 'calendar-day' },
    { blockFor: '24h' },
    { limit: undefined, limits: [{ limit: 1 }, { name: 'month', limit: 9, window: 'calendar-month' }] },
  ])('%j is refused at start-up', (options) => {
    for (const create of [rateLimit, createLimiter]) expect(() => create(unnamed(options))).toThrow(refusal)
  })

  test('and so is a block by hand, and a window from a function', async () => {
    await expect(createLimiter(unnamed()).block('a', '1d')).rejects.toEqual(refusal)
    const app = await serveLimiter(rateLimit(unnamed({ window: (req) => req.query.window })))
    await app.get('/?window=23h').expect(200)
    expect((await app.get('/?window=1d')).body).toEqual(refusal)
  })

  test('unless no count depends on it', async () => {
    const harmless = [
      { window: '23h', blockFor: '23h' },
      { window: '1d', dryRun: true },
      { limit: () => 4, window: () => '1d' },
    ]
    const app = await serveLimiter(harmless.map((options) => rateLimit(unnamed(options))))
    expect(await statuses(1, () => app.get('/'))).toEqual([200])
  })

  test('twins are told their names one after the other', async () => {
    const names = await repeat(2, () => {
      try {
        return createLimiter(unnamed({ window: '1d' }))
      } catch ({ message }) {
        const [, name] = /name: '(.+)'/.exec(message)
        createLimiter(unnamed({ window: '1d', name }))
        return name
      }
    })
    expect(names).toEqual(['rc1/86400000/4/1', 'rc1/86400000/4/2'])
  })
})
