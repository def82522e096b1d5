import type { ScopedClient } from '../../../redis/scoped-client'
import { defineScript } from '../../../redis/script'
import { createLru } from '../../../shared/maps'
import { performance } from '../../../shared/timers'
import type { Plan, Policy } from '../policy'
import type { Quota } from '../quota'
import type { CalendarUnit } from '../window'

const PLAN_KIND = 'rp1'
/** A process writes a client's plan when it changes, and otherwise this often. */
const RENEW_AFTER_MS = 60_000
const MAX_CLIENTS = 10_000
const MAX_WINDOWS = 32
const MAX_TTL_MS = 2 ** 48
const PLAN = /^(?:(calendar-day|calendar-month)@\S+|([1-9]\d*)) (\d+|Infinity) (\d+|Infinity)$/

/**
 * Records a plan in a hash: under its window, and under 'last'.
 * KEYS: the hash. ARGV: the window's id, the plan as `<window's id> <limit> <capacity>`, the lifetime. Returns nothing.
 */
const recordScript = defineScript(
  `
  local key, window, plan, ttlMs = KEYS[1], ARGV[1], ARGV[2], ARGV[3]
  redis.call('HSET', key, 'last', plan)
  if redis.call('HLEN', key) <= ${MAX_WINDOWS} then redis.call('HSET', key, window, plan) end
  if redis.call('PTTL', key) < tonumber(ttlMs) then redis.call('PEXPIRE', key, ttlMs) end`,
  { idempotent: true },
)

/** KEYS: the hash. ARGV: none. Returns its fields and values in turn. */
const readScript = defineScript<string[]>(`return redis.call('HGETALL', KEYS[1])`, { idempotent: true })

/** Records the plans that a policy's functions gave each client, because `inspect` and `reset` have no request to ask. */
export class PlanRecords {
  readonly #written = createLru<{ plan: string; renewAt: number }>(MAX_CLIENTS)

  constructor(
    readonly redis: ScopedClient,
    readonly name: string,
  ) {}

  /** Returns a promise only if it writes. That never rejects: a failure of Redis is reported by the check beside it. */
  record(quotas: Quota[]): Promise<unknown> | undefined {
    const writes = quotas.flatMap((quota) => (quota.policy.fixedPlan ? [] : (this.#recordOne(quota) ?? [])))
    return writes.length > 0 ? Promise.all(writes) : undefined
  }

  #recordOne({ policy, plan: { window, limit, capacity }, clientKey }: Quota): Promise<unknown> | undefined {
    const key = this.#key(policy, clientKey)
    const plan = `${window.id} ${limit} ${capacity}`
    const now = performance.now()
    const last = this.#written.get(key)
    if (last?.plan === plan && now < last.renewAt) return undefined

    this.#written.set(key, { plan, renewAt: now + RENEW_AFTER_MS })
    // The record has to outlive the count: two windows, or the time in which a bucket refills.
    const windows = Math.max(2, Math.ceil(capacity / limit) || 0)
    const ttlMs = Math.min(MAX_TTL_MS, windows * window.ms + policy.blockFor + RENEW_AFTER_MS)
    return this.redis.evalScript(recordScript, [key], [window.id, plan, ttlMs]).catch(() => this.#written.delete(key))
  }

  /** The client's last plan, followed by its last one under each window. Empty if it has made no request lately. */
  async read(policy: Policy, clientKey: string): Promise<Plan[]> {
    const fields = await this.redis.evalScript(readScript, [this.#key(policy, clientKey)])
    const plans: Plan[] = []
    for (let index = 0; index < fields.length; index += 2) {
      const [, unit, ms, limit, capacity] = PLAN.exec(fields[index + 1] ?? '') ?? []
      if (!limit) continue
      const window = policy.window ?? (unit as CalendarUnit | undefined) ?? Number(ms)
      const plan = policy.plan(policy.limit ?? Number(limit), window, policy.burst ?? Number(capacity))
      if (fields[index] === 'last') plans.unshift(plan)
      else plans.push(plan)
    }
    return plans
  }

  #key(policy: Policy, clientKey: string): string {
    return this.redis.key(PLAN_KIND, clientKey, this.name, policy.name ?? policy.describe())
  }
}
