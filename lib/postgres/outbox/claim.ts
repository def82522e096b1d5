// Whichever relay is first deletes a row, so an outbox can serve only one cache. A relay claims it for its cache with a
// shared advisory lock, which needs no privilege and ends with the connection. Behind a pooler the lock outlives the
// relay, so its key also holds the time, and only a recent one counts.
import { createHash } from 'node:crypto'
import { cacheInternals } from '../../cache/store'
import { OUTBOX } from './table'

/** How often a relay renews its claim. One that is not renewed counts for two to three times as long. */
export const CLAIM_MS = 30_000

/** The SQLSTATE with which `takeSql` fails while another cache has the outbox. */
export const OBJECT_IN_USE = '55006'

export interface Claim {
  /** Says where the cache's keys are. */
  place: string
  takeSql: string
  releaseSql: string
}

const LOCKS = `pg_locks WHERE locktype = 'advisory' AND objsubid = 2
  AND database = (SELECT oid FROM pg_database WHERE datname = current_database())`

/** SQL for the second half of a lock's key, `age` periods ago. */
const periodKey = (age: number) =>
  `hashtext('${OUTBOX}'::regclass::oid || ' ' || floor(extract(epoch FROM now()) / ${CLAIM_MS / 1000}) - ${age})`

/** Undefined for an object that only has a cache's methods, since nothing tells where its keys are. */
export function claimFor(cache: object): Claim | undefined {
  const settings = cacheInternals.get(cache)?.settings
  if (!settings) return undefined
  const { keyPrefix = '', db = 0 } = settings.redis.options as { keyPrefix?: string; db?: number }
  // The address is left out, because one Redis can have several.
  const place = `the prefix ${JSON.stringify(keyPrefix + settings.prefix)} in database ${db}`
  const cacheKey = createHash('sha256').update(place).digest().readInt32BE()

  const release = `PERFORM pg_advisory_unlock_shared(classid::int, objid::int)
    FROM ${LOCKS} AND pid = pg_backend_pid() AND classid::int = ${cacheKey};`
  // A relay whose statement began a moment later may be in the next period already.
  const takeSql = `DO $$ BEGIN
    PERFORM pg_advisory_xact_lock(hashtext('${OUTBOX} claim'));
    IF EXISTS (SELECT FROM ${LOCKS} AND classid::int <> ${cacheKey} AND objid::int IN (${[-1, 0, 1, 2].map(periodKey).join()})) THEN
      RAISE object_in_use;
    END IF;
    ${release}
    PERFORM pg_advisory_lock_shared(${cacheKey}, ${periodKey(0)});
  END $$`
  return { place, takeSql, releaseSql: `DO $$ BEGIN ${release} END $$` }
}
