import type { Request } from 'express'
import { type Cache, CacheStore, cacheInternals } from '../cache/core/store'
import {
  DEFAULT_LIMITS,
  type LoadLimits,
  lifetimeOptions,
  limitOptions,
  type Name,
  parseTagsOption,
} from '../cache/options'
import { type CommonOptions, commonOptions, ScopedClient } from '../redis/scoped-client'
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
   * Replaces the path and the query in the key. The scheme, the host and the router's `baseUrl` stay in it.
   * @default (req) => req.originalUrl
   */
  key?: (req: Request) => Name
  /**
   * `'public'` says that the route is the same for everyone. A function names the user who gets entries of their own,
   * and bypasses the cache if it returns nothing.
   * @default a request with credentials shares only responses marked `public` or `s-maxage`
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
}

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
}

/** The options of one `responseCache()`, checked and with their defaults. */
export interface CacheConfig extends Settings<typeof lifetimeOptions> {
  store: CacheStore
  tags: string[] | ((req: Request) => string[])
  key: ((req: Request) => unknown) | undefined
  scope: 'public' | ((req: Request) => unknown) | undefined
  allowReload: boolean | ((req: Request) => unknown)
  targetedHeaders: string[]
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
  const createClient = () =>
    new ScopedClient({ ...common, timeout: timeout ?? common.timeout, onError: onError ?? common.onError })
  return {
    ...settings,
    // A different timeout or onError needs its own client, and so its own store. The local tier is still shared.
    store: cache && !timeout && !onError ? cache.store : new CacheStore(createClient(), cache?.store.local),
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
  if (/^[\w!#$%&'*+.^`|~-]+$/.test(header) && header !== 'cache-control') return header
  throw badOption(name, "the name of a header other than Cache-Control, such as 'CDN-Cache-Control'", value)
}

function functionOr<Value>(parse: (value: unknown, name: string) => Value) {
  return (value: unknown, name: string) =>
    typeof value === 'function' ? (value as (req: Request) => unknown) : parse(value, name)
}
