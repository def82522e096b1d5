// Keep express-session and change only its store: logouts become final, and parallel writes merge.
import express from 'express'
import { RedisStore } from 'express-redis-kit/express-session'
import session from 'express-session'
import type { Redis } from 'ioredis'

declare module 'express-session' {
  interface SessionData {
    userId: number
  }
}

export function createApp({ redis, secret }: { redis: Redis; secret: string }) {
  const app = express()
  const store = new RedisStore({ redis })
  app.use(session({ store, secret, resave: false, saveUninitialized: false }))

  // Stands in for your own check of the password.
  app.post('/login/:id', (req, res, next) => {
    // A store cannot change the session id, so the app does.
    req.session.regenerate((error) => {
      if (error) return next(error)
      req.session.userId = Number(req.params.id)
      res.sendStatus(204)
    })
  })
  app.get('/me', (req, res) => {
    res.json({ userId: req.session.userId })
  })
  app.post('/logout-everywhere', async (req, res) => {
    if (req.session.userId !== undefined) await store.logoutAll(req.session.userId)
    res.sendStatus(204)
  })
  return app
}
