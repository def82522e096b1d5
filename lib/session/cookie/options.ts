import type { Request } from 'express'
import {
  badOption,
  boolean,
  callable,
  isBlank,
  isWord,
  oneOf,
  optional,
  type Parser,
  parseOptions,
  period,
  text,
} from '../../shared/validate'
import { assertValidCookie, type CookieAttributes } from './cookie'
import { seemsHttps } from './protocol'

const parseSameSite = oneOf('lax', 'strict', 'none', 'auto', 'true', 'false')

/** express-session apps write `false` for "no expiry", and leave a domain blank for "none". */
function unlessBlank<Value>(parse: Parser<Value>): Parser<Value | undefined> {
  return (value, name) => (value == null || value === false || isBlank(value) ? undefined : parse(value, name))
}

const cookieOptions = {
  maxAge: unlessBlank(period),
  expires: unlessBlank((value, name) => {
    const time = typeof value === 'object' ? Number(value) : Number.NaN
    if (Number.isFinite(time)) return time
    throw badOption(name, 'a Date', value)
  }),
  domain: unlessBlank(text),
  path: optional(text, '/'),
  httpOnly: optional(boolean, true),
  secure: optional((value, name) => (isWord(value, 'auto') ? ('auto' as const) : boolean(value, name))),
  sameSite: optional((value, name) => {
    const word = parseSameSite(typeof value === 'boolean' ? String(value) : value, name)
    return word === 'true' || word === 'false' ? word === 'true' : word
  }, 'lax'),
  partitioned: optional(boolean),
  priority: optional(oneOf('low', 'medium', 'high')),
  signed: optional(boolean),
}

/** The parsed `cookie` option. */
interface CookieSettings {
  /** Null if there is none, or if it differs from request to request because a function or a date gives it. */
  maxAge: number | null
  forRequest(req: Request): AppCookie
}

/** The cookie that the app asks for. Without `secure`, it is secure whenever its request seems to be. */
export interface AppCookie {
  attributes: CookieAttributes
  /** Whether the app insists on HTTPS, so that the cookie is not sent unless the request is known to be. */
  requiresHttps: boolean
  /** Whether it has a date, which does not slide. */
  hasFixedExpiry: boolean
}

export function parseCookieOption(given: unknown, name: string, proxy: boolean | undefined): CookieSettings {
  if (typeof given !== 'function') return parseCookieObject(given, name, proxy)
  const getOptions = callable<(req: Request) => unknown>(given, 'session() option cookie')
  return { maxAge: null, forRequest: (req) => parseCookieObject(getOptions(req), name, proxy).forRequest(req) }
}

function parseCookieObject(given: unknown, name: string, proxy: boolean | undefined): CookieSettings {
  const options = parseOptions('session() cookie', given, cookieOptions)
  const { maxAge = null, expires, signed: _, secure = hasSecurePrefix(name) || undefined, sameSite, ...rest } = options
  const forProtocol = (https: boolean): AppCookie => ({
    attributes: {
      ...rest,
      originalMaxAge: maxAge,
      secure: secure === 'auto' ? https || hasSecurePrefix(name) : secure,
      sameSite: sameSite === 'auto' ? (https ? 'none' : 'lax') : sameSite,
    },
    requiresHttps: secure === true || hasSecurePrefix(name),
    hasFixedExpiry: expires !== undefined && !maxAge,
  })
  const [http, https] = [forProtocol(false), forProtocol(true)]
  assertBrowsersAccept(name, https.attributes)
  const dependsOnProtocol = secure === 'auto' || sameSite === 'auto'
  return {
    maxAge,
    forRequest(req) {
      const cookie = dependsOnProtocol && seemsHttps(req, proxy) ? https : http
      if (!cookie.hasFixedExpiry) return cookie
      return { ...cookie, attributes: { ...cookie.attributes, originalMaxAge: Number(expires) - Date.now() } }
    },
  }
}

function hasSecurePrefix(name: string): boolean {
  return /^__(Host|Secure)-/i.test(name)
}

/** Browsers silently drop a cookie that breaks the rules of `__Host-` or `__Secure-` (RFC 6265bis, 4.1.3). */
function assertBrowsersAccept(name: string, cookie: CookieAttributes): void {
  const refuse = (option: string, expected: string) =>
    badOption(`session() cookie option ${option}`, `${expected} for a cookie named ${name}`)
  if (hasSecurePrefix(name) && !cookie.secure) throw refuse('secure', 'true')
  if (/^__Host-/i.test(name) && cookie.domain) throw refuse('domain', 'left out')
  if (/^__Host-/i.test(name) && cookie.path !== '/') throw refuse('path', "'/'")
  assertValidCookie('session() options name and cookie', name, cookie)
}
