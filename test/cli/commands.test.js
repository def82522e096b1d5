const { spawn } = require('node:child_process')
const { randomUUID } = require('node:crypto')
const fs = require('node:fs')
const path = require('node:path')
const express = require('express')
const request = require('supertest')
const kit = require('express-redis-kit')
const support = require('../support')
const { signIn, whoIs } = require('../topologies/every-part')
const { startLastTagProxy } = require('../topologies/last-tag-proxy')
const { startSentinel, startShards } = require('../topologies/stand-ins')

const { atEnd, commandFile, connect, kitApp, listen, plainClient, runCommand, startCluster, startRedis, times, until } =
  support
const secret = 'a secret that only the tests know'

/** An app and the command, under a prefix of their own that is also a pattern. */
async function deploy({ url, place = url }, options) {
  const prefix = `[${randomUUID().slice(0, 8)}]*:`
  const common = { redis: await connect(place), prefix, timeout: '5s', ...options }
  const run = (words, input) => runCommand([...words, '--prefix', prefix], { REDIS_URL: url }, input)
  async function json(...words) {
    const { code, stdout, stderr } = await run([...words, '--json'])
    expect([code, code && stderr + stdout]).toEqual([0, 0])
    return JSON.parse(stdout)
  }
  return { common, app: await listen(kitApp(common)), run, json }
}

const PLACES = {
  'one server': () => startRedis(),
  Cluster: async () => {
    const { nodes, place } = await startCluster()
    return { url: nodes[1].url, place }
  },
}

describe.each(Object.keys(PLACES))('on %s', (name) => {
  let server
  beforeAll(async () => {
    server = await PLACES[name]()
  })

  test('sessions are listed, counted and ended, and no id is shown', async () => {
    const { app, common, json, run } = await deploy(server)
    const cookies = await times(30, (index) => signIn(app, index < 3 ? 'ada' : `user-${index}`))
    const visitor = express().use(kit.session({ ...common, secret }), (req, res) => {
      req.session.cart = [1]
      res.end()
    })
    await request(await listen(visitor)).get('/')
    expect(await json('sessions', 'count')).toMatchObject({ count: 31, signedIn: 30, anonymous: 1 })
    expect(await json('sessions', 'list', 'ada')).toHaveLength(3)
    const { stdout } = await run(['sessions', 'list', 'ada'])
    expect(stdout.trim().split('\n')).toHaveLength(4)
    for (const cookie of cookies) expect(stdout).not.toContain(/s%3A([^.]+)/.exec(cookie)[1])

    await whoIs(app, cookies[0]).expect(200, { user: 'ada' })
    expect((await run(['sessions', 'end', 'ada'])).stdout).toBe('Ended 3 sessions of the user ada\n')
    await whoIs(app, cookies[0]).expect(200, {})
    await whoIs(app, cookies[3]).expect(200, { user: 'user-3' })
    expect(await json('sessions', 'end', 'ada')).toEqual({ ended: 0, isMigrating: false })
    expect(await json('sessions', 'count')).toMatchObject({ count: 28, signedIn: 27 })
  })

  test('clients are ranked, inspected, blocked and reset by the name of their limiter', async () => {
    const { common, json, run } = await deploy(server)
    const limiter = kit.createLimiter({ ...common, name: 'api', limit: 100, window: '1h' })
    await times(60, (client) => limiter.consume(`client-${client}`, client + 1))
    await until(async () => (await json('limits', 'list')).some(({ name }) => name === 'api'))
    expect((await json('limits', 'block', 'api', 'client-0', '1h')).blockedMs).toBeGreaterThan(3_500_000)
    expect((await limiter.consume('client-0')).allowed).toBe(false)

    const top = await json('limits', 'top', 'api', '--rows', '3')
    expect(top).toMatchObject({ clientCount: 60, blockedCount: 1, gaps: [] })
    expect(top.clients.map(({ client, limits }) => [client, limits[0].used])).toEqual([
      ['client-59', 60],
      ['client-58', 59],
      ['client-57', 58],
      ['client-0', 1],
    ])
    const [{ resetMs: _, ...status }] = await limiter.inspect('client-9')
    expect(await json('limits', 'inspect', 'api', 'client-9')).toEqual([{ ...status, resetMs: expect.any(Number) }])

    expect((await run(['limits', 'reset', 'api', 'client-0'])).stdout).toBe('Cleared 1 used of api, and a block\n')
    await until(async () => (await limiter.peek('client-0')).remaining === 100)
    expect((await run(['limits', 'reset', 'api', 'client-0'])).stdout).toMatch('Nothing to clear')
  })

  test.each([
    ['value', '--tag', 'tag:a'],
    ['value', '--key', 'value:a'],
    ['page', '--path', '/cached/page/a?any=query'],
  ])('a %s is invalidated by %s, and its neighbour is not', async (kind, option, text) => {
    const { app, json } = await deploy(server)
    const loads = () => times(2, async (index) => (await request(app).get(`/cached/${kind}/${'ab'[index]}`)).body.load)
    const before = await loads()
    expect(await json('cache', 'invalidate', option, text, option, '/unknown')).toMatchObject({
      invalidated: [{ wasCached: true }, { wasCached: false }],
    })
    expect((await loads()).map((load, index) => load === before[index])).toEqual([false, true])
  })

  test('status shows what fills Redis, and clear gives that back after asking', async () => {
    const { app, common, json, run } = await deploy(server)
    const cookie = await signIn(app, 'ada')
    await request(app).get('/limit/fixed-window/ada').expect(200)
    const cache = kit.createCache(common)
    await times(200, (key) => cache.set(key, 'x'.repeat(10_000), { tags: [`tag-${key}`] }))
    const before = await json('status')
    expect(before).toMatchObject({ status: 'up', gaps: [], parts: { counters: { keys: 0, bytes: 0 } } })
    expect(before.parts.caches.bytes).toBeGreaterThan(2_000_000)

    for (const answer of ['', 'n\n'])
      expect(await run(['cache', 'clear'], answer)).toMatchObject({ code: 1, stderr: expect.stringMatching('y/N') })
    expect(await cache.get(0)).toHaveLength(10_000)
    expect((await run(['cache', 'clear'], 'y\n')).stdout).toMatch(/^Cleared the caches, and deleted \d{3} keys/)
    expect(await cache.get(0)).toBeUndefined()
    const { parts } = await json('status')
    expect(parts.caches.bytes).toBeLessThan(100_000)
    expect([parts.sessions.keys, parts.limits.keys]).toEqual([before.parts.sessions.keys, before.parts.limits.keys])
    await whoIs(app, cookie).expect(200, { user: 'ada' })
  })
})

describe('on any server', () => {
  let server
  beforeAll(async () => {
    server = await startRedis()
  })

  test("no client's text steers the terminal, and a session id that serves as a key is hidden", async () => {
    const { common, json, run } = await deploy(server)
    const limit = kit.rateLimit({
      ...common,
      name: 'api',
      limit: 5,
      window: '1h',
      keyGenerator: (req) => req.query.key ?? `s/${req.sessionID}`,
    })
    const app = express().use(kit.session({ ...common, secret }), limit, (req, res) => {
      req.session.userId = 'ada'
      res.json(req.sessionID)
    })
    const agent = request.agent(await listen(app))
    await agent.get('/').query({ key: 'a\x1b[2J\r\n\u202eb' }).set('User-Agent', 'x\x9b2J\ty')
    const { body: id } = await agent.get('/')
    await until(async () => (await json('limits', 'list')).length)
    for (const words of [
      ['limits', 'top', 'api'],
      ['sessions', 'list', 'ada'],
      ['limits', 'top', '\x1b[2J'],
    ]) {
      for (const { stdout, stderr } of [await run(words), await run([...words, '--json'])]) {
        expect(stdout + stderr).toMatch(/\\u00(1b|9b)/)
        expect((stdout + stderr).replaceAll('\n', '')).not.toMatch(/[\p{Cc}\u202e]/u)
        expect(stdout).not.toContain(id)
      }
    }
    expect((await run(['limits', 'top', 'api'])).stdout).toMatch('s/(a session)')

    for (const key of [`connect.sid=s%3A${id}.signature`, `user_${id}_1`, `${id} ${id}`])
      await agent.get('/').query({ key })
    const { clients } = await json('limits', 'top', 'api')
    expect(clients.map(({ client }) => client)).toEqual(
      expect.arrayContaining([
        'connect.sid=s%3A(a session).signature',
        'user_(a session)_1',
        '(a session) (a session)',
      ]),
    )
  })

  test('a window and a block are not rounded to another length', async () => {
    const { common, run } = await deploy(server)
    await kit.createLimiter({ ...common, name: 'api', limit: 1, window: '90s', blockFor: '36h' }).consume('a')
    expect(await until(async () => /api .*/.exec((await run(['limits', 'list'])).stdout)?.[0])).toMatch(/ 90s .* 36h$/)
    expect((await run(['limits', 'block', 'api', 'a', '90m'])).stdout).toMatch('for 90m')
  })

  test('a name from a file with CRLF lines and a byte order mark reaches its user', async () => {
    const { app, json } = await deploy(server)
    await signIn(app, 'ada')
    expect(await json('sessions', 'end', '\uFEFFada\r')).toMatchObject({ ended: 1 })
  })

  test.each(['status', 'sessions end ada', 'limits list', 'cache clear --yes'])(
    '%s under a wrong prefix says so, to people and beside its JSON',
    async (words) => {
      const { run } = await deploy(server)
      expect((await run(words.split(' '))).stdout).toMatch('give --prefix')
      const { stdout, stderr } = await run([...words.split(' '), '--json'])
      expect([typeof JSON.parse(stdout), stderr]).toEqual(['object', expect.stringMatching('give --prefix')])
    },
  )

  test('a name that does not exist is an error that lists those that do', async () => {
    const { common, json, run } = await deploy(server)
    expect(await run(['limits', 'top', 'api'])).toMatchObject({
      code: 2,
      stderr: expect.stringMatching('give --prefix'),
    })
    for (const name of ['sign-in', 'search'])
      await kit.createLimiter({ ...common, name, limit: 1, window: '1m' }).consume('a')
    await until(async () => (await json('limits', 'list')).length === 2)
    for (const words of [['top'], ['inspect', 'a'], ['reset', 'a'], ['block', 'a', '1h']]) {
      const { code, stdout, stderr } = await run(['limits', words[0], 'api', ...words.slice(1)])
      expect([code, stdout, stderr]).toEqual([2, '', expect.stringMatching('There are: search, sign-in')])
    }
  })

  test('ending sessions says that a migration keeps some out of reach', async () => {
    const { common, run } = await deploy(server)
    const migrateFrom = kit.connectRedisSessions({ redis: common.redis, phase: 'move' })
    await signIn(await listen(kitApp(common, { migrateFrom })), 'ada')
    expect((await run(['sessions', 'end', 'ada'])).stdout).toMatch(
      /^Ended 1 session .*\n.*migrating.*out of this command's reach/,
    )
  })

  test('--watch shows the ranking again', async () => {
    const { common, json } = await deploy(server)
    const limiter = kit.createLimiter({ ...common, name: 'api', limit: 5, window: '1h' })
    await limiter.consume('first')
    await until(async () => (await json('limits', 'list')).length)
    const words = ['limits', 'top', 'api', '--watch', '--redis', server.url, '--prefix', common.prefix]
    const child = spawn(process.execPath, [commandFile, ...words])
    atEnd(() => child.kill())
    let output = ''
    child.stdout.on('data', (chunk) => (output += chunk))
    await until(() => output.includes('1 client, 0 blocked'))
    await limiter.consume('second')
    await until(() => output.includes('2 clients, 0 blocked'))
  })

  test.each([
    [['sessions'], 'sessions end USER'],
    [['sessions', 'end'], 'Give USER'],
    [['sessions', 'end', 'Ada', 'Lovelace'], 'too many arguments'],
    [['status', '--yes'], 'no option --yes'],
    [['status', '--redis', ''], "Give Redis's URL"],
    [['cache', 'invalidate'], 'Give --tag, --key or --path'],
    [['cache', 'invalidate', '--path', 'products'], 'start with a slash'],
    [['limits', 'block', 'api', 'a', '60'], 'DURATION'],
    [['redis://:hunter2@127.0.0.1'], 'no such command'],
  ])('%j is a mistake', async (words, message) => {
    const { code, stdout, stderr } = await runCommand(words, { REDIS_URL: server.url })
    expect([code, stdout, stderr]).toEqual([2, '', expect.stringContaining(message)])
    expect(stderr).not.toMatch('hunter2')
  })
})

test('every command has help, which needs no Redis', async () => {
  const { stdout } = await runCommand(['--help'])
  const commands = [...stdout.matchAll(/^ {2}([a-z]+(?: [a-z]+)?)/gm)].map(([, words]) => words)
  expect(commands).toHaveLength(12)
  for (const words of commands) {
    const help = await runCommand([...words.split(' '), '--help'])
    expect(help).toMatchObject({ code: 0, stdout: expect.stringContaining(`Usage: express-redis-kit ${words}`) })
  }
})

test('on a full Redis, status says so, and sessions end and the cache clears', async () => {
  const server = await startRedis()
  const { app, json, run } = await deploy(server)
  await signIn(app, 'ada')
  await request(app).get('/cached/value/a').expect(200)
  await plainClient(server.url).config('SET', 'maxmemory', '1')
  expect(await run(['status'])).toMatchObject({ code: 1, stdout: expect.stringMatching(/degraded.*OOM.*caches/s) })
  expect(await json('sessions', 'end', 'ada')).toMatchObject({ ended: 1 })
  expect((await json('cache', 'clear', '--yes')).deletedKeys).toBeGreaterThan(0)
  await server.stop()
  const { code, stdout } = await run(['status', '--json'])
  expect([code, JSON.parse(stdout).status]).toEqual([1, 'down'])
})

test("a Sentinel's address is a mistake that names the master", async () => {
  const { url, master } = await startSentinel()
  for (const words of [['status'], ['sessions', 'end', 'ada']]) {
    const { code, stderr } = await runCommand(words, { REDIS_URL: url })
    expect([code, stderr]).toEqual([2, expect.stringMatching(`a Sentinel.*127.0.0.1:${master.port} \\(main\\)`)])
  }
})

test('a scan names the shard that it could not cover', async () => {
  const { masters } = await startCluster()
  await masters[2].stop()
  const { code, stdout } = await runCommand(['status', '--redis', masters[0].url])
  expect([code, stdout]).toEqual([1, expect.stringContaining(`Could not scan all of 127.0.0.1:${masters[2].port}`)])
})

test('behind a proxy to several shards, changes work, and a scan says that it cannot', async () => {
  const { app, json, run } = await deploy(await startLastTagProxy(await startShards()), {
    hashTag: 'last',
    onError() {},
  })
  await signIn(app, 'ada')
  await request(app).get('/limit/fixed-window/ada').expect(200)
  expect(await json('sessions', 'end', 'ada')).toMatchObject({ ended: 1 })
  await until(async () => (await json('limits', 'inspect', 'fixed-window', 'ada'))[0].used === 1)
  for (const words of [
    ['status'],
    ['sessions', 'count'],
    ['limits', 'top', 'fixed-window'],
    ['cache', 'clear', '--yes'],
  ])
    expect(await run(words)).toMatchObject({ code: 1, stdout: expect.stringMatching('a scan cannot cover') })
})

test("the manual's two ACL lines are enough for every command, and neither can kill a connection", async () => {
  const manual = fs.readFileSync(path.join(support.checkout, 'docs/operations.md'), 'utf8')
  const rulesOf = (user) => new RegExp(`^ACL SETUSER ${user} (.*?)\`\`\``, 'ms').exec(manual)[1].trim().split(/\s+/)
  const { url, port } = await startRedis()
  const admin = plainClient(url)
  for (const user of ['app', 'operator']) {
    await admin.acl('SETUSER', user, ...rulesOf(user))
    const client = plainClient(url, { username: user, password: 'password' })
    await expect(client.client('KILL', 'USER', 'default')).rejects.toThrow('NOPERM')
  }
  const app = await listen(kitApp({ redis: await connect(`redis://app:password@127.0.0.1:${port}`), timeout: '5s' }))
  await signIn(app, 'ada')
  for (const route of ['limit/sliding-log/ada', 'cached/page/a']) await request(app).get(`/${route}`).expect(200)
  const commands = `status, sessions list ada, sessions count, sessions end ada, limits list, limits top sliding-log,
    limits inspect sliding-log ada, limits block sliding-log ada 1h, limits reset sliding-log ada,
    cache invalidate --tag a --key a --path /a, cache clear --yes`
  for (const words of commands.split(/,\s+/)) {
    const result = await runCommand(words.split(' '), { REDIS_URL: `redis://operator:password@127.0.0.1:${port}` })
    expect({ words, ...result }).toMatchObject({ words, code: 0, stderr: '' })
  }
  const denied = (await admin.acl('LOG')).map((entry) => entry[entry.indexOf('object') + 1])
  expect(denied.filter((command) => !command.startsWith('client'))).toEqual([])
})
