const { setTimeout: sleep } = require('node:timers/promises')
const {
  ALGORITHMS,
  atEnd,
  connect,
  repeat,
  serveLimiter,
  startProxy,
  statuses,
  until,
  useLimiters,
} = require('../support')

const kit = useLimiters()

/** Options for a limiter whose Redis has fallen silent. */
async function silenced(more) {
  const proxy = await startProxy(kit.server)
  const redis = await connect(proxy.url)
  proxy.swallow()
  atEnd(proxy.cut)
  return { proxy, options: { redis, timeout: 200, limit: 2, window: '1h', ...more } }
}

test.each([
  [{}, [200, 200, 429]],
  [{ onOutage: 'allow' }, [200, 200, 200]],
  [{ onOutage: 'deny' }, [503, 503, 503]],
  [{ passOnStoreError: true }, [200, 200, 200]],
  [{ passOnStoreError: false }, [503, 503, 503]],
  [{ onOutage: 'deny', dryRun: true }, [200, 200, 200]],
])('with %j an outage gives %j, and is reported', async (policy, expected) => {
  const app = await kit.serve((await silenced(policy)).options)
  expect(await statuses(3, () => app.get('/'))).toEqual(expected)
  expect(kit.codes()).toEqual(Array(3).fill('ERK_REDIS_UNAVAILABLE'))
})

test('createLimiter() follows the policy, and a reset rejects', async () => {
  const { options } = await silenced()
  const [allowing, denying] = ['allow', 'deny'].map((onOutage) => kit.limiter({ ...options, onOutage }))
  expect(await allowing.consume('a')).toMatchObject({ allowed: true, remaining: 2 })
  expect(await denying.consume('a')).toMatchObject({ allowed: false, remaining: 0, retryAfterMs: 1000 })
  expect(await denying.peek('a')).toMatchObject({ allowed: false })
  await expect(denying.reset('a')).rejects.toMatchObject({ code: 'ERK_REDIS_UNAVAILABLE' })
})

describe('the local count', () => {
  test.each(ALGORITHMS)('has the rate of a %s, and charges all limits or none', async (algorithm) => {
    const limits = [
      { name: 'user', limit: 2 },
      { name: 'team', limit: 3 },
    ]
    const limiter = kit.limiter((await silenced({ algorithm, limit: undefined, limits })).options)
    const consume = (user, cost) => limiter.consume({ user, team: 1 }, cost)
    expect(await limiter.peek({ user: 'a', team: 1 })).toMatchObject({ allowed: true, remaining: 2 })
    expect(await consume('a', 2)).toMatchObject({ allowed: true, remaining: 0 })
    expect(Math.round((await consume('a')).retryAfterMs / 60_000)).toBe(algorithm === 'token-bucket' ? 30 : 60)
    expect(await consume('b', 3)).toMatchObject({ allowed: false, retryAfterMs: Infinity })
    expect(await consume('b')).toMatchObject({ allowed: true, limit: 3, remaining: 0 })
  })

  test('starts a block, which outlasts the window', async () => {
    const limiter = kit.limiter((await silenced({ window: '50ms', blockFor: '1h' })).options)
    await until(async () => !(await limiter.consume('a', 2)).allowed)
    await sleep(100)
    expect(await limiter.consume('a')).toMatchObject({ allowed: false, remaining: 0 })
    expect((await limiter.peek('a')).retryAfterMs).toBeGreaterThan(3_500_000)
    expect((await limiter.consume('b')).allowed).toBe(true)
  })

  test('keeps a block that Redis had told of', async () => {
    const { proxy, options } = await silenced({ blockFor: '1h' })
    proxy.restore()
    const limiter = kit.limiter(options)
    await until(async () => (await limiter.consume('a', 2)) && (await limiter.inspect('a'))[0].blockedMs)
    proxy.cut()
    expect([(await limiter.peek('a')).allowed, kit.codes().at(-1)]).toEqual([false, 'ERK_REDIS_UNAVAILABLE'])
  })

  test('takes settlements', async () => {
    const limiter = kit.limiter((await silenced({ limit: 10 })).options)
    await (await limiter.reserve('a', 8)).settle(3)
    await (await limiter.reserve('a', 1)).settle(5)
    expect((await limiter.peek('a')).remaining).toBe(2)
  })

  test('refills', async () => {
    const limiter = kit.limiter((await silenced({ window: '200ms' })).options)
    await until(async () => !(await limiter.consume('a', 2)).allowed)
    expect(await until(async () => (await limiter.consume('a', 2)).allowed)).toBe(true)
  })

  test('takes refunds', async () => {
    const app = await kit.serve((await silenced({ skipSuccessfulRequests: true })).options)
    expect(await statuses(4, () => app.get('/'))).toEqual([200, 200, 200, 200])
    expect(await statuses(3, () => app.get('/?status=401'))).toEqual([401, 401, 429])
  })

  test('keeps the 10,000 keys that were seen last', async () => {
    const limiter = kit.limiter((await silenced({ limit: 1, onError() {} })).options)
    await repeat(10_001, (key) => limiter.consume(key))
    expect(await repeat(2, async (key) => (await limiter.peek(key)).allowed)).toEqual([true, false])
  })
})

describe.each([...ALGORITHMS.map((algorithm) => ({ algorithm })), { window: 'calendar-month' }])('%j', (options) => {
  test('counts on from what Redis last said, in one outage and the next', async () => {
    const proxy = await startProxy(kit.server)
    const limiter = kit.limiter({ redis: await connect(proxy.url), limit: 5, window: '1h', ...options })
    const passed = async (key, count) =>
      (await repeat(count, () => limiter.consume(key))).filter((one) => one.allowed).length
    await limiter.consume('spent', 5)
    await (await limiter.reserve('some', 5)).settle(3)
    await limiter.block('blocked', '1h')
    const { retryAfterMs } = await limiter.peek('spent')
    proxy.cut()
    expect(await repeat(4, (index) => passed(['spent', 'some', 'blocked', 'new'][index], 6))).toEqual([0, 2, 0, 5])
    expect(Math.abs((await limiter.peek('spent')).retryAfterMs - retryAfterMs)).toBeLessThan(20_000)

    proxy.restore()
    await until(async () => (await limiter.peek('new')).allowed)
    proxy.cut()
    expect(await passed('new', 1)).toBe(0)
    await limiter.reset('spent').catch(() => {})
    expect(await passed('spent', 6)).toBe(5)
  })
})

test('what Redis had counted comes back during an outage, when it would have', async () => {
  const proxy = await startProxy(kit.server)
  const limiter = kit.limiter({ redis: await connect(proxy.url), limit: 5, window: '500ms' })
  const startedAt = performance.now()
  await limiter.consume('a', 5)
  proxy.cut()
  await until(async () => (await limiter.consume('a')).allowed)
  expect(performance.now() - startedAt).toBeGreaterThan(498)
})

test.each(['local', 'allow', 'deny'])('a closed client is no outage: under %s, calls reject', async (onOutage) => {
  const options = { redis: await connect(kit.server.url), limit: 1, window: '1h', onOutage }
  const [limiter, app] = [kit.limiter(options), await kit.serve(options)]
  await repeat(2, () => limiter.consume('spent'))
  await options.redis.quit()
  for (const call of ['consume', 'peek', 'reserve', 'inspect', 'reset'])
    for (const key of ['spent', 'new'])
      await expect(limiter[call](key)).rejects.toMatchObject({ code: 'ERK_REDIS_CLOSED' })
  expect(await app.get('/')).toMatchObject({ status: 503, body: { code: 'ERK_REDIS_CLOSED' } })
})

test("Redis's counts hold again when it is back", async () => {
  const { proxy, options } = await silenced({ name: 'back', limit: 1000, window: '1y' })
  await kit.limiter({ name: 'back', limit: 1000, window: '1y' }).consume('a', 1000)
  const limiter = kit.limiter(options)
  expect((await limiter.consume('a')).allowed).toBe(true)
  proxy.restore()
  expect(await until(async () => (await limiter.peek('a')).remaining === 0)).toBe(true)
})

test('a lost reply is not counted twice', async () => {
  const proxy = await startProxy(kit.server)
  const options = { name: 'lost', limit: 5, window: '1h' }
  const limiter = kit.limiter({ ...options, redis: await connect(proxy.url) })
  await limiter.consume('a')
  proxy.loseNextReply()
  await limiter.consume('a')
  expect(kit.codes()).toEqual(['ERK_REDIS_UNAVAILABLE'])
  await until(async () => (await limiter.peek('a')).remaining < 4)
  expect((await kit.limiter(options).peek('a')).remaining).toBe(3)
})

test.each(ALGORITHMS)('with Redis out of memory, %s still limits and resets', async (algorithm) => {
  const limiter = kit.middleware({ algorithm, limit: 2, window: '1h', keyGenerator: (req) => req.path })
  const app = await serveLimiter(limiter)
  await repeat(2, () => app.get('/spent'))
  await kit.redis.config('SET', 'maxmemory', 1)
  try {
    expect((await app.get('/spent')).status).toBe(429)
    expect(await statuses(3, () => app.get('/new'))).toEqual([200, 200, 429])
    await limiter.resetKey('/spent')
    expect([await kit.clientKeys(), kit.codes()[0]]).toEqual([[], 'ERK_REDIS_REFUSED'])
  } finally {
    await kit.redis.config('SET', 'maxmemory', 0)
  }
})
