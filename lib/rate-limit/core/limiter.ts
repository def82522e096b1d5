import { firstHashTag } from '../../redis/keys'
import { type commonOptions, ScopedClient } from '../../redis/scoped-client'
import type { KitError } from '../../shared/errors'
import { publisher } from '../../shared/events'
import { getOrAdd } from '../../shared/maps'
import { performance } from '../../shared/timers'
import { traced } from '../../shared/tracing'
import { badOption, type Settings } from '../../shared/validate'
import { DenialCache } from './denial-cache'
import { getLocalUsage, type LocalUsage } from './local-usage'
import { MemoryQuotas } from './memory-quotas'
import { generateName, warnOfUnnamedQuota } from './names'
import { type Demand, Origin } from './origin'
import { costTooHigh, createPolicies, type Plan, type Policy, type PolicySettings } from './policy'
import {
  type CheckMode,
  type Decision,
  decide,
  isLimited,
  type Quota,
  type QuotaState,
  type Receipt,
  unusedState,
} from './quota'
import { adjustCount } from './redis/calls'
import { KeyLayout } from './redis/key-layout'
import { PlanRecords } from './redis/plan-records'
import { RedisQuotas } from './redis/redis-quotas'

interface RateLimiterSettings extends Settings<typeof commonOptions>, PolicySettings {
  onOutage?: 'local' | 'allow' | 'deny'
  dryRun?: boolean
}

const OUTAGE_RETRY_AFTER_MS = 1000

const publishDenial = publisher('express-redis-kit:rate-limit:denied')

/**
 * The limiter behind both `rateLimit()` and `createLimiter()`. It repeats a recent denial if there is one, and otherwise
 * asks Redis. If Redis fails, `onOutage` decides.
 */
export class RateLimiter {
  readonly policies: Policy[]
  readonly origin: Origin
  readonly planRecords: PlanRecords
  readonly redisQuotas: RedisQuotas
  /** Passes an error to `onError`. Never throws. */
  readonly report: (error: KitError) => void
  readonly #settings: RateLimiterSettings
  readonly #name: string
  /** Whether any policy has a function of the request. */
  readonly #hasPlans: boolean
  readonly #usage: LocalUsage
  readonly #memoryQuotas: MemoryQuotas
  readonly #reported = new Set<KitError['code']>()
  #denialCache: DenialCache | undefined

  constructor(
    readonly apiName: string,
    settings: RateLimiterSettings,
  ) {
    this.policies = createPolicies(apiName, settings)
    this.#settings = settings
    this.#hasPlans = this.policies.some((policy) => !policy.fixedPlan)
    const redis = new ScopedClient(settings)
    this.report = redis.report

    // A dry run is numbered and stored apart, so that it never touches a live limiter with the same settings.
    const suffix = settings.dryRun ? ' (dry run)' : ''
    const description = this.policies.map((policy) => policy.describe()).join('+')
    this.#name = settings.name ?? generateName(redis.prefix + suffix, description)
    this.origin = new Origin(apiName, settings.redis, settings.name ? undefined : redis.prefix + suffix + description)
    this.origin.mayRefuse = !settings.dryRun
    if (settings.limits && !settings.name && !settings.dryRun && !this.origin.isInHandler)
      warnOfUnnamedQuota(apiName, this.#name, this.policies)
    const storedName = this.#name + suffix

    const usage = getLocalUsage(redis.prefix + storedName)
    const layout = new KeyLayout(redis, storedName, this.policies, Boolean(settings.limits), usage.plainLimits)
    // A {tag} in the prefix puts all keys in one slot.
    layout.isSharded = settings.redis.isCluster && !firstHashTag(redis.prefix)
    this.redisQuotas = new RedisQuotas(redis, layout)
    this.planRecords = new PlanRecords(redis, storedName)
    this.#usage = usage
    this.#memoryQuotas = getOrAdd(usage.memory, settings.redis, () => new MemoryQuotas())
    this.#denialCache = new DenialCache(usage)
  }

  /** Applies a policy to one client. */
  quota(policy: Policy, plan: Plan, clientKey: string, cost: number): Quota {
    return { policy, plan, clientKey, cost, key: this.redisQuotas.layout.defaultKey(policy, plan, clientKey) }
  }

  /**
   * In the mode 'consume', charges each quota its cost, or none if any of them denies it. `sharesKey` says that the
   * quotas have the same client key on every call. Rejects only if `Origin.admit` throws.
   */
  @traced('rate-limit.check', ({ allowed, outage }: Decision) => (outage ? 'outage' : allowed ? 'allowed' : 'denied'))
  async check(quotas: Quota[], mode: CheckMode, sharesKey: boolean): Promise<Decision> {
    if (this.origin.isInDoubt && mode === 'consume') this.origin.admit(quotas.map(toDemand))
    const now = performance.now()
    const denials = mode === 'consume' ? this.#denialCache : undefined
    let decision = denials?.get(quotas, now)
    if (!decision) {
      const limited = quotas.every(isLimited) ? quotas : quotas.filter(isLimited)
      const recording = this.#hasPlans ? this.planRecords.record(quotas) : undefined
      try {
        const states = limited.length > 0 ? await this.redisQuotas.check(limited, mode, sharesKey) : []
        for (const { quota, blockedMs } of states)
          if (quota.policy.blockFor) this.#memoryQuotas.setBlock(quota, blockedMs)
        decision = decide(withUnlimited(quotas, states))
        denials?.update(quotas, decision, now)
      } catch (error) {
        decision = this.#decideWithoutRedis(quotas, mode, error as KitError)
      }
      if (recording) await recording
    }
    if (mode === 'consume' && !decision.allowed && !decision.outage) this.#reportDenial(decision.tightest)
    return decision
  }

  /** Stops caching denials, because a refund by any process can end one at any moment. */
  expectRefunds(): void {
    this.#denialCache = undefined
  }

  /** Charges more units to the store that gave `receipt`, or refunds some if `units` is negative. */
  async adjust(quota: Quota, units: number, receipt: Receipt): Promise<Receipt> {
    if (receipt.store === 'memory') return this.#memoryQuotas.adjust(quota, units, receipt)
    return adjustCount(this.redisQuotas.redis, quota, units, receipt).finally(this.#forgetDenials)
  }

  async reset(quotas: Quota[]): Promise<void> {
    for (const quota of quotas) this.#memoryQuotas.reset(quota)
    await this.redisQuotas.reset(quotas).finally(this.#forgetDenials)
  }

  hasLimit(name: string): boolean {
    return this.policies.some((policy) => policy.name === name)
  }

  unknownLimit(name: string): KitError {
    const names = this.policies.flatMap((policy) => policy.name ?? []).join(', ')
    return badOption(`${this.apiName} limit name`, `one that a limit has (${names || 'none has a name'})`, name)
  }

  /** Runs after the write, because a check that was sent before it may still bring a denial. */
  readonly #forgetDenials = (): void => {
    this.#usage.loweredAt = performance.now()
  }

  #decideWithoutRedis(quotas: Quota[], mode: CheckMode, error: KitError): Decision {
    this.report(error)
    const { onOutage = 'local' } = this.#settings
    if (onOutage === 'allow') return decide(quotas.map(unusedState), error)
    const limited = quotas.filter(isLimited)
    if (onOutage === 'local') return decide(withUnlimited(quotas, this.#memoryQuotas.check(limited, mode)))
    const wait = { resetMs: OUTAGE_RETRY_AFTER_MS, retryAfterMs: OUTAGE_RETRY_AFTER_MS, blockedMs: 0 }
    return decide(
      withUnlimited(
        quotas,
        limited.map((quota) => ({ quota, used: quota.plan.capacity, ...wait })),
      ),
      error,
    )
  }

  #reportDenial({ quota: { policy, plan, cost }, retryAfterMs }: QuotaState): void {
    // A cost that can never pass is probably a mistake, unless the limit is 0, which is meant to deny everything.
    if (retryAfterMs === Infinity && plan.capacity > 0 && !this.#reported.has('ERK_COST_TOO_HIGH'))
      this.#reportOnce(costTooHigh(this.apiName, cost, plan.capacity))
    publishDenial({ limiter: this.#name, limit: policy.name, retryAfterMs, dryRun: this.#settings.dryRun ?? false })
  }

  #reportOnce(error: KitError): void {
    if (!this.#reported.has(error.code)) this.report(error)
    this.#reported.add(error.code)
  }
}

function toDemand({ clientKey, cost, plan }: Quota, index: number): Demand {
  return { key: `${index} ${clientKey}`, cost, limit: plan.capacity, windowMs: plan.window.ms }
}

/** Unlimited quotas are not counted. This gives each an empty state, in its place among the others. */
function withUnlimited(quotas: Quota[], states: QuotaState[]): QuotaState[] {
  if (states.length === quotas.length) return states
  return quotas.map((quota) => states.find((state) => state.quota === quota) ?? unusedState(quota))
}
