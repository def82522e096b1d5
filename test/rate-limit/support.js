const { randomUUID } = require('node:crypto')
const express = require('express')
const request = require('supertest')
const { createLimiter, rateLimit } = require('express-redis-kit')
const { connect, listen, startRedis } = require('../support')

const ALGORITHMS = ['fixed-window', 'sliding-log', 'sliding-counter', 'token-bucket']

/** Serves `middleware` behind one trusted proxy. A request gets its `req.rateLimit`, under the status in `?status`. */
async function serve(middleware, { trustProxy = 1 } = {}) {
  const app = express().set('trust proxy', trustProxy).use(express.json(), middleware)
  app.use((req, res) => res.status(Number(req.query.status ?? 200)).json(req.rateLimit ?? null))
  app.use((error, _req, res, _next) =>
    res.status(error.status ?? 500).json({ code: error.code, message: error.message }),
  )
  return request(await listen(app))
}

/** Starts Redis for a test file. Its limiters have names of their own, and what they report goes to `errors`. */
function useRedis() {
  const kit = {
    errors: [],
    codes: () => kit.errors.map(({ code }) => code),
    options: (more) => ({
      redis: kit.redis,
      name: randomUUID(),
      timeout: '10s',
      onError: (error) => kit.errors.push(error),
      ...more,
    }),
    limiter: (options) => createLimiter(kit.options(options)),
    middleware: (options) => rateLimit(kit.options(options)),
    serve: (options, app) => serve(kit.middleware(options), app),
  }
  beforeAll(async () => {
    kit.server = await startRedis()
    kit.redis = await connect(kit.server.url)
  })
  beforeEach(async () => {
    kit.errors = []
    await kit.redis.flushall()
  })
  return kit
}

/** The results of `times` calls, made one after the other. */
async function repeat(times, call) {
  const results = []
  for (let index = 0; index < times; index++) results.push(await call(index))
  return results
}

const statuses = (times, send) => repeat(times, async (index) => (await send(index)).status)

module.exports = { ALGORITHMS, repeat, serve, statuses, useRedis }
