const { times, useCaches } = require('../support')

const world = useCaches()

const rich = () => ({
  date: new Date(5),
  bytes: [Buffer.from([0, 255]), new Uint8Array([1])],
  map: new Map([[{ a: 1 }, new Set([2n ** 80n, undefined])]]),
  numbers: [Number.NaN, -0, Number.POSITIVE_INFINITY],
  pattern: /a/giu,
  missing: undefined,
  text: '\ud800 {"$":',
  lookalike: { $: ['Date', 0] },
})

test('a hit equals a miss, and both equal the value', async () => {
  const cache = await world.open()
  for (const _ of ['miss', 'hit']) expect(await cache.getOrLoad('k', rich)).toStrictEqual(rich())
})

test('an instance comes back as its toJSON or its fields, on a miss too', async () => {
  class Point {
    x = 1
  }
  const cache = await world.open()
  const value = await cache.getOrLoad('k', () => [new Point(), new URL('http://a.test/')])
  expect(value).toStrictEqual([{ x: 1 }, 'http://a.test/'])
})

test.each([false, true])("callers cannot change each other's values (local: %s)", async (local) => {
  const cache = await world.open({ local })
  for (let round = 0; round < 5; round++) {
    await times(3, async () => {
      const value = await cache.getOrLoad('k', rich)
      expect(value).toStrictEqual(rich())
      value.bytes[0].fill(7)
      value.map.clear()
    })
  }
})

test('what could not come back is refused', async () => {
  const cache = await world.open()
  const circular = []
  circular.push({ circular })
  for (const value of [circular, { f() {} }, [Symbol('s')], { later: Promise.resolve() }, new Float64Array(1)])
    await expect(cache.getOrLoad('k', () => value)).rejects.toMatchObject({ code: 'ERK_VALUE_NOT_CACHEABLE' })
})
