import { parseKey } from './client-key'
import { RateLimiter } from './core/limiter'
import { inspect, parseTargets, reset } from './core/lookup'
import { isByName, type Plan, parseCost } from './core/policy'
import { type CheckMode, type Decision, remainingUnits } from './core/quota'
import { Reservation } from './core/reservation'
import { CREATE_LIMITER, parseLimiterOptions } from './options'
import type { Costs, Keys, Limiter, LimiterOptions, LimitResult } from './types'

/**
 * A rate limit for work other than HTTP requests, shared by all processes.
 *
 * @example
 * const limiter = createLimiter({ redis, name: 'jobs', limit: 5, window: '1s' })
 * const { allowed, retryAfterMs } = await limiter.consume(customerId)
 */
export function createLimiter(options: LimiterOptions): Limiter {
  const settings = parseLimiterOptions(options)
  const limiter = new RateLimiter(CREATE_LIMITER, settings)
  limiter.origin.reportIfInHandler(limiter.report)

  // A cost that is one number is for the limits without a `cost` of their own, or for all if each has one.
  const ownCosts = limiter.policies.map((_, index) => settings.limits?.[index]?.cost)
  const takesNumber = (index: number) => ownCosts[index] === undefined || !ownCosts.includes(undefined)

  function check(keys: Keys, costs: Costs | undefined, mode: CheckMode): Promise<Decision> {
    const hasNamedKeys = typeof keys === 'object' && settings.limits !== undefined
    const namedCosts = isByName(costs) ? costs : undefined
    const unknownName = namedCosts && Object.keys(namedCosts).find((name) => !limiter.hasLimit(name))
    if (unknownName !== undefined) throw limiter.unknownLimit(unknownName)

    const quotas = limiter.policies.map((policy, index) => {
      const { name } = policy
      const clientKey =
        hasNamedKeys && name
          ? parseKey(keys?.[name], `${CREATE_LIMITER} key ${name}`)
          : parseKey(keys, `${CREATE_LIMITER} key`)
      const isNamed = namedCosts && name && Object.hasOwn(namedCosts, name)
      const isForThis = costs !== undefined && !namedCosts && takesNumber(index)
      const cost = isNamed ? namedCosts[name] : isForThis ? costs : (ownCosts[index] ?? 1)
      const plan = policy.fixedPlan as Plan
      return limiter.quota(policy, plan, clientKey, parseCost(cost, `${CREATE_LIMITER} cost`, plan))
    })
    return limiter.check(quotas, mode, !hasNamedKeys)
  }

  return {
    consume: async (key, cost) => toResult(await check(key, cost, 'consume')),
    peek: async (key, cost) => toResult(await check(key, cost, 'peek')),
    async reserve(key, cost) {
      limiter.expectRefunds()
      const decision = await check(key, cost, 'consume')
      const settlesByNumber = (index: number) => ownCosts.length === 1 || (!isByName(cost) && takesNumber(index))
      const reservation = new Reservation(limiter, decision.states, settlesByNumber)
      return { ...toResult(decision), settle: (realCost) => reservation.settle(realCost) }
    },
    inspect: async (key) => inspect(limiter, parseTargets(limiter, key)),
    reset: async (key) => reset(limiter, parseTargets(limiter, key)),
  }
}

function toResult({ allowed, tightest }: Decision): LimitResult {
  const { quota, resetMs, retryAfterMs } = tightest
  return { allowed, limit: quota.plan.capacity, remaining: remainingUnits(tightest), resetMs, retryAfterMs }
}
