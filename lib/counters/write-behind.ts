import { type CommonOptions, commonOptions, ScopedClient } from '../redis/scoped-client'
import { KitError } from '../shared/errors'
import { clearTimeout, performance, setTimeout, sleep } from '../shared/timers'
import { badOption, callable, type Duration, delay, optional, parseOptions, storedName } from '../shared/validate'
import { Flusher } from './flusher'
import { countKeys, PendingCounts, type WriteBehindBatch } from './pending-counts'
import { type Label, parseAmount, parseLabel } from './shared'
import { SingleCounts } from './single-counts'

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
  /** Resolves once all that was added before the call is stored, or is among `rejected()`. Otherwise the rest stays in Redis. */
  flush(): Promise<void>
  /** Stops the periodic flushes, and flushes one last time. */
  stop(): Promise<void>
  /** The keys that your `flush` keeps refusing, up to 1,000, with their sums. Each flush offers some of them again. */
  rejected(): Promise<Map<string, number>>
  /** Drops a rejected key's sum. Resolves with whether there was one. */
  discard(key: Label): Promise<boolean>
}

/** Keeps a batch small, and a key short enough for a Postgres index. */
const MAX_KEY_BYTES = 2048
/** How long `flush()` waits for another process to finish. */
const MAX_WAIT_MS = 30_000
/** Shorter than that wait by more than a lease, so that a waiting `flush()` outlasts a process that is stuck. */
const FLUSH_TIMEOUT_MS = 25_000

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
  const keys = countKeys(redis, settings.name)
  const pending = new PendingCounts(redis, keys)
  const singles = new SingleCounts(redis, keys)
  const apiName = `writeBehind ${JSON.stringify(settings.name)}`
  const flusher = new Flusher(redis, pending, singles, settings, apiName)
  let lastFlush: Promise<unknown> = Promise.resolve()
  let queuedFlush: ReturnType<Flusher['storeAll']> | undefined

  /**
   * Flushes in this process share one lease token, so they must take turns. All callers that wait share the next turn,
   * or a stuck `flush` would cost `stop()` one timeout for each of them.
   */
  function tryFlush() {
    queuedFlush ??= lastFlush.then(() => {
      queuedFlush = undefined
      return flusher.storeAll()
    })
    lastFlush = queuedFlush.catch(() => {})
    return queuedFlush
  }

  async function flush(): Promise<void> {
    const deadline = performance.now() + MAX_WAIT_MS
    while ((await tryFlush()) === 'busy') {
      if (performance.now() > deadline) {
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
    rejected: () => singles.listRejected(),
    discard: async (key) => singles.discard(parseLabel(key, 'writeBehind discard() key')),
  }
}

function parseKey(value: unknown): string {
  const key = parseLabel(value, 'writeBehind add() key')
  if (Buffer.byteLength(key) > MAX_KEY_BYTES) throw badOption('writeBehind add() key', `${MAX_KEY_BYTES} bytes at most`)
  return key
}
