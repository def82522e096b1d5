const { randomUUID } = require('node:crypto')
const express = require('express')
const request = require('supertest')
const { createLimiter, rateLimit } = require('express-redis-kit')
const { listen } = require('./instances')
const { answerError } = require('./kit-app')
const { reportingTo, useRedis } = require('./world')

/** Serves `middleware` behind one trusted proxy. A request gets its `req.rateLimit`, under the status in `?status`. */
async function serveLimiter(middleware, { trustProxy = 1 } = {}) {
  const app = express()
  if (trustProxy !== 'unset') app.set('trust proxy', trustProxy)
  app.use(express.json(), middleware)
  app.use((req, res) => res.status(Number(req.query.status ?? 200)).json(req.rateLimit ?? null))
  return request(await listen(app.use(answerError)))
}

/** `useRedis`, emptied before each test. Its limiters have the default prefix and names of their own. */
function useLimiters() {
  const world = Object.assign(useRedis(), {
    options: (more) => ({ redis: world.redis, name: randomUUID(), ...reportingTo(world), ...more }),
    limiter: (options) => createLimiter(world.options(options)),
    middleware: (options) => rateLimit(world.options(options)),
    /** The keys of the limiters' clients. */
    clientKeys: () => world.redis.keys('*rq1:*'),
    serve: (options, app) => serveLimiter(world.middleware(options), app),
  })
  beforeEach(() => world.server.reset())
  return world
}

module.exports = { serveLimiter, useLimiters }
