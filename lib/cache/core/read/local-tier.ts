import { LRUCache } from 'lru-cache'
import type { ScopedClient } from '../../../redis/scoped-client'
import type { Tracking } from '../../../redis/tracking'
import { type Hit, isFresh, KIND, type ReadResult } from '../entry'

/** An estimate of the memory that the objects around one copy take. */
const OVERHEAD_BYTES = 500

/** An entry, or a tag's version. */
type Copy = Hit | string

const allTiers = new Set<LocalTier>()

/** Drops a key from every local tier in this process. Call it after changing the key: Redis's message comes later. */
export function dropLocalCopies(key: string): void {
  for (const tier of allTiers) tier.changed(key)
}

export function dropAllLocalCopies(): void {
  for (const tier of allTiers) tier.reset()
}

/** In-memory copies of entries and tag versions. Redis's client tracking says when a key changes, and its copy goes. */
export class LocalTier {
  readonly #copies: LRUCache<string, Copy>
  /**
   * For each key, the latest read in progress, identified by its array of keys. A change to the key removes the read
   * from here, so that its reply, which may be older than the change, is not kept.
   */
  readonly #pendingReads = new Map<string, string[]>()
  readonly #tracking: Tracking

  constructor(redis: ScopedClient, maxSize: number) {
    this.#copies = new LRUCache({
      maxSize,
      sizeCalculation: (copy, key) => OVERHEAD_BYTES + key.length + estimateSize(copy),
    })
    this.#tracking = redis.track([KIND.entry, KIND.tag], this)
    allTiers.add(this)
  }

  /** Returns the entry if it is fresh, and the versions of all its tags are here and unchanged. */
  get(key: string): Hit | undefined {
    const hit = this.#tracking.trusted ? this.#copies.get(key) : undefined
    if (typeof hit !== 'object' || !isFresh(hit.entry)) return undefined
    for (const [tag, version] of hit.entry.tagVersions) if (this.#copies.get(tag) !== version) return undefined
    return hit
  }

  /** Call this before the read is sent, and pass the same array to `finishRead`. */
  startRead(keys: string[]): void {
    for (const key of keys) this.#pendingReads.set(key, keys)
  }

  /** Keeps the value of each key that has not changed since `startRead`. Misses are not kept. */
  finishRead(keys: string[], values: (ReadResult | string | undefined)[]): void {
    keys.forEach((key, index) => {
      if (this.#pendingReads.get(key) !== keys) return
      this.changed(key)
      const value = values[index]
      if (!value || !this.#tracking.trusted) return
      if (typeof value === 'string') this.#copies.set(key, value)
      else if (value.status === 'hit') this.#copies.set(key, withOwnBody(value))
    })
  }

  // Tracking calls the three methods below.

  changed(key: string): void {
    this.#copies.delete(key)
    this.#pendingReads.delete(key)
  }

  reset(): void {
    this.#copies.clear()
    this.#pendingReads.clear()
  }

  closed(): void {
    allTiers.delete(this)
  }
}

function estimateSize(copy: Copy): number {
  if (typeof copy === 'string') return 0
  const { body, head, tagVersions } = copy.entry
  return body.length + JSON.stringify([head, ...tagVersions]).length
}

/** Copies the body. It is a view of the socket's larger buffer, which would otherwise stay in memory with it. */
function withOwnBody({ entry, version }: Hit): Hit {
  return { status: 'hit', entry: { ...entry, body: Buffer.from(new Uint8Array(entry.body).buffer) }, version }
}
