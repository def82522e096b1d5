// From a table of the app's own, with a bare random id in the cookie `sid`, and nobody signed out.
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

/** CREATE TABLE sessions (id text PRIMARY KEY, user_id integer NOT NULL, expires_at timestamptz NOT NULL) */
interface SessionRow {
  user_id: number
}

interface Settings {
  redis: Redis
  pool: Pool
  secret: string
  phase?: 'prepare' | 'move'
}

export function createApp({ redis, pool, secret, phase = 'move' }: Settings) {
  const app = express()
  const old = postgresSessions<SessionRow>({
    pool,
    phase,
    tableName: 'sessions',
    columns: { id: 'id', expires: 'expires_at' },
    toSession: (row) => ({ userId: row.user_id }),
    // The table has no room for a visitor who is not signed in, so such a session goes to Redis.
    toRow: ({ userId }) => (userId === undefined ? undefined : { user_id: userId }),
  })
  const sessions = session({ redis, secret, name: 'sid', cookie: { maxAge: '30d' }, migrateFrom: old })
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
