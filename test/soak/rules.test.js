const { oneLoadPerColdKey } = require('./rules/caches')
const { dataStaysWhole } = require('./rules/data')
const { bindsIn } = require('./rules/history')
const { logoutsAreFinal } = require('./rules/sessions')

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

describe('a deletion that has to be repeated binds its own process at once, and the others after the repeat', () => {
  const rejected = { status: 500, body: { code: 'ERK_REDIS_UNAVAILABLE' } }
  const bound = (changes, history) =>
    [
      { instance: 1, start: 105 },
      { instance: 1, start: 120 },
      { instance: 2, start: 120 },
      { instance: 2, start: 500 },
    ].map((read) => bindsIn(history)({ instance: 1, start: 100, end: 110, status: 200, ...changes }, read))

  test.each([
    ['acknowledged', {}, {}, [false, true, true, true]],
    ['acknowledged before a failover', {}, { atRiskFrom: 111, settledAt: 500 }, [false, true, true, true]],
    ['acknowledged in a failover', {}, { atRiskFrom: 50, settledAt: 500 }, [false, true, false, true]],
    ['rejected', rejected, { settledAt: 500 }, [false, true, false, true]],
    ['lost with its process', { status: 0 }, { settledAt: 500 }, [false, false, false, false]],
  ])('%s', (_, changes, history, expected) => expect(bound(changes, history)).toEqual(expected))
})

test('not even a double click on rotate excuses an update that the new id lacks', () => {
  const breaks = (updateStart, rivalStart) => {
    const signIn = { type: 'sign-in', user: 'ann' }
    const use = (by, start, end, fields) => ({
      signIn: by,
      start,
      end,
      status: 200,
      body: { user: 'ann', count: 1 },
      ...fields,
    })
    const rotation = use(signIn, 100, 200, { rotates: true })
    const rival = use(signIn, rivalStart, rivalStart + 10, { rotates: true })
    const updates = [
      use(signIn, updateStart, updateStart + 10, { counts: true }),
      use(rotation, 300, 310, { counts: true }),
    ]
    return [...dataStaysWhole({ operations: [rotation, rival, ...updates] })].length > 0
  }
  expect([breaks(120, 150), breaks(50, 150), breaks(120, 250)]).toEqual([true, true, true])
})

test('a logoutAll may spare no earlier session, even if it was rejected', () => {
  const breaks = (start, outcome) => {
    const signIn = { type: 'sign-in', user: 'ann', start: 0, end: 10, status: 200 }
    const logout = { type: 'logout-all', user: 'ann', instance: 1, start, end: start + 10, ...outcome }
    const read = { type: 'read', signIn, instance: 1, start: 900, end: 910, status: 200, body: { user: 'ann' } }
    return [...logoutsAreFinal({ operations: [signIn, logout, read] })].length > 0
  }
  const rejected = { status: 500, body: { code: 'ERK_REDIS_UNAVAILABLE' } }
  expect([breaks(11, { status: 200 }), breaks(11, rejected), breaks(9, rejected)]).toEqual([true, true, false])
})
