const express = require('express')
const { concurrencyLimit, ipKeyGenerator, rateLimit } = require('express-redis-kit')
const { repeat, serveLimiter, statuses, useLimiters } = require('../support')

const kit = useLimiters()
const from = (app, address) => app.post('/').set('X-Forwarded-For', address)
const keyOf = async (address, options) => (await from(await kit.serve(options), address)).body.key

test.each([
  ['192.0.2.1', '192.0.2.1'],
  ['192.0.2.1:5123', '192.0.2.1'],
  ['::ffff:192.0.2.1', '192.0.2.1'],
  ['::FFFF:c000:201', '192.0.2.1'],
  ['[::ffff:192.0.2.1]:80', '192.0.2.1'],
  ['64:ff9b::192.0.2.1', '192.0.2.1'],
  ['64:ff9b:1::c000:201', '192.0.2.1'],
  ['64:ff9b:1:c000:2:100::', '192.0.2.1'],
  ['64:ff9b:1:0:c0:2:100:0', '192.0.2.1'],
  ['2002:c000:201:7::1', '192.0.2.1'],
  ['2001:0:4136:e378:8000:63bf:3fff:fdfe', '192.0.2.1'],
  ['::c000:201', '192.0.2.1'],
  ['::1', '::/56'],
  ['2001:DB8:0:1ff::7', '2001:db8:0:100::/56'],
  ['[2001:db8:0:100::8]:443', '2001:db8:0:100::/56'],
  ['[2001:db8:0:200::8]', '2001:db8:0:200::/56'],
  ['fe80::1%eth-0.1', 'fe80::/56'],
])('%s counts as %s', async (address, key) => {
  expect([await keyOf(address), ipKeyGenerator(address)]).toEqual([key, key])
  expect(kit.errors).toEqual([])
})

test.each([
  [64, '2001:db8:0:1ff::/64'],
  [async () => 48, '2001:db8::/48'],
  [false, '2001:db8:0:1ff::7'],
])('ipv6Subnet %s gives %s', async (ipv6Subnet, key) => {
  expect(await keyOf('2001:0db8:0:1ff:0::7', { ipv6Subnet })).toBe(key)
})

describe.each([
  ['the default key', {}],
  ['a function for ipv6Subnet', { ipv6Subnet: () => 48 }],
  ['ipKeyGenerator', { keyGenerator: (req) => ipKeyGenerator(req.ip, 64) }],
  ['a keyGenerator without a result', { keyGenerator: () => undefined }],
])('with %s', (_, options) => {
  test.each([
    ['::ffff:203.0.113.9', '::ffff:203.0.113.9'],
    ['203.0.113.9', '[::FFFF:cb00:7109]:80'],
    ['2001:db8:0:1ff::7', '2001:0DB8:0:1ff::8'],
  ])('a request from %s is found and reset by %s', async (address, spelling) => {
    const limiter = kit.middleware({ limit: 1, window: '1h', ...options })
    const app = await serveLimiter(limiter)
    expect(await statuses(2, () => from(app, address))).toEqual([200, 429])
    expect(await limiter.getKey(spelling)).toMatchObject({ totalHits: 1 })
    expect(await limiter.inspect(spelling)).toMatchObject([{ used: 1 }])
    await limiter.resetKey(spelling)
    const { status, body } = await from(app, address)
    await limiter.resetKey(body.key.toUpperCase())
    expect([status, (await from(app, address)).status]).toEqual([200, 200])
  })
})

test('text in place of an address gets no allowance of its own', async () => {
  const app = await kit.serve({ limit: 1 })
  expect(await statuses(3, (index) => from(app, `nonsense-${index}`))).toEqual([200, 429, 429])
  expect(kit.codes()).toEqual(['ERK_NO_CLIENT_ADDRESS'])
})

test("a missing or odd key counts for the client's address, and is reported once", async () => {
  const odd = [undefined, null, '', true, Number.NaN, ['a'], { a: 1 }]
  const app = await kit.serve({ limit: 1, keyGenerator: (req) => odd[req.body.index] })
  const send = (address, index) => from(app, address).send({ index })
  expect(await statuses(7, (index) => send(`192.0.2.${index}`, index))).toEqual(Array(7).fill(200))
  expect(await statuses(7, (index) => send('192.0.2.0', index))).toEqual(Array(7).fill(429))
  expect(kit.codes()).toEqual(['ERK_MISSING_KEY'])
})

test('a number and its text are one key', async () => {
  const app = await kit.serve({ limit: 1, keyGenerator: (req) => req.body.id })
  expect(await statuses(3, (index) => app.post('/').send({ id: [0, '0', 1][index] }))).toEqual([200, 429, 200])
  expect(kit.errors).toEqual([])
})

test('a key may be any id that a session accepts', async () => {
  class ObjectId {
    toString = () => '6f2a'
  }
  const ids = [new ObjectId(), Buffer.from('6f2a', 'hex'), '6f2a', 7n, 7]
  const middleware = kit.middleware({ limit: 9, keyGenerator: (req) => ids[req.query.index] })
  const app = await serveLimiter(middleware)
  expect(await repeat(5, async (index) => (await app.get(`/?index=${index}`)).body.used)).toEqual([1, 2, 3, 1, 2])
  await middleware.resetKey(ids[0])
  expect([await middleware.getKey('6f2a'), kit.errors]).toEqual([undefined, []])

  const limiter = kit.limiter({ limits: ['user', 'team'].map((name) => ({ name, limit: 9 })) })
  await limiter.consume(ids[0])
  await limiter.consume({ user: ids[1], team: 7n })
  await limiter.block({ team: ids[0] }, '1h')
  expect(await limiter.inspect(ids[1])).toMatchObject([{ used: 2 }, { used: 1, remaining: 0 }])
})

describe.each([true, 'unset'])('with trust proxy %s', (trustProxy) => {
  const keyFrom = async (chain, options) => (await from(await kit.serve(options, { trustProxy }), chain)).body.key

  test.each([
    ['203.0.113.9', '203.0.113.9'],
    ['198.51.100.1, 203.0.113.9', '203.0.113.9'],
    ['nonsense, 10.0.0.1, 203.0.113.9, 10.0.0.2, 172.16.0.3, 192.168.0.4, 169.254.0.5', '203.0.113.9'],
    ['198.51.100.1, 203.0.113.9:4711, 10.0.0.2:80, [fd00::1]:80, ::ffff:10.0.0.3, 100.64.0.1', '203.0.113.9'],
    ['198.51.100.1, 2001:db8::7, fe80::1', '2001:db8::/56'],
    ['10.0.0.7, 10.0.0.2', '10.0.0.7'],
    ['198.51.100.1, nonsense', '127.0.0.1'],
  ])('%s counts as %s', async (chain, key) => {
    expect(await keyFrom(chain)).toBe(key)
  })

  test.each([(req) => req.ip, (req) => ipKeyGenerator(req.ip), (req) => ipKeyGenerator(req.ip, 64)])(
    'the keyGenerator %s gives that address too',
    async (keyGenerator) => {
      for (const chosen of ['198.51.100.1', '2001:db8::1', 'nonsense'])
        expect(await keyFrom(`${chosen}, 203.0.113.9`, { keyGenerator })).toBe('203.0.113.9')
    },
  )

  test.each([(req) => `${req.ip} ${req.path}`, (req) => kit.redis.ping().then(() => `${ipKeyGenerator(req.ip)} /`)])(
    'the keyGenerator %s makes its key from that address, and the handler sees req.ip as it was',
    async (keyGenerator) => {
      const show = (req, res) => res.json([req.rateLimit.key, req.ip])
      const app = await serveLimiter([kit.middleware({ keyGenerator }), show], { trustProxy })
      const { body } = await from(app, '198.51.100.1, 203.0.113.9:80')
      expect(body).toEqual(['203.0.113.9 /', trustProxy === true ? '198.51.100.1' : expect.stringMatching(/127.0.0.1/)])
      expect(kit.codes()).toEqual([trustProxy === true ? 'ERK_TRUST_PROXY_TRUE' : 'ERK_TRUST_PROXY_UNSET'])
    },
  )

  test("a client cannot escape an account's limit by sending the account as its address", async () => {
    expect(await keyFrom('ann, 203.0.113.9', { keyGenerator: () => 'ann' })).toBe('ann')
    expect(kit.errors).toEqual([])
  })

  test('a sub-app counts that address, and so does a cap on parallel requests', async () => {
    const limits = [kit.middleware(), concurrencyLimit(kit.options({ name: 'jobs', limit: 1 }))]
    const subApp = express().use(limits, async (req, res) =>
      res.json([req.rateLimit.key, await kit.redis.keys('*rs1*')]),
    )
    const { body } = await from(await serveLimiter(subApp, { trustProxy }), '198.51.100.1, 203.0.113.9')
    expect(body).toEqual(['203.0.113.9', ['erk:rs1:{203.0.113.9}{jobs}']])
  })

  test('a client that connects from a public address counts as that, whatever it sends', async () => {
    const fromOutside = (req, _res, next) =>
      next(void Object.defineProperty(req.socket, 'remoteAddress', { value: '203.0.113.9' }))
    const app = await serveLimiter([fromOutside, kit.middleware()], { trustProxy })
    expect((await from(app, '198.51.100.1')).body.key).toBe('203.0.113.9')
  })

  test("a req.ip of the app's own making is its word", async () => {
    const setIp = (req, _res, next) => next(void Object.defineProperty(req, 'ip', { value: '192.0.2.7' }))
    expect((await from(await serveLimiter([setIp, kit.middleware()], { trustProxy }), '203.0.113.9')).body.key).toBe(
      '192.0.2.7',
    )
  })
})

test.each([
  [false, '127.0.0.1'],
  [0, '127.0.0.1'],
  [1, '10.0.0.2'],
  [3, '198.51.100.1'],
  ['loopback', '10.0.0.2'],
])("trust proxy %p is the app's word, in a sub-app too", async (trustProxy, key) => {
  for (const mount of [(limiter) => limiter, (limiter) => express().use(limiter)]) {
    const app = await serveLimiter(mount(kit.middleware()), { trustProxy })
    expect((await from(app, '198.51.100.1, 203.0.113.9, 10.0.0.2')).body.key).toBe(key)
  }
})

describe('a mistake in the deployment is reported once', () => {
  test.each([
    ['ERK_TRUST_PROXY_UNSET', false, { 'X-Forwarded-For': '192.0.2.1' }, {}],
    ['ERK_TRUST_PROXY_TRUE', true, {}, {}],
    ['ERK_FORWARDED_IGNORED', 1, { Forwarded: 'for=192.0.2.1' }, {}],
    ['ERK_RAW_ADDRESS_KEY', 1, { 'X-Forwarded-For': '2001:db8::1' }, { keyGenerator: (req) => req.ip }],
  ])('%s', async (code, trustProxy, headers, options) => {
    const app = await kit.serve(options, { trustProxy })
    await app.get('/')
    expect(await statuses(2, () => app.get('/').set(headers))).toEqual([200, 200])
    expect(kit.codes()).toEqual([code])
  })

  test('a request counted twice, by one limiter or two of one name', async () => {
    const limiter = kit.middleware()
    for (const both of [[limiter, limiter], [1, 2].map(() => kit.middleware({ name: 'same' }))]) {
      const app = await serveLimiter(both)
      await repeat(2, () => app.get('/'))
    }
    expect(kit.codes()).toEqual(['ERK_COUNTED_TWICE', 'ERK_COUNTED_TWICE'])
  })

  test('but two limiters on one request are none', async () => {
    const app = await serveLimiter(express.Router().use(kit.middleware(), kit.middleware()), { trustProxy: false })
    expect([(await app.get('/')).body.used, kit.errors]).toEqual([1, []])
  })

  test.each([
    [false, 0],
    [{ trustProxy: false }, 0],
    [{ default: false }, 0],
    [{ default: false, trustProxy: true }, 1],
    [{ unsharedStore: false, creationStack: false }, 1],
  ])('validate %j leaves %d', async (validate, reports) => {
    await (await kit.serve({ validate }, { trustProxy: true })).get('/')
    expect(kit.errors).toHaveLength(reports)
  })

  test('to the logger, if there is no onError', async () => {
    const logger = { warn: jest.fn(), error: jest.fn() }
    await (await serveLimiter(rateLimit(kit.options({ onError: undefined, logger })), { trustProxy: true })).get('/')
    expect(logger.error.mock.calls).toMatchObject([[{ code: 'ERK_TRUST_PROXY_TRUE' }]])
  })
})
