import type { CipherKey } from 'node:crypto'
import type { Request, Response } from 'express'
import { KitError } from '../../shared/errors'
import { performance, setImmediate } from '../../shared/timers'
import type { SessionRepository } from '../store/repository'
import type { LoadedSession, StoredSession } from '../store/stored-session'
import { type CookieAttributes, findCookieOverrides } from './cookie'
import type { CookieHeader, PresentedCookie } from './header'

/** A session that was just read or written counts as live for the rest of that turn of the event loop, or this long. */
const MAX_CONFIRMATION_AGE_MS = 50

export interface CookieContext {
  settings: { rolling: boolean }
  repository: SessionRepository
  cookieHeader: CookieHeader
  isSecure(req: Request): boolean
  warnIfDropped(cookie: CookieAttributes): void
}

/** What a request came with. */
export interface RequestFacts {
  req: Request
  appCookie: CookieAttributes
  /** The secret that signs new cookies and tokens. */
  secret: CipherKey
  passive: boolean
  /** False for a request with a bearer token, and with `cookie: false`. */
  usesCookie: boolean
}

/**
 * Decides whether a response carries Set-Cookie. A browser keeps the cookie that arrives last, so the answer to a request
 * with an old id must carry none, unless it signs a user in.
 */
export class CookieSender {
  readonly #loadedOverrides: unknown
  /** The cookie's attributes at this request's last write, if there was one. */
  #savedCookie: CookieAttributes | undefined
  /** Until this time, the session counts as live without another question to Redis. */
  #confirmedUntil = 0
  /** Set once the browser is known to have been sent a newer id than the one that it presented. */
  #hasNewerCookie: boolean
  /** Whether the presented id is known to be live, so that sending it again cannot overwrite a newer cookie. */
  #mayResend = false

  /** `loaded` is what the id of the `presented` cookie holds. */
  constructor(
    private readonly context: CookieContext,
    private readonly request: RequestFacts,
    private readonly presented: PresentedCookie | undefined,
    loaded: LoadedSession | undefined,
  ) {
    this.#loadedOverrides = loaded?.data.cookie
    this.#hasNewerCookie = loaded?.replacement !== undefined
    if (presented && loaded && this.#isNeeded(presented.id, loaded)) this.#confirm()
  }

  onSaved(cookie: CookieAttributes): void {
    this.#savedCookie = cookie
    this.#confirm()
  }

  /** Runs before `send`. Returns a promise if Redis has to tell whether the presented id has been replaced meanwhile. */
  checkPresentedId(id: string, stored: StoredSession): Promise<void> | undefined {
    const { presented, context } = this
    if (!presented || this.#hasNewerCookie || !this.#isNeeded(id, stored)) return undefined
    if (id !== presented.id && stored.indexEntry) return undefined
    this.#mayResend = id === presented.id && performance.now() < this.#confirmedUntil
    if (this.#mayResend) return undefined
    return context.repository.find(presented.id, false).then((found) => {
      this.#hasNewerCookie = found?.replacement !== undefined
      this.#mayResend = found !== undefined
    }, context.repository.redis.report)
  }

  /** For a request that has itself replaced the presented id, and so knows whether a sign-in did that first. */
  setHasNewerCookie(hasNewerCookie: boolean): void {
    this.#hasNewerCookie = hasNewerCookie
  }

  /** Adds Set-Cookie if the browser needs it. */
  send(res: Response, id: string, stored: StoredSession): void {
    const { context, request, presented } = this
    const isResend = id === presented?.id
    const signsIn = !isResend && stored.indexEntry !== undefined
    if (!this.#isNeeded(id, stored) || (isResend && !this.#mayResend) || (this.#hasNewerCookie && !signsIn)) return
    const cookie = this.#savedCookie ?? { ...request.appCookie, ...(this.#loadedOverrides as object) }
    if (cookie.secure && !context.isSecure(request.req)) {
      const message =
        'The session cookie is secure and the request is not HTTPS, so the cookie was not sent. ' +
        "Behind a proxy that ends TLS, set Express's 'trust proxy' and have the proxy send X-Forwarded-Proto"
      context.repository.redis.report(new KitError('ERK_INSECURE_REQUEST', message))
      return
    }
    context.warnIfDropped(cookie)
    const secret = this.#secretFor(stored)
    const signed = isResend && secret === presented.secret ? presented : { id, secret }
    res.appendHeader('Set-Cookie', context.cookieHeader.format(signed, cookie))
  }

  #confirm(): void {
    this.#confirmedUntil = performance.now() + MAX_CONFIRMATION_AGE_MS
    setImmediate(() => {
      this.#confirmedUntil = 0
    })
  }

  /** In the phase 'prepare', instances without the kit still serve, and they cannot read a signed cookie. */
  #secretFor({ unsigned }: StoredSession): CipherKey | undefined {
    return unsigned && this.context.repository.inPreparePhase ? undefined : this.request.secret
  }

  /** Whether the browser's cookie needs another value, a later expiry or other attributes. */
  #isNeeded(id: string, stored: StoredSession): boolean {
    const { appCookie, passive, usesCookie } = this.request
    if (!usesCookie) return false
    if (id !== this.presented?.id || this.#secretFor(stored) !== this.presented.secret) return true
    const saved = this.#savedCookie
    const extendsExpiry = this.context.settings.rolling || typeof saved?.originalMaxAge === 'number'
    if (extendsExpiry && !passive) return true
    if (!saved) return false
    return JSON.stringify(findCookieOverrides(saved, appCookie)) !== JSON.stringify(this.#loadedOverrides)
  }
}
