import { createHash, randomBytes } from 'node:crypto'
import { type Request, type RequestHandler, Router } from 'express'
import { rateLimit, type SessionMiddleware } from 'express-redis-kit'
import type { Redis } from 'ioredis'
import type { Pool } from 'pg'
import { transaction } from './database'
import { httpError } from './errors'

declare module 'express-redis-kit' {
  interface SessionData {
    user: { id: number; email: string }
  }
}

const digest = (token: unknown) => createHash('sha256').update(String(token)).digest()

/** One mailbox is one key, however it is typed. */
const emailOf = (req: Request): string => req.body.email.trim().toLowerCase()

const requireEmail: RequestHandler = (req, _res, next) => {
  const email: unknown = req.body?.email
  if (typeof email === 'string' && /^[!-?A-~]{1,64}@[\w.-]{1,189}$/.test(email.trim())) next()
  else next(httpError(400, 'Give an email address, such as ada@example.com.'))
}

/** The header Retry-After tells when to try again. */
function explainDenial(req: Request): { error: string } {
  const whose = req.rateLimit?.name === 'email' ? 'this email' : 'this IP address'
  return { error: `The limit of ${req.rateLimit?.limit} sign-in links an hour for ${whose} was reached.` }
}

function signedIn(req: Request): { id: number; email: string } {
  if (req.session.user) return req.session.user
  throw httpError(401, 'Sign in first.')
}

export function accounts(redis: Redis, pool: Pool, sessions: SessionMiddleware): Router {
  const router = Router()

  const linkLimit = rateLimit({
    redis,
    name: 'magic-link',
    onOutage: 'deny',
    message: explainDenial,
    limits: [
      { name: 'email', limit: 10, window: '1h', keyGenerator: emailOf },
      { name: 'address', limit: 30, window: '1h' },
    ],
  })

  router.post('/magic-link', requireEmail, linkLimit, async (req, res) => {
    const email = emailOf(req)
    const token = randomBytes(24).toString('base64url')
    try {
      const insert = `INSERT INTO school.links VALUES ($1, $2, now() + interval '15 minutes')`
      await transaction(pool, (client) => client.query(insert, [digest(token), email]))
    } catch (error) {
      // A link that nobody got does not count against the limits.
      await req.rateLimit?.settle({ email: 0, address: 0 })
      throw error
    }
    // A real school would mail this.
    res.json({ email, link: `/magic-link/${token}` })
  })

  // The link is deleted only if the session is saved, so it survives a failure of Redis.
  router.get('/magic-link/:token', sessions, async (req, res) => {
    let saved = false
    try {
      await transaction(pool, async (client) => {
        const { rows } = await client.query(
          `WITH link AS (DELETE FROM school.links WHERE digest = $1 RETURNING *)
           INSERT INTO school.students (email) SELECT email FROM link WHERE expires > now()
           ON CONFLICT (email) DO UPDATE SET email = excluded.email RETURNING id, email`,
          [digest(req.params.token)],
        )
        if (!rows[0]) throw httpError(410, 'This link is used or has expired.')
        req.session.user = rows[0]
        await req.session.save()
        saved = true
      })
    } catch (error) {
      // After a failed commit the link may still be good, so it must not have signed anyone in.
      if (saved) await req.session.destroy()
      throw error
    }
    res.redirect('/')
  })

  router.get('/me', sessions, async (req, res) => {
    const { id, email } = signedIn(req)
    res.json({ id, email, devices: await sessions.list(id) })
  })

  router.post('/logout', sessions, async (req, res) => {
    await req.session.destroy()
    res.sendStatus(204)
  })

  router.post('/logout-everywhere', sessions, async (req, res) => {
    const { id, email } = signedIn(req)
    res.json({ email, ended: await sessions.logoutAll(id) })
  })

  return router
}
