import { withTimeout } from '../../../shared/async'
import { KitError } from '../../../shared/errors'
import { type CacheEntry, encodeEntry, type TagVersions, totalLifetimeMs } from '../entry'
import { outOfMemoryError, tooLargeError } from '../errors'
import type { Lease } from '../lease/lease'
import type { EntryReader } from '../read/reader'
import { NO_VERSION } from '../tags/tags'
import { type LoadOutcome, type LoadRequest, type LoadResult, RETRY, type RunningLoad, runLoad } from './load'

/** Up to this fraction is taken off the fresh time, so that entries stored together do not all expire together. */
const MAX_JITTER = 0.1

/** A load that holds the lease. It stores its result unless an invalidation came in between. */
export class LeasedLoad implements RunningLoad {
  readonly outcome: Promise<LoadOutcome>
  readonly outcomeForWaiters: Promise<LoadOutcome>
  /** Whether the old entry in Redis has been replaced or deleted under this lease. */
  committed = false

  /** Starts the load, so `tagVersions` are always from before it. */
  constructor(
    readonly reader: EntryReader,
    readonly request: LoadRequest,
    readonly lease: Lease,
    readonly tagVersions: TagVersions,
  ) {
    lease.onRenewal = this.#onRenewal.bind(this)
    this.outcome = this.#run()
    this.outcomeForWaiters = withTimeout(this.outcome, request.loadTimeout, () => this.#onTimeout())
    // There may be no waiter to handle a rejection.
    this.outcomeForWaiters.catch(() => {})
  }

  /** The result's tags whose versions were not read before the load. They are checked in the invalidation log. */
  unreadTags({ lateTags }: LoadResult): string[] {
    return lateTags.filter((tag) => !this.tagVersions.has(tag))
  }

  async #run(): Promise<LoadOutcome> {
    const { lease } = this
    const outcome = await runLoad(this.request, this.tagVersions).catch(async (error) => {
      // A failed write does not fail the readers that wait for it, since their own loads may succeed.
      await lease.release({ failed: !lease.isWrite })
      throw error
    })
    if (outcome.status === 'loaded' && !lease.isReleased) await this.#commit(outcome.entry).catch(lease.redis.report)
    if (!this.committed) await lease.release()
    return outcome
  }

  async #commit(entry: CacheEntry & LoadResult): Promise<void> {
    const { redis, tags, predictor } = this.reader
    const { keys, maxSize } = this.request
    const maxTtlMs = totalLifetimeMs(entry.lifetime)
    const tooLarge = entry.body.length > maxSize
    if (tooLarge) redis.report(tooLargeError(entry.body.length, maxSize))
    const tagVersions = maxTtlMs > 0 && !tooLarge ? await this.#versionsToStore(entry) : 'do-not-store'
    if (tagVersions === 'do-not-store') {
      predictor.noteAbsent(keys.entry)
      this.committed = await this.lease.commitDelete()
      return
    }
    const lifetime = { ...entry.lifetime, fresh: Math.ceil(entry.lifetime.fresh * (1 - MAX_JITTER * Math.random())) }
    const stored = { ...entry, lifetime, tagVersions }
    // `onStored` must not be told of an entry that is invalid from the start, so all its tags are read with the commit.
    const toExtend = this.request.onStored ? [...tagVersions.keys()] : tags.needingExtension(tagVersions, maxTtlMs)
    const extending = tags.extendTtl(toExtend, maxTtlMs).catch(redis.report)
    this.committed = await this.lease.commit(encodeEntry(stored), totalLifetimeMs(lifetime), entry.freshSince)
    const currentVersions = await extending
    if (!this.committed) return
    predictor.noteEntry(keys.entry, this.lease.token, stored)
    if (currentVersions && !tags.anyInvalidated(tagVersions, currentVersions)) this.request.onStored?.()
  }

  /** Returns the version that each of the entry's tags had before the load, if that can be known for all of them. */
  async #versionsToStore(result: LoadResult): Promise<TagVersions | 'do-not-store'> {
    const { redis, tags } = this.reader
    const { keys } = this.request
    this.reader.setPrefetchTags(keys.entry, result.lateTags)
    const named = new Set(this.request.tags.concat(result.lateTags))
    const versions: TagVersions = new Map()
    this.tagVersions.forEach((version, tag) => {
      if (named.has(tag) || tags.clearTags.includes(tag)) versions.set(tag, version)
    })

    const unreadTags = this.unreadTags(result)
    if (unreadTags.length > 0) {
      // An invalidation writes the log and then deletes its tags, so reading the tags and then the log cannot miss one.
      for (const [tag, version] of await tags.ensureVersions(unreadTags)) versions.set(tag, version)
      if (await tags.log.mayInclude(unreadTags, this.tagVersions.get(tags.log.epoch))) return 'do-not-store'
    }
    if (![...versions.values()].includes(NO_VERSION)) return versions
    redis.report(outOfMemoryError())
    return 'do-not-store'
  }

  /** Keeps the tags from expiring, and frees the lease for another load once the result could no longer be valid. */
  async #onRenewal(isHeld: boolean): Promise<void> {
    const { tags } = this.reader
    if (!isHeld || tags.anyInvalidated(this.tagVersions, await tags.ensureVersions([...this.tagVersions.keys()])))
      await this.lease.release()
  }

  async #onTimeout(): Promise<LoadOutcome> {
    const what = this.lease.isWrite ? 'A write' : 'A load'
    const message = `${what} took over ${this.request.loadTimeout} ms, so its result will not be cached. Raise loadTimeout if that is normal`
    this.lease.redis.report(new KitError('ERK_LOAD_TOO_SLOW', message))
    await this.lease.release()
    return RETRY
  }
}
