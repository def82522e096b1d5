const { setTimeout: sleep } = require('node:timers/promises')
const { age, cacheKeys, slowLoader, startProxy, times, until, useCaches, waiting } = require('../support')

const world = useCaches()
let cache
let other
beforeEach(async () => {
  ;[cache, other] = await times(2, () => world.open())
})
const read = (options) => other.getOrLoad('k', () => 'absent', options)

describe('writeThrough', () => {
  test('stores what the write returns, with the tags that the entry had', async () => {
    await read({ tags: ['t'] })
    expect(await cache.writeThrough('k', () => 'written')).toBe('written')
    expect(await read({ tags: ['t'] })).toBe('written')
    await cache.invalidateTags(['t'])
    expect(await read()).toBe('absent')
  })

  test('leaves no entry while it writes, in case its process dies, and none if it throws', async () => {
    await cache.getOrLoad('k', () => 'old')
    const write = slowLoader(new Error('rolled back'))
    const writing = cache.writeThrough('k', write)
    await write.reached
    expect((await cacheKeys(world)).stored).toEqual([])
    write.open()
    await expect(writing).rejects.toThrow('rolled back')
    expect(await read()).toBe('absent')
  })

  test('that throws does not fail the readers who waited for it', async () => {
    const proxy = await startProxy(world.server)
    const writer = await world.open({ at: proxy.url })
    const write = slowLoader(new Error('rolled back'))
    // Redis learns the script that ends a lease, which then takes one round trip.
    await expect(writer.writeThrough('k', () => Promise.reject(new Error('first')))).rejects.toThrow('first')
    const writing = writer.writeThrough('k', write)
    await write.reached
    const reader = await waiting(world, read)
    proxy.hold('replies')
    write.open()
    expect(await reader.result).toBe('absent')
    proxy.restore()
    await expect(writing).rejects.toThrow('rolled back')
  })

  test.each([
    [undefined, 'absent'],
    [null, null],
  ])('after a write that returns %s a reader gets %s', async (written, value) => {
    await cache.getOrLoad('k', () => 'old')
    await cache.writeThrough('k', () => written)
    expect(await read()).toBe(value)
  })

  test('outdates a load that is under way', async () => {
    const loader = slowLoader('old')
    const loading = other.getOrLoad('k', loader)
    await loader.reached
    await cache.writeThrough('k', () => 'written')
    expect(await read()).toBe('written')
    loader.open()
    await loading
    expect(await read()).toBe('written')
  })

  test.each([
    [0, 1],
    [1, 0],
  ])('racing writes that end in the order %i, %i leave no entry', async (...order) => {
    const writes = [slowLoader('a'), slowLoader('b')]
    const calls = []
    for (const write of writes) {
      calls.push((calls.length ? other : cache).writeThrough('k', write))
      await write.reached
    }
    for (const index of order) {
      writes[index].open()
      await calls[index]
    }
    expect(await read()).toBe('absent')
  })

  test('a write may read its own key', async () => {
    const write = async () => `${await cache.getOrLoad('k', () => 'old')} and new`
    expect(await cache.writeThrough('k', write, { loadTimeout: '1h' })).toBe('old and new')
    expect(await read()).toBe('absent')
  })
})

describe('keepFresh', () => {
  test('loads on schedule in one process at a time, until it is stopped', async () => {
    let running = 0
    const loads = []
    const loader = async () => {
      loads.push({ at: performance.now(), beside: running++ })
      await sleep(30)
      running--
      return loads.length
    }
    const jobs = [cache, other, await world.open()].map((each) =>
      each.keepFresh('k', loader, { every: 200, ttl: '1h' }),
    )
    await until(() => loads.length >= 4)
    await Promise.all(jobs.map((job) => job.stop()))
    const count = loads.length
    expect(loads.filter(({ beside }) => beside)).toEqual([])
    expect(loads.at(-1).at - loads[0].at).toBeGreaterThan((count - 1) * 120)
    await sleep(450)
    expect([await read(), loads.length]).toEqual([count, count])
  })

  test('a load that never settles holds up neither the schedule nor stop', async () => {
    const loader = jest.fn(() => new Promise(() => {}))
    const job = cache.keepFresh('k', loader, { every: 20, loadTimeout: 50 })
    await until(() => loader.mock.calls.length >= 2)
    await job.stop()
    expect(world.codes()).toEqual(['ERK_LOAD_TOO_SLOW'])
  })

  test('a process that starts later keeps to the schedule', async () => {
    const run = async (value, expected) => {
      const job = cache.keepFresh('k', () => value, { every: '1h' })
      // The first `get` shares the job's read, so the job has decided before it is stopped.
      await until(async () => (await cache.get('k')) === expected)
      await cache.get('k')
      await job.stop()
      expect(await read()).toBe(expected)
    }
    await run('first', 'first')
    await run('too early', 'first')
    await age(world, 3_600_000)
    await run('due', 'due')
  })

  test('a failure is reported, leaves the value, and does not end the schedule', async () => {
    const seen = []
    const loader = async () => {
      if (seen.length) seen.push(await read())
      else seen.push('start')
      if (seen.length === 2) throw new Error('down')
      return 'value'
    }
    const job = cache.keepFresh('k', loader, { every: 20, ttl: '1h' })
    await until(() => seen.length >= 3)
    await job.stop()
    expect(seen.slice(0, 3)).toEqual(['start', 'value', 'value'])
    expect(world.errors).toMatchObject([{ code: 'ERK_LOAD_FAILED', cause: { message: 'down' } }])
  })
})
