import type { Keys } from '../redis/batch'
import { KitError } from '../shared/errors'
import { performance } from '../shared/timers'
import { checksum, type Entry, encodeEntry, HOLDER, type Lifetime, MAX_INLINE_BYTES, totalLifetimeMs } from './entry'
import { tooLargeError } from './errors'
import type { Keyspace } from './keyspace'
import { dropLocalCopies } from './local-tier'
import * as scripts from './scripts'
import { INVALIDATED, LEASED_KEY_TTL_MS, MEMORY_SHARE, NO_ROOM, STORED, type Verdict } from './scripts'
import { tagsOf, verifySources } from './tags'
import { MAX_SOURCES, type Source } from './trace'
import { type Outcome, Waiters } from './waiters'

const RENEW_INTERVAL_MS = 1000
/** Up to this fraction is taken off the fresh time, so that entries stored together do not all expire together. */
const MAX_JITTER = 0.1
/** An entry with more tags takes its versions in steps, so that no command is long. */
const MAX_TAGS_IN_COMMIT = 32

/** A call or a request that wants an entry. */
export interface Caller {
  /** When it began, as a `performance.now()` time. It must see every invalidation from before then. */
  cameAt: number
  loadTimeout: number
  maxSize: number
}

/** What a load has made. */
export interface Content {
  body: Buffer
  /** Set if the body is that of the old entry, so that a large one need not be sent again. */
  bodyChecksum?: string | undefined
  head?: unknown
  lifetime: Lifetime
  /** The tags that were known only after the load. */
  tags: string[]
}

/**
 * The exclusive right to load one entry. It ends with `commit` or `release`, and is renewed until then. An invalidation of
 * the key deletes it with the entry, so that its load can no longer store.
 *
 * While Redis grants no lease, one that exists only in this process stands in. Callers share its load, and it stores nothing.
 */
export class Lease {
  /** Whether the entry is in Redis, and valid. */
  isStored = false
  /** Whether it was left out to keep memory for sessions and limits. */
  hadNoRoom = false
  /** Whether the old entry was replaced or deleted while the lease was held. */
  hasReplaced = false
  /** A position at which the log existed, from before the load. */
  existedAt = 0
  /** The tags that are known before the load. */
  #known: Source
  #waiters: Waiters | undefined
  #startedAt = performance.now()
  #renewAt = this.#startedAt + RENEW_INTERVAL_MS
  #isCheckingTags = false
  #isCommitting = false
  #hasEnded = false
  readonly #loadTimeout: number
  readonly #maxSize: number

  constructor(
    private readonly store: Keyspace & { forget(lease: Lease): void },
    readonly key: string,
    readonly token: string,
    caller: Caller,
    readonly isInRedis: boolean,
  ) {
    this.#known = { store, since: this.#startedAt, tags: [store.keys.clearTag(key)], versions: [] }
    this.#loadTimeout = caller.loadTimeout
    this.#maxSize = caller.maxSize
  }

  get waiters(): Waiters {
    this.#waiters ??= new Waiters()
    return this.#waiters
  }

  get hasEnded(): boolean {
    return this.#hasEnded
  }

  /** Call this as the load begins. Its data counts from `since`, which for a page is the start of its request. */
  begin(tags: string[], since = performance.now()): void {
    const { store, key } = this
    this.#startedAt = performance.now()
    this.#known = { store, since, tags: [store.keys.clearTag(key), ...tags], versions: [] }
  }

  /**
   * Stores what the load has made from `used`, unless an invalidation came between, and hands it to those who wait. If it
   * is not stored, the old entry is out of date all the same, and is deleted. Never rejects.
   */
  async commit(content: Content, used: Source[]): Promise<Outcome> {
    const { store } = this
    const { since } = this.#known
    const sources = [this.#known]
    if (content.tags.length > 0) sources.push({ store, since, tags: content.tags, versions: [] })
    for (const source of used) sources.push(source)
    const committedAt = performance.now()
    const outcome = { entry: this.#toEntry(content, sources, committedAt), sources, validAt: since }
    this.#endIfTooSlow(committedAt)
    if (this.isInRedis && !this.#hasEnded) {
      this.#isCommitting = true
      let verdict: Verdict | undefined
      try {
        if (this.#mayStore(outcome.entry, used))
          verdict = await this.#write(outcome, used, totalLifetimeMs(content.lifetime))
      } catch (error) {
        this.#report(error)
      }
      this.hadNoRoom = verdict === NO_ROOM
      if (this.hadNoRoom) store.redis.report(noRoomError())
      this.isStored = this.hasReplaced = verdict === STORED
      if (this.isStored || (await this.#discard(sources, verdict).catch(() => false))) outcome.validAt = committedAt
      dropLocalCopies(this.key)
    }
    this.#end()?.wake(outcome)
    return outcome
  }

  /** Ends a load that has no result. One of those who wait takes over. Never rejects: at worst the lease runs out. */
  async release(): Promise<void> {
    if (this.#hasEnded) return
    await this.#free('keep')
    this.#waiters?.wake()
  }

  /** Like `release`, but those who wait fail too. */
  async fail(error: unknown): Promise<void> {
    if (this.#hasEnded) return
    await this.#free('failed')
    this.#waiters?.fail(error)
  }

  /** Renews the lease when that is due, or ends it once its load has taken too long. */
  tick(now: number): void {
    this.#endIfTooSlow(now)
    if (this.isInRedis && !this.#hasEnded && now >= this.#renewAt)
      this.#renew(now).catch((error) => this.#report(error))
  }

  #endIfTooSlow(now: number): void {
    if (this.#hasEnded || this.#isCommitting || now - this.#startedAt < this.#loadTimeout) return
    const what = this.token.startsWith(HOLDER.write) ? 'A write' : 'A load'
    const message = `${what} took over ${this.#loadTimeout} ms, so its result will not be cached. Raise loadTimeout if that is normal`
    this.#report(new KitError('ERK_LOAD_TOO_SLOW', message))
    void this.release()
  }

  #toEntry({ body, bodyChecksum = '', head, lifetime }: Content, sources: Source[], now: number): Outcome['entry'] {
    const fresh = Math.ceil(lifetime.fresh * (1 - MAX_JITTER * Math.random()))
    const { clock } = this.store
    return {
      token: this.token,
      head,
      body,
      size: body.length,
      bodyChecksum,
      lifetime: { ...lifetime, fresh },
      madeAt: Math.floor(clock.earliest(now) || clock.latest(now)),
      loadMs: Math.round(now - this.#startedAt),
      tags: sources.length === 1 ? this.#known.tags : [...new Set(sources.flatMap(tagsOf))],
      versions: [],
    }
  }

  #mayStore({ size, lifetime }: Outcome['entry'], used: Source[]): boolean {
    const maxSize = this.#maxSize
    if (size > maxSize) this.#report(tooLargeError(size, maxSize))
    else if (used.length > MAX_SOURCES) this.#report(tooManySourcesError())
    else return totalLifetimeMs(lifetime) > 0
    return false
  }

  #write(outcome: Outcome, used: Source[], longestTtlMs: number): Promise<Verdict> {
    const { redis, keys } = this.store
    const { entry } = outcome
    // One script can do it all if every tag counts from the same time. But Cluster refuses a script with several keys,
    // even of one slot, for as long as that slot is moving.
    const isSmall = entry.size <= MAX_INLINE_BYTES && entry.tags.length <= MAX_TAGS_IN_COMMIT
    if (isSmall && used.length === 0 && this.#known.versions.length === 0 && redis.isOneServer)
      return this.#writeEntry([this.key, keys.log, ...entry.tags], entry, longestTtlMs)
    return this.#writeInSteps(outcome, longestTtlMs)
  }

  async #writeInSteps({ entry, sources }: Outcome, longestTtlMs: number): Promise<Verdict> {
    const versions = await verifySources(this.store, sources, longestTtlMs, this.existedAt)
    if (typeof versions === 'number') return versions
    entry.versions = entry.tags.map((tag) => versions.get(tag) as string)
    const verdict = entry.size > MAX_INLINE_BYTES ? await this.#writeBody(entry) : STORED
    return verdict === STORED ? this.#writeEntry([this.key], entry, longestTtlMs) : verdict
  }

  #writeEntry(keys: Keys, entry: Entry, longestTtlMs: number): Promise<Verdict> {
    const { store } = this
    const [bytes, ttlMs] = [encodeEntry(this.key, entry), totalLifetimeMs(entry.lifetime)]
    // A large body has found room, and would take it up for nothing if its entry were left out.
    const givesWay = Number(store.givesWay && !entry.bodyChecksum)
    const args = [bytes, ttlMs, store.positionAt(this.#known.since), this.existedAt, givesWay, longestTtlMs]
    return store.redis.evalScript(scripts.commit, keys, args)
  }

  async #writeBody(entry: Outcome['entry']): Promise<Verdict> {
    const ttlMs = totalLifetimeMs(entry.lifetime)
    const { redis, keys, givesWay } = this.store
    const { key, token } = this
    // Without this check, a load that lost its lease long ago would overwrite the body of a newer entry.
    if (!(await redis.evalScript(scripts.renew, [key], [token]))) return INVALIDATED
    const bodyKey: Keys = [keys.body(key)]
    if (entry.bodyChecksum && (await redis.evalScript(scripts.keepBody, bodyKey, [entry.bodyChecksum, ttlMs])))
      return STORED
    entry.bodyChecksum = checksum(key, entry.body)
    const bytes = Buffer.concat([Buffer.from(entry.bodyChecksum), entry.body])
    return redis.evalScript(scripts.storeBody, bodyKey, [bytes, ttlMs, Number(givesWay)])
  }

  /** Deletes the old entry with the lease. Resolves with whether the result that was not stored is still valid. */
  async #discard(sources: Source[], verdict: Verdict | undefined): Promise<boolean> {
    const { store, key, token } = this
    this.hasReplaced = Boolean(await store.redis.evalScript(scripts.release, [key], [token, 'delete']))
    if (!this.hasReplaced || verdict === INVALIDATED || sources.length > MAX_SOURCES) return false
    return typeof (await verifySources(store, sources, 0, this.existedAt)) !== 'number'
  }

  async #free(mode: 'keep' | 'failed'): Promise<void> {
    this.#hasEnded = true
    const { store, key, token } = this
    if (this.isInRedis)
      await store.redis.evalScript(scripts.release, [key], [token, mode]).catch((error) => this.#report(error))
    this.#end()
  }

  /** Neither step starts again before it has its answer, so they cannot pile up in a busy process or a slow Redis. */
  async #renew(now: number): Promise<void> {
    this.#renewAt = Number.POSITIVE_INFINITY
    const isHeld = await this.store.redis.evalScript(scripts.renew, [this.key], [this.token]).finally(() => {
      this.#renewAt = now + RENEW_INTERVAL_MS
    })
    if (this.#isCommitting) return
    if (!isHeld) await this.release()
    else if (!this.#isCheckingTags) await this.#checkTags()
  }

  /**
   * Frees the lease for another load once this one's result could no longer be valid. It also takes the versions of the
   * known tags, so that a long load does not need the log to reach back to its start.
   */
  async #checkTags(): Promise<void> {
    const known = this.#known
    this.#isCheckingTags = true
    const versions = await verifySources(this.store, [known], LEASED_KEY_TTL_MS, this.existedAt).finally(() => {
      this.#isCheckingTags = false
    })
    if (this.#isCommitting || known !== this.#known || versions === NO_ROOM) return
    if (versions === INVALIDATED) await this.release()
    else this.#known = { ...known, versions: known.tags.map((tag) => versions.get(tag) as string) }
  }

  #end(): Waiters | undefined {
    this.#hasEnded = true
    this.store.forget(this)
    return this.#waiters
  }

  /** A load that ends after the app has closed the client has nothing to report. */
  #report(error: unknown): void {
    if ((error as KitError).code !== 'ERK_REDIS_CLOSED') this.store.redis.report(error as KitError)
  }
}

function noRoomError(): KitError {
  const message = `A result was not cached, since Redis uses over ${MEMORY_SHARE * 100}% of its maxmemory, and the rest is kept for sessions and limits. Cache less, or give Redis more memory`
  return new KitError('ERK_CACHE_FULL', message)
}

export function tooManySourcesError(): KitError {
  const message = `A result was not cached, since it was made from too many cached values: the limit is ${MAX_SOURCES}`
  return new KitError('ERK_VALUE_TOO_LARGE', message)
}
