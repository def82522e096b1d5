import { SharedCalls } from '../../../redis/shared-calls'
import { InFlight } from '../../../shared/async'
import type { KitError } from '../../../shared/errors'
import { setImmediate } from '../../../shared/timers'
import type { ReadResult, TagVersions } from '../entry'
import { Lease } from '../lease/lease'
import { isOutOfMemory } from '../maxmemory'
import { dropLocalCopies } from '../read/local-tier'
import type { EntryReader, PeekResult } from '../read/reader'
import { LeasedLoad } from './leased-load'
import { type LoadRequest, type RunningLoad, startWithoutLease } from './load'

/** What must be known of a load to ask for its lease. */
export type LoadTarget = Pick<LoadRequest, 'keys' | 'tags' | 'mayAddTags'>

type NotAcquired =
  | { status: 'held'; holder: Lease; currentVersions: TagVersions }
  | { status: 'entry-changed' }
  /** On a full Redis the callers may share a `load` that has no lease. */
  | { status: 'failed'; error: KitError; load?: RunningLoad }

/** Callers that ask for the same lease in the same turn share an attempt. The first of them to use it starts `load`. */
type Attempt = { status: 'acquired'; lease: Lease; tagVersions: TagVersions; load?: LeasedLoad } | NotAcquired

/** A read, with the attempt that was sent beside it if there was one. */
type WithAttempt<Read> = Read & { attempt?: Promise<Attempt> }

/** Asks for leases, and starts the loads that get one. */
export class LeaseAttempts {
  /** The loads that run in this process, by lease token. */
  readonly ownLoads = new InFlight<LeasedLoad>()
  readonly #attempts: SharedCalls<Attempt>

  constructor(readonly reader: EntryReader) {
    this.#attempts = new SharedCalls(reader.redis)
  }

  /**
   * Asks for the lease in the same round trip as `reading`, which is expected to find `entryVersion`. Passing the result
   * to `acquire` uses that attempt. A lease that nobody has used by the end of the turn is released.
   */
  async attemptWithRead<Read extends PeekResult>(
    reading: Promise<Read>,
    target: LoadTarget,
    entryVersion: string,
  ): Promise<WithAttempt<Read>> {
    const attempt = this.#share(target, entryVersion)
    const read = await reading
    void attempt.then((result) => {
      if (result.status === 'acquired') setImmediate(() => result.load ?? result.lease.release())
    })
    return 'version' in read && read.version === entryVersion ? { ...read, attempt } : read
  }

  /** Starts the request's load if it gets the lease. A `started` load may be that of another caller of the same turn. */
  async acquire(
    request: LoadRequest,
    lastRead: WithAttempt<Exclude<ReadResult, { status: 'unavailable' }>>,
  ): Promise<{ status: 'started'; load: LeasedLoad } | NotAcquired> {
    let attempt = await (lastRead.attempt ?? this.#share(request, lastRead.version))
    while (attempt.status === 'acquired') {
      const { lease, tagVersions } = attempt
      if (!attempt.load && !lease.isReleased && this.#hasAllVersions(request, tagVersions)) {
        attempt.load = new LeasedLoad(this.reader, request, lease, tagVersions)
        this.ownLoads.add(lease.token, attempt.load, attempt.load.outcomeForWaiters)
      }
      if (attempt.load) return { status: 'started', load: attempt.load }
      await lease.release()
      attempt = await this.#share(request, lastRead.version)
    }
    if (attempt.status === 'entry-changed') dropLocalCopies(request.keys.entry)
    if (attempt.status === 'failed') this.reader.redis.report(attempt.error)
    return attempt
  }

  /**
   * Starts a load for the callers of an attempt that a full Redis refused. Later callers cannot join it, because an
   * invalidation would not reach it. Returns undefined if the attempt failed for another reason.
   */
  loadIfOutOfMemory(request: LoadRequest, attempt: Extract<Attempt, { status: 'failed' }>): RunningLoad | undefined {
    if (isOutOfMemory(attempt.error)) attempt.load ??= startWithoutLease(request)
    return attempt.load
  }

  async forceLoad(request: LoadRequest): Promise<LeasedLoad> {
    const lease = Lease.forWrite(this.reader.redis, request.keys)
    try {
      const [, tagVersions] = await Promise.all([lease.forceAcquire(), this.#readTagVersions(request)])
      return new LeasedLoad(this.reader, request, lease, tagVersions)
    } catch (error) {
      releaseAfterFailure(lease)
      throw error
    }
  }

  #share(target: LoadTarget, entryVersion: string): Promise<Attempt> {
    return this.#attempts.share(`${entryVersion} ${target.keys.entry}`, () => this.#attempt(target, entryVersion))
  }

  async #attempt(target: LoadTarget, entryVersion: string): Promise<Attempt> {
    const lease = new Lease(this.reader.redis, target.keys)
    try {
      const [result, tagVersions] = await Promise.all([lease.acquire(entryVersion), this.#readTagVersions(target)])
      if (result.status === 'acquired') return { status: 'acquired', lease, tagVersions }
      return result.status === 'held' ? { ...result, currentVersions: tagVersions } : result
    } catch (error) {
      releaseAfterFailure(lease)
      return { status: 'failed', error: error as KitError }
    }
  }

  /** Reads the version of every tag that the entry is known or likely to get. */
  #readTagVersions({ keys, tags: knownTags, mayAddTags }: LoadTarget): Promise<TagVersions> {
    const { tags } = this.reader
    const forLateTags = mayAddTags ? [tags.log.epoch, ...this.reader.getPrefetchTags(keys.entry)] : []
    return tags.ensureVersions([tags.clearTagFor(keys.entry)].concat(knownTags, forLateTags))
  }

  /** An attempt that was made for another caller may have read other tags. */
  #hasAllVersions({ tags, mayAddTags }: LoadTarget, versions: TagVersions): boolean {
    return tags.every((tag) => versions.has(tag)) && (!mayAddTags || versions.has(this.reader.tags.log.epoch))
  }
}

/** Redis may have granted the lease even though the call failed. That failure is already reported, so a second is not. */
function releaseAfterFailure(lease: Lease): void {
  void lease.release({ onError() {} })
}
