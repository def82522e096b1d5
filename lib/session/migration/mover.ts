// Moves sessions from the old store to Redis, under one lock: a reservation of the session's own key. The copy takes the
// reservation's place or is not made. A logout deletes the original and then that key, so it need not wait for a move.
import { randomUUID } from 'node:crypto'
import { defineScript } from '../../redis/script'
import { KitError } from '../../shared/errors'
import { sleep } from '../../shared/timers'
import { groupsOf, joinGroups } from '../store/groups'
import type { Loaded } from '../store/records'
import type { SessionStore } from '../store/store'
import { MAX_COOKIE_AGE_MS } from '../store/timeouts'
import { type Converted, fromOldSession } from './convert'
import type { OldSession, Source } from './source'

const RETRY_MS = 10
const DEFAULT_SOURCE_TIMEOUT_MS = 5000
/** Says that a session has been copied, until the old store has deleted the original. That is then never copied again. */
const MOVED = 'moved'

/** KEYS: a session's note. ARGV: 1 to write it or 0 to delete it. Returns nothing. */
const noteScript = defineScript(
  `if ARGV[1] == '1' then redis.call('SET', KEYS[1], '${MOVED}', 'PX', '${MAX_COOKIE_AGE_MS}')
  else redis.call('UNLINK', KEYS[1]) end`,
  { idempotent: true },
)

export type OnBadRow = (error: KitError, id: string) => void

export interface Counts {
  moved: number
  expired: number
}

/** What became of one session. With `'retry'` its lock is someone else's, or was lost. */
type Fate = keyof Counts | 'retry' | 'stays'

export class Mover {
  /** Outlasts a read of the old store and a copy, whose Redis calls may each take the whole timeout. */
  readonly #lockMs: number

  constructor(
    private readonly store: SessionStore,
    private readonly source: Source,
  ) {
    this.#lockMs = (source.timeout ?? DEFAULT_SOURCE_TIMEOUT_MS) + 5 * store.redis.timeout
  }

  convert(old: OldSession): Converted {
    const converted = fromOldSession(this.store, old, this.source.unsigned ?? false)
    if (converted.session) this.store.notes.see(converted.session.header.device !== undefined)
    return converted
  }

  /** Whether only the deletion of the original is missing. */
  async wasMoved(id: string): Promise<boolean> {
    return (await this.store.redis.mgetText([this.#noteKey(id)]))[0] === MOVED
  }

  /** Resolves with the revision of the lock, or with the record if Redis has the session. */
  async lock(id: string): Promise<string | Loaded> {
    for (;;) {
      const { revision, current } = await this.store.records.reserve(id, randomUUID(), this.#lockMs)
      if (revision ?? current) return (revision ?? current) as string | Loaded
      await sleep(RETRY_MS)
    }
  }

  /** Resolves with false if the lock was lost, to a logout or to time. */
  unlock(id: string, lock: string): Promise<boolean> {
    return this.store.records.expire(id, lock, 0)
  }

  /** Moves live sessions to Redis and deletes expired ones. Corrupt ones stay. */
  async move(ids: string[], onBadRow: OnBadRow): Promise<Counts> {
    const counts = { moved: 0, expired: 0 }
    const lostLocks = new Set<string>()
    // A batch never waits while it holds locks, so two batches cannot deadlock.
    for (let pending = [...new Set(ids)]; pending.length; ) {
      const fates = await this.#moveBatch(pending, lostLocks, onBadRow)
      const done = pending.filter((_, index) => fates[index] === 'moved' || fates[index] === 'expired')
      const moved = pending.filter((_, index) => fates[index] === 'moved')
      await this.#note(moved, 1)
      if (done.length) await this.source.delete(done)
      await this.#note(moved, 0)
      counts.moved += moved.length
      counts.expired += done.length - moved.length
      pending = pending.filter((_, index) => fates[index] === 'retry')
      if (pending.length) await sleep(RETRY_MS)
    }
    return counts
  }

  async #moveBatch(ids: string[], lostLocks: Set<string>, onBadRow: OnBadRow): Promise<Fate[]> {
    const { records } = this.store
    const locks = new Map<string, string>()
    try {
      const reservations = await settleAll(
        ids.map(async (id) => {
          const reservation = await records.reserve(id, randomUUID(), this.#lockMs)
          if (reservation.revision) locks.set(id, reservation.revision)
          return reservation
        }),
      )
      // The originals are read only now, so that a logout either has deleted them or will end their locks.
      const originals = new Map((await this.source.get(ids)).map((old) => [old.id, old]))
      return await settleAll(
        ids.map(async (id, index): Promise<Fate> => {
          const [old, lock] = [originals.get(id), locks.get(id)]
          if (!old) return 'stays'
          // If both stores have a session, the one in Redis counts.
          if (!lock) return reservations[index]?.current ? 'moved' : 'retry'
          const fate = await this.#copy(old, lock, onBadRow)
          if (fate === 'retry' && lostLocks.has(id)) throw tooSlowError()
          if (fate === 'retry') lostLocks.add(id)
          return fate
        }),
      )
    } finally {
      // This leaves a copy that has taken the lock's place. A lock that cannot be released lapses.
      await Promise.allSettled(Array.from(locks, ([id, lock]) => this.unlock(id, lock)))
    }
  }

  async #copy(old: OldSession, lock: string, onBadRow: OnBadRow): Promise<Fate> {
    const { settings, records, indexes, logouts, notes } = this.store
    const { id } = old
    if (await this.wasMoved(id)) return 'moved'
    const { session, error } = this.convert(old)
    if (error) onBadRow(error, id)
    if (!session) return error ? 'stays' : 'expired'
    const user = session.header.device?.user
    const groups = groupsOf(settings.indexes, user, session.data)
    const header = joinGroups(session.header, groups)
    const ttl = Math.ceil(old.ttlMs ?? header.timeouts.idle)
    const [added] = await Promise.all([indexes.add(header, {}, '\n', ttl), notes.share(user !== undefined)])
    // A logout marks its group and then empties the index. So either it removes these entries, or the mark is found here.
    const isLoggedOut = this.source.isOpaque && (await logouts.cameAfter(0, groups))
    if (!isLoggedOut && (await records.write(id, lock, { ...session, header }, { ttl })).stored) return 'moved'
    await indexes.discard(added)
    return isLoggedOut ? 'expired' : 'retry'
  }

  async #note(ids: string[], isSet: 0 | 1): Promise<void> {
    await Promise.all(ids.map((id) => this.store.redis.evalScript(noteScript, [this.#noteKey(id)], [isSet])))
  }

  #noteKey(id: string): string {
    return this.store.redis.key('sm1', id)
  }
}

export function tooSlowError(): KitError {
  return new KitError('ERK_SESSION_STORE', 'The old session store was so slow that the lock on a session lapsed')
}

/** Like Promise.all, but waits for all before it rejects, so that no lock is released under running work. */
async function settleAll<Value>(promises: Promise<Value>[]): Promise<Value[]> {
  await Promise.allSettled(promises)
  return Promise.all(promises)
}
