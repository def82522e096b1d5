import type { Request } from 'express'
import { KitError } from '../../shared/errors'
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
  /** The attributes over HTTPS. Undefined if a function gives them. */
  overHttps?: CookieAttributes
  attributesFor(req: Request): CookieAttributes
}

export function parseCookieOption(given: unknown, name: string, isSecure: (req: Request) => boolean): CookieSettings {
  if (typeof given === 'function') {
    const getOptions = callable<(req: Request) => unknown>(given, 'session() option cookie')
    return {
      maxAge: null,
      attributesFor: (req) => parseCookieObject(getOptions(req), name, isSecure).attributesFor(req),
    }
  }
  return parseCookieObject(given, name, isSecure)
}

function parseCookieObject(given: unknown, name: string, isSecure: (req: Request) => boolean): CookieSettings {
  const options = parseOptions('session() cookie', given, cookieOptions)
  const { maxAge = null, expires, signed: _, secure = hasSecurePrefix(name) || undefined, sameSite, ...rest } = options
  const forProtocol = (https: boolean): CookieAttributes => ({
    ...rest,
    originalMaxAge: maxAge,
    secure: secure === 'auto' ? https : secure,
    sameSite: sameSite === 'auto' ? (https ? 'none' : 'lax') : sameSite,
  })
  const [http, https] = [forProtocol(false), forProtocol(true)]
  assertBrowsersAccept(name, https)
  if (hasSecurePrefix(name)) http.secure = true
  const dependsOnProtocol = secure === 'auto' || sameSite === 'auto'
  return {
    maxAge,
    overHttps: https,
    attributesFor(req) {
      const attributes = dependsOnProtocol && isSecure(req) ? https : http
      return expires === undefined || maxAge ? attributes : { ...attributes, originalMaxAge: expires - Date.now() }
    },
  }
}

/** Returns a check that reports the first cookie which browsers would drop because it is not `Secure`. */
export function createDroppedCookieWarning(report: (error: KitError) => void): (cookie: CookieAttributes) => void {
  let hasWarned = false
  return ({ secure, sameSite, partitioned }) => {
    const attribute = String(sameSite).toLowerCase() === 'none' ? 'SameSite=None' : partitioned && 'Partitioned'
    if (hasWarned || secure || !attribute) return
    hasWarned = true
    const message = `Browsers drop a session cookie that has ${attribute} without Secure. Set cookie.secure to true`
    report(new KitError('ERK_INSECURE_COOKIE', message))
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
