// Testing your own app with jest: a real Redis, and a prefix for each test, so that none sees another's keys.
const { randomUUID } = require('node:crypto')
const express = require('express')
const { createRedis, rateLimit, session } = require('express-redis-kit')
const request = require('supertest')
const { startRedis } = require('../../scripts/servers')

/** Your app takes `redis` and `prefix` from its caller. */
function createApp({ redis, prefix }) {
  const app = express()
  app.use(rateLimit({ redis, prefix, limit: 2, window: '1h' }), session({ redis, prefix, secret: 'only for tests' }))
  app.get('/visits', (req, res) => {
    req.session.visits = (req.session.visits ?? 0) + 1
    res.json(req.session.visits)
  })
  return app
}

let redis
let browser

beforeAll(async () => {
  // In your project: the URL of a Redis that is there for tests, such as your CI's service container.
  const { url } = await startRedis()
  redis = createRedis(url)
  await redis.ping()
})
// Jest exits by itself once the client is closed.
afterAll(() => redis.quit())

beforeEach(() => {
  // An agent keeps its cookies, as a browser does.
  browser = request.agent(createApp({ redis, prefix: `test:${randomUUID()}:` }))
})

test('a session counts visits', async () => {
  await browser.get('/visits').expect('1')
  await browser.get('/visits').expect('2')
})

test('the third request is denied', async () => {
  for (const status of [200, 200, 429]) await browser.get('/visits').expect(status)
})
