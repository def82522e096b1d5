import { randomUUID } from 'node:crypto'
import type { ScopedClient } from '../redis/scoped-client'
import { withTimeout } from '../shared/async'
import { KitError } from '../shared/errors'
import { clearInterval, setInterval } from '../shared/timers'
import { LEASE_MS, type PendingCounts, type WriteBehindBatch } from './pending-counts'
import type { Single, SingleCounts } from './single-counts'

/** How many other counts are offered after a batch fails, to learn whether the database works. */
const MAX_TRIAL_COUNTS = 3
/** How often in a row a working database must refuse a batch, before its counts are taken to be the cause. */
const ATTEMPTS = 8
/** How many rejected counts each flush offers again. */
const RETRIED_COUNTS = 10

interface FlushSettings {
  flush: (batch: WriteBehindBatch) => unknown
  flushTimeout: number
}

/** What the app's `flush` threw. */
type Failure = { cause: unknown }

/** Ends a flush, because another process holds the lease. */
class LeaseTaken extends Error {}

/**
 * Hands the waiting counts to the app's `flush`, and keeps a count that the database refuses from blocking the others.
 *
 * A batch whose `flush` threw may still have been committed, so its counts cannot simply get new ids. But an app that
 * records ids accepts such a batch as soon as its database works. So counts get new ids only after failures that no
 * outage explains: the database stored something else just before and just after each of them.
 */
export class Flusher {
  /** The id of the last batch whose `flush` ran out of time in this process. */
  #timedOutId: string | undefined
  /** The key that the present flush last stored. */
  #storedKey: string | undefined

  constructor(
    private readonly redis: ScopedClient,
    private readonly pending: PendingCounts,
    private readonly singles: SingleCounts,
    private readonly settings: FlushSettings,
    private readonly apiName: string,
  ) {}

  /** `'busy'` means that another process holds the lease. */
  async storeAll(): Promise<'done' | 'busy'> {
    this.#storedKey = undefined
    try {
      // New counts cannot be sealed until those that an interrupted flush left behind are stored.
      await this.#storeSealed()
      await this.#retryRejected()
      await this.pending.seal()
      await this.#storeSealed()
      await this.#storeSingles()
      return 'done'
    } catch (error) {
      if (error instanceof LeaseTaken) return 'busy'
      throw error
    } finally {
      // If the release fails, the lease expires by itself.
      await this.pending.releaseLease().catch(() => {})
    }
  }

  async #storeSealed(): Promise<void> {
    for (;;) {
      await this.#holdLease()
      const batch = await this.pending.nextBatch()
      if (!batch) return
      const offer = () => this.#offer(batch, () => this.pending.deleteBatch(batch.id))
      const failure = await offer()
      if (!failure) continue
      if (!(await this.#storeAnyOtherCount())) throw this.#flushFailed(String(failure.cause), failure)
      if (await this.#findRefusal(offer)) await this.singles.split(batch)
    }
  }

  async #storeAnyOtherCount(): Promise<boolean> {
    for (let tried = 0; tried < MAX_TRIAL_COUNTS; tried++) {
      await this.#holdLease()
      const single = await this.singles.take()
      if (!single) break
      if (!(await this.#offerSingle(single))) return true
    }
    return false
  }

  async #storeSingles(): Promise<void> {
    for (;;) {
      const [single] = await this.singles.sample('singles', 1)
      if (!single) return
      const failure = await this.#findRefusal(() => this.#offerSingle(single))
      if (!failure) continue
      await this.singles.reject(single)
      const message = `${this.apiName} could not store the count of ${JSON.stringify(single.key)}. It is kept: see rejected()`
      this.redis.report(new KitError('ERK_COUNT_REJECTED', message, failure))
    }
  }

  /** Goes on while the database accepts any, since the cause has then been repaired, or was an outage. */
  async #retryRejected(): Promise<void> {
    for (let anyStored = true; anyStored; ) {
      anyStored = false
      for (const single of await this.singles.sample('rejected', RETRIED_COUNTS))
        if (!(await this.#offerSingle(single))) anyStored = true
    }
  }

  /** Resolves with the last failure, unless an attempt succeeds. Ends the flush if an outage may be the cause. */
  async #findRefusal(offer: () => Promise<Failure | undefined>): Promise<Failure | undefined> {
    for (let attempt = 1; ; attempt++) {
      const failure = await offer()
      if (!failure) return undefined
      if (!(await this.#databaseWorks())) throw this.#flushFailed(String(failure.cause), failure)
      if (attempt === ATTEMPTS) return failure
    }
  }

  /** Adds 0 to a key that the database has just accepted. That changes no total, whether or not the app records ids. */
  async #databaseWorks(): Promise<boolean> {
    if (this.#storedKey === undefined) return false
    return !(await this.#offer({ id: randomUUID(), counts: new Map([[this.#storedKey, 0]]) }))
  }

  #offerSingle(single: Single): Promise<Failure | undefined> {
    const batch = { id: single.id, counts: new Map([[single.key, single.count]]) }
    return this.#offer(batch, () => this.singles.delete(single))
  }

  /** Calls the app's `flush` under the lease, and then `remove` if it succeeds, however late. A timeout ends the flush. */
  async #offer({ id, counts }: WriteBehindBatch, remove?: () => Promise<unknown>): Promise<Failure | undefined> {
    const { redis, pending, settings } = this
    // A process that is stuck for good tries again without the lease. It could otherwise keep the others out by
    // retaking the lease after each timeout.
    const keepsLease = id !== this.#timedOutId
    await (keepsLease ? this.#holdLease() : pending.releaseLease())
    const renew = () => keepsLease && !redis.closed && pending.acquireLease().catch(redis.report)
    const renewal = setInterval(renew, LEASE_MS / 4).unref()

    const store = async (): Promise<Failure | 'late' | undefined> => {
      try {
        await settings.flush({ id, counts: new Map(counts) })
      } catch (cause) {
        return { cause }
      }
      this.#storedKey = counts.keys().next().value
      await remove?.()
    }
    const outcome = await withTimeout(store(), settings.flushTimeout, () => 'late' as const).finally(() =>
      clearInterval(renewal),
    )
    if (outcome !== 'late') return outcome
    this.#timedOutId = id
    throw this.#flushFailed(`flush did not settle within flushTimeout (${settings.flushTimeout} ms)`)
  }

  async #holdLease(): Promise<void> {
    if (!(await this.pending.acquireLease())) throw new LeaseTaken()
  }

  #flushFailed(reason: string, failure?: Failure): KitError {
    const message = `${this.apiName} could not store a batch, and will offer it again: ${reason}`
    return new KitError('ERK_FLUSH_FAILED', message, failure)
  }
}
