const slotOf = require('cluster-key-slot')
const fc = require('fast-check')
const { escapeKeyPart, parsePrefix } = require('../../dist/redis/keys')
const { ScopedClient } = require('../../dist/redis/scoped-client')
const { startTestRedis } = require('../support')

const awkward = fc.string({
  unit: fc.constantFrom('{', '}', '#', ':', 'a', ' ', '\n', '\ud800', '\ud801'),
  maxLength: 3,
})
const anyText = fc.oneof(awkward, fc.string({ unit: 'binary', maxLength: 300, size: 'max' }))
const scoped = (hashTag) => new ScopedClient({ redis, prefix: 'erk:', timeout: 500, hashTag })
const nameOf = (client, texts) => Buffer.from(client.key('a1', ...texts)).toString('latin1')

let redis
beforeAll(async () => {
  redis = (await startTestRedis()).redis
})

test.each(['first', 'last'])('different texts never name one key, with hashTag %s', (hashTag) => {
  const client = scoped(hashTag)
  const owners = new Map()
  for (const texts of fc.sample(fc.array(awkward, { minLength: 1, maxLength: 3 }), { seed: 1, numRuns: 20_000 })) {
    owners.set(nameOf(client, texts), new Set(owners.get(nameOf(client, texts))).add(JSON.stringify(texts)))
  }
  expect([...owners.values()].filter((texts) => texts.size > 1)).toEqual([])
  expect(escapeKeyPart(escapeKeyPart('é'))).not.toBe(escapeKeyPart('é'))
})

test('only the first part picks the slot, by its whole text, and a name stays short', () => {
  const client = scoped('first')
  const property = fc.property(anyText, anyText, (tag, detail) => {
    expect(slotOf(nameOf(client, [tag, detail]))).toBe(slotOf(escapeKeyPart(tag)))
    expect(escapeKeyPart(tag).length).toBeLessThanOrEqual(128)
  })
  fc.assert(property, { seed: 2, numRuns: 500 })
})

test('a prefix may hold a whole hash tag, and no other brace', () => {
  expect(parsePrefix('{app}:', 'prefix')).toBe('{app}:')
  for (const prefix of ['a{', '{}', 'a}']) expect(() => parsePrefix(prefix, 'prefix')).toThrow('prefix must be')
})
