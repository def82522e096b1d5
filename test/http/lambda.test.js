const serverlessExpress = require('@codegenie/serverless-express')
const express = require('express')
const { responseCache, session } = require('express-redis-kit')
const { age, cacheKeys, secret, useRedis } = require('../support')

const world = useRedis()
afterEach(() => expect(world.errors).toEqual([]))

/** Returns a function that calls the app as API Gateway does. */
function deploy(...middleware) {
  const handler = serverlessExpress({ app: express().use(...middleware) })
  return async (method = 'GET', body = undefined) => {
    const headers = { host: 'shop.test', 'content-type': 'application/json' }
    const requestContext = { http: { method, sourceIp: '203.0.113.9' } }
    const answer = await handler(
      { version: '2.0', rawPath: '/', rawQueryString: '', headers, body, requestContext },
      {},
    )
    return { ...answer, cache: answer.headers['cache-status'] }
  }
}

const sessions = () => session({ ...world.common(world.redis), secret })
const pages = (options) => responseCache({ ...world.common(world.redis), ttl: '1m', ...options })

test.each([0, 1, 2, 3, 'a timer'])('a new session is saved before the answer, after a wait of %s', async (wait) => {
  let ended
  const invoke = deploy(sessions(), async (req, res) => {
    if (wait === 'a timer') await new Promise(setImmediate)
    for (let microtask = 0; microtask < wait; microtask++) await Promise.resolve()
    req.session.cart = [1]
    ended = [res.json('saved').writableEnded, res.finished, res.headersSent]
  })
  expect(await invoke()).toMatchObject({ statusCode: 200, body: '"saved"', cookies: [expect.stringMatching('sid')] })
  expect([(await world.keys('s1')).length, ended]).toEqual([1, [true, true, true]])
})

test('a store and a purge are done before the answer', async () => {
  let runs = 0
  const invoke = deploy(sessions(), pages(), express.json(), (req, res) => res.json(req.body?.echo ?? ++runs))
  expect((await invoke()).body).toBe('1')
  expect([(await world.keys('c2')).length, (await cacheKeys(world)).leased]).toEqual([1, []])
  expect(await invoke()).toMatchObject({ body: '1', cache: expect.stringMatching('hit') })
  expect((await invoke('POST', '{"echo":"posted"}')).body).toBe('"posted"')
  expect(await world.redis.exists(`${world.prefix}cp2:{}`)).toBe(0)
  expect((await invoke()).body).toBe('2')
})

test('a stale response is refreshed before the answer, since nothing runs after it', async () => {
  let runs = 0
  const invoke = deploy(pages({ staleWhileRevalidate: '1h' }), (_req, res) =>
    res.status(++runs < 3 ? 200 : 500).json(runs),
  )
  await invoke()
  await age(world, 61_000)
  expect([(await invoke()).body, (await cacheKeys(world)).leased, (await invoke()).body]).toEqual(['2', [], '2'])
  await age(world, 61_000)
  expect(await invoke()).toMatchObject({ statusCode: 200, body: '2' })
})
