const { randomUUID } = require('node:crypto')
const { createCache } = require('express-redis-kit')
const { connect, gate, startRedis, until } = require('../support')

/** Starts a Redis for the file, and gives each test a prefix of its own. `open` makes a cache as another instance would. */
function useCaches(start = startRedis) {
  const world = {
    async open({ at = world.server.place ?? world.server.url, ...options } = {}) {
      return createCache({ ...world.common(await connect(at)), ...options })
    },
    common: (redis) => ({ redis, prefix: world.prefix, timeout: '10s', onError: (error) => world.errors.push(error) }),
    codes: () => [...new Set(world.errors.map(({ code }) => code))],
    keys: (kind) => world.redis.keys(`${world.prefix}${kind}:*`),
  }
  beforeAll(async () => {
    world.server = await start()
    world.redis = await connect(world.server.place ?? world.server.url)
  })
  beforeEach(() => {
    world.prefix = `${randomUUID().slice(0, 8)}:`
    world.errors = []
  })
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
  for (const key of await world.keys('c1')) {
    await world.redis.setrange(key, 16, (await world.redis.getrange(key, 16, 28)) - milliseconds)
    await world.redis.pexpire(key, (await world.redis.pttl(key)) - milliseconds)
  }
}

/** Starts `act`, and resolves with `{ result }` when its claim on a lease has run. Only a claim runs GETRANGE. */
async function waiting(world, act) {
  const claims = async () => (await world.redis.info('commandstats')).match(/cmdstat_getrange:calls=(\d+)/)?.[1]
  const before = await claims()
  const result = Promise.resolve(act())
  result.catch(() => {})
  await until(async () => (await claims()) !== before)
  return { result }
}

const times = (count, act) => Promise.all(Array.from({ length: count }, (_, index) => act(index)))

module.exports = { age, slowLoader, times, useCaches, waiting }
