const { randomUUID } = require('node:crypto')
const { setTimeout: sleep } = require('node:timers/promises')
const { clock } = require('../../support/kit-app')

const TTL_MS = 3_600_000
/** One load in this many gives a value for which the `ttl` function returns 0. */
const LOADS_PER_EXPIRED_VALUE = 5

/** A value says which key it is for, and when its load began. */
const newValue = (key) => ({ key, load: randomUUID(), began: clock() })

async function slowly(waitMs, result) {
  if (waitMs > 0) await sleep(waitMs)
  return result
}

/** The keys and tags are those of kit-app.js, so these calls and its routes reach each other's entries. */
function cacheCalls(kit, common) {
  const shared = kit.createCache(common)
  const local = kit.createCache({ ...common, local: true })
  const cacheFor = (kind) => (kind === 'local' ? local : shared)
  const tagsFor = (key) => [`tag:${key}`]
  const tagsOfValue = ({ key }) => tagsFor(key)
  const optionsFor = (kind, key) => ({ ttl: TTL_MS, tags: kind === 'late' ? tagsOfValue : tagsFor(key) })
  const wrapped = shared.wrap('wrapped', (key) => slowly(5, newValue(key)), { ttl: TTL_MS, tags: tagsOfValue })
  let timedLoads = 0

  return {
    getOrLoad: (kind, key, waitMs) =>
      cacheFor(kind).getOrLoad(`${kind}:${key}`, () => slowly(waitMs, newValue(key)), optionsFor(kind, key)),
    async getOrLoadMany(kind, keys, waitMs) {
      const load = (missing) =>
        slowly(waitMs, new Map(missing.map((name) => [name, newValue(name.slice(kind.length + 1))])))
      const names = keys.map((key) => `${kind}:${key}`)
      return { values: await cacheFor(kind).getOrLoadMany(names, load, { ttl: TTL_MS, tags: tagsOfValue }) }
    },
    async getOrLoadTimed(key, waitMs) {
      const ownLoads = []
      const load = () => {
        const value = { ...newValue(key), ttlMs: ++timedLoads % LOADS_PER_EXPIRED_VALUE ? TTL_MS : 0 }
        ownLoads.push(value.load)
        return slowly(waitMs, value)
      }
      const value = await shared.getOrLoad(`timed:${key}`, load, { ttl: ({ ttlMs }) => ttlMs, tags: tagsFor(key) })
      return { ...value, isOwnLoad: ownLoads.includes(value.load) }
    },
    wrapped: (key) => wrapped(key),
    get: (kind, key) => cacheFor(kind).get(`${kind}:${key}`),
    set: (kind, key, id) => cacheFor(kind).set(`${kind}:${key}`, { key, set: id }, optionsFor(kind, key)),
    invalidate(kind, key, means) {
      if (means === 'clear') return cacheFor(kind).clear()
      if (means === 'tag') return cacheFor(kind).invalidateTags(tagsFor(key))
      return kind === 'wrapped' ? wrapped.invalidate(key) : cacheFor(kind).invalidate(`${kind}:${key}`)
    },
  }
}

module.exports = { cacheCalls }
