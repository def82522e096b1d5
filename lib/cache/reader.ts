import type { Keys } from '../redis/batch'
import { SharedCalls } from '../redis/shared-calls'
import { getOrAdd } from '../shared/maps'
import { performance } from '../shared/timers'
import { ByteBudget, decodedEntries, ownCopy, shareBody } from './copies'
import { CHECKSUM_LENGTH, checksum, decodeEntry, type Entry, leaseEnd, MAX_TAGS_TO_SEARCH, tokenBytes } from './entry'
import { corruptEntryError, reportUnlessClosed } from './errors'
import type { Keyspace } from './keyspace'
import type { Lease } from './lease'
import { type LocalTier, MAX_LAG_MS } from './local-tier'

/** One client asks for this many bytes of entries at a time, and as many of large bodies. */
const MAX_BYTES_IN_FLIGHT = 4 * 2 ** 20
/** What an entry that this process has not yet seen is taken to weigh. */
const USUAL_ENTRY_BYTES = 4096
/** The weight of the latest read in the miss rate. */
const LATEST_READ_WEIGHT = 0.25

/** The tags that a caller expects only save a round trip: check with `hasTags` that the entry has them. */
export interface Wanted {
  readonly tags: string[]
}

/** What a key held. */
export interface Found {
  key: string
  /** It may be stale, but it has not been invalidated. */
  entry: Entry | undefined
  ageMs: number
  /** When that was so, as a `performance.now()` time. */
  readAt: number
  /** The token of what the key held, even if that is invalid or damaged. A lease is granted only if it is still there. */
  seen: string | Buffer
  /** Whether a load is running for the entry. */
  isLoading: boolean
  /** Whether Redis did not answer. */
  isDown: boolean
  /** Set if the key was empty, and the read has taken its lease. */
  lease: Lease | undefined
}

export function nothingFound(key: string, readAt = performance.now(), isDown = false): Found {
  return { key, entry: undefined, ageMs: 0, readAt, seen: '', isLoading: false, isDown, lease: undefined }
}

const budgets = new WeakMap<object, { entries: ByteBudget; bodies: ByteBudget }>()

/** Reads entries, and checks that none of their tags has been invalidated. It rejects only if the client is closed. */
export class Reader {
  /** How often the keys that were new to this process missed lately. */
  #missRate = 0
  readonly #reads: SharedCalls<Found>
  readonly #budget: { entries: ByteBudget; bodies: ByteBudget }

  constructor(
    private readonly space: Keyspace,
    private readonly local: LocalTier | undefined,
  ) {
    this.#reads = new SharedCalls(space.redis)
    this.#budget = getOrAdd(budgets, space.client, () => ({
      entries: new ByteBudget(MAX_BYTES_IN_FLIGHT),
      bodies: new ByteBudget(MAX_BYTES_IN_FLIGHT),
    }))
  }

  expectsMiss(key: string): boolean {
    return this.#missRate > 0.5 && !decodedEntries.has(key)
  }

  noteNewKey(isMiss: boolean): void {
    this.#missRate += LATEST_READ_WEIGHT * (Number(isMiss) - this.#missRate)
  }

  /** A fresh entry from the local tier, if the versions of all its tags are there and unchanged. */
  readLocal(key: string): Found | undefined {
    const { local } = this
    const copy = local?.get(key)
    if (!local || !copy || !local.isTrusted) return undefined
    const now = performance.now()
    const found = this.#decode(key, copy.bytes, Math.max(copy.readAt, now - MAX_LAG_MS), now)
    const { entry } = found
    if (!entry || found.ageMs >= entry.lifetime.fresh) return undefined
    return isCurrent(entry, (tag) => local.get(tag)?.bytes) ? found : undefined
  }

  /** All who ask for a key in one turn of the event loop share the read. */
  read(key: string, wanted: Wanted): Promise<Found> {
    return this.#reads.share(key, () => this.#read([key], wanted, (founds) => founds[0] as Found))
  }

  readMany(keys: string[], wanted: Wanted): Promise<Found[]> {
    return this.#read(keys, wanted, (founds) => founds)
  }

  /**
   * Reads the entries together with the tags that they probably have: those that they had last time, or else the wanted
   * ones. Only an entry with other tags takes a second round trip.
   */
  async #read<Result>(keys: string[], wanted: Wanted, toResult: (founds: Found[]) => Result): Promise<Result> {
    const { clock, redis } = this.space
    const readAt = performance.now()
    const known = keys.map((key) => decodedEntries.get(key))
    const likelyTags = (key: string, index: number) =>
      known[index]?.entry.tags ?? [this.space.keys.clearTag(key), ...wanted.tags]
    const tags = keys.length === 1 ? likelyTags(keys[0] as string, 0) : [...new Set(keys.flatMap(likelyTags))]
    const bytes = known.reduce((sum, copy) => sum + (copy?.bytes.length ?? USUAL_ENTRY_BYTES), 0)
    const turn = this.#budget.entries.take(bytes)
    try {
      if (turn) await turn
      const clockReady = clock.refresh(readAt)
      const values = await this.#mget([...keys, ...tags])
      if (clockReady) await clockReady
      const now = performance.now()
      const versionOf = indexVersions(tags, values, keys.length)
      const doubtful: Found[] = []
      const founds = keys.map((key, index) => {
        const found = this.#decode(key, values[index], readAt, now, known[index])
        if (!known[index]) this.noteNewKey(!found.entry)
        if (!found.entry || isCurrent(found.entry, versionOf)) return found
        // Keys are not read at one instant, so a version proves an invalidation only for an entry that was there before.
        if (found.entry === known[index]?.entry) found.entry = undefined
        else doubtful.push(found)
        return found
      })
      if (doubtful.length > 0) await this.#checkTags(doubtful)
      return toResult(founds)
    } catch (error) {
      reportUnlessClosed(error, redis.report)
      return toResult(keys.map((key) => nothingFound(key, readAt, true)))
    } finally {
      this.#budget.entries.give(bytes)
    }
  }

  /** Gives undefined if the body is gone, as after an eviction. The entry is then a miss. */
  readBody(key: string, entry: Entry): Buffer | Promise<Buffer | undefined> {
    return entry.body ?? shareBody(entry.bodyChecksum, () => this.#fetchBody(key, entry))
  }

  async #fetchBody(key: string, { size, bodyChecksum }: Entry): Promise<Buffer | undefined> {
    const { bodies } = this.#budget
    await bodies.take(size)
    try {
      const [bytes] = await this.space.redis.mget([this.space.keys.body(key)])
      if (bytes?.toString('latin1', 0, CHECKSUM_LENGTH) !== bodyChecksum) return undefined
      const body = bytes.subarray(CHECKSUM_LENGTH)
      if (checksum(key, body) === bodyChecksum) return ownCopy(body)
      this.space.redis.report(corruptEntryError())
    } catch (error) {
      reportUnlessClosed(error, this.space.redis.report)
    } finally {
      bodies.give(size)
    }
    return undefined
  }

  async #checkTags(founds: Found[]): Promise<void> {
    const tags = [...new Set(founds.flatMap(({ entry }) => entry?.tags ?? []))]
    const versionOf = indexVersions(tags, await this.#mget(tags), 0)
    for (const found of founds) if (!isCurrent(found.entry as Entry, versionOf)) found.entry = undefined
  }

  #mget(keys: string[]): Promise<(Buffer | null)[]> {
    const { local, space } = this
    return local ? local.keep(keys, () => space.redis.mget(keys as Keys)) : space.redis.mget(keys as Keys)
  }

  #decode(
    key: string,
    bytes: Buffer | null | undefined,
    readAt: number,
    now: number,
    known = decodedEntries.get(key),
  ): Found {
    const found = nothingFound(key, readAt)
    let entry = known?.entry
    if (!bytes || !known?.bytes.equals(bytes)) {
      if (known) decodedEntries.delete(key)
      if (!bytes) return found
      const own = ownCopy(bytes)
      try {
        entry = decodeEntry(key, own)
      } catch {
        this.space.redis.report(corruptEntryError())
        found.seen = tokenBytes(own)
        return found
      }
      if (entry) decodedEntries.set(key, { bytes: own, entry })
    }
    if (!entry) return found
    const time = this.space.clock.latest(now)
    found.entry = entry
    found.seen = entry.token
    found.ageMs = Math.max(0, time - entry.madeAt)
    found.isLoading = leaseEnd(bytes) > time
    return found
  }
}

type VersionOf = (tag: string) => Buffer | null | undefined

/** The versions of `tags` are in `values`, from `start` on. */
function indexVersions(tags: string[], values: (Buffer | null)[], start: number): VersionOf {
  if (tags.length <= MAX_TAGS_TO_SEARCH) return (tag) => (tags.includes(tag) ? values[start + tags.indexOf(tag)] : null)
  const versions = new Map(tags.map((tag, index) => [tag, values[start + index]]))
  return (tag) => versions.get(tag)
}

function isCurrent({ tags, versions }: Entry, versionOf: VersionOf): boolean {
  return tags.every((tag, index) => spells(versionOf(tag), versions[index] as string))
}

/** For a few bytes, this is several times faster than a call of `toString`. */
function spells(bytes: Buffer | null | undefined, text: string): boolean {
  if (bytes?.length !== text.length) return false
  for (let index = 0; index < text.length; index++) if (bytes[index] !== text.charCodeAt(index)) return false
  return true
}
