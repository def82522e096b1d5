// Finds a client's quotas without a request, for `inspect`, `reset` and `getKey`. All reject if Redis fails.
import { badOption } from '../../shared/validate'
import { parseKey } from '../client-key'
import type { LimitStatus } from '../types'
import type { RateLimiter } from './limiter'
import { describePlan, type Plan, type Policy } from './policy'
import { findTightest, isLimited, type QuotaState, remainingUnits, unusedState } from './quota'

/** A policy, and each key under which it may have counted the client. */
export interface Target {
  policy: Policy
  clientKeys: string[]
}

/** A quota's state. Without a known plan, its limit is a placeholder. */
interface Lookup {
  state: QuotaState
  isPlanKnown: boolean
}

/** Parses one key for all limits, or keys for some by name. `listKeys` gives all the forms of a key. */
export function parseTargets(
  limiter: RateLimiter,
  keys: unknown,
  listKeys: (key: string, index: number) => string[] = (key) => [key],
): Target[] {
  const { policies, apiName } = limiter
  const label = `${apiName} key`
  if (typeof keys !== 'object' || keys === null || Array.isArray(keys))
    return policies.map((policy, index) => ({ policy, clientKeys: listKeys(parseKey(keys, label), index) }))

  const byName = keys as Record<string, unknown>
  const targets = policies.flatMap((policy, index) => {
    const { name } = policy
    return name && name in byName
      ? [{ policy, clientKeys: listKeys(parseKey(byName[name], `${label} ${name}`), index) }]
      : []
  })
  // An unknown name may be a misspelling, so it is refused. If every limit has its key, it is only an extra property.
  const unknownName = Object.keys(byName).find((name) => !limiter.hasLimit(name))
  if (unknownName !== undefined && targets.length < policies.length) throw limiter.unknownLimit(unknownName)
  if (targets.length === 0) throw badOption(label, 'text, a number, or keys by the names of limits', keys)
  return targets
}

export async function reset(limiter: RateLimiter, targets: Target[]): Promise<void> {
  const quotas = targets.flatMap(({ policy, clientKeys }) =>
    clientKeys.map(async (clientKey) => {
      // Only the window is part of a count's key, so a policy with one window needs no record.
      const plans = policy.window ? [policy.plan()] : await limiter.planRecords.read(policy, clientKey)
      return plans.map((plan) => limiter.quota(policy, plan, clientKey, 0))
    }),
  )
  await limiter.reset((await Promise.all(quotas)).flat())
}

export function inspect(limiter: RateLimiter, targets: Target[]): Promise<LimitStatus[]> {
  return Promise.all(
    targets.map(async (target) => {
      const { state, isPlanKnown } = await read(limiter, target)
      const { policy, plan } = state.quota
      return {
        name: policy.name ?? describePlan(plan),
        limit: isPlanKnown ? plan.capacity : undefined,
        used: state.used,
        remaining: isPlanKnown ? remainingUnits(state) : undefined,
        resetMs: state.resetMs,
        blockedMs: state.blockedMs,
      }
    }),
  )
}

/** Returns the tightest quota that is in use or blocked, if any is. */
export async function readTightest(limiter: RateLimiter, targets: Target[]): Promise<QuotaState | undefined> {
  const results = await Promise.all(targets.map((target) => read(limiter, target)))
  const inUse = results.map(({ state }) => state).filter(({ resetMs }) => resetMs > 0)
  return inUse.length > 0 ? findTightest(inUse) : undefined
}

/** Reads the first of the target's keys that is in use, or else the first that has a plan. */
async function read(limiter: RateLimiter, { policy, clientKeys }: Target): Promise<Lookup> {
  const reads = clientKeys.map(async (clientKey) => {
    const known: Plan | undefined = policy.fixedPlan ?? (await limiter.planRecords.read(policy, clientKey))[0]
    const quota = limiter.quota(policy, known ?? policy.plan(), clientKey, 0)
    const state = isLimited(quota) ? await limiter.redisQuotas.read(quota) : unusedState(quota)
    return { state, isPlanKnown: known !== undefined }
  })
  const all = await Promise.all(reads)
  return all.find(({ state }) => state.resetMs > 0) ?? all.find(({ isPlanKnown }) => isPlanKnown) ?? (all[0] as Lookup)
}
