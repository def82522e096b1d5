// Runs the commands that the manual shows, in order, and compares what they print but for numbers and handles.
const fs = require('node:fs')
const path = require('node:path')
const express = require('express')
const request = require('supertest')
const { createCache, rateLimit, responseCache, session } = require('express-redis-kit')
const { checkout, connect, listen, plainClient, runCommand, startRedis, times, until } = require('../support')

const BROWSERS = ['Mozilla/5.0 (iPhone) Safari/605.1.15', 'python-requests/2.32.3']

async function startShop() {
  const server = await startRedis({ args: ['--maxmemory', '64mb', '--maxmemory-policy', 'noeviction'] })
  const common = { redis: await connect(server.url), timeout: '5s', onError() {} }
  const app = express().set('trust proxy', 'loopback')
  const cost = (req) => Number(req.query.cost)
  const keyGenerator = (req) => req.params.customer
  app.get('/api/:customer', rateLimit({ ...common, name: 'api', limit: 1000, window: '1h', keyGenerator, cost }))
  app.post('/sign-in/:user', rateLimit({ ...common, name: 'sign-in', limit: 5, window: '15m', blockFor: '1h' }))
  app.post('/sign-in/:user', session({ ...common, secret: 'a secret that only the tests know' }), (req, res) => {
    req.session.userId = req.params.user
    res.end()
  })
  app.get('/products/:id', responseCache({ ...common, ttl: '1h', tags: (req) => [`product:${req.params.id}`] }))
  const url = await listen(app.use((_req, res) => res.send('ok')))

  for (const [customer, used] of Object.entries({ acme: 1000, globex: 412, initech: 37 }))
    await request(url).get(`/api/${customer}?cost=${used}`).expect(200)
  for (const [index, browser] of BROWSERS.entries()) {
    const address = ['198.51.100.7', '203.0.113.99'][index]
    await request(url).post('/sign-in/42').set({ 'User-Agent': browser, 'X-Forwarded-For': address }).expect(200)
  }
  const cache = createCache(common)
  await times(300, (key) => cache.set(`report:${key}`, 'x'.repeat(80_000)))
  await until(async () => /api.*sign-in/s.test((await runCommand(['limits', 'list', '--redis', server.url])).stdout))
  return { url: server.url, shop: url }
}

/** Leaves out what differs from run to run. */
const shapeOf = (text) =>
  text
    .trim()
    .replace(/^[\w-]{12,}(?= +\d{4}-)/gm, 'handle')
    .replace(/[█░]+/g, 'bar')
    .replace(/\d[\d,.]*( [kM]?B|ms|[smh]\b)?/g, '0')
    .replace(/ +/g, ' ')

test.each(['docs/operations.md', 'README.md'])('the commands in %s print what it shows', async (page) => {
  const { url, shop } = await startShop()
  const file = path.join(checkout, page)
  const manual = fs.readFileSync(file, 'utf8')
  const steps = [...manual.matchAll(/^\$ npx express-redis-kit (.*)\n((?:(?!\$ |```).*\n)*)/gm)]
  expect(steps.length).toBeGreaterThan(0)
  let isDemoted = false
  for (const { 1: words, 2: shown, index } of steps) {
    if (!isDemoted && manual.slice(0, index).includes('### Redis failed over')) {
      const master = await startRedis({ args: ['--repl-diskless-sync', 'yes', '--repl-diskless-sync-delay', '3600'] })
      isDemoted = await plainClient(url).replicaof(master.host, master.port)
    }
    for (const id of [7, 8]) await request(shop).get(`/products/${id}`).expect(200)
    const { stdout, stderr } = await runCommand(words.split(' '), { REDIS_URL: url })
    expect([words, shapeOf(stdout + stderr)]).toEqual([words, shapeOf(shown)])
  }
})
