import type { ScopedClient } from '../../../redis/scoped-client'
import { KitError } from '../../../shared/errors'
import type { CheckMode, Quota, QuotaState } from '../quota'
import { checkOneKey, checkSeveralKeys } from './calls'
import { carryOver } from './carry-over'
import { checkKeyByKey, peekKeyByKey } from './key-by-key'
import type { KeyLayout, StoredQuota } from './key-layout'
import { deleteScript } from './one-key-scripts'

const MIXED_KEYS =
  'createLimiter() was given one key for all its limits, and also keys by name. On a sharded Redis the two forms are ' +
  'stored apart, so parallel calls can pass the limit. Use one form for consume, reserve and peek'

/** The usage that all processes share. */
export class RedisQuotas {
  /** The values of `sharesKey` that checks on a sharded Redis have had. */
  readonly #keyForms = new Set<boolean>()

  constructor(
    readonly redis: ScopedClient,
    readonly layout: KeyLayout,
  ) {}

  /** Checks the quotas in one atomic call. For `sharesKey`, see `KeyLayout.locate`. */
  check(quotas: Quota[], mode: CheckMode, sharesKey: boolean): Promise<QuotaState[]> {
    const quota = quotas[0] as Quota
    const hasOneKey = !this.layout.hasList && !quota.policy.blockFor
    if (hasOneKey) return checkOneKey(this.redis, quota, quota.key, mode)
    return this.#checkWhereverStored(quotas, mode, sharesKey)
  }

  /** A check with several keys. It can meet a count in another slot, a moving slot, or shards behind one address. */
  async #checkWhereverStored(quotas: Quota[], mode: CheckMode, sharesKey: boolean): Promise<QuotaState[]> {
    const { redis, layout } = this
    if (!layout.isLoaded) await layout.loadSoleLimit()
    const { isSharded } = layout
    const stored = quotas.map((quota) => layout.locate(quota, sharesKey))
    const mayBeElsewhere = isSharded && layout.hasList
    if (mayBeElsewhere) this.#noteKeyForm(sharesKey)
    try {
      const states = await checkSeveralKeys(redis, stored, mode, mayBeElsewhere ? longestLived(stored) : undefined)
      if (states.length > 0) return states
      await this.#carryOver(stored, sharesKey)
      return await checkSeveralKeys(redis, stored, mode)
    } catch (error) {
      const { code, cause } = error as KitError
      if ((cause as Error | undefined)?.name === 'SlotMoving') {
        await this.#carryOver(stored, sharesKey)
        return checkKeyByKey(redis, stored, mode)
      }
      const mayHaveCrossedShards = code === 'ERK_REDIS_REFUSED' && layout.hasList && !isSharded
      if (!mayHaveCrossedShards || !(await redis.isShardedBehindAddress())) throw error
      layout.isSharded = true
      return this.check(quotas, mode, sharesKey)
    }
  }

  /** Reads one quota, in whichever slot it is. */
  async read(quota: Quota): Promise<QuotaState> {
    if (!this.layout.isLoaded) await this.layout.loadSoleLimit()
    const locations = this.layout.allLocations(quota) as StoredQuota['locations']
    return (await peekKeyByKey(this.redis, { quota, locations, elsewhere: [] })).state
  }

  /** Blocks are deleted last. In the other order, a request in between would find the count full and start a new block. */
  async reset(quotas: Quota[]): Promise<void> {
    if (!this.layout.isLoaded) await this.layout.loadSoleLimit()
    const locations = quotas.flatMap((quota) => this.layout.allLocations(quota))
    const remove = async (key: string | undefined) => key && this.redis.evalScript(deleteScript, [key])
    await Promise.all(locations.map(({ key }) => remove(key)))
    await Promise.all(locations.map(({ blockKey }) => remove(blockKey)))
  }

  /**
   * A count that goes from the limiter's slot to its client's is copied and not moved, because instances of an earlier
   * version may still use the original.
   */
  #carryOver(stored: StoredQuota[], sharesKey: boolean): Promise<void> {
    const keepsOriginal = sharesKey && this.layout.policies.length > 1 && this.#keyForms.size === 1
    return carryOver(this.redis, stored, keepsOriginal)
  }

  #noteKeyForm(sharesKey: boolean): void {
    if (this.layout.policies.length === 1 || this.#keyForms.has(sharesKey)) return
    if (this.#keyForms.add(sharesKey).size > 1) this.redis.report(new KitError('ERK_MIXED_KEYS', MIXED_KEYS))
  }
}

/** For each client key, its quota with the longest window. While that is in use, there is nothing left to carry over. */
function longestLived(stored: StoredQuota[]): StoredQuota[] {
  const shortestFirst = stored.toSorted((a, b) => a.quota.plan.window.ms - b.quota.plan.window.ms)
  return [...new Map(shortestFirst.map((each) => [each.quota.clientKey, each])).values()]
}
