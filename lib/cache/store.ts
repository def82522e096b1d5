import { KitError } from '../shared/errors'
import { performance, setImmediate, sleep } from '../shared/timers'
import { HOLDER, newToken } from './entry'
import { reportUnlessClosed } from './errors'
import { HeldLeases } from './held-leases'
import { Invalidation, invalidationCount } from './invalidation'
import { Keyspace, type KeyspaceSettings } from './keyspace'
import { type Caller, Lease } from './lease'
import { dropLocalCopies, LocalTier } from './local-tier'
import type { CacheSettings } from './options'
import { type Found, nothingFound, Reader, type Wanted } from './reader'
import * as scripts from './scripts'
import { type Outcome, Waiters } from './waiters'

/** The pauses between polls of another process's lease. After the last, about a second in, its waiters start over. */
const POLL_DELAYS_MS = [5, 10, 15, 20, 30, 40, 50, 50, 80, 100, 100, 100, 100, 100, 100, 100]

/** The caller's own lease, the token of the load to wait for, or undefined if the key has changed since it was read. */
export type Claim = Lease | string | undefined

/** The store and the settings behind each object that `createCache()` returned, for `responseCache({ cache })`. */
export const cacheInternals = new WeakMap<object, { store: Store; settings: CacheSettings }>()

/**
 * The steps that both caches make their loop from: read, and return a hit. Or claim the key, and then load and commit
 * under the lease, or wait for its holder and read again. It knows nothing of values or of HTTP.
 */
export class Store extends Keyspace {
  readonly local: LocalTier | undefined
  readonly reader: Reader
  readonly invalidate: Invalidation
  readonly #leases = new HeldLeases(this.redis)
  /** Who waits for each lease that this store polls, by its token. */
  readonly #polls = new Map<string, Waiters>()
  /** The leases that exist only in this process, by their key. An invalidation cannot reach them, so it outdates them all. */
  readonly #standIns = new Map<string, { lease: Lease; invalidationCount: number }>()
  #gathering: Waiters | undefined
  #marking: Promise<number> | undefined

  /** `local` is the size of a local tier, or the tier of another store to share. */
  constructor(settings: KeyspaceSettings, local?: number | LocalTier) {
    super(settings)
    this.local = typeof local === 'number' ? new LocalTier(this.redis, local) : local
    this.reader = new Reader(this, this.local)
    this.invalidate = new Invalidation(this.redis, this.keys, this.log)
  }

  /** A local hit waits for the end of the turn, because Node sends responses faster when it sends them back to back. */
  read(key: string, wanted: Wanted): Promise<Found> {
    const local = this.reader.readLocal(key)
    if (!local) return this.reader.read(key, wanted)
    return new Promise((resolve) => this.redis.beforeFlush(() => resolve(local)))
  }

  /** Like `read`, for a key that is likely to be empty. It asks for the lease first, which the caller must then use. */
  async readOrLease(key: string, caller: Caller & Wanted): Promise<Found> {
    const found = nothingFound(key)
    try {
      const claim = await this.#acquire(found, caller, 'replace')
      if (claim instanceof Lease) found.lease = claim
    } catch {
      // The read reports the failure, or works without the lease while Redis refuses writes.
    }
    if (!found.lease) return this.read(key, caller)
    this.reader.noteNewKey(true)
    return found
  }

  /** Asks for the right to load what was found. Rejects only if the client is closed. */
  async claim(found: Found, caller: Caller): Promise<Claim> {
    if (found.lease) return found.lease
    try {
      if (!found.isDown) return await this.#acquire(found, caller, found.entry ? 'keep' : 'replace')
    } catch (error) {
      reportUnlessClosed(error, this.redis.report)
    }
    return this.#claimInProcess(found.key, caller)
  }

  /** Deletes the entry and takes the lease, even if it is held. Rejects if Redis fails. */
  async claimToWrite(key: string, caller: Caller): Promise<Lease> {
    return (await this.#acquire(nothingFound(key), caller, 'force').finally(() => dropLocalCopies(key))) as Lease
  }

  /** Throws once a caller has waited for one load that hung, and then for the one that took over. */
  assertMayWait({ cameAt, loadTimeout }: Caller): void {
    if (performance.now() - cameAt >= 2 * loadTimeout)
      throw new KitError('ERK_LOAD_TIMEOUT', 'Gave up waiting for the loads of other callers. Check that they end')
  }

  /** Resolves with the result of a load in this process, or with undefined to read again. Rejects if the load fails. */
  waitFor(key: string, token: string, { cameAt, loadTimeout }: Caller): Promise<Outcome | undefined> {
    // A write is polled even in its own process, since it may in turn be waiting for the caller.
    const own = token.startsWith(HOLDER.write) ? undefined : this.#leases.get(token)
    const waiters = own?.waiters ?? this.#polls.get(token) ?? this.#poll(key, token)
    return waiters.wait(cameAt, Math.max(1, Math.ceil(cameAt + 2 * loadTimeout - performance.now())))
  }

  /** A lease calls this when it has ended. */
  forget(lease: Lease): void {
    this.#leases.delete(lease)
    if (!lease.isInRedis && this.#standIns.get(lease.key)?.lease === lease) this.#standIns.delete(lease.key)
  }

  async #acquire({ key, seen }: Found, caller: Caller, mode: 'keep' | 'replace' | 'force'): Promise<Claim> {
    const token = newToken(mode === 'force' ? HOLDER.write : HOLDER.load)
    const marking = this.#markLog()
    let reply: 1 | string | null
    try {
      reply = await this.redis.evalScript(scripts.acquire, [key], [token, seen, mode])
    } catch (error) {
      // Redis may have granted the lease all the same.
      this.#release(key, token).catch(() => {})
      throw error
    }
    if (reply === null) dropLocalCopies(key)
    if (reply !== 1) return reply ?? undefined
    const lease = new Lease(this, key, token, caller, true)
    // Other callers are being told of this lease already, so it must be known before the log has answered.
    this.#leases.add(lease)
    lease.existedAt = await marking
    return lease
  }

  /** Makes sure that the log exists before a load begins, and keeps the clock exact. All who ask meanwhile share the call. */
  #markLog(): Promise<number> {
    this.#marking ??= this.clock.sample(this.log.mark()).finally(() => {
      this.#marking = undefined
    })
    return this.#marking
  }

  /** Without Redis nothing is stored, but this process still runs one load at a time for a key. */
  async #claimInProcess(key: string, caller: Caller): Promise<Claim> {
    if (!this.#gathering) {
      // The callers of one turn go on in the order that lets them all take the first one's result.
      const gathering = new Waiters()
      this.#gathering = gathering
      setImmediate(() => {
        this.#gathering = undefined
        gathering.wake()
      })
    }
    await this.#gathering.wait(caller.cameAt, caller.loadTimeout)
    const running = this.#standIns.get(key)
    if (running?.invalidationCount === invalidationCount) return running.lease.token
    const lease = new Lease(this, key, newToken(), caller, false)
    this.#leases.add(lease)
    this.#standIns.set(key, { lease, invalidationCount })
    return lease
  }

  #poll(key: string, token: string): Waiters {
    const waiters = new Waiters()
    this.#polls.set(token, waiters)
    // If Redis fails, the next read of each waiter reports it.
    void this.#pollUntilEnd(key, token)
      .catch(() => false)
      .then((hasFailed) => {
        this.#polls.delete(token)
        if (!hasFailed) return waiters.wake()
        const message = 'The load that this call waited for failed in another process'
        waiters.fail(new KitError('ERK_LOAD_FAILED', message))
      })
    return waiters
  }

  /** Resolves with whether the load has failed. */
  async #pollUntilEnd(key: string, token: string): Promise<boolean> {
    for (const delayMs of POLL_DELAYS_MS) {
      await sleep(delayMs)
      const holder = await this.redis.evalScript(scripts.readHolder, [key])
      if (holder !== token) return holder === HOLDER.failed + token.slice(1)
    }
    // A write may itself be waiting for this read, which would be a deadlock. Releasing its lease is safe: the write
    // goes on, and then invalidates the key instead of storing its result.
    if (token.startsWith(HOLDER.write)) await this.#release(key, token)
    return false
  }

  #release(key: string, token: string): Promise<unknown> {
    return this.redis.evalScript(scripts.release, [key], [token, 'keep'])
  }
}
