import { LRUCache } from 'lru-cache'
import { type Decision, decide, type Meter } from './decision'

/** A reset or a refund made by another process goes unseen for this long at most. */
const LONGEST_MEMORY = 1000
const MOST_CLIENTS = 10_000
const MOST_PER_CLIENT = 8

interface Denial {
  decision: Decision
  cost: number
  heardAt: number
  validUntil: number
}

/** Redis's recent denials, so that a flood is turned away without asking again. */
export class Denials {
  readonly #byClient = new LRUCache<string, Denial[]>({ maxSize: MOST_CLIENTS, sizeCalculation: () => 1 })
  #clearedAt = 0

  /** Answers only for the same cost and limits: any other has another time to wait. */
  recall(meters: Meter[], cost: number, now: number): Decision | undefined {
    if (this.#byClient.size === 0) return undefined
    const sameLimits = ({ readings }: Decision) =>
      readings.every(({ meter }, index) => meter.limit === meters[index]?.limit)
    const denial = this.#byClient
      .get(nameOf(meters))
      ?.find((denial) => now < denial.validUntil && denial.cost === cost && sameLimits(denial.decision))
    if (!denial) return undefined

    const age = Math.floor(now - denial.heardAt)
    const readings = denial.decision.readings.map((reading) => ({
      ...reading,
      resetMs: Math.max(0, reading.resetMs - age),
      retryAfterMs: Math.max(0, reading.retryAfterMs - age),
    }))
    return decide(readings)
  }

  note(meters: Meter[], cost: number, decision: Decision, askedAt: number): void {
    if (decision.allowed) {
      // A cheaper request has passed, so the figures of a dearer one's denial are out of date.
      if (this.#byClient.size > 0) this.#byClient.delete(nameOf(meters))
    } else if (askedAt > this.#clearedAt) {
      const { resetMs, retryAfterMs } = decision.tightest
      // Redis counts whole milliseconds, so its wait may be up to one too long.
      const validUntil = askedAt + Math.min(LONGEST_MEMORY, resetMs || retryAfterMs) - 1
      const name = nameOf(meters)
      const earlier = this.#byClient.get(name)?.slice(0, MOST_PER_CLIENT - 1) ?? []
      this.#byClient.set(name, [{ decision, cost, heardAt: performance.now(), validUntil }, ...earlier])
    }
  }

  /** Forgets all denials, and those that are still on their way from Redis. */
  clear(): void {
    this.#byClient.clear()
    this.#clearedAt = performance.now()
  }
}

function nameOf(meters: Meter[]): string {
  return meters.reduce((name, { key }) => name + key, '')
}
