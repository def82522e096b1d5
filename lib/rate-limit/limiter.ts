import { closedError } from '../redis/errors'
import { type CommonSettings, ScopedClient } from '../redis/scoped-client'
import type { KitError } from '../shared/errors'
import { publisher } from '../shared/events'
import { performance } from '../shared/timers'
import { traced } from '../shared/tracing'
import { EarlierCounts } from '../upgrade/rate-limits'
import { getLocal, type Local } from './local'
import { Name, unnamedQuota } from './names'
import { costTooHigh, type Policy } from './policy'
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
import { Store } from './store'
import { DAY_MS, type WindowSetting } from './window'

export interface LimiterSettings extends CommonSettings {
  name?: string
  onOutage?: 'local' | 'allow' | 'deny'
  dryRun?: boolean
  hasDefaultLimit?: boolean
}

const OUTAGE_RETRY_AFTER_MS = 1000
/** A limiter in use writes its definition this often. A new count may mean that Redis was emptied, and brings that forward. */
const RECORD_INTERVAL_MS = 10_000
const RECORD_INTERVAL_FOR_NEW_COUNTS_MS = 1000

const publishDenial = publisher('express-redis-kit:rate-limit:denied')

/** The limiter behind both `rateLimit()` and `createLimiter()`. */
export class RateLimiter {
  readonly redis: ScopedClient
  readonly store: Store
  readonly local: Local
  /** The name in its keys. A dry run is stored apart, so that it never touches a live limiter with the same name. */
  readonly storedName: string
  hasRun = false
  readonly #name: Name
  #hasReportedCost = false

  constructor(
    readonly apiName: string,
    readonly settings: LimiterSettings,
    readonly policies: Policy[],
  ) {
    const redis = new ScopedClient(settings)
    const suffix = settings.dryRun ? ' (dry run)' : ''
    const description = policies.map((policy) => policy.describe()).join('+')
    this.#name = new Name(redis.prefix + suffix, settings.name, description, (generated) => {
      for (const { window = 0, blockFor } of policies) this.requireName([window, blockFor], generated)
    })
    this.redis = redis
    this.storedName = this.#name.text + suffix
    this.local = getLocal(settings.redis, redis.prefix + this.storedName)
    const earlier = new EarlierCounts(redis, this.storedName, policies, this.local, settings.redis.isCluster)
    this.store = new Store(redis, this.storedName, policies, earlier)
  }

  /**
   * In the mode 'consume', charges each quota its cost, or none if any of them denies it. A recent denial is repeated
   * without asking Redis. If Redis fails, `onOutage` decides. Rejects only if the app has closed the client.
   */
  @traced('rate-limit.check', ({ allowed, outage }: Decision) => (outage ? 'outage' : allowed ? 'allowed' : 'denied'))
  async check(quotas: Quota[], mode: CheckMode): Promise<Decision> {
    const { memory, record } = this.local
    const consumes = mode === 'consume'
    const denials = consumes ? this.local.denials : undefined
    const sentAt = performance.now()
    if (consumes) this.noteUse()

    let decision = denials?.get(quotas, sentAt)
    if (decision && this.redis.closed) throw closedError()
    if (!decision) {
      try {
        const checking = this.store.check(quotas, mode)
        if (consumes && sentAt > record.writtenAt + RECORD_INTERVAL_MS) this.#record(quotas)
        const states = await checking
        const now = performance.now()
        for (const state of states) {
          const isLost = memory.learn(state, now)
          const isNew = state.receipt && state.used === state.quota.cost
          if (isNew && record.writtenAt < sentAt - (isLost ? 0 : RECORD_INTERVAL_FOR_NEW_COUNTS_MS))
            this.#record(quotas)
        }
        decision = decide(states)
        denials?.update(quotas, decision, sentAt)
      } catch (error) {
        if (this.redis.closed) throw closedError()
        decision = this.#decideWithoutRedis(quotas, mode, error as KitError)
      }
    }
    if (consumes && !decision.allowed && !decision.outage) this.#reportDenial(decision.tightest)
    return decision
  }

  /** From its first use on, a limiter is recorded, and the unnamed ones that are created like it share its counts. */
  noteUse(): void {
    if (this.hasRun) return
    this.hasRun = true
    this.local.record.add(this.policies)
    this.#name.noteUse()
  }

  /** Stops repeating denials, because a refund by any process can end one at any moment. */
  expectRefunds(): void {
    this.local.denials = undefined
  }

  /** Charges more units to the store that gave `receipt`, or refunds some if `units` is negative. */
  async adjust(quota: Quota, units: number, receipt: Receipt): Promise<Receipt> {
    const { memory } = this.local
    if (receipt.store === 'memory') {
      const time = performance.now()
      memory.adjust(quota, units, receipt.time, time)
      return { store: 'memory', time }
    }
    const state = await this.store.adjust(quota, units, receipt.time).finally(this.#forgetDenials)
    memory.learn(state, performance.now())
    return state.receipt as Receipt
  }

  async block(quotas: Quota[], blockedMs: number): Promise<void> {
    this.requireName([blockedMs])
    await this.store.block(quotas, blockedMs).finally(this.#forgetDenials)
    for (const quota of quotas) this.local.memory.block(quota, blockedMs, performance.now())
  }

  async reset(quotas: Quota[]): Promise<void> {
    for (const quota of quotas) this.local.memory.reset(quota)
    await this.store.reset(quotas).finally(this.#forgetDenials)
  }

  /** A generated name changes with the limits, so it is refused for counts and blocks whose loss would matter. */
  requireName(periods: WindowSetting[], generated = this.#name.text): void {
    const isLong = periods.some((period) => typeof period === 'string' || period >= DAY_MS)
    if (isLong && !this.settings.name && !this.settings.dryRun) throw unnamedQuota(this.apiName, generated)
  }

  /** Runs after the write, because a check that was sent before it may still bring a denial. */
  readonly #forgetDenials = (): void => {
    this.local.changes.madeAt = performance.now()
  }

  #record(quotas: Quota[]): void {
    const { storedName: name, policies, settings } = this
    if (policies.every(({ limit }) => limit === Infinity)) return
    const plans = quotas.map(({ plan }) => plan)
    this.local.record.write(this.redis, { name, hashTag: settings.hashTag, policies }, plans)
  }

  #decideWithoutRedis(quotas: Quota[], mode: CheckMode, error: KitError): Decision {
    this.redis.report(error)
    const { onOutage = 'local' } = this.settings
    if (onOutage === 'allow') return decide(quotas.map(unusedState), error)
    if (onOutage === 'local' || !quotas.some(isLimited))
      return decide(this.local.memory.check(quotas, mode, performance.now()))
    const wait = { refillMs: OUTAGE_RETRY_AFTER_MS, retryAfterMs: OUTAGE_RETRY_AFTER_MS }
    const deny = (quota: Quota) => ({ ...unusedState(quota), used: quota.plan.capacity, ...wait })
    return decide(
      quotas.map((quota) => (isLimited(quota) ? deny(quota) : unusedState(quota))),
      error,
    )
  }

  #reportDenial({ quota: { policy, plan, cost }, retryAfterMs }: QuotaState): void {
    // A cost that can never pass is probably a mistake, unless the limit is 0, which is meant to deny everything.
    if (retryAfterMs === Infinity && plan.capacity > 0 && !this.#hasReportedCost) {
      this.#hasReportedCost = true
      this.redis.report(costTooHigh(this.apiName, cost, plan.capacity))
    }
    publishDenial({ limiter: this.#name.text, limit: policy.name, retryAfterMs, dryRun: this.settings.dryRun ?? false })
  }
}
