// What an app does with apicache, done with the kit. Each comment gives the apicache code that it replaces.
import express from 'express'
import { createCache, responseCache } from 'express-redis-kit'
import type { Redis } from 'ioredis'

export function createApp({ redis }: { redis: Redis }) {
  const app = express()
  const books = new Map([['1', 'Middlemarch']])

  // apicache.options({ redisClient }).middleware('5 minutes')
  const cache = createCache({ redis })
  // The catalogue is the same for everyone. Without a scope, requests with cookies would go to the handler.
  const catalogue = responseCache({ cache, ttl: '5 minutes', negativeTtl: '30 seconds', scope: 'public' })

  app.get('/books', catalogue, (_req, res) => {
    // req.apicacheGroup = 'books'
    res.set('Cache-Tag', 'books').json([...books.values()])
  })

  app.get('/books/:id', catalogue, (req, res) => {
    const title = books.get(`${req.params.id}`)
    // statusCodes: { exclude: [500] } is not needed: errors are never stored, and a 404 only for negativeTtl.
    if (title) res.json({ title })
    else res.sendStatus(404)
  })

  // apicache.clear(req.originalUrl): a successful write that passes through the cache invalidates its own path.
  app.put('/books/:id', catalogue, express.text(), async (req, res) => {
    books.set(`${req.params.id}`, req.body)
    // apicache.clear('books')
    await cache.invalidateTags(['books'])
    res.sendStatus(204)
  })

  // appendKey: (req, res) => res.locals.reader. A hit skips all that follows the cache, so sign-in comes first.
  const perReader = responseCache({ cache, ttl: '1 minute', scope: (req) => req.res?.locals.reader })
  app.get('/shelf', signIn, perReader, (_req, res) => {
    res.json({ reader: res.locals.reader })
  })

  return app
}

/** Stands in for the app's own authentication. */
const signIn: express.RequestHandler = (req, res, next) => {
  res.locals.reader = req.get('X-Reader')
  if (res.locals.reader) next()
  else res.sendStatus(401)
}
