import type { CipherKey } from 'node:crypto'
import type { Request, Response } from 'express'
import { KitError } from '../../shared/errors'
import { performance } from '../../shared/timers'
import { isSame } from '../merge'
import type { SessionStore } from '../store/store'
import { slackOf } from '../store/timeouts'
import type { TrackedSession } from '../tracked-session'
import { formatAttributes } from './cookie'
import type { CookieHeader, PresentedCookie } from './header'
import type { AppCookie } from './options'
import { isHttps, isSecureCookie } from './protocol'

/** A response with one of these is meant for a CDN. */
const SHARED = /(^|,)\s*(public|s-maxage)\b/i

export interface CookieContext {
  settings: { rolling: boolean; proxy: boolean | undefined }
  store: SessionStore
  cookieHeader: CookieHeader
}

/** What a request came with. V8 could come to allocate a literal in the old generation, and the request with it. */
export class Visit {
  /** The cookie or token that names its session, whether or not that exists. */
  presented: PresentedCookie | undefined
  /** The cookie attributes of that session which differ from the app's. */
  loadedOverrides: unknown

  constructor(
    readonly req: Request,
    readonly res: Response,
    readonly cookie: AppCookie,
    /** The secret that signs new cookies and tokens. */
    readonly secret: CipherKey,
    readonly passive: boolean,
    /** False for a request with a bearer token, and with `cookie: false`. */
    readonly usesCookie: boolean,
  ) {}
}

/** Whether the browser's cookie needs another value or other attributes, or should get a later expiry. */
export function isCookieDue(context: CookieContext, visit: Visit, tracked: TrackedSession): boolean {
  const { presented, cookie, passive } = visit
  const { id, overrides, hasWritten } = tracked
  if (!visit.usesCookie) return false
  if (id !== presented?.id || (hasWritten && !isSame(overrides, visit.loadedOverrides))) return true
  const maxAge =
    overrides && 'originalMaxAge' in overrides ? overrides.originalMaxAge : cookie.attributes.originalMaxAge
  const slides = maxAge !== null && (hasWritten || (!cookie.hasFixedExpiry && performance.now() >= presented.dueAt))
  const isWanted =
    (!passive && (slides || context.settings.rolling)) || secretFor(context, visit, tracked) !== presented.secret
  // The cookie that the browser has still works, so it waits for a response that it does not take away from a CDN.
  return isWanted && !SHARED.test(String(visit.res.getHeader('cache-control') ?? ''))
}

/** Adds Set-Cookie, and returns whether it did. */
export function sendCookie(context: CookieContext, visit: Visit, tracked: TrackedSession): boolean {
  const { store, cookieHeader, settings } = context
  const { req, res, presented, cookie: appCookie } = visit
  const cookie = tracked.overrides ? { ...appCookie.attributes, ...tracked.overrides } : appCookie.attributes
  if (cookie.secure && (appCookie.requiresHttps || tracked.overrides?.secure) && !isHttps(req, settings.proxy)) {
    const message =
      'The session cookie is secure and the request is not HTTPS, so the cookie was not sent. ' +
      "Behind a proxy that ends TLS, set Express's 'trust proxy' and have the proxy send X-Forwarded-Proto"
    store.redis.report(new KitError('ERK_INSECURE_REQUEST', message))
    return false
  }
  const isSecure = isSecureCookie(cookie, req, settings.proxy)
  const secret = secretFor(context, visit, tracked)
  const isResend = tracked.id === presented?.id && secret === presented.secret
  const signed = isResend ? presented : cookieHeader.issue(tracked.id, secret)
  const slackMs = appCookie.hasFixedExpiry ? 0 : slackOf(Math.max(0, cookie.originalMaxAge ?? 0))
  signed.dueAt = performance.now() + slackMs
  const line = signed.pair + formatAttributes(cookie, isSecure, slackMs)
  // For a new header, Node's appendHeader would check the value twice.
  if (res.hasHeader('set-cookie')) res.appendHeader('Set-Cookie', line)
  else res.setHeader('Set-Cookie', line)
  return true
}

/** Instances without the kit cannot read a signed cookie for a session of the app's own table. */
function secretFor({ store }: CookieContext, visit: Visit, { stored }: TrackedSession): CipherKey | undefined {
  return store.isShared && stored?.header.unsigned ? undefined : visit.secret
}
