// From express-session: change the import, and pass `redis` in place of `store`. The other options stay.
import express from 'express'
import { session } from 'express-redis-kit'
import type { Redis } from 'ioredis'

declare module 'express-redis-kit' {
  interface SessionData {
    userId: number
  }
}

export function createApp({ redis, secret }: { redis: Redis; secret: string }) {
  const app = express()
  const sessions = session({ redis, secret, resave: false, saveUninitialized: false, cookie: { maxAge: 86_400_000 } })
  app.use(sessions)

  // Stands in for your own check of the password.
  app.post('/login/:id', (req, res) => {
    req.session.userId = Number(req.params.id)
    res.sendStatus(204)
  })
  app.get('/me', (req, res) => {
    res.json({ userId: req.session.userId })
  })
  app.post('/logout-everywhere', async (req, res) => {
    if (req.session.userId !== undefined) await sessions.logoutAll(req.session.userId)
    res.sendStatus(204)
  })
  return app
}
