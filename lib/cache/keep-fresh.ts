import { sleep } from '../shared/timers'
import { hasTags } from './entry'
import type { Call, Loader } from './get-or-load'
import { Lease } from './lease'
import { Trace } from './trace'
import type { RefreshJob } from './types'

/** How soon a process checks again after a failure, or while another process is loading. */
const MAX_RETRY_DELAY_MS = 5000

/**
 * Reloads the entry whenever it is `everyMs` old. All processes see the same age in Redis, so they keep the same
 * schedule, and the lease decides which of them loads.
 */
export function keepFresh(createCall: () => Call, key: string, loader: Loader, everyMs: number): RefreshJob {
  const controller = new AbortController()
  const { signal } = controller
  const retryDelayMs = Math.min(everyMs, MAX_RETRY_DELAY_MS)

  /** Resolves with the time until the next check. */
  async function refreshIfDue(call: Call): Promise<number> {
    const { store } = call
    const item = call.item(key, key)
    const found = await store.read(key, call)
    if (found.isDown || signal.aborted) return retryDelayMs
    const dueInMs = found.entry && hasTags(found.entry, call.tags) ? everyMs - found.ageMs : 0
    if (dueInMs > 0) return Math.min(Math.ceil(dueInMs), everyMs)
    item.found = found
    const lease = await store.claim(found, call)
    if (!(lease instanceof Lease)) return retryDelayMs
    if (!lease.isInRedis) return lease.release().then(() => retryDelayMs)
    // The lease ends after `loadTimeout`, so a load that never settles holds nothing up.
    const ended = store.waitFor(key, lease.token, call)
    void call.load(new Map([[item, lease]]), loader)
    return (await ended) ? everyMs : retryDelayMs
  }

  async function run(): Promise<void> {
    for (let call = createCall(); !signal.aborted && !call.store.redis.closed; call = createCall()) {
      const delayMs = await refreshIfDue(call).catch((error) => {
        if (!call.store.redis.closed) call.reportLoadError(error)
        return retryDelayMs
      })
      // The sleep rejects only when `stop` aborts it.
      await sleep(delayMs, undefined, { ref: false, signal }).catch(() => {})
    }
  }

  // The job is no part of the request or the load that started it.
  const trace = new Trace()
  trace.close()
  const running = trace.run(run)
  return {
    stop() {
      controller.abort()
      return running
    },
  }
}
