const { oneLoadPerColdKey } = require('./rules/caches')

/** A get that ran its own load. */
const load = (kind, start, end) => {
  const body = { key: 'k', load: `at ${start}`, began: start + 1 }
  return { type: 'get', kind, key: 'k', start, end, status: 200, body }
}

function breaksRule4({ kind, means, isCluster }, ...spans) {
  const invalidation = { type: 'invalidate', kind, key: 'k', means, start: 100, end: 200, status: 200 }
  const operations = [invalidation, ...spans.map((span) => load(kind, ...span))]
  return [...oneLoadPerColdKey({ operations, isCluster, reports: [], slowMoves: [] })].length > 0
}

describe('an invalidation in several steps excuses one more load, if a load ran between its steps', () => {
  test('clear() on Cluster', () => {
    const clear = { kind: 'value', means: 'clear', isCluster: true }
    expect(breaksRule4(clear, [0, 10], [150, 210], [300, 310])).toBe(false)
    expect(breaksRule4(clear, [0, 10], [150, 210], [160, 210], [300, 310])).toBe(true)
    expect(breaksRule4(clear, [0, 10], [250, 260], [300, 310])).toBe(true)
    expect(breaksRule4({ ...clear, isCluster: false }, [0, 10], [150, 210], [300, 310])).toBe(true)
  })

  test('invalidateTags()', () => {
    const byTag = { kind: 'late', means: 'tag' }
    expect(breaksRule4(byTag, [90, 120], [150, 210], [300, 310])).toBe(false)
    expect(breaksRule4(byTag, [90, 120], [150, 210], [160, 210], [300, 310])).toBe(true)
    expect(breaksRule4(byTag, [0, 10], [150, 210], [300, 310])).toBe(true)
    expect(breaksRule4({ ...byTag, means: 'key' }, [90, 120], [150, 210], [300, 310])).toBe(true)
  })
})

test("a page's load is excused only if an invalidation came between the start of its request and its handler", () => {
  const purge = { type: 'invalidate', kind: 'page', key: 'k', means: 'key', start: 100, end: 110, status: 200 }
  const breaks = (start) => {
    const late = { ...load('page', 150, 210), start }
    const operations = [purge, load('page', 0, 10), late, load('page', 300, 310)]
    return [...oneLoadPerColdKey({ operations, reports: [], slowMoves: [] })].length > 0
  }
  expect([breaks(90), breaks(120)]).toEqual([false, true])
})

test('a repeat after a fault excuses one more load of the keys that it names, while they are in use', () => {
  const breaks = (changes, { mayRepeat = true, loads = 2 } = {}) => {
    const repeats = [{ type: 'repeat', kind: 'value', key: 'k', means: 'key', start: 100, end: 110, ...changes }]
    const operations = Array.from({ length: loads }, (_, index) => load('value', 200 * index, 200 * index + 10))
    return [...oneLoadPerColdKey({ operations, repeats, mayRepeat, reports: [] })].length > 0
  }
  for (const means of ['key', 'tag', 'clear']) {
    expect(breaks({ means })).toBe(false)
    expect(breaks({ means }, { loads: 3 })).toBe(true)
    expect(breaks({ means }, { mayRepeat: false })).toBe(true)
    expect(breaks({ means, start: 300, end: 310 })).toBe(true)
  }
  expect([breaks({ key: 'other' }), breaks({ kind: 'late' })]).toEqual([true, true])
})
