// Whether a shared cache may store a response, and for how long (RFC 9111, sections 3 and 4.2).
import { type Lifetime, totalLifetimeMs } from '../cache/entry'
import { DEFAULT_NEGATIVE_TTL_MS } from '../cache/options'
import type { HeaderSnapshot } from '../http/headers'
import { type Directives, MAX_SECONDS, parseCacheControl, parseHttpDate, parseSeconds, parseTargeted } from './fields'
import type { CacheConfig } from './options'

/** These statuses are cacheable by default (RFC 9110, section 15.1), so the `ttl` option is enough to store them. */
const CACHEABLE = [200, 203, 204, 300, 301, 308]
/** These are stored only if their own headers give a lifetime. */
const TEMPORARY_REDIRECT = [302, 303, 307]
/** These are stored for `negativeTtl`. */
const NOT_FOUND = [404, 410]
const STORABLE = new Set([...CACHEABLE, ...TEMPORARY_REDIRECT, ...NOT_FOUND])

/** How long a stale response with a validator stays in Redis, so that a 304 can make it fresh again. */
const KEEP_FOR_REVALIDATION_MS = 60_000

/** What `res.sendFile` and `express.static` put on any file, one user's invoice included. */
const FILE_DEFAULT = /^public, max-age=\d+(, immutable)?$/

/** `shared` says whether requests with credentials may use the response. Text is the reason not to store it. */
type Storability = { lifetime: Lifetime; shared: boolean } | string

/** Judges by the status and all the headers, whichever middleware set them. `age` is in seconds. */
export function checkStorability(
  headers: HeaderSnapshot,
  config: CacheConfig,
  status: number,
  age: number,
): Storability {
  const header = (name: string) => String(headers.get(name) ?? '')
  // A targeted header takes the place of Cache-Control and Expires (RFC 9213, section 2.2).
  const targeted = config.targetedHeaders.map((name) => parseTargeted(headers.get(name))).find(Boolean)
  const directives = targeted ?? parseCacheControl(header('cache-control') || header('pragma'))
  const explicitMs = findMaxAgeMs(directives) ?? (targeted ? undefined : findExpiresMs(headers))
  const securityPolicy = header('content-security-policy') + header('content-security-policy-report-only')

  if (!STORABLE.has(status)) return 'status'
  if (directives.has('no-store')) return 'no-store'
  // Under a scope function, the entry is the user's own.
  if (directives.has('private') && typeof config.scope !== 'function') return 'private'
  if (/^(text\/event-stream|multipart\/x-mixed-replace)/i.test(header('content-type'))) return 'stream'
  if (header('trailer')) return 'trailer'
  if (/'nonce-/i.test(securityPolicy)) return 'nonce'
  if (TEMPORARY_REDIRECT.includes(status) && !explicitMs) return 'status'

  const notFound = NOT_FOUND.includes(status)
  const ttl = notFound
    ? (config.negativeTtl ?? (config.ttl && Math.min(config.ttl, DEFAULT_NEGATIVE_TTL_MS)))
    : config.ttl
  const noCache = directives.has('no-cache')
  if (ttl === 0 || (ttl === undefined && explicitMs === undefined && !noCache)) return 'no-lifetime'

  // `s-maxage` implies `proxy-revalidate` too (section 5.2.2.10), but apps pair it with `stale-while-revalidate` and mean both.
  const neverServeStale = notFound || noCache || directives.has('must-revalidate') || directives.has('proxy-revalidate')
  const canRevalidate = !notFound && Boolean(header('etag') || header('last-modified'))
  const remainingMs = ttl ?? (explicitMs ?? 0) - age * 1000
  // A response that is stale when it arrives has used up some of the time for which it may be sent stale.
  const staleWindowMs = (option: number | undefined, directive: string) =>
    neverServeStale
      ? 0
      : Math.max(0, (option ?? parseSeconds(directives.get(directive)) * 1000) + Math.min(0, remainingMs))
  const lifetime = {
    fresh: noCache ? 0 : Math.max(0, remainingMs),
    whileRevalidate: staleWindowMs(config.staleWhileRevalidate, 'stale-while-revalidate'),
    ifError: staleWindowMs(config.staleIfError, 'stale-if-error'),
    keep: canRevalidate ? KEEP_FOR_REVALIDATION_MS : 0,
  }
  if (totalLifetimeMs(lifetime) === 0) return noCache ? 'no-cache' : 'no-lifetime'
  return { lifetime, shared: isMarkedShared(directives) }
}

/** Whether `Cache-Control` is the one that `send` adds, which it does just after `Accept-Ranges`, and not the app's word. */
export function hasFileDefault(headers: HeaderSnapshot, isPipedFile: boolean): boolean {
  const [{ names }, cacheControl] = [headers, headers.get('cache-control')]
  if (!cacheControl || !FILE_DEFAULT.test(String(cacheControl))) return false
  return headers.get('accept-ranges') ? names.indexOf('accept-ranges') < names.indexOf('cache-control') : isPipedFile
}

/** RFC 9111, section 3.5. A lifetime of 0 asks shared caches not to reuse the response, but the `ttl` option would override it. */
function isMarkedShared(directives: Directives): boolean {
  return (directives.has('s-maxage') || directives.has('public')) && findMaxAgeMs(directives) !== 0
}

/** An invalid value makes the response stale (RFC 9111, section 4.2.1). */
function findMaxAgeMs(directives: Directives): number | undefined {
  const seconds = directives.get('s-maxage') ?? directives.get('max-age')
  return seconds === undefined ? undefined : parseSeconds(seconds) * 1000
}

/** An `Expires` that is not a date means that the response has expired already (RFC 9111, section 5.3). */
function findExpiresMs(headers: HeaderSnapshot): number | undefined {
  const expires = headers.get('expires')
  if (expires === undefined) return undefined
  const sentAt = parseHttpDate(headers.get('date')) || Date.now()
  return Math.min(Math.max(0, parseHttpDate(expires) - sentAt), MAX_SECONDS * 1000) || 0
}
