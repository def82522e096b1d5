const { subscribe } = require('node:diagnostics_channel')
const { createServer } = require('node:http')
const { BUGS } = require('./bugs')

/** At their real sizes the kit's tables would take millions of operations to fill, and would hide a leak until then. */
function shrinkTables() {
  const { LRUCache } = require('lru-cache')
  class Small extends LRUCache {
    constructor({ max, maxSize, ...options }) {
      super({
        ...options,
        ...(max && { max: Math.ceil(max / 50) }),
        ...(maxSize && { maxSize: Math.ceil(maxSize / 50) }),
      })
    }
  }
  require.cache[require.resolve('lru-cache')].exports = { LRUCache: Small }
}

/** Returns a list that gets the times when this process was too busy, or had no CPU, to run a timer. */
function watchForPauses(clock) {
  const pauses = []
  let start = clock()
  setInterval(() => {
    const end = clock()
    if (end - start > 200) pauses.push({ start, end })
    start = end
  }, 100)
  return pauses
}

function soakApp({ place, timeout, bug }) {
  shrinkTables()
  require('node:v8').setFlagsFromString('--expose-gc')
  const collectGarbage = require('node:vm').runInNewContext('gc')
  const { clock, kitApp } = require('../../support/kit-app')
  const kit = require('express-redis-kit')
  const { sessionRoutes, teamOf } = require('./session-routes')

  const takeRepeats = require('./repeats').watchForRepeats()
  const reports = []
  const record = (type, { code, message }) => reports.push({ type, time: clock(), code, message })
  let openBreakers = 0
  subscribe('express-redis-kit:redis:outage', ({ error }) => {
    openBreakers++
    record('redis:outage', error)
  })
  subscribe('express-redis-kit:redis:recovery', () => openBreakers--)

  const common = { redis: kit.createRedis(place), timeout, onError: (error) => record('onError', error) }
  const planted = { ...kit, ...(bug && BUGS[bug].plant(kit)) }
  require('./calls').serveCalls(planted, common)
  const pauses = watchForPauses(clock)
  const app = kitApp(common, { bearer: true, indexes: { team: ({ userId }) => teamOf(userId) } }, planted)
    .disable('etag')
    .disable('x-powered-by')
    .get('/reports', (_req, res) =>
      res.json({ reports: reports.splice(0), pauses: pauses.splice(0), repeats: takeRepeats() }),
    )
    .get('/breakers', (_req, res) => res.json({ open: openBreakers }))
    .get('/heap', (_req, res) => {
      collectGarbage()
      res.json({ bytes: process.memoryUsage().heapUsed })
    })
    .post('/stall/:milliseconds', (req, res) => {
      Atomics.wait(new Int32Array(new SharedArrayBuffer(4)), 0, 0, Number(req.params.milliseconds))
      res.json({})
    })
  const { sessions } = app.locals
  app.use(sessionRoutes(sessions, app.locals), require('./page-routes').pageRoutes(planted, common, sessions))
  // Idle connections stay open, so that no request meets one that is just closing.
  return createServer({ keepAliveTimeout: 0 }, app)
}

module.exports = { soakApp }
