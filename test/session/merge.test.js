// biome-ignore-all lint/suspicious/noAssignInExpressions: these are the idioms of apps.
const fc = require('fast-check')
const { Edit } = require('../../dist/session/merge')
const { Browser, call, codes, startApp, startStoreApp, useRedis } = require('../support')

const world = useRedis()

describe.each([
  ['session()', startApp],
  ['RedisStore', startStoreApp],
])('under %s', (_name, start) => {
  /** Loads a session in several requests, and lets them change it and save in turn. Resolves with the stored data. */
  async function overlap(base, ...changes) {
    const browser = await new Browser(await start(world.redis)).write({ seed: true, ...base })
    const finishers = await Promise.all(changes.map((change) => browser.begin((req) => void change(req.session))))
    for (const finish of finishers) expect((await finish()).status).toBe(200)
    let data
    await browser.visit(({ session: { cookie: _, seed: _seed, ...fields } }) => {
      data = fields
    })
    return data
  }
  const assign = (fields) => (session) => Object.assign(session, fields)
  const viewer = { id: 1, role: 'viewer' }

  test.each([
    ['at the top', (org) => ({ org }), (org) => assign({ org })],
    ['further down', (org) => ({ at: { org } }), (org) => (session) => Object.assign(session.at, { org })],
  ])('an object that is assigned %s wins whole', async (_, place, put) => {
    const [owner, other] = [
      { id: 2, role: 'owner' },
      { id: 3, role: 'viewer' },
    ]
    expect(await overlap(place(viewer), put(owner), put(other))).toEqual(place(other))
    expect(await overlap(place(viewer), put(other), put(owner))).toEqual(place(owner))
    expect(await overlap(place(undefined), put({ ...owner, admin: true }), put(other))).toEqual(place(other))
    const [billing, support] = [
      { id: 2, roles: ['billing'] },
      { id: 2, roles: ['support'] },
    ]
    expect(await overlap(place(undefined), put(billing), put(support))).toEqual(place(support))
  })

  test('a change in place lands neither in the object that took the place, nor brings a removed one back', async () => {
    const promote = ({ org }) => Object.assign(org, { role: 'owner' })
    const other = { org: { id: 3, role: 'viewer' } }
    expect(await overlap({ org: viewer }, assign(other), promote)).toEqual(other)
    expect(await overlap({ org: viewer }, promote, assign(other))).toEqual(other)
    expect(await overlap({ org: viewer }, (session) => delete session.org, promote)).toEqual({})
  })

  test('a field that is assigned its old value is written with the rest, unless it was only put back', async () => {
    const base = { orgId: 1, role: 'viewer', plan: { seats: 1 }, scopes: ['read'] }
    const owner = assign({ orgId: 2, role: 'owner', plan: { seats: 9 }, scopes: ['all'] })
    const other = { ...base, orgId: 3 }
    expect(await overlap(base, owner, assign(other))).toEqual(other)

    const fillDefaults = (session) => {
      session.n = session.n || 0
      session.cart = session.cart || []
      session.seen = true
    }
    const stored = await overlap({ n: 1, cart: [1] }, assign({ n: 2, cart: [2] }), fillDefaults)
    expect(stored).toEqual({ n: 2, cart: [2], seen: true })
  })

  test('an assignment that has been saved is not written again', async () => {
    const browser = await new Browser(await start(world.redis)).write({ role: 'owner' })
    await browser.visit(async (req) => {
      req.session.role = 'owner'
      await call('save')(req)
      await browser.write({ role: 'viewer' })
      req.session.seen = true
    })
    expect(await browser.read()).toEqual({ role: 'viewer', seen: true })
  })

  test('changes to different items of a list are all kept, and none lands in another item', async () => {
    const [a, b, c] = ['a', 'b', 'c'].map((sku) => ({ sku, count: 1 }))
    const base = { cart: [a, b] }
    const more = (index) => (session) => session.cart[index].count++
    const [moreA, moreB] = [a, b].map((item) => ({ ...item, count: 2 }))
    expect(await overlap(base, more(0), ({ cart }) => cart.push(c), more(1))).toEqual({ cart: [moreA, moreB, c] })
    expect(await overlap(base, ({ cart }) => cart.reverse(), more(0))).toEqual({ cart: [moreA, b] })
    expect(await overlap(base, ({ cart }) => cart.unshift(c), more(1))).toEqual({ cart: [a, moreB] })
  })

  test('assigned objects that agree merge, as do changes in place', async () => {
    const addFile = (name) => (session) => Object.assign((session.files ??= {}), { [name]: 1 })
    const addDeep = (name) => (session) => Object.assign(((session.a ??= { v: 1 }).b ??= {}), { [name]: 1 })
    const spread = (name) => (session) => Object.assign(session, { files: { ...session.files, [name]: 1 } })
    expect(await overlap({}, addFile('a'), addFile('b'), addFile('c'))).toEqual({ files: { a: 1, b: 1, c: 1 } })
    expect(await overlap({}, addDeep('x'), addDeep('y'))).toEqual({ a: { v: 1, b: { x: 1, y: 1 } } })
    expect(await overlap({ files: { z: 1 } }, spread('a'), addFile('b'), spread('c'))).toEqual({
      files: { z: 1, a: 1, b: 1, c: 1 },
    })
    const [rename, promote] = [
      ({ org }) => Object.assign(org, { id: 2 }),
      ({ org }) => Object.assign(org, { role: 'owner' }),
    ]
    expect(await overlap({ org: viewer }, rename, promote)).toEqual({ org: { id: 2, role: 'owner' } })
  })

  const items = Array.from({ length: 10 }, (_, n) => ({ item: n }))
  test.each([
    ['push', { cart: [0] }, (session, item) => session.cart.push(item), { cart: [0, ...items] }],
    ['??= and push', {}, (session, item) => (session.cart ??= []).push(item), { cart: items }],
    ['a spread', {}, (session, item) => (session.cart = [...(session.cart ?? []), item]), { cart: items }],
    ['a nested push', {}, (session, item) => (session.cart ??= { items: [] }).items.push(item), { cart: { items } }],
    [
      "connect-flash's way",
      {},
      (session, item) => ((session.flash ||= {}).info ||= []).push(item),
      { flash: { info: items } },
    ],
    ['pushes of one item', {}, (session) => (session.cart ??= []).push(1), { cart: Array(10).fill(1) }],
    ["a Set's add", {}, (session, { item }) => (session.seen ??= new Set()).add(item), { seen: new Set(items.keys()) }],
    [
      "a Map's set",
      {},
      (session, item) => (session.by ??= new Map()).set(item.item, item),
      { by: new Map(items.entries()) },
    ],
  ])('ten appends by %s are all kept', async (_, base, add, expected) => {
    expect(await overlap(base, ...items.map((item) => (session) => add(session, item)))).toEqual(expected)
  })

  test('an append survives other changes to its list, and brings no removed item back', async () => {
    const base = { cart: [1, 2] }
    const [push, shift] = [({ cart }) => cart.push(3), ({ cart }) => cart.shift()]
    expect(await overlap(base, push, shift)).toEqual({ cart: [2, 3] })
    expect(await overlap(base, shift, push)).toEqual({ cart: [2, 3] })
    expect(await overlap(base, (session) => delete session.cart, push)).toEqual({ cart: [3] })
    expect(await overlap(base, push, assign({ cart: [] }))).toEqual({ cart: [] })
  })

  test('assigned lists are not joined', async () => {
    const loadRoles = (session) => (session.roles ??= ['user'])
    expect(await overlap({}, loadRoles, loadRoles)).toEqual({ roles: ['user'] })
    for (const base of [{}, { roles: [] }, { roles: ['user'] }]) {
      expect(await overlap(base, assign({ roles: ['owner'] }), assign({ roles: ['guest'] }))).toEqual({
        roles: ['guest'],
      })
      const sets = ['owner', 'guest'].map((role) => assign({ roles: new Set([role]) }))
      expect(await overlap(base, ...sets)).toEqual({ roles: new Set(['guest']) })
    }
  })

  test('a second save of one request appends only what is new', async () => {
    const browser = await new Browser(await start(world.redis)).write({ a: 1 })
    const finish = await browser.begin(async (req) => {
      req.session.cart ??= []
      req.session.cart.push(2)
      await call('save')(req)
      req.session.cart.push(3)
    })
    await browser.write({ cart: [1] })
    await finish()
    expect(await browser.read()).toEqual({ a: 1, cart: [1, 2, 3] })
  })

  test('a Date, Map, Set and Buffer come back, and a change in place to one is saved', async () => {
    const data = () => ({
      at: new Date(5),
      by: new Map([[1, new Date(6)]]),
      seen: new Set('ab'),
      bytes: Buffer.from('a'),
    })
    expect(await overlap(data())).toEqual(data())
    const changed = await overlap(
      data(),
      ({ at }) => at.setTime(7),
      ({ seen }) => seen.delete('a'),
      ({ seen }) => seen.delete('b'),
    )
    expect(changed).toEqual({ ...data(), at: new Date(7), seen: new Set() })
  })

  test('req.session is as good as a plain object', async () => {
    const browser = await new Browser(await start(world.redis)).write({ a: { b: 1 } })
    const { body } = await browser.visit(({ session }, res) => {
      const keys = []
      for (const key in Object.assign(session, { c: 2 })) keys.push(key)
      res.json([
        keys.sort(),
        structuredClone(session).a,
        require('node:util').inspect(session).includes('a: { b: 1 }'),
        'd' in session,
      ])
    })
    expect(body).toEqual([['a', 'c', 'cookie'], { b: 1 }, true, false])
  })
})

class Cart {
  get total() {
    return 0
  }
}
const nest = (depth, leaf) => Array.from({ length: depth }).reduce((a) => ({ a }), leaf)

test.each([
  ['an instance of Cart', () => new Cart()],
  ['more than 500 levels', () => nest(2000, 1)],
  ['a circular reference', () => ((loop) => Object.assign(loop, { one: loop, two: loop }))({})],
])('%s is refused by name', async (words, make) => {
  const app = await startApp(world.redis)
  const { status } = await new Browser(app).visit(
    (req, res) => Object.assign(req.session, { value: make() }) && res.end(),
  )
  expect([status, codes(app), app.errors[0].message]).toEqual([
    500,
    ['ERK_BAD_SESSION_DATA'],
    expect.stringContaining(words),
  ])
})

describe('a merge', () => {
  const name = fc.constantFrom('a', 'b', 'c', '__proto__', 'constructor')
  const parsed = (value) => JSON.parse(JSON.stringify(value))
  const data = fc.object({ key: name, values: [fc.nat(2), fc.constant(null)], maxDepth: 3, maxKeys: 4 }).map(parsed)
  const holds = (...property) => fc.assert(fc.property(...property), { seed: 1, numRuns: 500 })
  const merge = (base, mine, theirs) => new Edit(base, mine, new Map()).applyTo(theirs)

  const byName = ([one], [other]) => one.localeCompare(other)
  /** As sorted text, since toEqual passes over a field named `__proto__`. */
  const text = (value) =>
    JSON.stringify(value, (_name, part) =>
      part && typeof part === 'object' && !Array.isArray(part) ? Object.entries(part).sort(byName) : part,
    )

  test('with no change of mine leaves theirs', () => {
    holds(data, data, (base, theirs) => text(merge(base, parsed(base), theirs)) === text(theirs))
  })

  test('with no change of theirs gives mine', () => {
    holds(data, data, (base, mine) => text(merge(base, mine, parsed(base))) === text(mine))
  })

  test('keeps changes to different parts of one object', () => {
    holds(data, data, data, data, (left, right, myLeft, theirRight) => {
      const merged = merge(
        { in: { left, right } },
        { in: { left: myLeft, right } },
        { in: { left, right: theirRight } },
      )
      return text(merged) === text({ in: { left: myLeft, right: theirRight } })
    })
  })

  test('keeps a field named __proto__ a field', () => {
    const merged = merge({}, JSON.parse('{"__proto__":{"admin":true}}'), { a: 1 })
    expect([merged.admin, {}.admin, JSON.stringify(merged)]).toEqual([
      undefined,
      undefined,
      '{"a":1,"__proto__":{"admin":true}}',
    ])
  })

  test('looks at the bottom of deep data as seldom as at that of shallow data', () => {
    const readsAt = (depth) => {
      let reads = 0
      const leaf = (name) => Object.defineProperty({}, name, { enumerable: true, get: () => ++reads > 0 })
      merge(nest(depth, leaf('base')), nest(depth, leaf('mine')), nest(depth, leaf('theirs')))
      return reads
    }
    expect(readsAt(499)).toBe(readsAt(1))
  })
})
