// OpenID Connect's back-channel logout: the provider names one of its sessions, or a user, and the app ends its own.
import express, { type Request } from 'express'
import { session } from 'express-redis-kit'
import type { Redis } from 'ioredis'

interface Claims {
  iss: string
  sub?: string
  sid?: string
}

declare module 'express-redis-kit' {
  interface SessionData {
    oidc: Claims
  }
}

interface Options {
  redis: Redis
  secret: string
  /** Your OpenID library: finishes the authorization code flow, and gives the claims of the ID token. */
  finishSignIn(req: Request): Promise<Claims>
  /** Your OpenID library: checks the signature, `iss`, `aud`, `exp` and `events`, and that there is no `nonce`, or rejects. */
  verifyLogoutToken(token: unknown): Promise<Claims>
}

/** A `sid` or `sub` is unique only for its issuer. */
const scoped = (issuer: string | undefined, id: string | undefined) => id && JSON.stringify([issuer, id])

export function createApp({ redis, secret, finishSignIn, verifyLogoutToken }: Options) {
  const sessions = session({
    redis,
    secret,
    userId: ({ oidc }) => scoped(oidc?.iss, oidc?.sub),
    // The index follows the session through every change of id, such as the `rotate()` after a second factor.
    indexes: { sid: ({ oidc }) => scoped(oidc?.iss, oidc?.sid), sub: ({ oidc }) => scoped(oidc?.iss, oidc?.sub) },
  })
  const app = express()

  // The provider calls this, and has no session. If Redis fails, it gets an error, and may try again.
  app.post('/back-channel-logout', express.urlencoded({ extended: false }), async (req, res) => {
    res.set('Cache-Control', 'no-store')
    const claims = await verifyLogoutToken(req.body?.logout_token).catch(() => undefined)
    const value = claims && scoped(claims.iss, claims.sid ?? claims.sub)
    if (!value) return res.status(400).json({ error: 'invalid_request' })
    await sessions.logoutBy(claims.sid ? 'sid' : 'sub', value)
    return res.sendStatus(200)
  })

  app.use(sessions)
  app.get('/callback', async (req, res) => {
    const { iss, sub, sid } = await finishSignIn(req)
    req.session.oidc = { iss, sub, sid }
    res.redirect('/me')
  })
  app.get('/me', (req, res) => {
    res.json({ sub: req.session.oidc?.sub })
  })
  return app
}
