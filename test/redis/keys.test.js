const slotOf = require('cluster-key-slot')
const fc = require('fast-check')
const { keyPart, readPrefix } = require('../../dist/redis/keys')

const awkward = fc.string({
  unit: fc.constantFrom('{', '}', '#', ':', 'a', ' ', '\n', '\ud800', '\ud801'),
  maxLength: 3,
})
const anyText = fc.oneof(awkward, fc.string({ unit: 'binary', maxLength: 300, size: 'max' }))
const nameOf = (texts) => Buffer.from(texts.map(keyPart).join('')).toString('latin1')

test('different texts never name one key', () => {
  const owners = new Map()
  for (const texts of fc.sample(fc.array(awkward, { minLength: 1, maxLength: 3 }), { seed: 1, numRuns: 20_000 })) {
    owners.set(nameOf(texts), new Set(owners.get(nameOf(texts))).add(JSON.stringify(texts)))
  }
  expect([...owners.values()].filter((texts) => texts.size > 1)).toEqual([])
  expect(keyPart(keyPart('é').slice(1, -1))).not.toBe(keyPart('é'))
})

test('only the first part picks the slot, by its whole text, and a name stays short', () => {
  const property = fc.property(anyText, anyText, (home, detail) => {
    expect(slotOf(`erk:a1:${nameOf([home, detail])}`)).toBe(slotOf(keyPart(home).slice(1, -1)))
    expect(nameOf([home]).length).toBeLessThanOrEqual(130)
  })
  fc.assert(property, { seed: 2, numRuns: 500 })
})

test('a prefix may hold a whole hash tag, and no other brace', () => {
  expect(readPrefix('{app}:', 'prefix')).toBe('{app}:')
  for (const prefix of ['a{', '{}', 'a}']) expect(() => readPrefix(prefix, 'prefix')).toThrow('prefix must be')
})
