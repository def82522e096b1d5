import { createLru } from '../../../shared/maps'
import { performance } from '../../../shared/timers'
import { type CacheEntry, type ReadResult, totalLifetimeMs } from '../entry'

const MAX_KNOWN_KEYS = 10_000
/** The weight of the latest read in the miss ratio. */
const LATEST_READ_WEIGHT = 0.25
const LIKELY = 0.5

/** What a key held when this process last read or wrote it. The times are those of `performance.now()`. */
interface KnownEntry {
  version: string
  usableUntil: number
  expiresAt: number
}

const ABSENT: KnownEntry = { version: '', usableUntil: 0, expiresAt: 0 }

/**
 * Guesses whether a read will miss, so that the lease can be asked for in the same round trip. A wrong guess costs a
 * script call or a round trip, and changes no result.
 */
export class MissPredictor {
  readonly #known = createLru<KnownEntry>(MAX_KNOWN_KEYS)
  /** A moving average over the reads of keys that were not known. */
  #missRatio = LIKELY

  /** If a miss is likely, returns the version that the read will find: '' for no entry, or that of a stale one. */
  predictMiss(key: string): string | undefined {
    const known = this.#known.get(key)
    if (!known) return this.#missRatio >= LIKELY ? '' : undefined
    const now = performance.now()
    if (now < known.usableUntil) return undefined
    return now < known.expiresAt ? known.version : ''
  }

  lastVersion(key: string): string | undefined {
    return this.#known.peek(key)?.version
  }

  /** `lastVersion` is from before the read. */
  noteRead(key: string, result: ReadResult, lastVersion: string | undefined): void {
    if (lastVersion === undefined)
      this.#missRatio += LATEST_READ_WEIGHT * (Number(result.status !== 'hit') - this.#missRatio)
    if (result.status !== 'hit') this.noteAbsent(key)
    else if (result.version !== lastVersion) this.noteEntry(key, result.version, result.entry)
  }

  noteEntry(key: string, version: string, { storedAt, lifetime }: CacheEntry): void {
    const usableUntil = storedAt + lifetime.fresh + lifetime.whileRevalidate
    this.#known.set(key, { version, usableUntil, expiresAt: storedAt + totalLifetimeMs(lifetime) })
  }

  noteAbsent(key: string): void {
    this.#known.set(key, ABSENT)
  }
}
