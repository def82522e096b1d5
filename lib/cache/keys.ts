import { createHash } from 'node:crypto'
import { unescape as percentDecode } from 'node:querystring'
import type { Keys } from '../redis/batch'
import type { ScopedClient } from '../redis/scoped-client'

/** The kinds of key that the caches use, with their format versions. The last four are tags. */
export const KIND = {
  entry: 'c2',
  body: 'cb2',
  log: 'ci2',
  /** A tag that the app has named. */
  named: 'ct2',
  /** A tag of all the responses to one path. */
  path: 'cp2',
  /** A tag of all that was made from one key's value, or by the calls of a wrapped function. */
  key: 'ck2',
  /** One of the tags that `clear()` deletes. */
  all: 'ca2',
} as const

const CLEAR_TAG_COUNT = 64
/** What a key or a CDN's header cannot hold as it is. */
const NOT_IN_LABEL = /[^!-~]|[,%#{}"]/gu

/** Names the Redis keys of the caches under one prefix. Everywhere in `cache/`, an entry or a tag is given as its key. */
export class CacheKeys {
  readonly log: string
  /** Every entry has one of these. On Cluster it takes one on its own shard, so that a hit depends on no other shard. */
  readonly clearTags: Keys

  constructor(private readonly redis: ScopedClient) {
    this.log = redis.key(KIND.log, 'log')
    this.clearTags = Array.from({ length: CLEAR_TAG_COUNT }, (_, index) => redis.key(KIND.all, `${index}`)) as Keys
  }

  /** `name` starts with a word that keeps values, calls of wrapped functions and responses apart. */
  entry(name: string): string {
    return this.redis.key(KIND.entry, name)
  }

  value(key: string): string {
    return this.entry(`value ${key}`)
  }

  body(entry: string): string {
    return this.#withKind(KIND.body, entry)
  }

  keyTag(entry: string): string {
    return this.#withKind(KIND.key, entry)
  }

  callTag(call: string): string {
    return this.redis.key(KIND.key, `calls ${call}`)
  }

  namedTags(names: string[]): string[] {
    const percentEncode = (character: string) =>
      Buffer.from(character).toString('hex').toUpperCase().replace(/../g, '%$&')
    return names.map((name) => this.redis.key(KIND.named, name.replace(NOT_IN_LABEL, percentEncode)))
  }

  /** It ignores case, percent-encoding and a trailing slash, because Express routes such paths alike. */
  pathTag(path: string): string {
    const normalized = (path.includes('%') ? percentDecode(path) : path).toLowerCase()
    return this.redis.key(KIND.path, normalized.endsWith('/') ? normalized.slice(0, -1) : normalized)
  }

  clearTag(entry: string): string {
    return this.redis.keyOnSameShard(this.clearTags, entry)
  }

  #withKind(kind: string, entry: string): string {
    const { prefix } = this.redis
    return prefix + kind + entry.slice(prefix.length + KIND.entry.length)
  }
}

/**
 * What a CDN calls the tags. A key's tag is hashed, since keys may be private. A path and `clear()` need no label,
 * because a CDN purges by URL or everything.
 */
export function labelsOf(tags: Iterable<string>): string[] {
  const labels = new Set<string>()
  for (const tag of tags) {
    const open = tag.lastIndexOf(':{')
    const text = tag.slice(open + 2, -1)
    if (tag.endsWith(KIND.named, open)) labels.add(text)
    if (tag.endsWith(KIND.key, open)) labels.add(`key-${createHash('sha256').update(tag).digest('hex').slice(0, 16)}`)
  }
  return [...labels]
}
