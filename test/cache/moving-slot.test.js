const slotOf = require('cluster-key-slot')
const { moveSlot, ownerOf, slowLoader, startCluster, times, useSites, withTwoCaches } = require('../support')

const world = withTwoCaches(useSites(startCluster))
let cache
let other
beforeEach(() => {
  ;({ cache, other } = world)
})

/** Runs `work` while the slot of `hashTag` is being moved. If it has keys, one of them has already gone over. */
async function whileMoving(hashTag, work) {
  const { masters } = world.server
  const slot = slotOf(`{${hashTag}}`)
  const from = await ownerOf(slot, masters)
  const to = masters[(masters.indexOf(from) + 1) % 3]
  let working = Promise.resolve()
  // The move is finished even if the work fails, so that later tests find a whole Cluster.
  await moveSlot(slot, from, to, () => {
    working = work()
    return working.catch(() => {})
  })
  await masters.find((node) => node !== from && node !== to).admin.cluster('SETSLOT', slot, 'NODE', to.id)
  await working
}

test('the callers of a cold key share one load, and it is stored', () =>
  whileMoving('value k', async () => {
    const loader = jest.fn(() => new Promise((resolve) => setTimeout(resolve, 100, 'value')))
    const values = await times(80, (n) => (n % 2 ? cache : other).getOrLoad('k', loader, { tags: ['t'] }))
    expect([values, await other.get('k')]).toEqual([Array(80).fill('value'), 'value'])
    expect(loader).toHaveBeenCalledTimes(1)
  }))

test('so do the requests for a cold page', async () => {
  const site = await world.site((_req, res, run) => res.send(`${run}`))
  await site.text()
  const keys = await times(3, (n) => world.server.masters[n].admin.keys(`${world.prefix}c2:*`))
  const [key] = keys.flat()
  await world.redis.del(key)
  await whileMoving(key.match(/\{(.*)\}/)[1], async () => {
    expect(new Set(await times(20, () => site.text()))).toEqual(new Set(['2']))
  })
})

describe.each([
  ['invalidate', () => times(2, () => other.invalidate('k')), undefined],
  ['set', () => other.set('k', 'new'), 'new'],
  ['writeThrough', () => other.writeThrough('k', () => 'new'), 'new'],
  ['a write that leaves no entry', () => other.writeThrough('k', () => {}), undefined],
])('%s', (_, change, left) => {
  test('replaces an entry', async () => {
    await cache.set('k', 'old')
    await whileMoving('value k', async () => {
      await change()
      expect(await cache.get('k')).toBe(left)
    })
  })

  test('beats a load in flight', () =>
    whileMoving('value k', async () => {
      const loader = slowLoader('old')
      const loading = cache.getOrLoad('k', loader)
      await loader.reached
      await change()
      loader.open()
      await loading
      expect(await cache.get('k')).toBe(left)
    }))
})

test('a load that began before the move is stored', async () => {
  const loader = slowLoader('value')
  const loading = cache.getOrLoad('k', loader)
  await loader.reached
  await whileMoving('value k', async () => {
    loader.open()
    expect([await loading, await other.get('k')]).toEqual(['value', 'value'])
  })
})

test('a large value is stored', () =>
  whileMoving('value k', async () => {
    await cache.set('k', 'x'.repeat(100_000))
    expect(await other.get('k')).toHaveLength(100_000)
  }))

test.each(['log', 't'])('late tags work while the slot of {%s} moves', (hashTag) =>
  whileMoving(hashTag, async () => {
    const options = { tags: () => ['t'] }
    await cache.getOrLoad('kept', () => 'stored', options)
    expect(await other.get('kept')).toBe('stored')
    await cache.getOrLoad('k', () => other.invalidateTags(['t']).then(() => 'old'), options)
    expect([await other.get('kept'), await other.get('k')]).toEqual([undefined, undefined])
  }),
)

test("a move of the log's slot discards no load", async () => {
  const loader = slowLoader('value')
  const loading = cache.getOrLoad('k', loader, { tags: () => ['t'] })
  await loader.reached
  await whileMoving('log', () => other.invalidateTags(['unrelated']))
  loader.open()
  expect([await loading, await other.get('k')]).toEqual(['value', 'value'])
})

test("callers share a result that is not stored, even if the log's shard answers after the lease's", async () => {
  const { masters } = world.server
  const [logOwner, keyOwner] = await Promise.all(['log', 'value k'].map((tag) => ownerOf(slotOf(tag), masters)))
  expect(logOwner).not.toBe(keyOwner)
  await cache.get('k')
  await logOwner.admin.client('PAUSE', 100)
  const loader = jest.fn(() => 'value')
  expect(await times(5, () => cache.getOrLoad('k', loader, { ttl: () => 0 }))).toEqual(Array(5).fill('value'))
  expect(loader).toHaveBeenCalledTimes(1)
})
