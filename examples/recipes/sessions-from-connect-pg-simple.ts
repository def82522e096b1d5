// From connect-pg-simple, with nobody signed out.
// Deploy with the phase 'prepare'. When no old instance is left, deploy with 'move'. When all run that, call
// app.locals.moveTheRest() once, and then remove `migrateFrom`.
import express from 'express'
import { session } from 'express-redis-kit'
import { postgresSessions } from 'express-redis-kit/postgres'
import type { Redis } from 'ioredis'
import type { Pool } from 'pg'

declare module 'express-redis-kit' {
  interface SessionData {
    userId: number
  }
}

interface Settings {
  redis: Redis
  pool: Pool
  secret: string
  phase?: 'prepare' | 'move'
}

export function createApp({ redis, pool, secret, phase = 'move' }: Settings) {
  const app = express()
  const old = postgresSessions({ pool, tableName: 'session', phase })
  // The secret and the cookie's name must be those of the old app.
  const sessions = session({ redis, secret, cookie: { maxAge: '30d' }, migrateFrom: old })
  app.use(sessions)
  app.locals.moveTheRest = () => old.moveAll(sessions)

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
