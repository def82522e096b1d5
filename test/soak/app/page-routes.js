const { randomUUID } = require('node:crypto')
const { setTimeout: sleep } = require('node:timers/promises')
const { Router } = require('express')
const { answerError, clock } = require('../../support/kit-app')

/** The header that tells viewers apart, for each kind of page. The kit has never heard of the first. */
const VIEWER_HEADERS = { tenant: 'x-workspace', language: 'accept-language' }

const newLoad = () => ({ load: randomUUID(), began: clock() })

/** Pages beside that of kit-app.js. None has a `scope`, but for the one whose scope is its user. */
function pageRoutes({ createCache, responseCache }, common, sessions) {
  const cache = createCache(common)
  const ttl = '1h'
  const tags = (req) => [`tag:${req.params.key}`]
  const router = Router()

  for (const [kind, header] of Object.entries(VIEWER_HEADERS)) {
    router.get(`/cached/${kind}/:key`, responseCache({ cache, ttl, tags }), (req, res) => {
      const page = { ...newLoad(), viewer: req.get(header) }
      setTimeout(() => res.json(page), 5)
    })
  }

  // It names no tag, so it ends only with the value that it was made from.
  router.get('/cached/made/:key', responseCache({ cache, ttl }), (req, res, next) => {
    const { key } = req.params
    void cache
      .getOrLoad(`value:${key}`, () => sleep(5, { key, ...newLoad() }), { ttl, tags: tags(req) })
      .then((source) => setTimeout(() => res.json({ source }), 5), next)
  })

  // As a thrifty handler does, it skips the rest of its work once its client has left.
  router.get('/cached/streamed/:key', responseCache({ cache, ttl, tags }), (_req, res) => {
    let isCutShort = false
    res.on('close', () => (isCutShort = true))
    res.write(JSON.stringify(newLoad()).slice(0, -1))
    setTimeout(() => res.end(`,"isCutShort":${isCutShort}}`), 20)
  })

  const showUser = (req, res) => res.json({ user: req.session.userId })
  return router
    .get('/my/page', sessions, responseCache({ cache, ttl }), showUser)
    .get('/my/scoped-page', sessions, responseCache({ cache, ttl, scope: (req) => req.session.userId }), showUser)
    .use(answerError)
}

module.exports = { pageRoutes, VIEWER_HEADERS }
