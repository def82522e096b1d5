const { randomUUID } = require('node:crypto')
const express = require('express')
const { session } = require('express-redis-kit')
const { signIn } = require('express-redis-kit/testing')
const { Browser, listen, secret, useRedis } = require('../support')
const { runExample } = require('./run-example')

const world = useRedis()
beforeEach(() => world.redis.flushall())

const run = (heading, globals) => runExample('docs/sessions.md', heading, { redis: world.redis, secret, ...globals })
const checkPassword = async ({ query }) => query.user && { id: Number(query.user) }
const send = (browser, method, path, headers) => browser.visit(undefined, { method, path, headers })
const whoIs = async (browser) => (await browser.read({ path: '/session' })).userId

async function serve(app) {
  app.get('/session', (req, res) => res.json(req.session))
  return { url: await listen(app) }
}

/** The app of the first example, which the next ones add to. */
async function startSite() {
  const app = express()
  const { sessions } = await run('Sign in and out', { app, checkPassword })
  const site = await serve(app)
  const logIn = async (query, headers) => {
    const browser = new Browser(site)
    await send(browser, 'POST', `/login?${query}`, headers)
    return browser
  }
  return { app, sessions, logIn }
}

test('Sign in and out', async () => {
  const { logIn } = await startSite()
  const [stranger, browser, remembered] = [await logIn(''), await logIn('user=1'), await logIn('user=1&remember=1')]
  const minutesLeft = async ({ id }) => Math.floor((await world.redis.pttl(`erk:s1:{${id}}`)) / 60_000)
  expect([await whoIs(stranger), await whoIs(browser)]).toEqual([undefined, 1])
  expect([await minutesLeft(browser), await minutesLeft(remembered)]).toEqual([30, 30 * 24 * 60])

  await send(browser.copy(), 'POST', '/logout')
  expect([await whoIs(browser), await whoIs(remembered)]).toEqual([undefined, 1])
})

test("Show a user's devices", async () => {
  const { app, sessions, logIn } = await startSite()
  await run("Show a user's devices", { app, sessions })
  const [laptop, phone, tablet] = await Promise.all(
    ['laptop', 'phone', 'tablet'].map((name) => logIn('user=1', { 'User-Agent': name })),
  )
  const devices = await laptop.read({ path: '/devices' })
  const current = Object.fromEntries(devices.map((device) => [device.userAgent, device.current]))
  expect(current).toEqual({ laptop: true, phone: false, tablet: false })

  const path = `/devices/${devices.find(({ userAgent }) => userAgent === 'phone').handle}`
  expect((await send(await logIn('user=2'), 'DELETE', path)).status).toBe(404)
  expect((await send(laptop, 'DELETE', path)).status).toBe(204)
  expect([(await send(phone, 'GET', '/devices')).status, await whoIs(tablet)]).toEqual([401, 1])

  await send(laptop, 'DELETE', '/devices')
  expect([await whoIs(laptop), await whoIs(tablet)]).toEqual([1, undefined])
})

test('Count or spend safely', async () => {
  const { app, logIn } = await startSite()
  await run('Count or spend safely', { app })
  const browser = await logIn('user=1')
  const counts = await Promise.all(Array.from({ length: 20 }, () => browser.read({ path: '/visits' })))
  expect(new Set(counts).size).toBe(20)
})

test("End a tenant's sessions", async () => {
  await signIn(session({ redis: world.redis, secret, indexes: { tenant: () => 'acme' } }), { userId: 1 })
  expect((await run("End a tenant's sessions")).ended).toBe(1)
})

test('Change the secret', async () => {
  const [oldSecret, newSecret] = [randomUUID(), randomUUID()]
  const serveWith = (secret) => serve(express().use(session({ redis: world.redis, secret, saveUninitialized: true })))
  const browser = new Browser(await serveWith(oldSecret))
  await send(browser, 'GET', '/session')
  const { id } = browser

  const app = express()
  await run('Change the secret', { app, oldSecret, newSecret })
  browser.app = await serve(app)
  expect((await send(browser, 'GET', '/session', { 'X-Forwarded-Proto': 'https' })).setCookie).toMatch(/; Secure/)

  browser.app = await serveWith(newSecret)
  await send(browser, 'GET', '/session')
  expect(browser.id).toBe(id)
})
