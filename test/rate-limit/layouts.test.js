// No count may be lost when a limiter's limits change, on any deployment.
const slotOf = require('cluster-key-slot')
const support = require('../support')

const { ALGORITHMS, connect, moveSlot, ownerOf, repeat, startCluster, startRedis, times } = support
const kit = support.useLimiters()
const month = { name: 'month', limit: 10, window: '30d' }
const second = { name: 'second', limit: 1000, window: '1s' }
const usedBy = async (limiter, keys) => (await limiter.inspect(keys)).map(({ used }) => used)
let cluster

async function startShardedBehindAddress() {
  const server = await startRedis({ args: ['--cluster-enabled', 'yes'] })
  const admin = support.plainClient(server.url)
  await admin.cluster('ADDSLOTS', ...Array(16_384).keys())
  await support.until(async () => /state:ok/.test(await admin.cluster('INFO')))
  return server.url
}

const places = {}
beforeAll(async () => {
  ;[cluster, places['shards behind one address']] = await Promise.all([startCluster(), startShardedBehindAddress()])
  Object.assign(places, { 'one server': kit.server.url, Cluster: cluster.place })
})
afterEach(() => expect(kit.errors).toEqual([]))

describe.each(['one server', 'Cluster', 'shards behind one address'])('on %s', (place) => {
  describe.each(ALGORITHMS)('%s', (algorithm) => {
    let options
    beforeEach(async () => {
      options = { ...kit.common(await connect(places[place])), name: 'api', algorithm }
    })
    const limiterOf = (...limits) => kit.limiter({ ...options, limits })

    test('adding and removing limits keeps the counts of the others', async () => {
      const twin = { ...month, name: 'twin' }
      const lists = [[month], [month, second], [month], [twin, month, second], [second, month], [month]]
      for (const [index, limits] of lists.entries()) {
        const limiter = limiterOf(...limits)
        await limiter.consume('ann')
        expect(await usedBy(limiter, { month: 'ann' })).toEqual([index + 1])
        if (limits.includes(twin)) expect(await usedBy(limiter, { twin: 'ann' })).toEqual([1])
      }
      await limiterOf(month, second).consume('bob', 4)
      expect((await limiterOf(month).consume('bob')).remaining).toBe(5)
    })

    test('a limit with another key can come and go, and a block stays', async () => {
      const user = { ...month, name: 'user', blockFor: '1h' }
      const [sole, both] = [limiterOf(user), limiterOf({ ...month, name: 'team', limit: 100 }, user)]
      await sole.consume('ann', 4)
      expect((await both.consume({ user: 'ann', team: 'red' }, 2)).remaining).toBe(4)
      expect((await sole.consume('ann')).remaining).toBe(3)
      await sole.consume('ann', 5)
      expect((await both.consume({ user: 'ann', team: 'red' })).allowed).toBe(false)
      await both.reset({ user: 'ann' })
      expect((await sole.consume('ann')).remaining).toBe(9)
    })

    test('a limit keeps its count and its block when it joins a list, leaves one, or is lowered in one', async () => {
      const { name: _, ...unnamed } = month
      const shapes = [unnamed, { limits: [second, month] }, unnamed, { limits: [unnamed, second] }]
      for (const [index, shape] of shapes.entries())
        expect((await kit.limiter({ ...options, ...shape }).consume('ann')).remaining).toBe(9 - index)
      await limiterOf(unnamed).block('bob', '1h')
      const lowered = limiterOf(second, { ...unnamed, limit: 8 })
      expect([(await lowered.consume('ann')).remaining, (await lowered.consume('bob')).allowed]).toEqual([3, false])
      await lowered.reset('bob')
      expect((await lowered.consume('bob')).allowed).toBe(true)
    })

    test('limits with a key each admit exactly the tighter, and a denied request spends nothing of either', async () => {
      const limiters = [1, 2].map(() =>
        limiterOf({ ...month, name: 'team', blockFor: '1h' }, { ...month, name: 'user', limit: 4 }),
      )
      const passed = async (count, keysOf) =>
        (await times(count, (index) => limiters[index % 2].consume(keysOf(index)))).filter(({ allowed }) => allowed)
          .length
      expect(await passed(40, () => ({ user: 'ann', team: 'red' }))).toBe(4)
      expect(await limiters[0].inspect({ team: 'red' })).toMatchObject([{ used: 4, blockedMs: 0 }])

      expect(await passed(30, (user) => ({ user, team: 'red' }))).toBe(6)
      const used = await times(30, async (user) => (await usedBy(limiters[0], { user }))[0])
      expect([used.reduce((sum, one) => sum + one), await usedBy(limiters[0], { team: 'red' })]).toEqual([6, [10]])
      expect((await limiters[0].consume({ user: 'bob', team: 'red' })).retryAfterMs).toBeGreaterThan(3_000_000)
    })
  })
})

describe('on Cluster', () => {
  const countKeys = (pattern) =>
    Promise.all(cluster.masters.map(async ({ admin }) => (await admin.keys(pattern)).length))

  test('limits that share one key are spread by it, and a known client costs one call', async () => {
    const options = { ...kit.common(await connect(cluster.place)), limits: [month, { ...second, window: '1h' }] }
    const app = await kit.serve({ ...options, keyGenerator: (req) => req.query.key })
    await repeat(30, (key) => app.get(`/?key=${key}`))
    expect(Math.min(...(await countKeys(`${kit.prefix}rq1:*`)))).toBeGreaterThan(3)

    for (const { admin } of cluster.masters) await admin.config('RESETSTAT')
    await repeat(30, (key) => app.get(`/?key=${key}`))
    const stats = await Promise.all(cluster.masters.map(({ admin }) => admin.info('commandstats')))
    expect(stats.reduce((sum, text) => sum + Number(/evalsha:calls=(\d+)/.exec(text)[1]), 0)).toBe(30)
  })

  test('a limiter that gets both forms of key keeps one count', async () => {
    const limiter = kit.limiter({ ...kit.common(await connect(cluster.place)), limits: [month, second] })
    const results = await repeat(5, (index) => limiter.consume(index % 2 ? { month: 'a', second: 'a' } : 'a'))
    expect(results.map(({ remaining }) => remaining)).toEqual([9, 8, 7, 6, 5])
  })

  test.each(ALGORITHMS)('%s limits, blocks, settles and resets while its slot moves', async (algorithm) => {
    const limits = [
      { ...month, blockFor: '1h' },
      { ...month, name: 'wide', limit: 100 },
    ]
    const limiter = kit.limiter({ ...kit.common(await connect(cluster.place)), algorithm, limits, onOutage: 'deny' })
    const key = `moving-${algorithm}`
    await limiter.consume(key, 3)
    const from = await ownerOf(slotOf(key), cluster.nodes)
    await moveSlot(
      slotOf(key),
      from,
      cluster.masters.find((node) => node !== from),
      async () => {
        await (await limiter.reserve(key, 5)).settle(1)
        const results = await times(12, () => limiter.consume(key))
        expect(results.filter(({ allowed }) => allowed)).toHaveLength(6)
        const [tight, wide] = await limiter.inspect(key)
        expect([tight.used, tight.blockedMs > 0, wide.used]).toEqual([10, true, 10])
        await limiter.reset({ month: key })
        expect((await limiter.consume(key)).remaining).toBe(9)
      },
    )
    expect(await usedBy(limiter, key)).toEqual([1, 11])
  })
})
