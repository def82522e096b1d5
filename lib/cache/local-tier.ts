import { LRUCache } from 'lru-cache'
import type { ScopedClient } from '../redis/scoped-client'
import type { Tracking } from '../redis/tracking'
import { performance } from '../shared/timers'
import { OVERHEAD_BYTES, ownCopy } from './copies'
import { KIND } from './keys'

const TRACKED_KINDS = [KIND.entry, KIND.named, KIND.path, KIND.key, KIND.all]
/** A copy that is trusted now was valid this long ago, however late Redis's messages are. */
export const MAX_LAG_MS = 2000

const allTiers = new Set<LocalTier>()

/** Drops a key from every local tier in this process. Call it after changing the key: Redis's message comes later. */
export function dropLocalCopies(key: string): void {
  for (const tier of allTiers) tier.changed(key)
}

export function dropAllLocalCopies(): void {
  for (const tier of allTiers) tier.reset()
}

interface Copy {
  bytes: Buffer
  /** When it was asked for, as a `performance.now()` time. */
  readAt: number
}

/** In-memory copies of entries and tags. Redis's client tracking says when a key changes, and its copy goes. */
export class LocalTier {
  readonly #copies: LRUCache<string, Copy>
  /**
   * For each key, the latest read in progress, identified by its array of keys. A change to the key removes the read
   * from here, so that its reply, which may be older than the change, is not kept.
   */
  readonly #pendingReads = new Map<string, string[]>()
  readonly #tracking: Tracking
  readonly #prefixes: string[]

  constructor(redis: ScopedClient, maxSize: number) {
    const sizeCalculation = ({ bytes }: Copy, key: string) => OVERHEAD_BYTES + key.length + bytes.length
    this.#copies = new LRUCache({ maxSize, sizeCalculation })
    this.#prefixes = TRACKED_KINDS.map((kind) => `${redis.prefix}${kind}:`)
    this.#tracking = redis.track(TRACKED_KINDS, this)
    allTiers.add(this)
  }

  get isTrusted(): boolean {
    return this.#tracking.trusted
  }

  get(key: string): Copy | undefined {
    return this.#copies.get(key)
  }

  /** Runs a read, and keeps the value of each key that does not change meanwhile. No message comes for another prefix. */
  async keep(keys: string[], read: () => Promise<(Buffer | null)[]>): Promise<(Buffer | null)[]> {
    const readAt = performance.now()
    for (const key of keys) if (this.#prefixes.some((start) => key.startsWith(start))) this.#pendingReads.set(key, keys)
    let values: (Buffer | null)[] = []
    try {
      values = await read()
      return values
    } finally {
      const { isTrusted } = this
      keys.forEach((key, index) => {
        if (this.#pendingReads.get(key) !== keys) return
        this.changed(key)
        const bytes = values[index]
        if (bytes && isTrusted) this.#copies.set(key, { bytes: ownCopy(bytes), readAt })
      })
    }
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
