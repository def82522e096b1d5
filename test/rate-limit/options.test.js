const { rateLimit } = require('express-redis-kit')
const { statuses, useLimiters } = require('../support')

const kit = useLimiters()
const BAD_NUMBERS = [-1, 1.5, Number.NaN, -Infinity, 2 ** 53, 'ten', '', {}]
const refusal = (name) => expect.objectContaining({ code: 'ERK_BAD_OPTION', message: expect.stringContaining(name) })

test.each(BAD_NUMBERS)('%p is refused by name as a limit or a cost', async (value) => {
  for (const name of ['limit', 'max', 'cost', 'burst'])
    expect(() => kit.middleware({ algorithm: 'token-bucket', [name]: value })).toThrow(refusal(`option ${name} `))
  expect(() => kit.limiter({ limits: [{ limit: 1 }, { limit: value }] })).toThrow(refusal('limits[1] option limit'))
  await expect(kit.limiter({ limit: 5 }).consume('a', value)).rejects.toEqual(refusal('cost'))
  for (const name of ['limit', 'cost'])
    expect((await (await kit.serve({ [name]: () => value })).get('/')).body).toEqual(refusal(`option ${name} `))
  expect(await kit.redis.dbsize()).toBe(0)
})

test.each([0, -1, Number.NaN, Infinity, 2 ** 53, 'soon'])('%p is refused by name as a window', (value) => {
  for (const name of ['window', 'windowMs'])
    expect(() => kit.middleware({ [name]: value })).toThrow(refusal(`option ${name} `))
})

test.each([
  [{ limit: 1e15 }, 'limit must be a whole number from 0 to 999999999999999'],
  [{ algorithm: 'token-bucket', burst: Infinity }, 'burst'],
  [{ limit: Infinity, cost: Infinity }, 'cost'],
  [{ window: 'calendar-year' }, 'window'],
  ...[0, 32, 1.5, 'last'].map((resetDay) => [{ window: 'calendar-month', resetDay }, 'resetDay']),
  [{ window: 'calendar-week', resetDay: 2 }, 'resetDay'],
  [{ resetDay: 2, limits: [{ limit: 1, window: '30d' }] }, 'resetDay'],
  [{ window: 'calendar-day', timeZone: 'Mars/Olympus' }, 'timeZone'],
  [{ window: '1d', timeZone: 'Europe/Paris' }, 'timeZone'],
  [{ window: 'calendar-day', algorithm: 'token-bucket' }, 'algorithm'],
  [{ algorithm: 'leaky' }, 'algorithm'],
  [{ burst: 5 }, 'burst'],
  [{ limit: 1, max: 2 }, 'max'],
  [{ window: '1m', windowMs: 5 }, 'windowMs'],
  [{ onOutage: 'allow', passOnStoreError: true }, 'passOnStoreError'],
  [{ onOutage: 'maybe' }, 'onOutage'],
  [{ standardHeaders: 'draft-9' }, 'standardHeaders'],
  [{ ipv6Subnet: 129 }, 'ipv6Subnet'],
  [{ limits: [] }, 'limits'],
  [{ limits: [{}] }, 'limits[0] option limit'],
  [{ limit: 1, limits: [{ limit: 1 }] }, 'option limit '],
  [{ identifier: 'a', limits: [{ limit: 1 }] }, 'identifier'],
  [{ limits: [{ limit: 1 }, { limit: 1 }] }, 'limits[1] option name'],
  [{ limits: [1, 2].map((limit) => ({ name: 'a', limit })) }, 'limits[1] option name'],
])('%j is refused', (options, words) => {
  expect(() => kit.middleware(options)).toThrow(refusal(words))
})

test('a missing or unknown option is named', () => {
  expect(() => rateLimit()).toThrow(refusal('option redis'))
  expect(() => kit.limiter({})).toThrow(refusal('option limit'))
  expect(() => kit.middleware({ limt: 1 })).toThrow('Did you mean limit?')
  expect(() => kit.middleware({ limits: [{ limit: 1, windw: 1 }] })).toThrow(/limits\[0] has no option windw/)
  expect(() => kit.middleware({ validate: { trustProxi: false } })).toThrow('Did you mean trustProxy?')
  expect(() => rateLimit({ store: {} })).toThrow(/no option store. Give it redis/)
})

test('a fixed cost that can never pass is refused', () => {
  const tooHigh = expect.objectContaining({ code: 'ERK_COST_TOO_HIGH' })
  expect(() => kit.middleware({ limit: 5, cost: 6 })).toThrow(tooHigh)
  expect(() => kit.middleware({ algorithm: 'token-bucket', limit: () => 9, burst: 5, cost: 6 })).toThrow(tooHigh)
})

test.each([undefined, null, '', {}, ['a']])('createLimiter() refuses the key %p', async (key) => {
  await expect(kit.limiter({ limit: 1 }).consume(key)).rejects.toEqual(refusal('key'))
})

test('settings work as an environment gives them', async () => {
  const app = await kit.serve({
    algorithm: ' Fixed_Window ',
    limit: ' 4',
    cost: '2',
    windowMs: '3600000',
    standardHeaders: 'Draft 7',
    legacyHeaders: 'false',
    dryRun: 'false',
    ipv6Subnet: 'False',
    statusCode: '403',
    onOutage: 'DENY',
  })
  const { headers } = await app.get('/')
  expect([headers.ratelimit, headers['x-ratelimit-limit']]).toEqual(['limit=4, remaining=2, reset=3600', undefined])
  expect(await statuses(2, () => app.get('/'))).toEqual([200, 403])
})
