import { type SerializeOptions, stringifySetCookie } from 'cookie'
import { badOption } from '../../shared/validate'
import type { Data } from '../data'
import type { SessionCookie } from '../types'

const ATTRIBUTES = ['path', 'domain', 'httpOnly', 'secure', 'sameSite', 'partitioned', 'priority'] as const

/**
 * A cookie's attributes, with a duration in place of the expiry date. An `appCookie` holds those that the app's
 * `cookie` option gives. A session stores only its overrides: the attributes in which it differs from the `appCookie`.
 */
export interface CookieAttributes extends Pick<SerializeOptions, (typeof ATTRIBUTES)[number]> {
  /** express-session's name for the cookie's whole lifetime in milliseconds. With null, it ends with the browser. */
  originalMaxAge: number | null
}

type UncheckedAttributes = { [Name in keyof CookieAttributes]?: unknown }

const assignedAges = new WeakSet<object>()

/** express-session's defaults. */
export const DEFAULT_COOKIE: CookieAttributes = { originalMaxAge: null, path: '/', httpOnly: true }

/**
 * Returns the attributes in which `cookie` differs from `appCookie`, with null for one that was removed, or undefined
 * if there are none. An age that is almost `storedMaxAge` is returned as exactly that, so that it causes no write.
 */
export function findCookieOverrides(
  cookie: UncheckedAttributes,
  appCookie: UncheckedAttributes,
  storedMaxAge?: unknown,
): Data | undefined {
  let overrides: Data | undefined
  for (const name of hasSameAttributes(cookie, appCookie) ? [] : ATTRIBUTES) {
    if ((cookie[name] ?? null) !== (appCookie[name] ?? null)) overrides = { ...overrides, [name]: cookie[name] ?? null }
  }
  const age = typeof cookie.originalMaxAge === 'number' ? cookie.originalMaxAge : null
  if (isAlmostSameAge(age, appCookie.originalMaxAge)) return overrides
  return { ...overrides, originalMaxAge: age !== null && isAlmostSameAge(age, storedMaxAge) ? storedMaxAge : age }
}

/** Every request asks this, and V8 reads a field by its name much faster than in a loop. */
function hasSameAttributes(one: UncheckedAttributes, other: UncheckedAttributes): boolean {
  return (
    one.path === other.path &&
    one.domain === other.domain &&
    one.httpOnly === other.httpOnly &&
    one.secure === other.secure &&
    one.sameSite === other.sameSite &&
    one.partitioned === other.partitioned &&
    one.priority === other.priority
  )
}

/** express-session computes the age from two readings of the clock, so an unchanged age can drift by milliseconds. */
function isAlmostSameAge(age: number | null, other: unknown): boolean {
  if (age === null || typeof other !== 'number') return age === (other ?? null)
  return Math.abs(age - other) <= Math.min(1000, other / 50)
}

/** Returns the cookie in the form that express-session stores, with an expiry date counted from now. */
export function toExpressCookie(cookie: CookieAttributes): CookieAttributes & { expires: Date | null } {
  const { originalMaxAge } = cookie
  const expires = typeof originalMaxAge === 'number' ? new Date(Date.now() + originalMaxAge) : null
  return { originalMaxAge, expires, ...pickAttributes(cookie) }
}

/** Most responses of one second have the same attributes. */
let lastFormatted: { cookie: CookieAttributes; secure: boolean; second: number | null; text: string } | undefined

/** What follows the value in Set-Cookie. A cookie that slides gets its session's slack, so that it never ends first. */
export function formatAttributes(cookie: CookieAttributes, secure: boolean, slackMs: number): string {
  const second =
    cookie.originalMaxAge === null ? null : Math.floor((Date.now() + cookie.originalMaxAge + slackMs) / 1000)
  if (lastFormatted?.cookie !== cookie || lastFormatted.secure !== secure || lastFormatted.second !== second) {
    const expires = second === null ? undefined : new Date(second * 1000)
    const text = stringifySetCookie({ name: 'n', value: '', ...pickAttributes(cookie), secure, expires }).slice(
      'n='.length,
    )
    lastFormatted = { cookie, secure, second, text }
  }
  return lastFormatted.text
}

/** Gives the kit's cookie, or express-session's, these attributes. */
export function assignCookie(cookie: Data, attributes: CookieAttributes): void {
  const { originalMaxAge } = attributes
  Object.assign(cookie, pickAttributes(attributes), { maxAge: originalMaxAge, originalMaxAge })
  assignedAges.delete(cookie)
}

/** Whether the app has set the cookie's lifetime, even to what it was. */
export function hasAssignedAge(cookie: unknown): boolean {
  return assignedAges.has(cookie as object)
}

/** An override of null means that the attribute was removed. */
function pickAttributes(cookie: CookieAttributes): Omit<CookieAttributes, 'originalMaxAge'> {
  const attributes: Data = {}
  for (const name of ATTRIBUTES) attributes[name] = cookie[name] ?? undefined
  return attributes
}

/** Throws now for a cookie that would otherwise fail while the headers are being written. */
export function assertValidCookie(optionName: string, name: string, cookie: CookieAttributes): void {
  try {
    stringifySetCookie(name, '', pickAttributes(cookie))
  } catch (error) {
    throw badOption(optionName, `fit for a Set-Cookie header (${(error as Error).message})`)
  }
}

export function assertStorableCookie(cookie: CookieAttributes): void {
  if (Number.isNaN(cookie.originalMaxAge))
    throw badOption('cookie.maxAge', 'a number of milliseconds, or null', Number.NaN)
  assertValidCookie('req.session.cookie', 'any', cookie)
}

/** `req.session.cookie`. */
export class Cookie implements SessionCookie {
  declare originalMaxAge: number | null
  /** The time from which `originalMaxAge` counts. */
  #startedAt = Date.now()

  constructor(appCookie: CookieAttributes, overrides: unknown) {
    Object.assign(this, appCookie, overrides)
  }

  // express-session gives null for a cookie without an expiry, though its types say undefined.
  get maxAge(): number | undefined {
    return (this.originalMaxAge === null ? null : this.#startedAt + this.originalMaxAge - Date.now()) as number
  }

  set maxAge(maxAge: number | false | null | undefined) {
    const noExpiry = maxAge == null || maxAge === false
    if (!noExpiry && (typeof maxAge !== 'number' || Number.isNaN(new Date(Date.now() + maxAge).getTime()))) {
      throw badOption('req.session.cookie.maxAge', 'a number of milliseconds, or null', maxAge)
    }
    this.originalMaxAge = noExpiry ? null : maxAge
    this.#startedAt = Date.now()
    assignedAges.add(this)
  }

  get expires(): Date | null {
    return this.originalMaxAge === null ? null : new Date(this.#startedAt + this.originalMaxAge)
  }

  set expires(date: Date | false | null | undefined) {
    const now = Date.now()
    this.maxAge = date ? new Date(date).getTime() - now : null
    this.#startedAt = now
  }

  /** Counts `maxAge` from now. */
  restart(): void {
    this.#startedAt = Date.now()
  }

  toJSON(): object {
    return { ...toExpressCookie(this), expires: this.expires }
  }
}
