const { execFile, spawn } = require('node:child_process')
const { once } = require('node:events')
const fs = require('node:fs')
const path = require('node:path')
const { promisify } = require('node:util')
const express = require('express')
const request = require('supertest')
const {
  createCache,
  createLimiter,
  createRedis,
  KitError,
  rateLimit,
  responseCache,
  session,
} = require('express-redis-kit')
const { signIn } = require('express-redis-kit/testing')
const support = require('../support')

const { checkout, emptyFolder, listen, plainClient, run, secret, startRedis, startTestRedis, until } = support

async function startNamed() {
  const { port } = await startRedis({ args: ['--requirepass', 'p@ss'] })
  return startTestRedis({ url: `redis://:p%40ss@127.0.0.1:${port}/2` })
}

function appOn(redis, sessionOptions) {
  const common = { redis, onError() {} }
  const sessions = session({ ...common, secret, ...sessionOptions })
  const app = express()
    .use(rateLimit({ ...common, name: 'app', limit: 2, window: '1h' }), sessions)
    .use((req, res) => res.json({ user: req.session.userId }))
  return { app, sessions }
}

const pidOf = async (redis) => Number(/process_id:(\d+)/.exec(await redis.info('server'))[1])

function isRunning(pid) {
  try {
    return process.kill(pid, 0)
  } catch {
    return false
  }
}

describe.each([
  ['a throwaway server', () => startTestRedis()],
  ['a named Redis', startNamed],
])('%s', (_, open) => {
  test('reset forgets the keys, a cached denial and the local tier', async () => {
    const { redis, reset } = await open()
    const { app } = appOn(redis)
    const cache = createCache({ redis, local: true })
    for (const round of [1, 2]) {
      for (const status of [200, 200, 429, 429]) await request(app).get('/').expect(status)
      for (const _read of [1, 2, 3]) expect(await cache.getOrLoad('k', () => round)).toBe(round)
      await reset()
    }
  })

  test('cut brings the outage policies, and restore ends them', async () => {
    const { redis, cut, restore } = await open()
    const { app, sessions } = appOn(redis)
    const ada = await signIn(sessions, { userId: 'ada' })
    await cut()
    await request(app).get('/').set(ada).expect(503)
    expect(await sessions.logoutAll('bob').catch((error) => error)).toBeInstanceOf(KitError)
    await restore()
    await request(app).get('/').set(ada).expect(200, { user: 'ada' })
  })

  test.each([false, true])(
    "cut and restore wait for the app's own client too (lazyConnect: %s)",
    async (lazyConnect) => {
      const { url, keyPrefix, cut, restore } = await open()
      // It comes back much later than the test's own client.
      const own = createRedis(url, { keyPrefix, lazyConnect, retryStrategy: () => 400 })
      support.atEnd(() => own.disconnect())
      const { app, sessions } = appOn(own)
      await cut()
      await restore()
      const ada = await signIn(sessions, { userId: 'ada' })
      await cut()
      await request(app).get('/').set(ada).expect(503)
      await restore()
      await request(app).get('/').set(ada).expect(200, { user: 'ada' })
    },
  )
})

test("in a named Redis, tests see and delete neither each other's keys nor anybody else's", async () => {
  const { url } = await startRedis()
  const admin = plainClient(url)
  await admin.set('theirs', 1)
  const [first, second] = await Promise.all([startTestRedis({ url }), startTestRedis({ url })])
  const load = ({ redis }, value) => createCache({ redis }).getOrLoad('k', () => value)
  expect([await load(first, 1), await load(second, 2)]).toEqual([1, 2])
  await first.reset()
  expect([await load(first, 3), await load(second, 4)]).toEqual([3, 2])
  await Promise.all([first.stop(), second.stop()])
  expect(await admin.keys('*')).toEqual(['theirs'])
})

test.each([{}, { name: 'sid', cookie: { secure: true, maxAge: '1h' } }, { cookie: false, bearer: true }])(
  'signIn makes a session that logoutAll ends, with the options %j',
  async (options) => {
    const { app, sessions } = appOn((await startTestRedis()).redis, options)
    const ada = await signIn(sessions, { userId: 'ada' })
    await request(app).get('/').set(ada).expect(200, { user: 'ada' })
    await sessions.logoutAll('ada')
    await request(app).get('/').set(ada).expect(200, {})
  },
)

test('with no server and no URL, the error says how to get one', async () => {
  const { PATH } = process.env
  process.env.PATH = emptyFolder()
  const starting = startTestRedis()
  process.env.PATH = PATH
  await expect(starting).rejects.toThrow(/Install one.*TEST_REDIS_URL/)
})

test('the server starts although the environment names a locale that is not installed', async () => {
  const program = `require('express-redis-kit/testing').startTestRedis()
    .then(({ redis, stop }) => redis.ping().then(console.log).finally(stop))`
  const env = { ...process.env, LC_ALL: 'xx_XX.UTF-8' }
  expect((await promisify(execFile)(process.execPath, ['-e', program], { cwd: __dirname, env })).stdout).toBe('PONG\n')
})

test('a named Redis that refuses the password is an error that does not show it', async () => {
  const { url } = await startRedis({ args: ['--requirepass', 'right'] })
  const { message } = await startTestRedis({ url: url.replace('//', '//:hunter2@') }).catch((error) => error)
  expect(message).toMatch('WRONGPASS')
  expect(message).not.toMatch('hunter2')
})

describe('no server is left behind', () => {
  test('after stop', async () => {
    const { redis, stop } = await startTestRedis()
    const pid = await pidOf(redis)
    const [, folder] = await redis.config('GET', 'dir')
    expect(isRunning(pid)).toBe(true)
    await stop()
    expect([isRunning(pid), fs.existsSync(folder)]).toEqual([false, false])
  })

  test('after the test process is killed', async () => {
    const program = `require('express-redis-kit/testing').startTestRedis()
      .then(({ redis }) => (${pidOf})(redis)).then((pid) => console.log(String(pid)))`
    const child = spawn(process.execPath, ['-e', program], { cwd: __dirname, env: process.env })
    const pid = Number(String(await once(child.stdout, 'data')))
    expect(isRunning(pid)).toBe(true)
    child.kill('SIGKILL')
    await until(() => !isRunning(pid))
  })
})

test.each([
  ['node:test', 'after', 'runner.mock.timers.enable()', [process.execPath, '--test']],
  ['vitest', 'afterAll', 'runner.vi.useFakeTimers()', [path.join(checkout, 'node_modules/.bin/vitest'), 'run']],
])('it works under %s, in parallel files and with fake timers', async (name, after, useFakeTimers, command) => {
  const folder = path.join(checkout, 'build', `runner-${name.replace(':', '-')}`)
  fs.mkdirSync(folder, { recursive: true })
  const source = `
    import assert from 'node:assert'
    import { createRequire } from 'node:module'
    import * as runner from '${name}'
    const require = createRequire(import.meta.url)
    const { createLimiter } = require('express-redis-kit')
    const { redis, cut, restore, stop } = await require('express-redis-kit/testing').startTestRedis()
    runner.${after}(stop)
    runner.test('a limit', async () => {
      ${useFakeTimers}
      const limiter = createLimiter({ redis, name: 'jobs', limit: 1, window: '1h', onOutage: 'deny' })
      assert.deepEqual([(await limiter.consume('a')).allowed, (await limiter.consume('a')).allowed], [true, false])
      await cut()
      await assert.rejects(limiter.reset('a'))
      await restore()
      await limiter.reset('a')
    })`
  const files = ['first.test.mjs', 'second.test.mjs']
  for (const file of files) fs.writeFileSync(path.join(folder, file), source)
  expect(await run(folder, ...command, ...files)).toMatch(/pass 2|2 passed/)
})

describe("under jest's fake timers", () => {
  afterEach(() => jest.useRealTimers())

  test('a test Redis starts, is cut, comes back and stops, and no fake timer opens its client again', async () => {
    jest.useFakeTimers()
    const { redis, cut, reset, stop } = await startTestRedis()
    const limiter = createLimiter({ redis, name: 'jobs', limit: 1, window: '1h', onOutage: 'deny', onError() {} })
    await cut()
    expect((await limiter.consume('a')).allowed).toBe(false)
    await reset()
    expect((await limiter.consume('a')).allowed).toBe(true)
    await stop()
    jest.runOnlyPendingTimers()
    expect(redis.status).not.toMatch(/connect/)
  })

  test.each([
    ['the test client', ({ redis }) => redis],
    ["the app's own client", ({ url }) => plainClient(url)],
  ])('every part answers on %s, and a call still times out', async (_, getClient) => {
    const redis = getClient(await startTestRedis())
    const pid = await pidOf(redis)
    const app = express()
    const url = await listen(app)
    jest.useFakeTimers()

    const limiter = createLimiter({ redis, name: 'jobs', limit: 1, window: '1h', onOutage: 'deny' })
    expect(await limiter.consume('a')).toMatchObject({ allowed: true, remaining: 0 })
    const [one, other] = [createCache({ redis }), createCache({ redis })]
    expect(await Promise.all([one.getOrLoad('k', () => 1), other.getOrLoad('k', () => 2)])).toEqual([1, 1])
    const sessions = session({ redis, secret })
    app.get('/page', responseCache({ redis, ttl: '1m' }), (_req, res) => res.send('page'))
    app.get('/sign-in', sessions, (req, res) =>
      req.session.regenerate(() => res.json(Object.assign(req.session, { userId: 7 }))),
    )
    await request(url).get('/page').expect(200)
    await request(url).get('/page').expect('Cache-Status', /hit/)
    await request(url).get('/sign-in').expect(200)
    expect(await sessions.list(7)).toHaveLength(1)

    process.kill(pid, 'SIGSTOP')
    const error = await sessions.list(7).catch((failure) => failure)
    process.kill(pid, 'SIGCONT')
    expect(error.code).toBe('ERK_REDIS_UNAVAILABLE')
  })
})
