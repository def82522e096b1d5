import { LRUCache } from 'lru-cache'
import { type Decision, decide, type Meter } from './decision'

const MOST_BUCKETS = 10_000

/** What stands in for Redis during an outage: a token bucket in this process for each meter, at the meter's rate. */
export class LocalMeters {
  /** Unlike `max`, `maxSize` reserves no memory ahead. */
  readonly #buckets = new LRUCache<string, { missing: number; time: number }>({
    maxSize: MOST_BUCKETS,
    sizeCalculation: () => 1,
  })

  check(meters: Meter[], cost: number, mode: 'spend' | 'peek'): Decision {
    const now = performance.now()
    const fits = (meter: Meter) => this.#missing(meter, now) + cost <= meter.capacity
    const spent = mode === 'spend' && meters.every(fits)
    if (spent) this.#add(meters, cost, now)

    const readings = meters.map((meter) => {
      const { rule, limit, capacity } = meter
      const missing = this.#missing(meter, now)
      const waitUntil = (target: number) =>
        missing > target ? Math.ceil(((missing - target) * rule.window) / limit) : 0
      const used = Math.min(Math.ceil(missing), capacity)
      const retryAfterMs = spent ? 0 : cost > capacity ? Infinity : waitUntil(capacity - cost)
      return { meter, used, resetMs: used && waitUntil(used - 1), retryAfterMs }
    })
    return decide(readings)
  }

  refund(meters: Meter[], cost: number): void {
    this.#add(meters, -cost, performance.now())
  }

  reset(meters: Meter[]): void {
    for (const { key } of meters) this.#buckets.delete(key)
  }

  #add(meters: Meter[], tokens: number, now: number): void {
    for (const meter of meters) this.#buckets.set(meter.key, { missing: this.#missing(meter, now) + tokens, time: now })
  }

  #missing({ key, limit, rule }: Meter, now: number): number {
    const bucket = this.#buckets.get(key)
    return bucket ? Math.max(0, bucket.missing - ((now - bucket.time) * limit) / rule.window) : 0
  }
}
