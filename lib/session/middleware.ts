import { randomBytes, randomUUID } from 'node:crypto'
import type { IncomingMessage } from 'node:http'
import type { TLSSocket } from 'node:tls'
import type { NextFunction, Request, RequestHandler } from 'express'
import { prepareRequest } from '../http/runtime'
import { badOption, callable, parseOptions } from '../shared/validate'
import { DEFAULT_COOKIE } from './cookie/cookie'
import { CookieHeader, type PresentedCookie } from './cookie/header'
import { createDroppedCookieWarning, parseCookieOption } from './cookie/options'
import { rethrowWithStatus, withStatus } from './errors'
import { getCookieName, parseSecrets, type SessionOptions, sessionOptions } from './options'
import { findRequestSession, type RequestSession } from './request-fields'
import { type MiddlewareContext, RequestState } from './request-state'
import { repositories, SessionRepository } from './store/repository'
import type { LoadedSession } from './store/stored-session'
import { createUserSessions } from './store/user-sessions'
import { StoreAdapter } from './store-adapter'
import type { UserSessions } from './types'
import { Watchers } from './watchers'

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
  const isSecure = (req: Request) => cameOverHttps(req, settings.proxy)
  const hasCookie = settings.cookie !== false
  if (!hasCookie && !settings.bearer) throw badOption('session() option bearer', 'true when cookie is false')
  const cookieSettings = parseCookieOption(hasCookie ? settings.cookie : undefined, cookieName, isSecure)
  const repository = new SessionRepository(settings, cookieSettings.maxAge)
  const acceptsUnsigned = repository.migration?.legacyStore.unsigned ?? false
  // While new sessions go to the app's own table, ids are UUIDs, which fit both a text and a uuid column.
  const genid = settings.genid ?? (acceptsUnsigned && repository.inPreparePhase ? () => randomUUID() : randomId)
  const generateId = (req: Request) => parseGeneratedId(genid(req))
  const cookieHeader = new CookieHeader(cookieName, acceptsUnsigned)
  const warnIfDropped = createDroppedCookieWarning(repository.redis.report)
  if (cookieSettings.overHttps) warnIfDropped(cookieSettings.overHttps)
  const watchers = new Watchers(repository)
  const context: MiddlewareContext = {
    settings,
    repository,
    cookieHeader,
    watchers,
    isSecure,
    warnIfDropped,
    generateId,
  }
  const storeAdapter = new StoreAdapter(repository, { ...DEFAULT_COOKIE, originalMaxAge: cookieSettings.maxAge })

  /** Starts the request with the first cookie that opens a valid session, or else with a replaced or unknown id. */
  async function loadAndStart(state: RequestState, cookies: PresentedCookie[], touch: boolean): Promise<void> {
    let replaced: [PresentedCookie, LoadedSession] | undefined
    for (const cookie of cookies) {
      const found = await repository.find(cookie.id, touch)
      if (!found || !(cookie.secret || found.unsigned)) continue
      if (!found.replacement) return state.start(cookie, found)
      replaced ??= [cookie, found]
    }
    if (replaced) state.start(...replaced)
    else state.start(cookies.find(({ secret }) => secret))
  }

  const middleware: RequestHandler = (req, res, next: NextFunction) => {
    prepareRequest(req, res)
    if (req.session) return next()
    const appCookie = cookieSettings.attributesFor(req)
    if (!isUnderPath(req, appCookie.path)) return next()
    const secrets =
      settings.secret ??
      parseSecrets((req as { secret?: unknown }).secret, "session() option secret, or cookie-parser's,")
    const passive = Boolean(settings.passive?.(req))
    const token = settings.bearer ? cookieHeader.parseToken(req.headers.authorization, secrets) : undefined
    const usesCookie = hasCookie && !token
    const state = new RequestState(context, { req, appCookie, secret: secrets[0], passive, usesCookie }, res)
    const cookies = token ? [token] : cookieHeader.parse(usesCookie ? req.headers.cookie : undefined, secrets)
    req.sessionStore = storeAdapter as unknown as Request['sessionStore']
    if (cookies.length) {
      loadAndStart(state, cookies, !passive).then(next, (error) => next(withStatus(error)))
    } else {
      state.start()
      next()
    }
  }

  const sessions = Object.assign(middleware, createUserSessions(repository), {
    async token(req: IncomingMessage) {
      if (!settings.bearer) throw badOption('session() option bearer', 'true for token() to be used')
      return parseRequest(req, "token()'s argument").token().catch(rethrowWithStatus)
    },
    watch: (req: IncomingMessage, onEnd: () => unknown) =>
      parseRequest(req, "watch()'s first argument").watch(callable<() => unknown>(onEnd, "watch()'s callback")),
  })
  repositories.set(sessions, repository)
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

function cameOverHttps(req: Request, proxy: boolean | undefined): boolean {
  if ((req.socket as TLSSocket | undefined)?.encrypted) return true
  if (proxy === undefined) return req.secure === true
  return proxy && /^\s*https\s*(,|$)/i.test(String(req.headers['x-forwarded-proto']))
}
