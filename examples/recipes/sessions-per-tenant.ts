// User ids that are unique only within a tenant. The kit is given both as the user, so that one tenant's user 7 is not
// logged out with another's, and inherits nothing from it.
import express, { type Request } from 'express'
import { session } from 'express-redis-kit'
import type { Redis } from 'ioredis'

declare module 'express-redis-kit' {
  interface SessionData {
    tenantId: string
    userId: number
  }
}

interface Options {
  redis: Redis
  secret: string
  /** Your own check, within one tenant. */
  checkPassword(tenantId: string, req: Request): Promise<{ id: number } | undefined>
}

const userOf = (tenantId: string | undefined, userId: number) => JSON.stringify([tenantId, userId])

export function createApp({ redis, secret, checkPassword }: Options) {
  const sessions = session({
    redis,
    secret,
    userId: ({ tenantId, userId }) => (userId === undefined ? undefined : userOf(tenantId, userId)),
    indexes: { tenant: ({ tenantId }) => tenantId },
  })
  const app = express()
  app.use(sessions)

  app.post('/:tenant/login', async (req, res) => {
    const user = await checkPassword(req.params.tenant, req)
    if (!user) return res.sendStatus(401)
    Object.assign(req.session, { tenantId: req.params.tenant, userId: user.id })
    return res.sendStatus(204)
  })
  app.use('/:tenant', (req, res, next) => {
    // A session of one tenant is worth nothing at another.
    if (req.session.tenantId === req.params.tenant && req.session.userId !== undefined) next()
    else res.sendStatus(401)
  })
  app.get('/:tenant/me', (req, res) => {
    res.json({ userId: req.session.userId })
  })
  app.post('/:tenant/logout-everywhere', async (req, res) => {
    res.json({ ended: await sessions.logoutAll(userOf(req.params.tenant, Number(req.session.userId))) })
  })

  /** For your admin tools. */
  const suspend = (tenantId: string) => sessions.logoutBy('tenant', tenantId)
  return { app, suspend }
}
