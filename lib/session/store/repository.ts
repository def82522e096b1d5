import { LRUCache } from 'lru-cache'
import { ScopedClient } from '../../redis/scoped-client'
import { TaskQueues } from '../../shared/async'
import { performance } from '../../shared/timers'
import { traced } from '../../shared/tracing'
import type { CookieAttributes } from '../cookie/cookie'
import { Migration } from '../migration/migration'
import type { StoreSettings } from '../options'
import { LogoutLog } from './logout-log'
import { Logouts } from './logouts'
import { Records } from './records'
import { ReplacedIds } from './replaced-ids'
import {
  type CasDeleteResult,
  type CasResult,
  casFailure,
  type IndexEntry,
  type LoadedSession,
  type SessionContent,
  type StoredSession,
  type WriteKind,
} from './stored-session'
import { resolveTimeouts, sameTimeouts, type Timeouts } from './timeouts'
import { Updates } from './updates'
import { UserIndex } from './user-index'

const MAX_HINTS = 30_000
/**
 * A record whose index entry is gone gets this TTL and is not deleted at once. A save that changes the user removes the
 * entry just before it writes the record, and must still find the record then.
 */
const REVOKED_RECORD_TTL_MS = 10_000

/**
 * The index entry that a session had when this process last saw it. It lets `load` ask for the record and the entry in
 * one round trip. A hint never makes a session valid: Redis is asked every time.
 */
interface Hint {
  indexEntry: IndexEntry
  timeouts: Timeouts
  /** When the entry next needs a touch, on the clock of `performance.now()`. */
  nextTouchAt: number
}

/** Finds the repository behind a `session()` middleware or a RedisStore, without making it part of their API. */
export const repositories = new WeakMap<object, SessionRepository>()

/** Loads, writes and ends sessions by id, whether they are in Redis or still in the legacy store. */
export class SessionRepository {
  readonly redis: ScopedClient
  readonly records: Records
  readonly userIndex: UserIndex
  readonly replacedIds: ReplacedIds
  readonly logoutLog: LogoutLog
  readonly logouts: Logouts = new Logouts(this)
  readonly updates: Updates = new Updates(this)
  readonly migration: Migration | undefined
  /** Runs this process's saves of one session in order, so that they do not fail each other's compare-and-set. */
  readonly saveQueues = new TaskQueues()
  readonly #hints = new LRUCache<string, Hint>({ max: MAX_HINTS })

  constructor(
    readonly settings: StoreSettings,
    /** The `maxAge` of the app's cookie. Null if there is none, or if it differs from request to request. */
    readonly appMaxAge: number | null = null,
  ) {
    this.redis = new ScopedClient(settings)
    this.records = new Records(this.redis, resolveTimeouts(settings, appMaxAge))
    this.userIndex = new UserIndex(this.redis)
    this.replacedIds = new ReplacedIds(this.redis, this.records)
    this.logoutLog = new LogoutLog(this.redis)
    this.migration = settings.migrateFrom && new Migration(this, settings.migrateFrom(this.redis))
  }

  /** In the migration phase `'prepare'`, new sessions still go to the legacy store. */
  get inPreparePhase(): boolean {
    return this.migration?.legacyStore.phase === 'prepare'
  }

  /** Resolves with the session if it is valid: it exists and, if a user is signed in, it is in that user's index. */
  async load(id: string, touch: boolean): Promise<LoadedSession | undefined> {
    const found = await this.find(id, touch)
    return found?.replacement ? undefined : found
  }

  /** Like `load`, but also resolves with the record of a replaced id. */
  @traced('session.load', (found) => (found ? 'found' : 'missing'))
  async find(id: string, touch: boolean): Promise<LoadedSession | undefined> {
    const hint = this.#hints.get(id)
    const [record, hintInIndex] = await Promise.all([
      this.records.read(id, touch),
      hint && this.#checkHint(hint, touch),
    ])

    const session = record ?? (await this.migration?.load(id, touch))
    const hintMatches = hint !== undefined && hint.indexEntry.handle === session?.indexEntry?.handle
    if (hint && !hintMatches) {
      // The hinted entry belongs to a sign-in that is over, and the check above may have extended it.
      this.#hints.delete(id)
      if (hintInIndex) this.userIndex.remove(hint.indexEntry).catch(this.redis.report)
    }

    if (session?.replacement) return this.#validateReplaced(id, session)
    // The index lists neither anonymous sessions nor those in the legacy store.
    if (!session?.indexEntry || session.inLegacyStore) return session
    const { indexEntry, timeouts } = session
    if (hintMatches && hintInIndex && sameTimeouts(hint.timeouts, timeouts)) return session
    if (await this.checkIndex(id, indexEntry, timeouts, touch)) return this.#saveHint(id, session)

    // The session has been revoked.
    this.records.expireIfUnchanged(id, session, Math.min(REVOKED_RECORD_TTL_MS, timeouts.idle)).catch(this.redis.report)
    return undefined
  }

  /** Resolves with 0 or null if the user's index lacks the entry. It leaves out a touch that is not due. */
  checkIndex(id: string, indexEntry: IndexEntry, timeouts: Timeouts, touch: boolean): Promise<number | null> {
    const hint = this.#findHint(id, indexEntry, timeouts)
    if (hint) return this.#checkHint(hint, touch)
    return touch ? this.userIndex.touch(indexEntry, timeouts) : this.userIndex.has(indexEntry)
  }

  /** Resolves with what is stored, even if it has been revoked. It neither touches nor migrates the session. */
  async peek(id: string): Promise<LoadedSession | undefined> {
    const record = await this.records.read(id, false)
    if (record || !this.migration) return record
    // Redis is read again because another instance may have moved the session between the first two reads.
    return (await this.migration.find(id)) ?? this.records.read(id, false)
  }

  async create(id: string, content: SessionContent, appCookie: CookieAttributes): Promise<StoredSession> {
    const legacySession = this.inPreparePhase ? await this.migration?.create(id, content, appCookie) : undefined
    return legacySession ?? this.#saveHint(id, await this.records.create(id, content))
  }

  /** Writes only if `expected` is still what is stored, so it cannot bring back a session that has been deleted. */
  async replaceIfUnchanged(
    id: string,
    expected: StoredSession,
    content: SessionContent,
    appCookie: CookieAttributes,
    kind: WriteKind,
  ): Promise<CasResult> {
    if (expected.inLegacyStore) {
      const stored = await this.migration?.replaceIfUnchanged(id, expected, content, appCookie, kind !== 'passive')
      return stored ? { status: 'done', stored } : casFailure(await this.peek(id))
    }
    const result = await this.records.replaceIfUnchanged(id, expected, content, kind)
    if (result.status !== 'ended') this.#saveHint(id, result.status === 'done' ? result.stored : result.current)
    return result
  }

  /** Ends a session that a sign-in has copied to a new id, unless it has changed since. */
  async endIfUnchanged(id: string, expected: StoredSession, copy: StoredSession): Promise<CasDeleteResult> {
    if (expected.inLegacyStore) {
      if (!(await this.deleteFromLegacyStore(id, expected.revision))) return casFailure(await this.peek(id))
      await this.records.delete(id)
      return { status: 'done' }
    }
    await this.deleteFromLegacyStore(id)
    if (!copy.indexEntry || copy.inLegacyStore) return this.records.expireIfUnchanged(id, expected, 0)
    return this.replacedIds.replaceIfUnchanged(id, expected, copy.indexEntry)
  }

  /**
   * Deletes a session, and resolves with the index entry that it had. The legacy store goes first: its delete waits for
   * a running move of this session, so the Redis delete also removes the copy. In the other order, the move could bring
   * the session back.
   */
  async delete(id: string): Promise<IndexEntry | undefined> {
    await this.deleteFromLegacyStore(id)
    this.#hints.delete(id)
    return this.records.delete(id)
  }

  /** Resolves with whether it deleted a session. With `revision`, it leaves a session that has changed. */
  async deleteFromLegacyStore(id: string, revision?: string): Promise<boolean> {
    return this.migration?.legacyStore.delete(id, { revision, replicas: this.settings.waitForReplicas }) ?? false
  }

  /** The record of a replaced id ends with the sign-in that replaced it. */
  async #validateReplaced(id: string, found: LoadedSession): Promise<LoadedSession | undefined> {
    const record = await this.replacedIds.waitWhilePending(id, found)
    if (record?.replacement?.status !== 'signed-in') return record?.replacement && record
    return (await this.userIndex.has(record.replacement.successor)) ? record : undefined
  }

  #checkHint(hint: Hint, touch: boolean): Promise<number | null> {
    const now = performance.now()
    if (!touch || now < hint.nextTouchAt) return this.userIndex.has(hint.indexEntry)
    return this.userIndex.touch(hint.indexEntry, hint.timeouts).then((nextTouchInMs) => {
      if (nextTouchInMs) hint.nextTouchAt = now + nextTouchInMs
      return nextTouchInMs
    })
  }

  #findHint(id: string, { handle }: IndexEntry, timeouts: Timeouts): Hint | undefined {
    const hint = this.#hints.get(id)
    return hint?.indexEntry.handle === handle && sameTimeouts(hint.timeouts, timeouts) ? hint : undefined
  }

  #saveHint<Session extends StoredSession>(id: string, session: Session): Session {
    const { indexEntry, timeouts } = session
    if (indexEntry && !this.#findHint(id, indexEntry, timeouts))
      this.#hints.set(id, { indexEntry, timeouts, nextTouchAt: 0 })
    return session
  }
}
