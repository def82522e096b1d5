import type { ScopedClient } from '../../../redis/scoped-client'
import { defineScript } from '../../../redis/script'
import type { Plan, Policy } from '../policy'
import type { Quota } from '../quota'

const BLOCK_KIND = 'rb1'
const SOLE_LIMIT_KIND = 'ro1'
const SOLE_LIMIT_TTL_MS = 2 * 365 * 86_400_000

/**
 * The ways to name a quota's keys. One script charges all of a request's quotas, so their keys must share a slot.
 * - `'sole'` is for a limiter's only limit: `{client}{window/limiter}`.
 * - `'by client'` spreads limits that share one client key over the shards: `{client}{window}{/limit}{limiter}`.
 * - `'by limiter'` is for any other limits: `{limiter}{window/limit}{client}`.
 */
type Layout = 'sole' | 'by client' | 'by limiter'

export interface Location {
  key: string
  /** The key that exists while the client is blocked. Only a policy with `blockFor` has one. */
  blockKey: string | undefined
}

export interface StoredQuota {
  quota: Quota
  /** Where the count may be. All are in the slot of the call, and a new count starts at the first. */
  locations: [Location, ...Location[]]
  /** Where, in other slots, the count may have been left by a limiter of this name with other limits. */
  elsewhere: Location[]
}

/**
 * KEYS: the limiter's record of its last sole limit. ARGV: the limit's id, or '' to only read, and the record's lifetime.
 * Returns the recorded id, or nothing.
 */
const soleLimitScript = defineScript<string | null>(
  `
  local key, id, ttlMs = KEYS[1], ARGV[1], ARGV[2]
  redis.call('PEXPIRE', key, ttlMs)
  if id ~= '' then redis.pcall('SET', key, id, 'PX', ttlMs) end
  return redis.call('MGET', key)[1]`,
  { idempotent: true },
)

/**
 * Says where a limiter's counts are. The layout depends on the limiter's other limits, so a limiter with `limits` also
 * looks in the other layouts. That is how a limit keeps its counts when another is added or removed.
 */
export class KeyLayout {
  /** Whether the keys of one call must share a hash tag. Behind one address, the first refusal shows that. */
  isSharded = false
  /** The policies that own the counts in the `'sole'` layout. Undefined until `loadSoleLimit` has found them. */
  #soleKeyOwners: Set<Policy> | undefined

  /**
   * @param hasList Whether the limiter has the option `limits`, and so may have had other limits before.
   * @param plainLimits The algorithms and windows of this process's limiters that have this name and no `limits`.
   */
  constructor(
    readonly redis: ScopedClient,
    readonly name: string,
    readonly policies: Policy[],
    readonly hasList: boolean,
    readonly plainLimits: Set<string>,
  ) {
    if (hasList) return
    this.#soleKeyOwners = new Set(policies)
    for (const policy of policies) plainLimits.add(signature(policy))
  }

  get isLoaded(): boolean {
    return this.#soleKeyOwners !== undefined
  }

  /**
   * Works out which policies own the counts in the `'sole'` layout. Those keys do not name their limit, so several limits
   * with one algorithm and window could each claim them. A limiter whose `limits` has one entry therefore records that
   * entry in Redis, and the recorded limit wins later. Without a record the first limit wins, unless a limiter of the same
   * name without `limits` uses those keys.
   */
  async loadSoleLimit(): Promise<void> {
    const { policies, redis } = this
    const ownId = policies.length === 1 ? (policies[0] as Policy).id : ''
    const isTaken = (policy: Policy) => this.plainLimits.has(signature(policy))
    const needsRecord = ownId || policies.some((policy) => isTaken(policy) || this.#withSameSoleKeys(policy).length > 1)
    const key = redis.key(SOLE_LIMIT_KIND, this.name)
    const soleId = needsRecord && (await redis.evalScript(soleLimitScript, [key], [ownId, SOLE_LIMIT_TTL_MS]))
    const isOwner = (policy: Policy) => {
      const candidates = this.#withSameSoleKeys(policy)
      const recorded = candidates.find(({ id }) => id === soleId)
      return recorded ? policy === recorded : policy === candidates[0] && !isTaken(policy)
    }
    this.#soleKeyOwners = new Set(policies.filter(isOwner))
  }

  /** The key that a new count gets on a single server. */
  defaultKey(policy: Policy, plan: Plan, clientKey: string): string {
    return this.#key(plan.kind, this.policies.length === 1 ? 'sole' : 'by limiter', policy, plan, clientKey)
  }

  /** `sharesKey` says that all the limits count the same client key, on every call and not by chance. */
  locate(quota: Quota, sharesKey: boolean): StoredQuota {
    if (!this.hasList) {
      const blockKey = quota.policy.blockFor ? this.#location('sole', quota).blockKey : undefined
      return { quota, locations: [{ key: quota.key, blockKey }], elsewhere: [] }
    }
    const [inSlot, elsewhere] = this.#chooseLayouts(quota.policy, sharesKey)
    const locate = (layout: Layout) => this.#location(layout, quota)
    return { quota, locations: inSlot.map(locate) as StoredQuota['locations'], elsewhere: elsewhere.map(locate) }
  }

  /** Every location that the quota may have on any deployment, the one that would win first. */
  allLocations(quota: Quota): Location[] {
    const layouts: Layout[] =
      this.policies.length > 1
        ? ['by client', 'by limiter', ...this.#soleIfOwner(quota.policy)]
        : ['sole', ...(this.hasList ? (['by client', 'by limiter'] as const) : [])]
    return layouts.map((layout) => this.#location(layout, quota))
  }

  /** Returns the layouts that the call reads, and those in other slots. */
  #chooseLayouts(policy: Policy, sharesKey: boolean): [Layout[], Layout[]] {
    const isSole = this.policies.length === 1
    const sole = this.#soleIfOwner(policy)
    // Such a call always has two hash tags, so shards behind one address refuse it and do not go unnoticed.
    if (!this.isSharded) return [isSole ? ['sole', 'by limiter'] : ['by limiter', sole[0] ?? 'by client'], []]
    if (isSole) return [['sole', 'by client'], ['by limiter']]
    return sharesKey ? [['by client', ...sole], ['by limiter']] : [['by limiter'], ['by client', ...sole]]
  }

  #soleIfOwner(policy: Policy): Layout[] {
    return this.#soleKeyOwners?.has(policy) ? ['sole'] : []
  }

  /** The policies that could have the same `'sole'` keys as this one, itself included. */
  #withSameSoleKeys(policy: Policy): Policy[] {
    return this.policies.filter((other) => !other.window || !policy.window || signature(other) === signature(policy))
  }

  #location(layout: Layout, { policy, plan, clientKey }: Quota): Location {
    return {
      key: this.#key(plan.kind, layout, policy, plan, clientKey),
      blockKey: policy.blockFor ? this.#key(BLOCK_KIND, layout, policy, plan, clientKey) : undefined,
    }
  }

  #key(kind: string, layout: Layout, policy: Policy, { window }: Plan, clientKey: string): string {
    if (layout === 'sole') return this.redis.key(kind, clientKey, `${window.id}/${this.name}`)
    // The fourth part keeps these keys apart from those of a limiter that is named like the client.
    if (layout === 'by client') return this.redis.key(kind, clientKey, window.id, policy.id, this.name)
    return this.redis.key(kind, this.name, window.id + policy.id, clientKey)
  }
}

function signature(policy: Policy): string {
  const { kind, window } = policy.plan()
  return `${kind} ${window.id}`
}
