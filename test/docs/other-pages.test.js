// The examples of the pages that are not about one part.
const express = require('express')
const request = require('supertest')
const { atEnd, secret, useRedis } = require('../support')
const { runExample } = require('./run-example')

const world = useRedis()
const handler = (_req, res) => res.end()

describe('testing your app', () => {
  const run = (heading, globals) => runExample('docs/testing-your-app.md', heading, globals)

  test('start a Redis', async () => {
    const [beforeEach, afterAll] = [jest.fn(), jest.fn()]
    await run('Start a Redis', { beforeEach, afterAll })
    await expect(beforeEach.mock.calls[0][0]()).resolves.toBeUndefined()
    await expect(afterAll.mock.calls[0][0]()).resolves.toBeUndefined()
  })

  test('sign a user in', async () => {
    const { response } = await run('Sign a user in', { redis: world.redis, secret, app: express() })
    expect(response.body.userId).toBe(42)
  })

  test('test a cached page', async () => {
    const { second } = await run('Test a cached page', { redis: world.redis, app: express(), handler })
    expect(second.headers['cache-status']).toContain('; hit')
  })

  test('test an outage', async () => {
    const { testRedis, during, after } = await run('Test an outage', { app: express().set('env', 'test'), handler })
    await testRedis.stop()
    expect([during.status, after.status]).toEqual([503, 200])
  })
})

test('tracing: report to OpenTelemetry', async () => {
  const { hasSubscribers } = require('node:diagnostics_channel')
  const { stop } = await runExample('docs/monitoring.md', 'Report to OpenTelemetry')
  expect(hasSubscribers('express-redis-kit:cache:hit')).toBe(true)
  stop()
  expect(hasSubscribers('express-redis-kit:cache:hit')).toBe(false)
})

test('security: a safe start', async () => {
  const app = express()
  await runExample('docs/security.md', 'A safe start', { app, redis: world.redis, secret })
  app.use((req, res) => res.json(Object.assign(req.session, { userId: 1 })))
  const { headers } = await request(app).get('/').set('X-Forwarded-Proto', 'https').expect('X-RateLimit-Limit', '300')
  expect(headers['set-cookie'][0]).toMatch(/^__Host-sid=.*HttpOnly; Secure; SameSite=Lax/)
})

test('NestJS: sessions, a limit and an injected cache', async () => {
  const { Controller, Get, Inject, Logger, Module, Session } = require('@nestjs/common')
  Logger.overrideLogger(false)
  const { redis } = world
  const { cacheProvider } = await runExample('docs/recipes.md', 'Inject the cache', { redis })

  class Reports {
    constructor(cache) {
      this.cache = cache
    }
    async get(session) {
      session.visits = (session.visits ?? 0) + 1
      return { visits: session.visits, first: await this.cache.getOrLoad('first visit', () => session.visits) }
    }
  }
  class AppModule {}
  // The tests are JavaScript, so they call the decorators as functions.
  Controller('reports')(Reports)
  Inject('CACHE')(Reports, undefined, 0)
  Get()(Reports.prototype, 'get', Object.getOwnPropertyDescriptor(Reports.prototype, 'get'))
  Session()(Reports.prototype, 'get', 0)
  Module({ controllers: [Reports], providers: [cacheProvider] })(AppModule)

  const { app } = await runExample('docs/recipes.md', 'Use NestJS', { AppModule, redis, secret })
  await app.init()
  atEnd(() => app.close())
  const browser = request.agent(app.getHttpServer())
  await browser.get('/reports').expect({ visits: 1, first: 1 })
  await browser.get('/reports').expect({ visits: 2, first: 1 })
  await browser.get('/reports').expect(429)
})
