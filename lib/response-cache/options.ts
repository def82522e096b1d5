import type { Request } from 'express'
import {
  DEFAULT_LIMITS,
  type LoadLimits,
  lifetimeOptions,
  limitOptions,
  type Name,
  parseTagsOption,
} from '../cache/options'
import { cacheInternals, Store } from '../cache/store'
import type { Cache } from '../cache/types'
import { type CommonOptions, commonOptions } from '../redis/scoped-client'
import {
  badOption,
  boolean,
  callable,
  type Duration,
  oneOf,
  optional,
  parseOptions,
  type Settings,
  text,
  wordsOf,
} from '../shared/validate'

export interface ResponseCacheOptions extends Partial<CommonOptions>, LoadLimits {
  /**
   * The cache whose connection, settings and local tier to use. Give this, or `redis`.
   * @default a cache of its own on `redis`
   */
  cache?: Cache
  /**
   * How long a response is fresh, whatever lifetime its headers give. Jitter takes up to a tenth off.
   * @default the response's `s-maxage`, `max-age` or `Expires`; without any it is not stored
   */
  ttl?: Duration | undefined
  /**
   * How long a 404 or a 410 is fresh. 0 stores neither.
   * @default the shorter of `ttl` and '30s'; without `ttl`, the response's headers
   */
  negativeTtl?: Duration | undefined
  /**
   * For how long a stale response is sent at once, while the handler runs behind it.
   * @default the response's `stale-while-revalidate`, else 0
   */
  staleWhileRevalidate?: Duration | undefined
  /**
   * For how long a stale response is sent in place of a 5xx.
   * @default the response's `stale-if-error`, else 0
   */
  staleIfError?: Duration | undefined
  /**
   * Names by which `invalidateTags` reaches the response. A handler adds more with `res.set('Cache-Tag', 'a, b')`.
   * @default []
   */
  tags?: readonly Name[] | ((req: Request) => readonly Name[])
  /**
   * Replaces the path and the query in the key. The scheme, the host and the route stay in it.
   * @default (req) => req.originalUrl
   */
  key?: (req: Request) => Name
  /**
   * `'public'` says that the route is the same for everyone. A function names the user who gets entries of their own,
   * and bypasses the cache if it returns nothing.
   * @default requests share a response only if it cannot tell them apart
   */
  scope?: 'public' | ((req: Request) => Name | object | false | null | undefined)
  /**
   * Whether a client's `no-cache` or `max-age=0` makes the handler run.
   * @default false
   */
  allowReload?: boolean | ((req: Request) => boolean)
  /**
   * Response headers that speak to this cache in place of `Cache-Control` and `Expires` (RFC 9213). The first valid one
   * counts.
   * @default []
   * @example ['CDN-Cache-Control']
   */
  targetedHeaders?: readonly string[] | string | undefined
  /**
   * Sends br or gzip to clients that accept it, made once for an entry and not on each hit.
   * @default false
   */
  compress?: boolean | string | undefined
  /**
   * Query parameters to leave out of the key, and so to hide from the handler. A `*` stands for any text.
   * @default []
   * @example ['utm_*', 'fbclid']
   */
  ignoreQuery?: readonly string[] | string | undefined
  /**
   * The header in which to send the page's tags on to a CDN.
   * @default none
   * @example 'Surrogate-Key'
   */
  tagHeader?: string | undefined
}

const HEADER_NAME = /^[\w!#$%&'*+.^`|~-]+$/

const parsers = {
  ...lifetimeOptions,
  ...limitOptions,
  cache: optional(parseCache),
  redis: optional(commonOptions.redis),
  prefix: optional(commonOptions.prefix),
  hashTag: optional(commonOptions.hashTag),
  timeout: optional(commonOptions.timeout),
  onError: commonOptions.onError,
  tags: optional(parseTagsOption<Request>, []),
  key: optional(callable<(req: Request) => unknown>),
  scope: optional(functionOr(oneOf('public'))),
  allowReload: optional(functionOr(boolean), false),
  targetedHeaders: optional(wordsOf(parseHeaderName), []),
  compress: optional(boolean, false),
  ignoreQuery: optional(parseIgnoreQuery),
  tagHeader: optional(parseTagHeader),
}

/** The options of one `responseCache()`, checked and with their defaults. */
export interface CacheConfig extends Settings<typeof lifetimeOptions> {
  store: Store
  tags: string[] | ((req: Request) => string[])
  key: ((req: Request) => unknown) | undefined
  scope: 'public' | ((req: Request) => unknown) | undefined
  allowReload: boolean | ((req: Request) => unknown)
  targetedHeaders: string[]
  compress: boolean
  ignoreQuery: RegExp | undefined
  tagHeader: string | undefined
  /** Whether the options give pages a lifetime, though the app has not said who may share them. */
  isCautious: boolean
  loadTimeout: number
  maxSize: number
}

export function parseConfig(options: ResponseCacheOptions): CacheConfig {
  const { cache, redis, prefix, hashTag, timeout, onError, ...settings } = parseOptions(
    'responseCache()',
    options,
    parsers,
  )
  if (!cache && !redis) throw badOption('responseCache() option redis or cache', 'given')
  const common = cache?.settings ?? parseOptions('responseCache()', { redis, prefix, hashTag }, commonOptions)
  for (const [name, value] of Object.entries({ redis, prefix, hashTag })) {
    if (value !== undefined && value !== common[name as keyof CommonOptions])
      throw badOption(`responseCache() option ${name}`, "left out beside cache, or the same as the cache's")
  }
  const createStore = () =>
    new Store({ ...common, timeout: timeout ?? common.timeout, onError: onError ?? common.onError }, cache?.store.local)
  return {
    ...settings,
    // A different timeout or onError needs its own store. The local tier is still shared.
    store: cache && !timeout && !onError ? cache.store : createStore(),
    isCautious: !settings.scope && Boolean(settings.ttl || settings.negativeTtl),
    loadTimeout: settings.loadTimeout ?? cache?.settings.loadTimeout ?? DEFAULT_LIMITS.loadTimeout,
    maxSize: settings.maxSize ?? cache?.settings.maxSize ?? DEFAULT_LIMITS.maxSize,
  }
}

function parseCache(value: unknown, name: string) {
  const cache = cacheInternals.get(value as object)
  if (cache) return cache
  throw badOption(name, 'what createCache() returns')
}

function parseHeaderName(value: unknown, name: string): string {
  const header = text(value, name).toLowerCase()
  if (HEADER_NAME.test(header) && header !== 'cache-control') return header
  throw badOption(name, "the name of a header other than Cache-Control, such as 'CDN-Cache-Control'", value)
}

function parseTagHeader(value: unknown, name: string): string {
  const header = text(value, name)
  if (HEADER_NAME.test(header) && /tag|key/i.test(header) && !/^etag$/i.test(header)) return header
  throw badOption(name, "the name of a CDN's header for tags, such as 'Surrogate-Key' or 'Cache-Tag'", value)
}

/** A name also matches with brackets after it, since `a[b]=1` may become `req.query.a`. */
function parseIgnoreQuery(value: unknown, name: string): RegExp | undefined {
  const patterns = wordsOf(text)(value, name).map((word) => word.replace(/[^\w*]/g, '\\$&').replace(/\*+/g, '.*'))
  return patterns.length > 0 ? new RegExp(`^(?:${patterns.join('|')})(?:$|\\[)`, 's') : undefined
}

function functionOr<Value>(parse: (value: unknown, name: string) => Value) {
  return (value: unknown, name: string) =>
    typeof value === 'function' ? (value as (req: Request) => unknown) : parse(value, name)
}
