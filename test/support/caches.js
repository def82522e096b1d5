const main = require('express-redis-kit')
const { LEASE_LENGTH, decodeEntry, encodeEntry } = require('../../dist/cache/entry')
const { connect } = require('./redis')
const { gate, until } = require('./waiting')
const { codes, useRedis } = require('./world')

/** `useRedis`, where `open` makes a cache as another instance would, and `codes` names each code once. */
function useCaches(start) {
  const world = Object.assign(useRedis(start), {
    async open({ at = world.server.place ?? world.server.url, kit = main, ...options } = {}) {
      return kit.createCache({ ...world.common(await connect(at, {}, kit)), ...options })
    },
    codes: () => [...new Set(codes(world))],
  })
  return world
}

/** Gives each test `cache` and `other` in the world, as on two instances. A test fails if either reports an error. */
function withTwoCaches(world, options) {
  beforeEach(async () => {
    ;[world.cache, world.other] = await Promise.all([world.open(options), world.open(options)])
  })
  afterEach(() => expect(world.errors).toEqual([]))
  return world
}

/** A loader that stops until `open()`, and then returns `value`, or throws it if it is an error. */
function slowLoader(value) {
  const { pass, ...controls } = gate()
  const loader = jest.fn(async () => {
    await pass()
    if (value instanceof Error) throw value
    return value
  })
  return Object.assign(loader, controls)
}

/** Makes entries older, as Redis's clock would. */
async function age(world, milliseconds) {
  for (const key of await world.keys('c2')) {
    const [bytes, ttl] = [await world.redis.getBuffer(key), await world.redis.pttl(key)]
    const entry = bytes && decodeEntry(key, bytes)
    if (!entry) continue
    await world.redis.set(key, encodeEntry(key, { ...entry, madeAt: entry.madeAt - milliseconds }))
    await world.redis.pexpire(key, ttl - milliseconds)
  }
}

/** The keys whose string begins with a lease that a load or a write holds, and those that hold an entry behind it. */
async function cacheKeys(world) {
  const keys = await world.keys('c2')
  const starts = await Promise.all(keys.map((key) => world.redis.getrange(key, 0, LEASE_LENGTH)))
  return {
    leased: keys.filter((_, index) => /^[LW]/.test(starts[index])),
    stored: keys.filter((_, index) => starts[index].length > LEASE_LENGTH),
  }
}

/** Starts `act`, and resolves with `{ result }` when its claim on a lease has run. A read runs no GETRANGE. */
async function waiting(world, act) {
  const claims = async () => (await world.redis.info('commandstats')).match(/cmdstat_getrange:calls=(\d+)/)?.[1]
  const before = await claims()
  const result = Promise.resolve(act())
  result.catch(() => {})
  await until(async () => (await claims()) !== before)
  return { result }
}

module.exports = { age, cacheKeys, slowLoader, useCaches, waiting, withTwoCaches }
