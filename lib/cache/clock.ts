import type { ScopedClient } from '../redis/scoped-client'
import { defineScript } from '../redis/script'
import { performance } from '../shared/timers'

/** A failover, or a jump of the server's clock, goes unnoticed for this long. */
const MAX_SAMPLE_AGE_MS = 1000
/** How far two clocks are taken to drift apart at most, as a share of the time that passes. */
const MAX_DRIFT = 0.0005

/**
 * KEYS: any key, which only selects the server.
 * Returns the server's time in microseconds.
 */
const timeScript = defineScript<string>(
  `local time = redis.call('TIME')
  return int(time[1] * 1000000 + time[2])`,
  { idempotent: true, bulk: true },
)

/**
 * Turns a `performance.now()` time into Redis's, so that all processes agree whatever their own clocks say. Redis reads
 * its clock somewhere between a call and its reply, so each call narrows the range in which the difference lies.
 */
export class Clock {
  #minOffset = Number.NEGATIVE_INFINITY
  #maxOffset = Number.POSITIVE_INFINITY
  #sampledAt = 0
  #askedAt = Number.NEGATIVE_INFINITY
  #asking: Promise<void> | undefined

  /** `key` selects the server whose clock counts. */
  constructor(
    private readonly redis: ScopedClient,
    private readonly key: string,
  ) {}

  /** Redis's time at `time` was not before this. */
  earliest(time: number): number {
    return Math.max(0, time + this.#minOffset)
  }

  /** Redis's time at `time` was not after this. Until that server has answered, the process's own clock stands in. */
  latest(time: number): number {
    return time + (this.#sampledAt ? this.#maxOffset : Date.now() - performance.now())
  }

  /** Asks Redis for its time, if that is due. Returns a promise only if there is no earlier answer to go by. */
  refresh(now: number): Promise<void> | undefined {
    if (!this.#asking && now - Math.max(this.#askedAt, this.#sampledAt) > MAX_SAMPLE_AGE_MS) {
      this.#askedAt = now
      // The read that this goes out with reports a failure.
      this.#asking = this.sample(this.redis.evalScript(timeScript, [this.key])).then(() => {
        this.#asking = undefined
      })
    }
    return this.#sampledAt ? undefined : this.#asking
  }

  /** Learns from a call that has just been made. Resolves with its reply, a time in microseconds, or with 0 if it failed. */
  async sample(call: Promise<string | number>): Promise<number> {
    const sentAt = performance.now()
    const micros = Number(await call.catch(() => 0))
    if (!micros) return 0
    const now = performance.now()
    const [min, max] = [micros / 1000 - now, micros / 1000 - sentAt]
    const drift = (now - this.#sampledAt) * MAX_DRIFT
    const hasJumped = min > this.#maxOffset + drift || max < this.#minOffset - drift
    this.#minOffset = hasJumped ? min : Math.max(min, this.#minOffset - drift)
    this.#maxOffset = hasJumped ? max : Math.min(max, this.#maxOffset + drift)
    this.#sampledAt = now
    return micros
  }
}
