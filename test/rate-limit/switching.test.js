const { randomUUID } = require('node:crypto')
const theirs = require('express-rate-limit')
const ours = require('express-redis-kit/rate-limit')
const { repeat, serveLimiter, statuses, until, useLimiters } = require('../support')

const kit = useLimiters()
const NAMES = { 86400000: '1-in-1day', 172800000: '1-in-2days' }
const CLIENT = '127.0.0.1'

const both = (options) => [
  theirs.rateLimit({ validate: false, ...options }),
  // A day or more needs a name, which is also the limit's name in the headers.
  ours.rateLimit(
    kit.options({ name: NAMES[options.windowMs], prefix: `${randomUUID()}:`, algorithm: 'fixed-window', ...options }),
  ),
]

/** What a client sees. The fields of draft 8 lose their optional spaces and the key's hash, which the kit omits. */
function seen({ status, text, headers }) {
  const relevant = Object.entries(headers).filter(([name]) => /ratelimit|retry-after|content-type/.test(name))
  const plain = relevant.map(([name, value]) => [name, value.replace(/; pk=:.*?:/g, '').replaceAll('; ', ';')])
  return { status, text: text.replace(/"resetTime":".*?Z"|,"name":".*?"/g, ''), ...Object.fromEntries(plain) }
}

/** Times in seconds may differ by the few that pass during a test. */
function expectAlike(actual, expected) {
  const TIMES = /(?<=reset"?[:=]"?|;t=|retry-after":")\d+/g
  const [mine, other] = [actual, expected].map((answers) =>
    JSON.stringify(answers, Object.keys(Object.assign({}, ...answers)).sort()),
  )
  expect(JSON.parse(mine.replace(TIMES, '0'))).toEqual(JSON.parse(other.replace(TIMES, '0')))
  const times = other.match(TIMES) ?? []
  for (const [index, time] of times.entries()) expect(Math.abs(mine.match(TIMES)[index] - time)).toBeLessThan(5)
}

test.each([
  ['the defaults', {}],
  ['max and headers', { max: 2, headers: false }],
  ['draft 6', { limit: 2, windowMs: 90_500, standardHeaders: true }],
  ['draft 7', { limit: 2, standardHeaders: 'draft-7', legacyHeaders: false }],
  ...[30_000, 60_000, 900_000, 3_600_000, 5_400_000, 86_400_000, 172_800_000].map((windowMs) => [
    `draft 8 over ${windowMs} ms`,
    { limit: 1, windowMs, standardHeaders: 'draft-8' },
  ]),
  ['identifier', { standardHeaders: 'draft-8', identifier: 'api' }],
  ['identifier()', { standardHeaders: 'draft-8', identifier: async (req) => `plan-${req.rateLimit.limit}` }],
  ['limit()', { limit: async (req) => req.path.length + 1 }],
  ['message and statusCode', { limit: 1, message: { error: 'slow down' }, statusCode: 503 }],
  ['message()', { limit: 1, message: async (req) => `${req.rateLimit.limit} only` }],
  ['retryAfter', { limit: 1, retryAfter: 600 }],
  ['retryAfter()', { limit: 1, retryAfter: async (req) => req.rateLimit.limit * 900 }],
  ['skip', { limit: 1, skip: async (req) => req.query.n % 2 === 0 }],
  ['keyGenerator', { limit: 2, keyGenerator: async (req) => `user-${req.query.n % 2}` }],
  ['requestPropertyName', { limit: 1, requestPropertyName: 'quota', message: (req) => req.quota.key }],
  ['a handler that fails', { limit: 1, handler: () => Promise.reject(new Error('broken')) }],
  ['a handler that lets the request on', { limit: 6, handler: (_req, _res, next) => next() }],
  [
    "a handler's options",
    {
      handler: (_req, res, _next, { statusCode, message, windowMs, limit }) =>
        res.status(statusCode).json({ message, windowMs, limit }),
    },
  ],
])('answers as express-rate-limit does, with %s', async (_, options) => {
  const apps = await Promise.all(both(options).map((limiter) => serveLimiter(limiter)))
  const answers = await repeat(7, (n) => Promise.all(apps.map(async (app) => seen(await app.get(`/?n=${n}`)))))
  expectAlike(
    answers.map(([, mine]) => mine),
    answers.map(([other]) => other),
  )
})

test('stacked limiters each add to the fields of draft 8', async () => {
  const pairs = [2, 9].map((limit) => both({ limit, standardHeaders: 'draft-8' }))
  const [other, mine] = await repeat(2, async (side) =>
    seen(await (await serveLimiter(pairs.map((pair) => pair[side]))).get('/')),
  )
  // express-rate-limit's legacy headers show the last limiter, and the kit's the tightest.
  expectAlike([mine], [{ ...other, 'x-ratelimit-limit': '2', 'x-ratelimit-remaining': '1' }])
})

test.each([
  [{ skipSuccessfulRequests: true }, 2],
  [{ skipFailedRequests: true }, 3],
  [{ skipFailedRequests: true, requestWasSuccessful: async (_req, res) => res.statusCode < 500 }, 4],
])('counts the same requests with %j', async (options, hits) => {
  for (const limiter of both({ limit: 9, ...options })) {
    const app = await serveLimiter(limiter)
    await repeat(5, (index) => app.get(`/?status=${[200, 404, 500, 302, 200][index]}`))
    expect(await until(async () => (await limiter.getKey(CLIENT)).totalHits === hits)).toBe(true)
  }
})

test('getKey and resetKey work alike', async () => {
  for (const limiter of both({ limit: 2 })) {
    const app = await serveLimiter(limiter)
    expect(await limiter.getKey(CLIENT)).toBeUndefined()
    await repeat(2, () => app.get('/'))
    const { totalHits, resetTime } = await limiter.getKey(CLIENT)
    expect([totalHits, Math.round((resetTime - Date.now()) / 20_000)]).toEqual([2, 3])
    await app.get('/')
    await limiter.resetKey(CLIENT)
    expect(await statuses(3, () => app.get('/'))).toEqual([200, 200, 429])
  }
})

test('a limit of 0 denies all under both', async () => {
  for (const limiter of both({ limit: 0 })) expect((await (await serveLimiter(limiter)).get('/')).status).toBe(429)
})

test('ipKeyGenerator gives the same keys', () => {
  const addresses = ['192.0.2.1', '::1', '::', '::ffff:192.0.2.1', '::ffff:0:192.0.2.1', '::192.0.2.1', 'nonsense']
  for (const ip of [...addresses, '2001:db8:a:bcde:1:2:3:4', '2001:0:0:1ff::1', '2001:db8:0:ffff::1'])
    for (const subnet of [undefined, 32, 57, 64, false])
      expect([ip, ours.ipKeyGenerator(ip, subnet)]).toEqual([ip, theirs.ipKeyGenerator(ip, subnet)])
})
