import type { Response } from 'express'
import { parseList } from '../../http/headers'
import { parseCacheControl } from '../fields'
import type { CacheConfig } from '../options'

/** `compression` and `cors` add these to Vary. They run again on every hit, so the stored response does not depend on them. */
const VARY_TO_IGNORE = ['accept-encoding', 'origin']

/** Finds what earlier middleware adds as the head goes out, after the cache has seen it. Create it just before that. */
export class LateHeaders {
  readonly #cookies: string[]
  readonly #vary: string[]
  readonly #cacheControl: string

  constructor(
    private readonly res: Response,
    private readonly config: CacheConfig,
  ) {
    this.#cookies = getCookies(res)
    this.#vary = parseVary(res)
    this.#cacheControl = String(res.getHeader('Cache-Control'))
  }

  /** Says why the added headers forbid storing the response, as a `detail` for Cache-Status. */
  findReasonNotToStore(): string | undefined {
    // The cookie itself is never stored. It only hints at a personal page, and a `scope` has settled who shares the page.
    if (!this.config.scope && this.#hasNewCookie()) return 'set-cookie'
    if (this.getVary().includes('*')) return 'vary'
    const cacheControl = String(this.res.getHeader('Cache-Control'))
    if (cacheControl === this.#cacheControl) return undefined
    const directives = parseCacheControl(cacheControl)
    return ['no-store', 'private'].find((name) => directives.has(name))
  }

  /** A session's cookie does not count, since every new visitor may get one. The session's data is checked instead. */
  #hasNewCookie(): boolean {
    const { sessionID } = this.res.req as { sessionID?: string }
    const isSessionCookie = (cookie: string) => sessionID && cookie.includes(encodeURIComponent(sessionID))
    return getCookies(this.res).some((cookie) => !this.#cookies.includes(cookie) && !isSessionCookie(cookie))
  }

  getVary(): string[] {
    return parseVary(this.res).filter((name) => !this.#vary.includes(name) && !VARY_TO_IGNORE.includes(name))
  }
}

export function getCookies(res: Response): string[] {
  const cookies = res.getHeader('set-cookie') ?? []
  return Array.isArray(cookies) ? cookies.map(String) : [String(cookies)]
}

export function parseVary(res: Response): string[] {
  return parseList(res.getHeader('Vary')).map((name) => name.toLowerCase())
}
