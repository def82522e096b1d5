import { createLru } from '../../shared/maps'
import { performance } from '../../shared/timers'
import type { CheckMode, Quota, QuotaState, Receipt } from './quota'

const MAX_CLIENTS = 10_000

/**
 * Counts in this process while Redis is unavailable. Whatever its algorithm, each quota becomes a token bucket that
 * refills at `limit` tokens per `window`. All times are from `performance.now()`.
 */
export class MemoryQuotas {
  readonly #buckets = createLru<{ taken: number; updatedAt: number; lastFull: number }>(MAX_CLIENTS)
  readonly #blockEnds = createLru<number>(MAX_CLIENTS)

  check(quotas: Quota[], mode: CheckMode): QuotaState[] {
    const time = performance.now()
    const verdicts = quotas.map((quota) => {
      const { cost, plan, policy } = quota
      const roomMs = cost > plan.capacity ? Infinity : cost && this.#timeUntil(quota, plan.capacity - cost, time)
      let blockedMs = Math.max(0, Math.ceil((this.#blockEnds.get(quota.key) ?? 0) - time))
      if (mode === 'consume' && roomMs > 0 && roomMs < Infinity && blockedMs === 0) {
        blockedMs = policy.blockFor
        this.setBlock(quota, blockedMs)
      }
      return { quota, blockedMs, retryAfterMs: Math.max(roomMs, blockedMs) }
    })
    const charges = mode === 'consume' && verdicts.every(({ retryAfterMs }) => retryAfterMs === 0)

    return verdicts.map(({ quota, blockedMs, retryAfterMs }) => {
      if (charges) this.#take(quota, quota.cost, time)
      const { capacity } = quota.plan
      const used = Math.ceil(this.#tokensTaken(quota, time))
      const target = (blockedMs > 0 ? capacity : Math.min(used, capacity)) - 1
      const resetMs = Math.max(blockedMs, target < 0 ? 0 : this.#timeUntil(quota, target, time))
      const receipt = charges ? { store: 'memory' as const, key: quota.key, time } : undefined
      return { quota, used, resetMs, retryAfterMs, blockedMs, receipt }
    })
  }

  /** Charges more units, or refunds some of a charge if `units` is negative. Returns the receipt for a charge. */
  adjust(quota: Quota, units: number, receipt: Receipt): Receipt {
    const time = performance.now()
    const lastFull = this.#buckets.get(quota.key)?.lastFull ?? time
    if (units > 0 || receipt.time >= lastFull) this.#take(quota, units, time)
    return { ...receipt, time }
  }

  /** Starts or lifts a block. It is also told of the blocks in Redis, so that an outage does not end them. */
  setBlock({ key }: Quota, blockedMs: number): void {
    if (blockedMs > 0) this.#blockEnds.set(key, performance.now() + blockedMs)
    else this.#blockEnds.delete(key)
  }

  clear(): void {
    this.#buckets.clear()
    this.#blockEnds.clear()
  }

  reset({ key }: Quota): void {
    this.#buckets.delete(key)
    this.#blockEnds.delete(key)
  }

  #take(quota: Quota, tokens: number, now: number): void {
    const taken = this.#tokensTaken(quota, now)
    const lastFull = (taken > 0 && this.#buckets.get(quota.key)?.lastFull) || now
    this.#buckets.set(quota.key, { taken: taken + tokens, updatedAt: now, lastFull })
  }

  #timeUntil(quota: Quota, target: number, now: number): number {
    const excess = this.#tokensTaken(quota, now) - target
    return excess > 0 ? Math.ceil((excess * quota.plan.window.ms) / quota.plan.limit) : 0
  }

  /** The tokens that have been taken and not yet refilled. It can be a fraction. */
  #tokensTaken({ key, plan }: Quota, now: number): number {
    const bucket = this.#buckets.get(key)
    return bucket ? Math.max(0, bucket.taken - ((now - bucket.updatedAt) * plan.limit) / plan.window.ms) : 0
  }
}
