const express = require('express')
const { createClientPool, createSentinel } = require('redis')
const request = require('supertest')
const kit = require('express-redis-kit')
const { atEnd, connect, listen, startRedis } = require('./support')

let server
let redis
beforeAll(async () => {
  server = await startRedis()
  redis = await connect(server.url)
})

describe.each(['session', 'rateLimit', 'responseCache'])('%s', (name) => {
  test('mounted without a call, it says to call it', async () => {
    const app = express().use(kit[name], (error, _req, res, _next) => res.send(error.message))
    const { text } = await request(await listen(app)).get('/')
    expect(text).toMatch(`${name}() was mounted without being called`)
  })

  test('given the client in place of the options, it says to wrap it', () => {
    expect(() => kit[name](redis)).toThrow('such as { redis }')
  })

  test('given a URL, or a client that hides its settings, it points to createRedis', () => {
    const sentinel = createSentinel({ name: 'main', sentinelRootNodes: [{ host: server.host, port: server.port }] })
    for (const redis of [sentinel, createClientPool({ url: server.url })])
      expect(() => kit[name]({ redis })).toThrow(/createSentinel\(\) or createClientPool.*give them to createRedis/)
    expect(() => kit[name]({ redis: server.url })).toThrow('Give the URL to createRedis()')
  })
})

test("session() says where another package's options go, and does not suggest them", () => {
  const open = (options) => () => kit.session({ redis, secret: 'a secret', ...options })
  expect(open({ maxAge: 1000 })).toThrow('maxAge must be given inside cookie')
  expect(open({ ttl: 60 })).toThrow('ttl must be given as idleTimeout')
  expect(open({ client: redis })).toThrow('It takes redis, ')
})

test('many local tiers on one client are not taken for a leak', () => {
  const client = kit.createRedis(`${server.url}/1`)
  atEnd(() => client.quit())
  for (let index = 0; index < 12; index++) kit.createCache({ redis: client, local: true })
  // Node marks the listeners of an event that it has warned about.
  expect(Object.keys(client._events).filter((event) => client._events[event]?.warned)).toEqual([])
})

test('a limit too large to be exact says how large it may be', () => {
  expect(() => kit.rateLimit({ redis, limit: 1e15, window: '1d' })).toThrow('from 0 to 999999999999999')
  expect(kit.rateLimit({ redis, name: 'bytes', limit: 1e9, window: '1d' })).toBeInstanceOf(Function)
})
