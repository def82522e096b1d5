const { ALGORITHMS, startInstance, useLimiters } = require('../support')

const kit = useLimiters()
let instances

function createApp({ url, algorithms }) {
  const { createRedis, rateLimit } = require('express-redis-kit')
  const app = require('express')()
  const common = { redis: createRedis(url), timeout: '20s', window: '1d', onOutage: 'deny' }
  const answer = (_req, res) => res.end()
  for (const algorithm of algorithms) {
    const limits = [
      { name: 'user', limit: 40, keyGenerator: (req) => req.query.user },
      { name: 'address', limit: 100 },
    ]
    app.get(`/one/${algorithm}`, rateLimit({ ...common, name: 'one', algorithm, limit: 100 }), answer)
    app.get(`/two/${algorithm}`, rateLimit({ ...common, name: 'two', algorithm, limits }), answer)
  }
  return app
}

beforeAll(async () => {
  const settings = { url: kit.server.url, algorithms: ALGORITHMS }
  instances = await Promise.all([1, 2, 3].map(() => startInstance(createApp, settings)))
})

async function flood(path, requests) {
  const counts = {}
  const send = async (_, index) => {
    const response = await fetch(instances[index % 3].url + path)
    await response.text()
    counts[response.status] = (counts[response.status] ?? 0) + 1
  }
  await Promise.all(Array.from({ length: requests }, send))
  return counts
}

describe.each(ALGORITHMS)('%s in three processes', (algorithm) => {
  test('exactly 100 of 450 requests pass a limit of 100', async () => {
    expect(await flood(`/one/${algorithm}`, 450)).toEqual({ 200: 100, 429: 350 })
  })

  test('what one limit denies costs the other nothing', async () => {
    expect(await flood(`/two/${algorithm}?user=a`, 90)).toEqual({ 200: 40, 429: 50 })
    expect(await flood(`/two/${algorithm}?user=b`, 60)).toEqual({ 200: 40, 429: 20 })
    expect(await flood(`/two/${algorithm}?user=c`, 30)).toEqual({ 200: 20, 429: 10 })
  })
})
