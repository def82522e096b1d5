import type { Pool } from 'pg'
import type { Cache } from '../../cache'
import { cacheInternals } from '../../cache/store'
import type { KitError } from '../../shared/errors'
import { type OnError, report, Warnings } from '../../shared/report'
import { sleep } from '../../shared/timers'
import { badOption, boolean, callable, type Duration, delay, optional, parseOptions } from '../../shared/validate'
import { parsePool } from '../pool'
import { CLAIM_MS, Claim } from './claim'
import { OutboxReader, type OutboxRow } from './reader'

type Invalidator = Pick<Cache, 'invalidateTags' | 'clear'>

export interface RelayOptions {
  /** The relay holds one of its connections until it stops. */
  pool: Pool
  /** From `createCache`. An outbox serves one cache, so a relay for another Redis or prefix is refused while this one runs. */
  cache: Invalidator
  /**
   * How often to look at the outbox when no NOTIFY arrives. It is at least every 30 seconds.
   * @default '1s'
   */
  every?: Duration | undefined
  /**
   * Whether to wait for NOTIFY. With `false` the relay only polls, as a pooler in transaction mode requires.
   * @default true, unless the relay finds a pooler or proxy in the way. It then polls at least once a second.
   */
  listen?: boolean | undefined
  /**
   * Called for every failure. The relay then tries again.
   * @default one process warning per outage
   */
  onError?: (error: KitError) => void
}

export interface Relay {
  /** Finishes the current batch and closes the connection. The other rows wait in the outbox for the next relay. */
  stop(): Promise<void>
}

const BATCH_ROWS = 500
const POLL_MS = 1000
const RETRY_MS = 500

/**
 * Invalidates the tags that the triggers of `installOutbox` record. Rejects if it cannot read the outbox, or that serves
 * another cache. Once it has started, it survives any outage of Postgres or Redis.
 *
 * @example
 * const relay = await invalidateFromPostgres({ pool, cache })
 * await relay.stop() // at shutdown
 */
export async function invalidateFromPostgres(options: RelayOptions): Promise<Relay> {
  const { pool, cache, every, listen, onError } = parseOptions('invalidateFromPostgres()', options, {
    pool: parsePool,
    cache: parseCache,
    every: optional(delay, POLL_MS),
    listen: optional(boolean),
    onError: optional(callable<OnError>),
  })
  let stopped = false
  /** Whether another cache has had the outbox since this relay's last pass. */
  let missedChanges = false
  /** The last row that `offerBacklog` has given to the cache. */
  let offeredId = '0'
  // Aborting this ends the sleep between two passes over the outbox.
  let wakeUp = new AbortController()
  let warnings = new Warnings()
  // Nothing tells where the keys are of an object that only has a cache's methods.
  const redis = cacheInternals.get(cache)?.store.redis
  const outbox = new OutboxReader(pool, listen, redis && new Claim(redis), () => wakeUp.abort())
  const running = () => !stopped && !pool.ending

  /**
   * One pass over the outbox. It starts from the lowest id, because ids are not committed in order. It locks no rows,
   * so a relay that hangs cannot block another. Two relays may then invalidate the same tags, which is harmless.
   */
  async function drain(): Promise<void> {
    let afterId = '0'
    while (running()) {
      const rows = await outbox.read(afterId, BATCH_ROWS)
      if (missedChanges) await cache.clear()
      missedChanges = false
      const last = rows.at(-1)
      if (!last) return
      try {
        await invalidate(cache, rows)
      } catch (error) {
        if (rows.length === BATCH_ROWS && (error as KitError).code !== 'ERK_REDIS_CLOSED') await offerBacklog(last.id)
        throw error
      }
      await outbox.delete(rows)
      if (rows.length < BATCH_ROWS) return
      afterId = last.id
    }
  }

  /**
   * Gives the cache each row that waits behind a failed batch, once. The cache remembers an invalidation that fails, and
   * makes it before it reads again. So no old entry returns between the end of an outage and the relay's next pass.
   */
  async function offerBacklog(failedId: string): Promise<void> {
    if (BigInt(failedId) > BigInt(offeredId)) offeredId = failedId
    while (running()) {
      const rows = await outbox.read(offeredId, BATCH_ROWS)
      const last = rows.at(-1)
      if (!last) return
      await invalidate(cache, rows).catch(() => {})
      offeredId = last.id
    }
  }

  async function run(): Promise<void> {
    while (running()) {
      // This is renewed before the pass, so that a NOTIFY during the pass cancels the sleep after it.
      wakeUp = new AbortController()
      try {
        await drain()
        // Any outage is over, so the next one gets a warning of its own.
        warnings = new Warnings()
        offeredId = '0'
        // An app that sets a long `every` counts on NOTIFY.
        const pauseMs = Math.min(every, outbox.foundPooler ? POLL_MS : CLAIM_MS)
        await sleep(pauseMs, undefined, { signal: wakeUp.signal, ref: false }).catch(() => {})
      } catch (error) {
        report(error as KitError, onError, warnings)
        const { code } = error as KitError
        if (code === 'ERK_REDIS_CLOSED') break
        missedChanges ||= code === 'ERK_OUTBOX_IN_USE'
        await sleep(RETRY_MS)
      }
    }
    await outbox.close()
  }

  // This touches no rows. It only makes the call reject if the relay cannot read from the outbox, or delete from it.
  await outbox.delete(await outbox.read('0', 0))
  const finished = run()
  return {
    stop() {
      stopped = true
      wakeUp.abort()
      return finished
    },
  }
}

async function invalidate(cache: Invalidator, rows: OutboxRow[]): Promise<void> {
  if (rows.some(({ tags }) => !tags)) return cache.clear()
  // Empty tags are dropped: no cache entry has one, and the cache would refuse the whole batch because of it.
  return cache.invalidateTags([...new Set(rows.flatMap(({ tags }) => tags ?? []))].filter(Boolean))
}

function parseCache(value: unknown, name: string): Invalidator {
  if (typeof (value as Partial<Invalidator> | undefined)?.invalidateTags === 'function') return value as Invalidator
  throw badOption(name, 'a cache, such as createCache() returns')
}
