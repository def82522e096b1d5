import { LRUCache } from 'lru-cache'
import { type Decision, decide, type Meter, type Reading } from './decision'

/** A reset or a refund made by another process goes unseen for this long at most. */
const LONGEST_MEMORY = 1000
const MOST_CLIENTS = 10_000
const MOST_PER_CLIENT = 8

interface Denial {
  /** The cost and the limits that it answers for. Any others have another time to wait. */
  terms: string
  /** Without their meters, whose keys may be as long as a request. */
  figures: Omit<Reading, 'meter'>[]
  heardAt: number
  validUntil: number
}

/** Redis's recent denials, so that a flood is turned away without asking again. */
export class Denials {
  readonly #byClient = new LRUCache<string, Denial[]>({ maxSize: MOST_CLIENTS, sizeCalculation: () => 1 })

  recall(meters: Meter[], cost: number, now: number): Decision | undefined {
    const recent = this.#byClient.size > 0 && this.#byClient.get(nameOf(meters))
    if (!recent) return undefined
    const terms = termsOf(meters, cost)
    const denial = recent.find((denial) => now < denial.validUntil && denial.terms === terms)
    if (!denial) return undefined

    const age = Math.floor(now - denial.heardAt)
    const readings = denial.figures.map(({ used, resetMs, retryAfterMs }, index) => ({
      meter: meters[index] as Meter,
      used,
      resetMs: Math.max(0, resetMs - age),
      retryAfterMs: Math.max(0, retryAfterMs - age),
    }))
    return decide(readings)
  }

  note(meters: Meter[], cost: number, decision: Decision, askedAt: number): void {
    if (decision.allowed) {
      // A cheaper request has passed, so the figures of a dearer one's denial are out of date.
      if (this.#byClient.size > 0) this.#byClient.delete(nameOf(meters))
    } else {
      const { resetMs, retryAfterMs } = decision.tightest
      // Redis counts whole milliseconds, so its wait may be up to one too long.
      const validUntil = askedAt + Math.min(LONGEST_MEMORY, resetMs || retryAfterMs) - 1
      const figures = decision.readings.map(({ meter: _, ...rest }) => rest)
      const denial = { terms: termsOf(meters, cost), figures, heardAt: performance.now(), validUntil }
      const name = nameOf(meters)
      const earlier = this.#byClient.get(name)?.slice(0, MOST_PER_CLIENT - 1) ?? []
      this.#byClient.set(name, [denial, ...earlier])
    }
  }

  clear(): void {
    this.#byClient.clear()
  }
}

function nameOf(meters: Meter[]): string {
  return meters.reduce((name, { key }) => name + key, '')
}

function termsOf(meters: Meter[], cost: number): string {
  return meters.reduce((terms, { limit }) => `${terms} ${limit}`, `${cost}`)
}
