import { type CommonOptions, commonOptions, ScopedClient } from '../redis/scoped-client'
import { withTimeout } from '../shared/async'
import { KitError } from '../shared/errors'
import { clearInterval, clearTimeout, setInterval, setTimeout, sleep } from '../shared/timers'
import { badOption, callable, type Duration, delay, optional, parseOptions, storedName } from '../shared/validate'
import { LEASE_MS, PendingCounts, type WriteBehindBatch } from './pending-counts'
import { type Label, parseAmount, parseLabel } from './shared'

export type { WriteBehindBatch }

export interface WriteBehindOptions extends CommonOptions {
  /** Counters with the same name share their counts, across all processes. */
  name: string
  /**
   * How often this process flushes, unless another is doing so.
   * @default '1m'
   */
  every?: Duration | undefined
  /** Stores one batch. It may be given a batch again: to count exactly once, record `id` with the counts. */
  flush: (batch: WriteBehindBatch) => unknown
  /**
   * How long `flush` may take for one batch. After that the batch is offered again, by any process.
   * @default '25s'
   */
  flushTimeout?: Duration | undefined
}

export interface WriteBehind {
  /** Adds `by` (default 1) to a key's count. Resolves once Redis has it. */
  add(key: Label, by?: number): Promise<void>
  /** Resolves once all that was added before the call is stored. If it rejects, the rest stays in Redis. */
  flush(): Promise<void>
  /** Stops the periodic flushes, and flushes one last time. */
  stop(): Promise<void>
}

/** Keeps a batch small, and a key short enough for a Postgres index. */
const MAX_KEY_BYTES = 2048
/** How long `flush()` waits for another process to finish. */
const MAX_WAIT_MS = 30_000
/** Shorter than that wait by more than a lease, so that a waiting `flush()` outlasts a process that is stuck. */
const FLUSH_TIMEOUT_MS = 25_000

/** `'busy'` means that another process holds the lease. */
type FlushOutcome = 'done' | 'busy'

/**
 * Counts in Redis, and hands the sums to your database in batches.
 *
 * @example
 * const views = writeBehind({ redis, name: 'views', every: '5m', flush: ({ id, counts }) => saveViews(id, counts) })
 * await views.add(product.id)
 * await views.stop() // at shutdown, before redis.quit()
 */
export function writeBehind(options: WriteBehindOptions): WriteBehind {
  const settings = parseOptions('writeBehind()', options, {
    ...commonOptions,
    name: storedName,
    every: optional(delay, 60_000),
    flush: callable<WriteBehindOptions['flush']>,
    flushTimeout: optional(delay, FLUSH_TIMEOUT_MS),
  })
  const redis = new ScopedClient(settings)
  const pending = new PendingCounts(redis, settings.name)
  const apiName = `writeBehind ${JSON.stringify(settings.name)}`
  /** The id of the last batch whose `flush` ran out of time in this process. */
  let timedOutId: string | undefined
  let lastFlush: Promise<unknown> = Promise.resolve()
  let queuedFlush: Promise<FlushOutcome> | undefined

  /** Calls the user's `flush`, and deletes the batch if that succeeds, however late. */
  async function storeBatch(batch: WriteBehindBatch): Promise<void> {
    try {
      await settings.flush({ ...batch })
    } catch (cause) {
      throw flushFailed(String(cause), { cause })
    }
    await pending.deleteBatch(batch.id)
  }

  /** Keeps renewing the lease while the batch is being stored, until `flushTimeout` has passed. */
  async function storeInTime(batch: WriteBehindBatch): Promise<void> {
    // A process that is stuck for good tries again without the lease. It could otherwise keep the others out by
    // retaking the lease after each timeout.
    const keepsLease = batch.id !== timedOutId
    if (!keepsLease) await pending.releaseLease()
    const renew = () => keepsLease && !redis.closed && pending.acquireLease().catch(redis.report)
    const renewal = setInterval(renew, LEASE_MS / 4).unref()
    const stored = storeBatch(batch).then(() => true)
    const inTime = await withTimeout(stored, settings.flushTimeout, () => false).finally(() => clearInterval(renewal))
    if (inTime) return
    timedOutId = batch.id
    throw flushFailed(`flush did not settle within flushTimeout (${settings.flushTimeout} ms)`)
  }

  function flushFailed(reason: string, options?: ErrorOptions): KitError {
    const message = `${apiName} could not store a batch, and will offer it again: ${reason}`
    return new KitError('ERK_FLUSH_FAILED', message, options)
  }

  /** Stores batches until the sealed counts are used up. */
  async function storeSealed(): Promise<FlushOutcome> {
    while (await pending.acquireLease()) {
      const batch = await pending.nextBatch()
      if (!batch) return 'done'
      await storeInTime(batch)
    }
    return 'busy'
  }

  async function storeAll(): Promise<FlushOutcome> {
    try {
      // New counts cannot be sealed until those that an interrupted flush left behind are stored.
      if ((await storeSealed()) === 'busy') return 'busy'
      await pending.seal()
      return await storeSealed()
    } finally {
      // If the release fails, the lease expires by itself.
      await pending.releaseLease().catch(() => {})
    }
  }

  /**
   * Flushes in this process share one lease token, so they must take turns. All callers that wait share the next turn,
   * or a stuck `flush` would cost `stop()` one timeout for each of them.
   */
  function tryFlush(): Promise<FlushOutcome> {
    queuedFlush ??= lastFlush.then(() => {
      queuedFlush = undefined
      return storeAll()
    })
    lastFlush = queuedFlush.catch(() => {})
    return queuedFlush
  }

  async function flush(): Promise<void> {
    const deadline = Date.now() + MAX_WAIT_MS
    while ((await tryFlush()) === 'busy') {
      if (Date.now() > deadline) {
        throw new KitError('ERK_FLUSH_BUSY', `Another process is still flushing ${apiName}. The counts stay in Redis`)
      }
      await sleep(100)
    }
  }

  const schedule = setTimeout(async () => {
    if (redis.closed) return
    await tryFlush().catch(redis.report)
    // This does nothing once `stop` has cleared the timer.
    schedule.refresh()
  }, settings.every).unref()

  return {
    async add(key, by = 1) {
      await pending.add(parseKey(key), parseAmount(by, 'writeBehind add() amount'))
    },
    flush,
    stop() {
      clearTimeout(schedule)
      return flush()
    },
  }
}

function parseKey(value: unknown): string {
  const key = parseLabel(value, 'writeBehind add() key')
  if (Buffer.byteLength(key) > MAX_KEY_BYTES) throw badOption('writeBehind add() key', `${MAX_KEY_BYTES} bytes at most`)
  return key
}
