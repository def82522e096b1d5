const { randomUUID } = require('node:crypto')
const { setTimeout: sleep } = require('node:timers/promises')
const express = require('express')
const main = require('express-redis-kit')
const { gate } = require('./waiting')

const ALGORITHMS = ['fixed-window', 'sliding-log', 'sliding-counter', 'token-bucket']
const LIMIT = 20

/** Milliseconds on a clock that all processes of a machine share. */
const clock = () => Number(process.hrtime.bigint() / 1000n) / 1000

const padding = ({ query }) => 'x'.repeat(query.bytes ?? 0)

const answerError = (error, _req, res, _next) =>
  res.status(error.status ?? 500).json({ code: error.code, message: error.message })

/**
 * An app with every middleware, for the fault, topology and soak tests. `?wait=ms` slows a handler or a loader, and
 * `?gate=name` holds it until `POST /gates/name/open`. `?bytes=n` pads what it stores.
 */
function kitApp(common, sessionOptions, { createCache, rateLimit, responseCache, session } = main) {
  const app = express()
  const route = (method, path, ...handlers) => {
    const answer = handlers.pop()
    app[method](path, ...handlers, (req, res, next) => {
      void Promise.resolve(answer(req)).then((body) => res.json(body ?? {}), next)
    })
  }

  const gates = new Map()
  const gateNamed = (name) => gates.get(name) ?? gates.set(name, gate()).get(name)
  const pause = ({ query }) => (query.gate ? gateNamed(query.gate).pass() : query.wait && sleep(Number(query.wait)))
  route('get', '/gates/:name/reached', (req) => gateNamed(req.params.name).reached)
  route('post', '/gates/:name/open', (req) => {
    gateNamed(req.params.name).open()
    gates.delete(req.params.name)
  })

  const sessions = session({ ...common, secret: 'a secret that only the tests know', ...sessionOptions })
  Object.assign(app.locals, { sessions, pause })
  route('post', '/sign-in/:user', sessions, (req) => {
    req.session.userId = req.params.user
  })
  route('get', '/me', sessions, (req) => ({ user: req.session.userId }))
  route('post', '/note', sessions, async (req) => {
    const user = req.session.userId
    await pause(req)
    if (user) req.session.note = randomUUID() + padding(req)
    return { user }
  })
  route('post', '/logout', sessions, (req) => req.session.destroy())
  route('post', '/logout-all/:user', (req) => sessions.logoutAll(req.params.user).then(() => ({})))

  // No allowance comes back while a test runs.
  const rule = { window: '100d', limit: LIMIT, keyGenerator: (req) => req.params.key }
  const cost = (req) => Number(req.query.cost ?? 1)
  for (const algorithm of ALGORITHMS) {
    const limit = rateLimit({ ...common, ...rule, name: algorithm, algorithm, cost, onOutage: 'deny' })
    route('get', `/limit/${algorithm}/:key`, limit, () => {})
  }
  const limits = [
    { ...rule, name: 'tight' },
    { ...rule, name: 'loose', limit: LIMIT + 5 },
  ]
  const stacked = rateLimit({ ...common, name: 'stacked', limits, cost, onOutage: 'deny' })
  route('get', '/limit/stacked/:key', stacked, () => {})
  // On Cluster, these two lie in different slots.
  const keyEach = [{ ...limits[1], keyGenerator: (req) => `team of ${req.params.key}` }, limits[0]]
  const spread = rateLimit({ ...common, name: 'spread', limits: keyEach, cost, onOutage: 'deny' })
  route('get', '/limit/spread/:key', spread, () => {})
  for (const onOutage of ['local', 'allow', 'deny']) {
    route(
      'get',
      `/outage/${onOutage}/:key`,
      rateLimit({ ...common, ...rule, limit: 2, name: onOutage, onOutage }),
      () => {},
    )
  }

  const load = async (req) => {
    const value = { load: randomUUID(), began: clock() }
    if (req.query.bytes) value.padding = padding(req)
    await pause(req)
    return value
  }
  const cache = createCache(common)
  const local = createCache({ ...common, local: true })
  const tags = (req) => [`tag:${req.params.key}`]
  const pages = responseCache({ cache, ttl: '1h', tags })
  const ttl = '1h'
  const keyOf = (kind, req) => `${kind}:${req.params.key}`
  route('get', '/cached/value/:key', (req) =>
    cache.getOrLoad(keyOf('value', req), () => load(req), { ttl, tags: tags(req) }),
  )
  route('get', '/cached/late/:key', (req) =>
    cache.getOrLoad(keyOf('late', req), () => load(req), { ttl, tags: () => tags(req) }),
  )
  route('get', '/cached/local/:key', (req) =>
    local.getOrLoad(keyOf('local', req), () => load(req), { ttl, tags: tags(req) }),
  )
  route('get', '/cached/page/:key', pages, load)
  route('post', '/invalidate/:kind/:key/by/:means', async (req) => {
    const { kind, key, means } = req.params
    const owner = kind === 'local' ? local : cache
    if (means === 'clear') await owner.clear()
    else if (means === 'tag') await owner.invalidateTags(tags(req))
    else if (kind === 'page') await pages.purge(`/cached/page/${key}`)
    else await owner.invalidate(keyOf(kind, req))
  })

  return app.use(answerError)
}

module.exports = { ALGORITHMS, answerError, clock, kitApp, LIMIT }
