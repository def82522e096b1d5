const fc = require('fast-check')
const { MAX_DEPTH, deserialize, serialize } = require('../../dist/shared/serializer')

const write = (value) => serialize(value, (what) => new Error(what))
const copy = (value) => deserialize(write(value))
const key = fc.oneof(fc.string(), fc.constant('$'))

test('any value survives, and is written the same way again', () => {
  const leaves = [fc.jsonValue(), fc.double(), fc.date({ noInvalidDate: true }), fc.constant(undefined)]
  const values = fc.anything({ key, values: leaves, withBigInt: true, withMap: true, withSet: true })
  const survives = (value) => {
    expect(copy(value)).toEqual(value)
    expect(write(copy(value))).toBe(write(value))
  }
  fc.assert(fc.property(values, survives), { seed: 1, numRuns: 500 })
})

test('plain data is written as JSON, and JSON is never taken for another type', () => {
  const plain = { cart: [{ id: 1, note: '{"$":' }], user: null }
  expect(write(plain)).toBe(JSON.stringify(plain))
  const lookalike = { since: { $: ['Date', 0] } }
  expect(deserialize(JSON.stringify(lookalike))).toEqual(lookalike)
  expect(copy(lookalike)).toEqual(lookalike)
})

test('__proto__ stays a field', () => {
  for (const more of ['', ',"$":1']) {
    const value = copy([new Date(0), JSON.parse(`{"__proto__":{"admin":true}${more}}`)])[1]
    expect([value.admin, Object.keys(value)[0]]).toEqual([undefined, '__proto__'])
  }
})

test('an instance that would lose behaviour is refused by the name of its class', () => {
  class User {
    get isBanned() {
      return true
    }
  }
  class Admin extends User {}
  class Counter {
    add = () => 1
  }
  class Registry extends Map {
    find() {}
  }
  class Page extends Array {
    next() {}
  }
  for (const Class of [User, Admin, Counter, Registry, Page, Error, WeakMap, Float64Array])
    expect(() => write({ deep: [new Class()] })).toThrow(`an instance of ${Class.name} `)
  expect(() => write(Object.assign([1], { total: 9 }))).toThrow('named fields')
})

test('an instance with toJSON, or with fields alone, is data', () => {
  class Point {
    x = 1
  }
  class Rows extends Array {}
  const value = [new Point(), new URL('http://a.test/'), Rows.of(1), Object.create(null), { toJSON: () => 7 }]
  expect(copy(value)).toEqual([{ x: 1 }, 'http://a.test/', [1], {}, 7])
})

test.each([(inner) => [inner], (inner) => ({ $: inner }), (inner) => new Map([[1, inner]])])(
  'nesting is limited (%#)',
  (nest) => {
    let value = 1
    for (let level = 0; level < MAX_DEPTH; level++) value = nest(value)
    expect(write(copy(value))).toBe(write(value))
    expect(() => write(nest(value))).toThrow('more than 500 levels')
  },
)
