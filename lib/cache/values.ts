// How a value becomes an entry, and an entry a value again.
import { KitError } from '../shared/errors'
import { deserialize, serialize } from '../shared/serializer'
import { type Entry, hasTags, type Lifetime, NO_LIFETIME } from './entry'
import type { CacheKeys } from './keys'
import type { Content } from './lease'
import { DEFAULT_NEGATIVE_TTL_MS, type EntrySettings } from './options'

const DEFAULT_TTL_MS = 300_000
/** The head of an entry whose `tags` function works only on the loader's own object, such as an ORM's model. */
const TAGS_NEED_ORIGINAL = 'original'

/** Says that there is no value to return. `undefined` cannot say that, because it can be cached. */
export const NO_VALUE = Symbol('no value')

/** The options of one call, with the `args` that follow the value in calls of its `ttl` and `tags` functions. */
export interface Recipe {
  keys: CacheKeys
  settings: EntrySettings
  args: readonly unknown[]
}

/** A new copy each time, so that one caller's changes never reach another. */
export function decodeValue(body: Buffer): unknown {
  return deserialize(body.toString())
}

export function encodeValue(value: unknown): Buffer {
  return Buffer.from(serialize(value, notCacheableError))
}

/** Throws if the value cannot be stored, or if the `ttl` or `tags` function fails. */
export function toContent(value: unknown, recipe: Recipe): Content {
  const content: Content = { body: encodeValue(value), lifetime: chooseLifetime(value, recipe), tags: [] }
  if (typeof recipe.settings.tags !== 'function') return content
  content.tags = tagsFor(value, recipe)
  // A hit asks the function about the copy, which may give other tags.
  try {
    content.tags.push(...tagsFor(decodeValue(content.body), recipe))
  } catch {
    content.head = TAGS_NEED_ORIGINAL
  }
  return content
}

/** Returns NO_VALUE if the entry lacks a tag that the caller's own `tags` function gives for its value. */
export function toValue(entry: Entry, body: Buffer, recipe: Recipe): unknown {
  const value = decodeValue(body)
  if (typeof recipe.settings.tags !== 'function') return value
  try {
    return hasTags(entry, tagsFor(value, recipe)) ? value : NO_VALUE
  } catch {
    return entry.head === TAGS_NEED_ORIGINAL ? value : NO_VALUE
  }
}

function tagsFor(value: unknown, { keys, settings: { tags }, args }: Recipe): string[] {
  return typeof tags === 'function' ? keys.namedTags(tags(value, ...args)) : []
}

function chooseLifetime(value: unknown, { settings, args }: Recipe): Lifetime {
  const { ttl = DEFAULT_TTL_MS, negativeTtl, staleWhileRevalidate = 0, staleIfError = 0 } = settings
  if (value == null) {
    const longest = typeof ttl === 'function' ? DEFAULT_TTL_MS : ttl
    return { ...NO_LIFETIME, fresh: negativeTtl ?? Math.min(longest, DEFAULT_NEGATIVE_TTL_MS) }
  }
  const fresh = typeof ttl === 'function' ? ttl(value, ...args) : ttl
  return fresh > 0 ? { fresh, whileRevalidate: staleWhileRevalidate, ifError: staleIfError, keep: 0 } : NO_LIFETIME
}

function notCacheableError(what: string): KitError {
  return new KitError('ERK_VALUE_NOT_CACHEABLE', `A value that holds ${what} cannot be cached. Use plain data`)
}
