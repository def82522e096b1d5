import type { CipherKey } from 'node:crypto'
import { parseCookie, stringifyCookie } from 'cookie'
import { sign, unsign } from 'cookie-signature'
import { createLru } from '../../shared/maps'
import type { Bookmark } from '../store/reader'

const MAX_VERIFIED_COOKIES = 50_000
/** A browser sends one name several times if it was set for several paths or domains. */
const MAX_COOKIES_PER_REQUEST = 4
const UNSIGNED_ID = /^[!-~]{1,256}$/
/**
 * A token is the cookie's value with a dot for its colon, which RFC 6750 does not allow. Without the `s.`, a JWT that the
 * app signs with the same secret could pass for a token.
 */
const BEARER_TOKEN = /^Bearer +s(?:[.:]|%3A)([^\s;]+) *$/i

export function formatToken(id: string, secret: CipherKey): string {
  return `s.${encodeURI(sign(id, secret)).replaceAll(';', '%3B')}`
}

/** A session cookie or token that a request sent. It has passed verification, but its session may not exist. */
export interface PresentedCookie extends Bookmark {
  id: string
  /** The secret that signed it. Undefined for an unsigned cookie, which only a migration accepts. */
  secret: CipherKey | undefined
  /** `name=value`, so that sending the cookie again needs no HMAC. */
  pair: string
  /** When this process should next send the cookie to move its expiry, on the clock of `performance.now()`. */
  dueAt: number
}

/** Verifies and signs cookies in express-session's format: `s:<id>.<HMAC of the id>`. */
export class CookieHeader {
  /** Verified cookies by their `name=value` text, so that a cookie that was seen before needs no HMAC. */
  readonly #verified = createLru<PresentedCookie>(MAX_VERIFIED_COOKIES)

  constructor(
    private readonly name: string,
    private readonly acceptsUnsigned: boolean,
  ) {}

  /** Returns the session cookies in the header that pass verification. */
  parse(header: string | undefined, secrets: CipherKey[]): PresentedCookie[] {
    const cookies: PresentedCookie[] = []
    for (let start = 0, tried = 0; header && start < header.length && tried < MAX_COOKIES_PER_REQUEST; ) {
      const semicolon = header.indexOf(';', start)
      const end = semicolon < 0 ? header.length : semicolon
      const pair = header.slice(start, end).trim()
      start = end + 1
      if (pair[this.name.length] !== '=' || !pair.startsWith(this.name)) continue
      const cookie = this.#verifyCached(pair, secrets)
      if (cookie) cookies.push(cookie)
      tried++
    }
    return cookies
  }

  /** Returns undefined unless the Authorization header holds a token that one of the secrets has signed. */
  parseToken(header: string | undefined, secrets: CipherKey[]): PresentedCookie | undefined {
    const signed = header && BEARER_TOKEN.exec(header)?.[1]
    return signed ? this.#verifyCached(`${this.name}=s:${signed}`, secrets) : undefined
  }

  /** Makes the cookie for an id. Without a secret it is unsigned. */
  issue(id: string, secret: CipherKey | undefined): PresentedCookie {
    const cookie = this.#toCookie(id, secret, secret ? `s:${sign(id, secret)}` : id)
    if (secret) this.#verified.set(cookie.pair, cookie)
    return cookie
  }

  #toCookie(id: string, secret: CipherKey | undefined, value: string): PresentedCookie {
    return { id, secret, pair: stringifyCookie({ [this.name]: value }), dueAt: 0, known: undefined }
  }

  #verifyCached(pair: string, secrets: CipherKey[]): PresentedCookie | undefined {
    const cached = this.#verified.peek(pair)
    return cached?.secret && secrets.includes(cached.secret) ? cached : this.#verify(pair, secrets)
  }

  #verify(slice: string, secrets: CipherKey[]): PresentedCookie | undefined {
    // In V8 a substring keeps its whole parent string alive, so the cache gets a copy and not a slice of the header.
    const pair = Buffer.from(slice).toString()
    const value = parseCookie(pair)[this.name]?.replace(/^"(.*)"$/, '$1') ?? ''
    if (!value.startsWith('s:')) {
      return this.acceptsUnsigned && UNSIGNED_ID.test(value) ? this.#toCookie(value, undefined, value) : undefined
    }
    for (const secret of secrets) {
      const id = unsign(value.slice(2), secret)
      if (!id) continue
      const cookie = this.#toCookie(id, secret, value)
      this.#verified.set(pair, cookie)
      return cookie
    }
    return undefined
  }
}
