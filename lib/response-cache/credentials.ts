// Tells whether a request belongs to a user, and notices when the cache is mounted too early to know.
import type { TLSSocket } from 'node:tls'
import type { Request } from 'express'
import { KitError } from '../shared/errors'
import type { CacheConfig } from './options'

const ADVICE = 'Mount responseCache() after the session and authentication'

/** The properties that Passport, express-jwt and session middleware add. */
type AuthRequest = Request & { user?: unknown; auth?: unknown; session?: object }

export const CREDENTIAL_HEADERS = ['cookie', 'authorization', 'x-api-key']

const alreadyReported = new WeakSet<CacheConfig>()

export function hasCredentials(req: AuthRequest): boolean {
  const hasCertificate = (req.socket as TLSSocket | undefined)?.authorized === true
  return CREDENTIAL_HEADERS.some((name) => req.headers[name]) || hasCertificate || hasUser(req) || hasSessionData(req)
}

/** Any data counts, because an app may keep its user in any field, and a page may show any other. */
export function hasSessionData({ session }: AuthRequest): boolean {
  for (const name in session) if (name !== 'cookie' && isData(Reflect.get(session, name))) return true
  return false
}

/** Passport and connect-flash leave an empty object in a session that they have only read. */
function isData(value: unknown): boolean {
  if (value == null || value === '' || value === false || typeof value === 'function') return false
  const isPlain = Array.isArray(value) || (typeof value === 'object' && value.constructor?.name === 'Object')
  return !isPlain || Object.keys(value).length > 0
}

/** On a public page, `res.locals.user` is likely to be the user whom the page is about, as on a profile. */
function hasUser({ user, auth, session, res }: AuthRequest, isPublicPage = false): boolean {
  const data = session as { userId?: unknown; user?: unknown } | undefined
  if (user || auth || isData(data?.userId) || isData(data?.user)) return true
  return !isPublicPage && Boolean(res?.locals?.user)
}

/**
 * Call this before the handler. It returns a function that tells whether a user has been found behind the cache since, and
 * reports that once.
 */
export function watchMountOrder(req: AuthRequest, config: CacheConfig): () => boolean {
  const hadSession = 'session' in req
  const isPublicPage = config.scope === 'public'
  const hadUser = hasUser(req) || hasSessionData(req)
  // Later middleware may load `req.user` for the user whom `scope` has named, or whom the session holds.
  const isKnown = hadUser || (hadSession && typeof config.scope === 'function')
  return () => {
    if (isKnown) return false
    const foundUser = hasUser(req, isPublicPage) || (!hadSession && hasSessionData(req))
    if (!foundUser) return false
    if (!alreadyReported.has(config)) {
      alreadyReported.add(config)
      const message = `A request's user was found behind the cache, where a hit would skip the check, so its response is not stored. ${ADVICE}`
      config.store.redis.report(new KitError('ERK_MOUNT_ORDER', message))
    }
    return true
  }
}

/** If `scope` threw because the session or the user is not there yet, returns an error that says so. */
export function explainScopeError(req: AuthRequest, cause: unknown): unknown {
  if (req.session || hasUser(req)) return cause
  if (!/^TypeError: Cannot read properties of undefined/.test(String(cause))) return cause
  const message = `responseCache() option scope threw (${cause}). ${ADVICE}, and let scope return nothing for a visitor who is not signed in`
  return new KitError('ERK_MOUNT_ORDER', message, { cause })
}
