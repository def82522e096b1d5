import { randomBytes, randomUUID } from 'node:crypto'
import type { IncomingMessage } from 'node:http'
import type { NextFunction, Request, RequestHandler } from 'express'
import { isDetached } from '../http/detached-request'
import { prepareRequest } from '../http/runtime'
import { badOption, callable, parseOptions } from '../shared/validate'
import { StoreAdapter } from './adapter'
import { DEFAULT_COOKIE } from './cookie/cookie'
import { CookieHeader, type PresentedCookie } from './cookie/header'
import { parseCookieOption } from './cookie/options'
import { Visit } from './cookie/sender'
import { isOutage, rethrowWithStatus, withStatus } from './errors'
import { openStore } from './migration/migrating-store'
import { getCookieName, parseSecrets, type SessionOptions, sessionOptions } from './options'
import { type Context, findRequestSession, isSafeMethod, RequestSession } from './request'
import type { Loaded } from './store/records'
import { stores } from './store/store'
import type { UserSessions } from './types'
import { createUserSessions } from './user-sessions'
import { Watchers } from './watch'

/**
 * The call that WebSocket code makes, with Node's request and `{}` for the response. It is declared through a method,
 * whose parameters TypeScript checks loosely, so that any RequestHandler fits it.
 */
type UpgradeHandler = { call(req: IncomingMessage, res: object, next: NextFunction): unknown }['call']

export interface SessionMiddleware extends UpgradeHandler, RequestHandler, UserSessions {
  /** Saves the request's session, and resolves with the token for `Authorization: Bearer`. It needs `bearer: true`. */
  token(req: IncomingMessage): Promise<string>
  /**
   * Calls `onEnd` once, when the request's session has ended for any reason. Returns the function that stops watching.
   * @example
   * socket.on('close', sessions.watch(req, () => socket.close()))
   */
  watch(req: IncomingMessage, onEnd: () => unknown): () => void
}

/**
 * Sessions in Redis, with express-session's options, cookie and `req.session`.
 * @example
 * const sessions = session({ redis, secret, idleTimeout: '30m' })
 * app.use(sessions)
 * app.post('/logout-everywhere', async (req, res) => {
 *   await sessions.logoutAll(req.session.userId)
 *   res.redirect('/')
 * })
 */
export function session(options: SessionOptions): SessionMiddleware {
  const settings = parseOptions('session()', options, sessionOptions)
  // `secret: process.env.UNSET` is a mistake, and must not fall back to cookie-parser's secret as a missing option
  // does.
  if ('secret' in options) parseSecrets(options.secret, 'session() option secret')
  const cookieName = getCookieName(settings)
  const hasCookie = settings.cookie !== false
  if (!hasCookie && !settings.bearer) throw badOption('session() option bearer', 'true when cookie is false')
  const cookieSettings = parseCookieOption(hasCookie ? settings.cookie : undefined, cookieName, settings.proxy)
  const store = openStore(settings, cookieSettings.maxAge)
  // While new sessions go to the app's own table, ids are UUIDs, which fit both a text and a uuid column.
  const genid = settings.genid ?? (store.acceptsUnsigned && store.isShared ? () => randomUUID() : randomId)
  const generateId = (req: Request) => parseGeneratedId(genid(req))
  const cookieHeader = new CookieHeader(cookieName, store.acceptsUnsigned)
  const context: Context = { settings, store, cookieHeader, watchers: new Watchers(store), generateId }
  const adapter = new StoreAdapter(store, { ...DEFAULT_COOKIE, originalMaxAge: cookieSettings.maxAge })

  /** Takes the first cookie that opens a session, or else one whose id has been replaced. */
  async function loadFirst(visit: Visit, cookies: PresentedCookie[]): Promise<Loaded | undefined> {
    let marker: Loaded | undefined
    for (const cookie of cookies) {
      const found = await store.load(cookie.id, !visit.passive)
      if (!found || !(cookie.secret || found.header.unsigned) || (marker && found.header.marker)) continue
      visit.presented = cookie
      if (!found.header.marker) return found
      marker = found
    }
    return marker
  }

  /** Sets `req.session`. Returns the error for `next`, if there is one. */
  function attach(visit: Visit, loaded: Loaded | undefined, readOnly?: 'detached' | 'outage'): Error | undefined {
    try {
      new RequestSession(context, visit, loaded, readOnly)
      return undefined
    } catch (error) {
      return withStatus(error)
    }
  }

  const middleware: RequestHandler = (req, res, next: NextFunction) => {
    prepareRequest(req, res)
    if (req.session) return next()
    const cookie = cookieSettings.forRequest(req)
    if (!isUnderPath(req, cookie.attributes.path)) return next()
    const secrets =
      settings.secret ??
      parseSecrets((req as { secret?: unknown }).secret, "session() option secret, or cookie-parser's,")
    const readOnly = isDetached(req) ? 'detached' : undefined
    const passive = Boolean(readOnly ?? settings.passive?.(req))
    const token = settings.bearer ? cookieHeader.parseToken(req.headers.authorization, secrets) : undefined
    const usesCookie = hasCookie && !token
    const cookies = token ? [token] : cookieHeader.parse(usesCookie ? req.headers.cookie : undefined, secrets)
    const presented = cookies[0]?.secret ? cookies[0] : cookies.find(({ secret }) => secret)
    const visit = new Visit(req, res, cookie, secrets[0], passive, usesCookie)
    visit.presented = presented
    req.sessionStore = adapter as unknown as Request['sessionStore']

    if (!cookies.length) return next(attach(visit, undefined, readOnly))
    const loading =
      presented && cookies.length === 1 ? store.load(presented.id, !passive, presented) : loadFirst(visit, cookies)
    // `next` gets a step of its own. So a batch's sessions are all attached before any handler makes a system call, which
    // would push this code out of the CPU's caches.
    void loading
      .then(
        (loaded) => attach(visit, loaded, readOnly),
        (error) => {
          // A detached request fills a cache, which must not get the anonymous page in the place of the user's.
          const goesOn = settings.onOutage === 'anonymous' && isOutage(error) && isSafeMethod(req) && !readOnly
          if (!goesOn) return withStatus(error)
          store.redis.report(error)
          return attach(visit, undefined, 'outage')
        },
      )
      .then(next)
  }

  const sessions = Object.assign(middleware, createUserSessions(store), {
    async token(req: IncomingMessage) {
      if (!settings.bearer) throw badOption('session() option bearer', 'true for token() to be used')
      return parseRequest(req, "token()'s argument").token().catch(rethrowWithStatus)
    },
    watch: (req: IncomingMessage, onEnd: () => unknown) =>
      parseRequest(req, "watch()'s first argument").watch(callable<() => unknown>(onEnd, "watch()'s callback")),
  })
  stores.set(sessions, store)
  return sessions
}

function parseRequest(req: unknown, name: string): RequestSession {
  const state = findRequestSession(req)
  if (state) return state
  throw badOption(name, 'a request that has passed the session middleware')
}

function randomId(): string {
  return randomBytes(24).toString('base64url')
}

function parseGeneratedId(id: unknown): string {
  if (typeof id === 'string' && id) return id
  throw badOption('session() option genid', 'a function that returns a string')
}

function isUnderPath(req: Request, path = '/'): boolean {
  return path === '/' || (req.originalUrl ?? req.url).startsWith(path)
}
