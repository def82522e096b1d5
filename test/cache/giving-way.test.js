const { createCache, rateLimit, responseCache, session } = require('express-redis-kit')
const { ByteBudget } = require('../../dist/cache/copies')
const { connect, secret, startRedis, times, useSites } = require('../support')

const MAXMEMORY = 16 << 20
const world = useSites(() => startRedis({ args: ['--maxmemory', `${MAXMEMORY}`] }))
beforeEach(() => world.redis.flushall())

const info = async (name) => Number((await world.redis.info()).match(new RegExp(`\n${name}:(\\d+)`))[1])

test.each([5000, 200_000])('beside sessions, a burst of %i-byte pages leaves room for sign-ins', async (size) => {
  const sites = await times(3, async () => {
    const redis = await connect(world.server.url)
    const before = [session({ ...world.common(redis), secret })]
    const handler = (req, res) =>
      res.send(req.query.user ? Object.assign(req.session, { userId: req.query.user }).userId : 'x'.repeat(size))
    return world.site(handler, { ...world.common(redis), cache: undefined, before, scope: 'public' })
  })
  await world.redis.setrange('ballast', 7_000_000, 'x')
  const answers = await times(600, (n) => sites[n % 3].get(`/?${n}`))
  expect(answers.filter(({ body }) => body.length === size)).toHaveLength(600)
  expect(new Set(answers.map(({ cache }) => cache))).toEqual(
    new Set(['fwd=uri-miss; stored', 'fwd=uri-miss; detail=memory']),
  )
  expect(await info('used_memory')).toBeLessThan(0.8 * MAXMEMORY)
  expect(world.codes()).toEqual(['ERK_CACHE_FULL'])
  expect((await sites[0].get('/?user=ann', {}, 'POST')).headers['set-cookie']).toHaveLength(1)
})

test.each([
  ['gives way to a limit', (common) => rateLimit({ ...common, limit: 1, window: '1m' }), undefined],
  ['does not give way to another cache', (common) => responseCache(common), 'value'],
])('the data cache %s', async (_, addPart, expected) => {
  const common = world.common(await connect(world.server.url))
  const cache = createCache(common)
  addPart(common)
  await world.redis.setrange('ballast', 11_000_000, 'x')
  expect(await cache.getOrLoad('k', () => 'value', { tags: ['t'] })).toBe('value')
  expect(await cache.get('k')).toBe(expected)
})

test('a 304 and a HEAD move no body, and readers share one copy', async () => {
  const SIZE = 2_000_000
  const sent = new Set()
  const noteBody = (_req, res, next) => {
    const { end } = res
    res.end = (body, ...rest) => {
      if (body?.length) sent.add(body)
      return end.call(res, body, ...rest)
    }
    next()
  }
  const site = await world.site((_req, res) => res.send(Buffer.alloc(SIZE, 1)), { before: [noteBody] })
  const { etag } = (await site.get()).headers
  const bytesMovedBy = async (request) => {
    const before = await info('total_net_output_bytes')
    await times(20, request)
    return (await info('total_net_output_bytes')) - before
  }
  expect(await bytesMovedBy(() => site.get('/', { 'if-none-match': etag }))).toBeLessThan(50_000)
  expect(await bytesMovedBy(() => site.get('/', {}, 'HEAD'))).toBeLessThan(50_000)
  sent.clear()
  for (const copies of [1, 0]) expect(await bytesMovedBy(() => site.get())).toBeLessThan(copies * SIZE + 50_000)
  expect([...sent].map((body) => body.length)).toEqual([SIZE])
})

test('a large page that the handler confirms is not sent to Redis again', async () => {
  const handler = (req, res) => {
    res.set({ ETag: '"v"', 'Cache-Control': 'no-cache' })
    return req.fresh ? res.status(304).end() : res.send('x'.repeat(500_000))
  }
  const site = await world.site(handler)
  await site.get()
  const before = await info('total_net_input_bytes')
  for (const _ of [1, 2])
    expect(await site.get()).toMatchObject({ cache: 'fwd=stale; fwd-status=304; stored', body: { length: 500_000 } })
  expect((await info('total_net_input_bytes')) - before).toBeLessThan(50_000)
})

test('bytes are granted in turn, up to the budget, and any one read fits', async () => {
  const budget = new ByteBudget(10)
  const granted = []
  for (const bytes of [6, 20, 1]) void Promise.resolve(budget.take(bytes)).then(() => granted.push(bytes))
  const grantedAfter = async (bytes) => {
    budget.give(bytes)
    await new Promise(setImmediate)
    return [...granted]
  }
  expect([await grantedAfter(0), await grantedAfter(6), await grantedAfter(20)]).toEqual([[6], [6, 20], [6, 20, 1]])
})
