import { randomInt } from 'node:crypto'
import type { PoolClient } from 'pg'
import type { ScopedClient } from '../../redis/scoped-client'
import { defineScript } from '../../redis/script'
import { KitError } from '../../shared/errors'
import { clearInterval, performance, setInterval, sleep } from '../../shared/timers'
import { execute } from '../query'
import { OUTBOX } from './table'

/** How often a relay renews its lock. One that is not renewed counts for two to three times as long. */
export const CLAIM_MS = 30_000
/** How often a relay writes the id to Redis, which may have lost it. */
const MARK_MS = 1000
/** How long a relay waits for the holder's id to appear in its own Redis. */
const JOIN_MS = 2.5 * MARK_MS

/** The SQLSTATE with which `takeSql` fails while another id has the outbox. */
const OBJECT_IN_USE = '55006'

/**
 * KEYS: the mark. ARGV: the id to write, if any. Returns the id that it holds, or nil. The mark outlasts a lock that a
 * pooler keeps. A full Redis accepts the SET, because the script's first write needs no memory.
 */
const markScript = defineScript<string | null>(
  `
  local mark, id = KEYS[1], ARGV[1]
  redis.call('PEXPIRE', mark, '${4 * CLAIM_MS}')
  if id then redis.call('SET', mark, id, 'PX', '${4 * CLAIM_MS}') end
  return redis.call('GET', mark)`,
  { idempotent: true },
)

/** The advisory locks with two keys. pg_locks shows the first, a claim's id, as `classid`, and its period as `objid`. */
const LOCKS = `pg_locks WHERE locktype = 'advisory' AND objsubid = 2
  AND database = (SELECT oid FROM pg_database WHERE datname = current_database())`

/** SQL for the second half of a lock's key, `age` periods ago. */
const periodKey = (age: number) =>
  `hashtext('${OUTBOX}'::regclass::oid || ' ' || floor(extract(epoch FROM now()) / ${CLAIM_MS / 1000}) - ${age})`

const unlock = (id: number) => `PERFORM pg_advisory_unlock_shared(classid::int, objid::int)
    FROM ${LOCKS} AND pid = pg_backend_pid() AND classid::int = ${id};`

// A relay whose statement began a moment later may be in the next period already.
const takeSql = (id: number) => `DO $$ BEGIN
    PERFORM pg_advisory_xact_lock(hashtext('${OUTBOX} claim'));
    IF EXISTS (SELECT FROM ${LOCKS} AND classid::int <> ${id} AND objid::int IN (${[-1, 0, 1, 2].map(periodKey).join()})) THEN
      RAISE object_in_use;
    END IF;
    ${unlock(id)}
    PERFORM pg_advisory_lock_shared(${id}, ${periodKey(0)});
  END $$`

/**
 * Whichever relay is first deletes a row, so an outbox can serve only one cache. An address cannot name that cache, as
 * one Redis can have several. So the first relay locks the outbox with a random id, and writes the id beside its cache's
 * keys. Another relay shares the lock only if it finds that id beside its own.
 *
 * The lock is an advisory one, which needs no privilege and ends with the connection. Behind a pooler it outlives the
 * relay, so its key also holds the time, and only a recent one counts.
 */
export class Claim {
  readonly #redis: ScopedClient
  #id = randomInt(2 ** 31)
  #lockedAt = -Infinity
  /** Set while the relay has the lock. */
  #marking: NodeJS.Timeout | undefined

  constructor(redis: ScopedClient) {
    this.#redis = redis
  }

  /** Takes the claim, or renews it when that is due. Resolves with false if it cannot, because Redis is out. */
  async hold(client: PoolClient): Promise<boolean> {
    if (performance.now() - this.#lockedAt < CLAIM_MS / 2) return true
    for (const deadline = performance.now() + JOIN_MS; ; await sleep(100)) {
      if (!this.#marking && !(await this.#readMark())) return false
      if (await this.#lock(client)) break
      this.drop()
      if (performance.now() < deadline) continue
      const message = `The outbox serves a cache on another Redis, or with another database or prefix than this relay's ${JSON.stringify(this.#redis.prefix)}, and each would get only some changes. Give all relays one cache, or stop the other relays first`
      throw new KitError('ERK_OUTBOX_IN_USE', message)
    }
    this.#lockedAt = performance.now()
    // An outage is reported by the invalidations that it stops.
    const writeMark = () => this.#mark(this.#id).catch(() => {})
    if (!this.#marking) {
      this.#marking = setInterval(writeMark, MARK_MS).unref()
      await writeMark()
    }
    return true
  }

  /** Gives the lock up, so that a relay for another cache can start at once. If that fails, it ends with the connection. */
  async release(client: PoolClient): Promise<void> {
    await execute(client, `DO $$ BEGIN ${unlock(this.#id)} END $$`).catch(() => {})
  }

  /** Forgets a lock that has ended. */
  drop(): void {
    clearInterval(this.#marking)
    this.#marking = undefined
    this.#lockedAt = -Infinity
  }

  /** Adopts the id that Redis holds, if any. Resolves with whether Redis answered. */
  async #readMark(): Promise<boolean> {
    const found = await this.#mark().catch(() => undefined)
    // Whatever the key holds, only a 32-bit integer reaches the SQL.
    if (found) this.#id = Number(found) | 0
    return found !== undefined
  }

  #mark(...id: number[]): Promise<string | null> {
    return this.#redis.evalScript(markScript, [this.#redis.key('ob1', 'claim')], id)
  }

  #lock(client: PoolClient): Promise<boolean> {
    return execute(client, takeSql(this.#id)).then(
      () => true,
      (error: NodeJS.ErrnoException) => (error.code === OBJECT_IN_USE ? false : Promise.reject(error)),
    )
  }
}
