import { type CommonOptions, commonOptions } from '../redis/scoped-client'
import { KitError } from '../shared/errors'
import {
  badOption,
  boolean,
  type Duration,
  delay,
  duration,
  durationOrZero,
  idToString,
  integer,
  optional,
  parseOptions,
  type Settings,
  toMilliseconds,
} from '../shared/validate'

const MIB = 2 ** 20
/** How long a "not found" result (null, undefined, a 404 or a 410) is cached by default, unless `ttl` is shorter. */
export const DEFAULT_NEGATIVE_TTL_MS = 30_000

/** A key or a tag. 7 and '7' are the same. */
export type Name = string | number | bigint

/** The limits on one load. */
export interface LoadLimits {
  /**
   * How long a load may keep others waiting. After that, one of them takes over, and the slow load's result goes only
   * to its own caller. Nobody waits for others longer than twice this.
   * @default '20s'
   */
  loadTimeout?: Duration | undefined
  /**
   * The most bytes that a value or a response body may take. A larger one is delivered, but not stored.
   * @default 4194304 (4 MiB)
   */
  maxSize?: number
}

export interface CacheOptions extends CommonOptions, LoadLimits {
  /**
   * Keeps copies in this process too, so that a hit costs no Redis command. `true` allows them 32 MiB.
   * @default false
   */
  local?: boolean | { maxSize: number }
}

/** A `ttl` or `tags` function gets the value, and then `Args`: the key of a list, or a wrapped function's arguments. */
export interface EntryOptions<Value = unknown, Args extends unknown[] = []> extends LoadLimits {
  /**
   * How long a value is fresh. Jitter takes up to a tenth off. A function gets the loaded value, unless that is null or
   * undefined. If it returns 0 or less, the value is not stored.
   * @default '5m'
   */
  ttl?: Duration | ((value: NonNullable<Value>, ...args: Args) => Duration) | undefined
  /**
   * How long `null` or `undefined` is kept. 0 keeps neither.
   * @default the shorter of `ttl` and '30s'
   */
  negativeTtl?: Duration | undefined
  /**
   * For how long after `ttl` the old value is returned at once, while one load runs in the background.
   * @default 0
   */
  staleWhileRevalidate?: Duration | undefined
  /**
   * For how long after `ttl` the old value is returned if the load fails.
   * @default 0
   */
  staleIfError?: Duration | undefined
  /**
   * Names to pass to `invalidateTags` to remove the entry. A function gets the loaded value, even null or undefined.
   * @default []
   */
  tags?: readonly Name[] | ((value: Value, ...args: Args) => readonly Name[])
}

export interface KeepFreshOptions<Value = unknown>
  extends Omit<EntryOptions<Value>, 'ttl' | 'negativeTtl' | 'loadTimeout'> {
  /** The time between loads. */
  every: Duration
  /**
   * How long the value is fresh if the loads stop. It must be longer than `every`.
   * @default three times `every`
   */
  ttl?: Duration | undefined
  /**
   * Like `ttl`, for null and undefined.
   * @default `ttl`
   */
  negativeTtl?: Duration | undefined
  /**
   * How long a load may take before another takes over.
   * @default the longer of `every` and the cache's `loadTimeout`
   */
  loadTimeout?: Duration | undefined
}

export const DEFAULT_LIMITS = { loadTimeout: 20_000, maxSize: 4 * MIB }

/** `maxSize` stays below Redis's limit of 512 MiB for a string. */
export const limitOptions = { loadTimeout: optional(delay), maxSize: optional(integer(1, 500 * MIB)) }

export const lifetimeOptions = {
  ttl: optional(duration),
  negativeTtl: optional(durationOrZero),
  staleWhileRevalidate: optional(durationOrZero),
  staleIfError: optional(durationOrZero),
}

export const cacheOptions = { ...commonOptions, ...limitOptions, local: optional(parseLocalSize) }
export const entryOptions = {
  ...lifetimeOptions,
  ...limitOptions,
  ttl: optional(parseTtlOption),
  tags: optional(parseTagsOption<unknown>),
}
export const keepFreshOptions = { ...entryOptions, ttl: lifetimeOptions.ttl, every: delay }

export type CacheSettings = Settings<typeof cacheOptions>
export type EntrySettings = Settings<typeof entryOptions>

/** Returns the local tier's size in bytes, or undefined if the tier is off. */
function parseLocalSize(value: unknown, name: string): number | undefined {
  if (typeof value !== 'object') return boolean(value, name) ? 32 * MIB : undefined
  return parseOptions(name, value, { maxSize: optional(integer(1), 32 * MIB) }).maxSize
}

function parseTtlOption(value: unknown, name: string): number | ((...args: unknown[]) => number) {
  if (typeof value !== 'function') return duration(value, name)
  return (...args) => {
    const given: unknown = value(...args)
    const label = `What ${name} returns`
    const span = toMilliseconds(given, label)
    // It is rounded down, so that an entry is never fresh for longer than the function said.
    return durationOrZero(Number.isNaN(span) ? given : Math.max(0, Math.floor(span)), label)
  }
}

export function parseTagsOption<Subject>(
  value: unknown,
  name: string,
): string[] | ((subject: Subject, ...args: unknown[]) => string[]) {
  if (typeof value !== 'function') return parseTags(value, name)
  return (...args) => parseTags(value(...args) ?? [], `What ${name} returns`)
}

export function parseTags(value: unknown, name: string): string[] {
  if (!Array.isArray(value)) throw badOption(name, 'an array of tags', value)
  return value.map((tag) => parseName(tag, `${name}: a tag`))
}

/** Parses a key or a tag. It refuses `undefined`, objects and the like: as text, unrelated keys would be the same. */
export function parseName(value: unknown, name: string): string {
  const text = idToString(value)
  if (text) return text
  throw new KitError('ERK_BAD_KEY', `${name} must be text or a finite number, not ${describeBadName(value)}`)
}

function describeBadName(value: unknown): string {
  if (value === '') return 'empty text'
  if (value === null || typeof value === 'number') return String(value)
  if (Array.isArray(value)) return 'an array'
  return typeof value === 'object' ? 'an object' : typeof value
}
