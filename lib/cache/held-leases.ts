import type { ScopedClient } from '../redis/scoped-client'
import { clearInterval, performance, setInterval } from '../shared/timers'
import type { Lease } from './lease'

/** A renewal, or the end of `loadTimeout`, is late by this much at most. */
const TICK_MS = 10

/** The leases that one store holds. They share a timer, and are released when the app closes the client. */
export class HeldLeases {
  #byToken = new Map<string, Lease>()
  #timer: NodeJS.Timeout | undefined

  constructor(private readonly redis: ScopedClient) {}

  get(token: string): Lease | undefined {
    return this.#byToken.get(token)
  }

  add(lease: Lease): void {
    this.#byToken.set(lease.token, lease)
    this.#timer ??= this.#start()
  }

  delete(lease: Lease): void {
    this.#byToken.delete(lease.token)
    // V8 links the hash tables that a busy Map discards. Once one of them is old, all the later ones outlive their use.
    if (this.#byToken.size === 0) this.#byToken = new Map()
  }

  #start(): NodeJS.Timeout {
    const stop = () => {
      clearInterval(timer)
      stopListening()
      this.#timer = undefined
    }
    const stopListening = this.redis.onClose(() => {
      stop()
      for (const lease of [...this.#byToken.values()]) void lease.release()
    })
    const timer = setInterval(() => (this.#byToken.size === 0 ? stop() : this.#tick()), TICK_MS)
    return timer.unref()
  }

  #tick(): void {
    const now = performance.now()
    for (const lease of this.#byToken.values()) lease.tick(now)
  }
}
