import { createLru } from '../shared/maps'
import { performance } from '../shared/timers'
import { type Decision, decide, type Quota, type QuotaState, timeUntilReset } from './quota'

/** The longest that a denial is cached, and so the longest that a reset or refund by another process goes unnoticed. */
const MAX_AGE_MS = 1000
const MAX_CLIENTS = 10_000
const MAX_DENIALS_PER_CLIENT = 8

/** Its times are from `performance.now()`. */
interface CachedDenial {
  /** The costs and limits that were denied. A request with a different cost or limit needs an answer of its own. */
  costsAndLimits: string
  /** The quotas are left out, because a client's key can be very long and would stay in memory. */
  states: Omit<QuotaState, 'quota'>[]
  sentAt: number
  receivedAt: number
  expiresAt: number
}

/** Remembers Redis's recent denials, so that a client who floods the app does not also flood Redis. */
export class Denials {
  readonly #byClient = createLru<CachedDenial[]>(MAX_CLIENTS)

  /** `changes.madeAt` is when this process last reset, refunded or blocked. A denial from before then may be wrong. */
  constructor(readonly changes: { madeAt: number }) {}

  /** Returns the cached denial of an identical request, with its waits reduced by the time that has passed. */
  get(quotas: Quota[], now: number): Decision | undefined {
    // The cache is usually empty, and checking its size first saves building a key.
    const denials = this.#byClient.size > 0 && this.#byClient.get(joinKeys(quotas))
    if (!denials) return undefined
    const costsAndLimits = joinCostsAndLimits(quotas)
    const denial = denials.find((denial) => now < denial.expiresAt && denial.costsAndLimits === costsAndLimits)
    if (!denial || denial.sentAt <= this.changes.madeAt) return undefined

    const ageMs = Math.floor(now - denial.receivedAt)
    const states = denial.states.map(({ used, refillMs, retryAfterMs, blockedMs }, index) => ({
      quota: quotas[index] as Quota,
      used,
      refillMs: Math.max(0, refillMs - ageMs),
      retryAfterMs: Math.max(0, retryAfterMs - ageMs),
      blockedMs: Math.max(0, blockedMs - ageMs),
      receipt: undefined,
    }))
    return decide(states)
  }

  /** Takes Redis's answer to a check that was sent at `sentAt`. A denial is cached until a unit becomes available. */
  update(quotas: Quota[], decision: Decision, sentAt: number): void {
    if (decision.allowed) {
      // This request changed the client's usage, so a cached denial of a higher cost now has the wrong numbers.
      if (this.#byClient.size > 0) this.#byClient.delete(joinKeys(quotas))
      return
    }
    const { tightest } = decision
    const denial = {
      costsAndLimits: joinCostsAndLimits(quotas),
      states: decision.states.map(({ quota: _, ...state }) => state),
      sentAt,
      receivedAt: performance.now(),
      // The scripts round Redis's clock down to a millisecond, so the true wait may be up to 1 ms shorter.
      expiresAt: sentAt + Math.min(MAX_AGE_MS, timeUntilReset(tightest) || tightest.retryAfterMs) - 1,
    }
    const key = joinKeys(quotas)
    const earlier = this.#byClient.get(key)?.slice(0, MAX_DENIALS_PER_CLIENT - 1) ?? []
    this.#byClient.set(key, [denial, ...earlier])
  }
}

function joinKeys(quotas: Quota[]): string {
  return quotas.reduce((joined, { key }) => joined + key, '')
}

function joinCostsAndLimits(quotas: Quota[]): string {
  return quotas.reduce((joined, { cost, plan }) => `${joined} ${cost}/${plan.limit}/${plan.capacity}${plan.label}`, '')
}
