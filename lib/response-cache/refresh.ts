import type { Lease } from '../cache/lease'
import type { DetachedRequest } from '../http/detached-request'
import { KitError } from '../shared/errors'
import { clearTimeout, setTimeout } from '../shared/timers'
import type { CacheConfig } from './options'

const MAX_RUNNING = 8
/** Beyond this, a page stays as it is until another request asks for it. */
const MAX_QUEUED = 1000
/** A detached request may be queueing for a slot that those who wait for its lease hold. So they wait only this long. */
const MAX_HANDOVER_MS = 1000
/** Enough for the slot of a response that has ended to come back. */
const SLOT_RETURN_MS = 100

/** The cache needs the whole page, whatever the client had or wanted. */
const WITHOUT_CONDITIONS = Object.fromEntries(
  ['if-none-match', 'if-modified-since', 'range', 'if-range', 'cache-control', 'pragma'].map((name) => [
    name,
    undefined,
  ]),
)

export interface Refresh {
  request: DetachedRequest
  /** The lease of a request whose client left. It is kept for the detached request, so that no impatient client takes it. */
  lease: Lease | undefined
  timer: NodeJS.Timeout | undefined
  /** Whether it has got through earlier middleware to the cache. */
  hasArrived: boolean
}

/** Loads pages with no client waiting, by sending a copy of a request through the whole app. */
export class Refreshes {
  readonly #byKey = new Map<string, Refresh>()
  readonly #queue: string[] = []
  #running = 0

  constructor(private readonly config: CacheConfig) {}

  has(key: string): boolean {
    return this.#byKey.has(key)
  }

  add(key: string, request: DetachedRequest, lease?: Lease): Refresh | undefined {
    if (this.#byKey.has(key) || this.#queue.length >= MAX_QUEUED) return void lease?.release()
    const timer = lease && setTimeout(() => void this.takeLease(key)?.release(), MAX_HANDOVER_MS).unref()
    const refresh = { request, lease, timer, hasArrived: false }
    this.#byKey.set(key, refresh)
    this.#queue.push(key)
    void this.#work()
    return refresh
  }

  /** Sends a request once more, unless it reaches the cache in the meantime. */
  addAgain(key: string, refresh: Refresh): void {
    setTimeout(() => refresh.hasArrived || this.add(key, refresh.request), SLOT_RETURN_MS).unref()
  }

  /** A detached request calls this for each key that it reads. */
  noteArrival(key: string): void {
    const refresh = this.#byKey.get(key)
    if (refresh) refresh.hasArrived = true
  }

  takeLease(key: string): Lease | undefined {
    const refresh = this.#byKey.get(key)
    const lease = refresh?.lease
    if (refresh) refresh.lease = undefined
    clearTimeout(refresh?.timer)
    return lease?.hasEnded ? undefined : lease
  }

  async #work(): Promise<void> {
    if (this.#running === MAX_RUNNING) return
    this.#running++
    for (let key = this.#queue.shift(); key; key = this.#queue.shift()) {
      await this.#send(this.#byKey.get(key) as Refresh)
      void this.takeLease(key)?.release()
      this.#byKey.delete(key)
    }
    this.#running--
  }

  /** No client sees a failure, so it goes to `onError`. */
  async #send(refresh: Refresh): Promise<void> {
    const { store, loadTimeout } = this.config
    if (store.redis.closed) return
    const report = (reason: string, cause?: unknown) =>
      store.redis.report(
        new KitError('ERK_LOAD_FAILED', `A page could not be loaded in the background: ${reason}`, { cause }),
      )
    try {
      const status = await refresh.request.send({ headers: WITHOUT_CONDITIONS, timeout: loadTimeout })
      if (!refresh.hasArrived)
        report(`the request did not reach its entry in the cache, and was answered with ${status}`)
      else if (status >= 400 && status !== 404 && status !== 410) report(`the handler answered ${status}`)
    } catch (error) {
      report('the response was cut short', error)
    }
  }
}
