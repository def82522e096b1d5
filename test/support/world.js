const { randomUUID } = require('node:crypto')
const { connect, startTestRedis } = require('./redis')

/** The code of each error that the parts of an app or a world have reported. */
const codes = ({ errors }) => errors.map(({ code }) => code)

/** The options that make a part report to `reporter.errors`, and wait long enough for a loaded machine. */
const reportingTo = (reporter) => ({ timeout: '10s', onError: (error) => reporter.errors.push(error) })

/** Starts a Redis for the test file, and gives each test a `prefix` and a list of `errors` of its own. */
function useRedis(start = startTestRedis) {
  const world = {
    errors: [],
    codes: () => codes(world),
    common: (redis) => ({ redis, prefix: world.prefix, ...reportingTo(world) }),
    keys: (kind) => world.redis.keys(`${world.prefix}${kind}:*`),
  }
  beforeAll(async () => {
    world.server = await start()
    world.redis = world.server.redis ?? (await connect(world.server.place ?? world.server.url))
  })
  beforeEach(() => {
    world.prefix = `${randomUUID().slice(0, 8)}:`
    world.errors = []
  })
  return world
}

module.exports = { codes, reportingTo, useRedis }
