const cookieParser = require('cookie-parser')
const { sign } = require('cookie-signature')
const express = require('express')
const { session } = require('express-redis-kit')
const fc = require('fast-check')
const support = require('../support')

const { Browser, call, codes, secret, serveSessions, signIn, startApp, startStoreApp, startTestRedis, until } = support

let redis
beforeAll(async () => {
  redis = (await startTestRedis()).redis
})

const https = { headers: { 'X-Forwarded-Proto': 'https' } }
const write = (req) => Object.assign(req.session, { n: (req.session.n ?? 0) + 1 })
const attributes = ({ setCookie }) => setCookie?.replace(/^[^;]*; /, '')
const firstCookie = async (options, how) =>
  attributes(await new Browser(await startApp(redis, options)).visit(write, how))

test('the cookie is HttpOnly and SameSite=Lax, and signed as express-session signs it', async () => {
  const browser = new Browser(await startApp(redis))
  expect(attributes(await browser.visit(write))).toBe('Path=/; HttpOnly; SameSite=Lax')
  expect(browser.id).toMatch(/^[\w-]{32}$/)
  expect(browser.cookie).toBe(`connect.sid=${encodeURIComponent(`s:${sign(browser.id, secret)}`)}`)
})

test.each([
  [{ secure: 'auto', sameSite: 'auto' }, https, 'Path=/; HttpOnly; Secure; SameSite=None'],
  [{ secure: 'auto', sameSite: 'auto' }, {}, 'Path=/; HttpOnly; SameSite=Lax'],
  [{ secure: 'false', sameSite: ' Strict ', httpOnly: '0', domain: '' }, {}, 'Path=/; SameSite=Strict'],
  [{ sameSite: false, maxAge: null, priority: 'high' }, {}, 'Path=/; HttpOnly; Priority=High'],
  [
    { secure: true, partitioned: true, sameSite: true },
    https,
    'Path=/; HttpOnly; Secure; Partitioned; SameSite=Strict',
  ],
  [(req) => ({ domain: `${req.path.slice(1)}.test` }), { path: '/a' }, 'Domain=a.test; Path=/; HttpOnly; SameSite=Lax'],
])('cookie: %j', async (cookie, how, expected) => {
  expect(await firstCookie({ cookie, proxy: true }, how)).toBe(expected)
})

test.each([[{ maxAge: '1h' }], [{ maxAge: '3600000' }], [{ expires: new Date(Date.now() + 3_600_000) }]])(
  '%j sets Expires',
  async (cookie) => {
    const expires = Date.parse(/Expires=([^;]+)/.exec(await firstCookie({ cookie }))[1])
    expect(Math.round((expires - Date.now()) / 600_000)).toBe(6)
  },
)

test('the cookie goes out again only when it rolls, has changed, or expires and is written', async () => {
  const sent = async (options, handler, how) => {
    const browser = await signIn(await startApp(redis, options), 1)
    return (await browser.visit(handler, how)).setCookie !== undefined
  }
  expect(await sent({ cookie: { maxAge: '1h' } })).toBe(false)
  expect(await sent({ cookie: { maxAge: '1h' } }, call('save'))).toBe(false)
  expect(await sent({}, write)).toBe(false)
  expect(await sent({ cookie: { maxAge: '1h' } }, write)).toBe(true)
  expect(await sent({ rolling: true })).toBe(true)
  expect(await sent({ rolling: true, passive: () => true })).toBe(false)
  expect(await sent({}, (req) => Object.assign(req.session.cookie, { sameSite: 'strict' }))).toBe(true)
})

test("a change to one session's cookie lasts", async () => {
  const browser = await signIn(await startApp(redis, { rolling: true, cookie: { maxAge: '1h' } }), 1)
  await browser.visit((req) => Object.assign(req.session.cookie, { expires: false, sameSite: undefined }))
  expect(attributes(await browser.visit())).toBe('Path=/; HttpOnly')
})

test('a cookie that cannot be written fails its response and is not stored', async () => {
  const app = await startApp(redis, { rolling: true })
  const browser = await signIn(app, 1)
  const { status } = await browser.visit((req) => Object.assign(req.session.cookie, { domain: 'a;b' }))

  expect([status, codes(app)]).toEqual([500, ['ERK_BAD_OPTION']])
  expect(await browser.read()).toEqual({ userId: 1 })
})

test('an old secret still verifies, and its cookie is signed anew so that it can be retired', async () => {
  const before = await startApp(redis, { secret: 'old' })
  const during = await startApp(redis, { secret: ['new', 'old'], prefix: before.prefix })
  const after = await startApp(redis, { secret: 'new', prefix: before.prefix })
  const browser = await signIn(before, 1)

  expect(await browser.copy(after).read()).toEqual({})
  expect(await browser.read({ app: during })).toEqual({ userId: 1 })
  expect(await browser.read({ app: after })).toEqual({ userId: 1 })
})

test("without a secret cookie-parser's is used, and with neither the request fails by name", async () => {
  const sessions = session({ redis, timeout: '10s' })
  const browser = await signIn(await serveSessions(cookieParser('one'), sessions), 1)

  expect(await browser.read()).toEqual({ userId: 1 })
  expect(await browser.read({ app: await serveSessions(cookieParser('another'), sessions) })).toEqual({})
  expect((await browser.visit(undefined, { app: await serveSessions(sessions) })).body).toEqual({
    code: 'ERK_BAD_OPTION',
  })
})

test('a __Host- name makes the cookie secure', async () => {
  expect(await firstCookie({ name: '__Host-sid', proxy: true }, https)).toBe('Path=/; HttpOnly; Secure; SameSite=Lax')
})

test("a secure cookie behind an untrusted proxy is reported with the words 'trust proxy'", async () => {
  const app = await startApp(redis, { cookie: { secure: true } })
  expect((await new Browser(app).visit(write, https)).setCookie).toBeUndefined()
  expect(app.errors).toMatchObject([{ code: 'ERK_INSECURE_REQUEST', message: expect.stringContaining('trust proxy') }])

  app.app.set('trust proxy', 1)
  expect((await new Browser(app).visit(write, https)).setCookie).toContain('Secure')
})

test.each([
  [{ sameSite: 'none' }],
  [{ sameSite: 'none', secure: 'auto' }],
  [{ sameSite: 'none', secure: false }],
  [() => ({ partitioned: true })],
])('%j, which browsers drop without Secure, implies it', async (cookie) => {
  expect(await firstCookie({ cookie })).toContain('; Secure')
})

describe.each([
  ['session()', startApp],
  ['RedisStore', startStoreApp],
])('under %s', (_name, start) => {
  test.each([
    [{ 'X-Forwarded-Proto': 'https' }, true],
    [{ 'X-Forwarded-Proto': 'HTTPS, http' }, true],
    [{ Forwarded: 'for=192.0.2.1;proto=https, for=10.0.0.1;proto=http' }, true],
    [{ 'CloudFront-Forwarded-Proto': 'https', 'X-Forwarded-Proto': 'http' }, true],
    [{ 'X-Forwarded-Proto': 'http, https' }, false],
    [{}, false],
  ])('with %j and no settings, the cookie is Secure: %s', async (headers, isSecure) => {
    const app = await start(redis)
    const { setCookie } = await new Browser(app).visit(write, { headers })
    expect([setCookie.includes('; Secure'), app.errors]).toEqual([isSecure, []])
  })

  test.each([
    [{}, 'private'],
    [
      { 'Cache-Control': 'public, max-age=60, s-maxage=600', 'CDN-Cache-Control': 'max-age=600' },
      'private, max-age=60',
    ],
    [{ 'Cache-Control': 'no-store', 'Surrogate-Control': 'max-age=600' }, 'private, no-store'],
  ])('a response with %j that carries a new cookie is %s', async (given, expected) => {
    const { headers } = await new Browser(await start(redis)).visit((req, res) => write(req) && res.set(given))
    expect([headers.getSetCookie().length, headers.get('Cache-Control')]).toEqual([1, expected])
    expect([headers.get('CDN-Cache-Control'), headers.get('Surrogate-Control')]).toEqual([null, null])
  })
})

test.each([[{ cookie: { secure: false } }], [{ proxy: false }]])(
  '%j keeps Secure off behind a proxy',
  async (options) => {
    expect(await firstCookie(options, https)).not.toContain('Secure')
  },
)

test('earlier middleware cannot make a response with the cookie public', async () => {
  const makePublic = (_req, res, next) => {
    const { writeHead } = res
    res.writeHead = (...args) => writeHead.apply(res.setHeader('Cache-Control', 'public, max-age=60'), args)
    next()
  }
  const { headers } = await new Browser(await startApp(redis, {}, { before: [makePublic] })).visit(write)
  expect(headers.get('Cache-Control')).toBe('private, max-age=60')
})

test('rolling leaves a static file public, without the cookie', async () => {
  const files = express.static(__dirname, { maxAge: '1d' })
  const browser = await signIn(
    await startApp(redis, { rolling: true, cookie: { maxAge: '1h' } }, { after: [files] }),
    1,
  )
  const { headers, setCookie } = await browser.visit(undefined, { path: '/sign-ins.js' })
  expect([headers.get('Cache-Control'), setCookie]).toEqual(['public, max-age=86400', undefined])
  expect((await browser.visit()).setCookie).toBeDefined()
})

test.each([
  ["the app's", { cookie: { maxAge: '30s' } }, () => {}],
  ['"remember me"', {}, (req) => Object.assign(req.session.cookie, { maxAge: 30_000 })],
])('a cookie with %s maxAge slides with reads, but not with passive ones', async (_, options, remember) => {
  const expiryOf = ({ setCookie }) => Date.parse(/Expires=([^;]+)/.exec(setCookie)?.[1])
  const browser = new Browser(await startApp(redis, { ...options, passive: (req) => req.path === '/poll' }))
  const first = expiryOf(await browser.visit((req) => write(req) && remember(req)))
  await until(async () => {
    expect((await browser.visit(undefined, { path: '/poll' })).setCookie).toBeUndefined()
    return expiryOf(await browser.visit()) > first
  })
})

test('of duplicated cookies the one with a live session counts', async () => {
  const app = await startApp(redis)
  const [dead, live] = [await signIn(app, 1), await signIn(app, 2)]
  await dead.visit(call('destroy'))
  for (const other of [dead.cookie, 'connect.sid=junk', 'connect.sid=', 'connect.sid2=x']) {
    expect(await new Browser(app, `${other}; ${live.cookie}`).read()).toEqual({ userId: 2 })
    expect(await new Browser(app, `${live.cookie};${other}`).read()).toEqual({ userId: 2 })
  }
})

test('a forged or malformed cookie is a visitor without a session', async () => {
  const app = await startApp(redis)
  const { id, cookie } = await signIn(app, 1)
  const forged = [id, `s:${id}`, `s:${id}.`, `s:${sign(id, 'a guess')}`, `s:${sign('', secret)}`, '%E0%A4%A', '"']
  const pieces = fc.constantFrom('s:', 's%3A', '.', '%', '%00', '=', ';', '"', ' ', 'é', id, 'connect.sid=', 'j:{}')
  const random = fc.sample(fc.array(pieces), { seed: 1, numRuns: 100 }).map((parts) => parts.join(''))
  for (const value of [...forged, ...random, cookie.slice(12, -1)]) {
    expect(await new Browser(app, `connect.sid=${value}`).read()).toEqual({})
  }
})

test('an id that the server does not know is not adopted', async () => {
  const browser = new Browser(await startApp(redis), `connect.sid=s:${sign('chosen', secret)}`)
  expect((await browser.write({ a: 1 })).id).not.toBe('chosen')
})

test("a request outside the cookie's path has no session", async () => {
  const browser = new Browser(await startApp(redis, { cookie: { path: '/shop' } }))
  const has = async (path) => (await browser.visit((req, res) => res.json('session' in req), { path })).body
  expect([await has('/shop/cart'), await has('/blog')]).toEqual([true, false])
})

test.each([
  [{ secret: undefined }, 'option secret'],
  [{ secret: ['a', ''] }, 'option secret'],
  [{ redis: undefined }, 'option redis'],
  [{ idleTimout: '1m' }, 'Did you mean idleTimeout'],
  [{ idleTimeout: 'soon' }, 'idleTimeout'],
  [{ maxPerUser: 0 }, 'maxPerUser'],
  [{ store: {} }, 'migrateFrom'],
  [{ migrateFrom: {} }, 'postgresSessions()'],
  [{ unset: 'drop' }, 'unset'],
  [{ onOutage: 'allow' }, 'onOutage'],
  [{ indexes: { tenant: 'tenantId' } }, 'indexes.tenant'],
  [{ indexes: [() => 1] }, 'indexes'],
  [{ name: 'a b' }, 'name'],
  [{ cookie: { maxage: 1 } }, 'Did you mean maxAge'],
  [{ cookie: { maxAge: Number.NaN } }, 'maxAge'],
  [{ name: '__Host-sid', cookie: { secure: false } }, 'secure must be true'],
  [{ name: '__Secure-sid', cookie: { secure: false } }, 'secure must be true'],
  [{ name: '__Host-sid', cookie: { domain: 'a.test' } }, 'domain'],
  [{ name: '__Host-sid', cookie: { path: '/a' } }, 'path'],
])('%j is refused at once', (options, words) => {
  expect(() => session({ redis, secret, ...options })).toThrow(words)
})
