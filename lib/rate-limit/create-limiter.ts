import { isKeysByName, parseKey } from './client-key'
import { block, inspect, reset } from './inspect'
import { RateLimiter } from './limiter'
import { CREATE_LIMITER, parseLimiterOptions } from './options'
import { count, createPolicies, type Plan, unknownLimit } from './policy'
import { type CheckMode, type Decision, remainingUnits, timeUntilReset } from './quota'
import { isCostsByName, Reservation } from './settle'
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
  const policies = createPolicies(CREATE_LIMITER, settings)
  const limiter = new RateLimiter(CREATE_LIMITER, settings, policies)

  // A cost that is one number is for the limits without a `cost` of their own, or for all if each has one.
  const ownCosts = policies.map((_, index) => settings.limits?.[index]?.cost)
  const takesNumber = (index: number) => ownCosts[index] === undefined || !ownCosts.includes(undefined)

  function check(keys: Keys, costs: Costs | undefined, mode: CheckMode): Promise<Decision> {
    const namedKeys = settings.limits && isKeysByName(keys) ? keys : undefined
    const namedCosts = isCostsByName(costs) ? costs : undefined
    for (const name in namedCosts)
      if (!policies.some((policy) => policy.name === name)) throw unknownLimit(CREATE_LIMITER, policies, name)

    const quotas = policies.map((policy, index) => {
      const { name } = policy
      const clientKey =
        namedKeys && name
          ? parseKey(namedKeys[name], `${CREATE_LIMITER} key ${name}`)
          : parseKey(keys, `${CREATE_LIMITER} key`)
      const isNamed = namedCosts && name && Object.hasOwn(namedCosts, name)
      const isForThis = costs !== undefined && !namedCosts && takesNumber(index)
      const cost = isNamed ? namedCosts[name] : isForThis ? costs : (ownCosts[index] ?? 1)
      return limiter.store.quota(policy, policy.fixedPlan as Plan, clientKey, count(cost, `${CREATE_LIMITER} cost`))
    })
    return limiter.check(quotas, mode)
  }

  return {
    consume: async (key, cost) => toResult(await check(key, cost, 'consume')),
    peek: async (key, cost) => toResult(await check(key, cost, 'peek')),
    async reserve(key, cost) {
      limiter.expectRefunds()
      const decision = await check(key, cost, 'consume')
      const settlesByNumber = (index: number) => ownCosts.length === 1 || (!isCostsByName(cost) && takesNumber(index))
      const reservation = new Reservation(limiter, decision.states, settlesByNumber)
      return { ...toResult(decision), settle: (realCost) => reservation.settle(realCost) }
    },
    inspect: (key) => inspect(limiter, key),
    reset: (key) => reset(limiter, key),
    block: (key, duration) => block(limiter, key, duration),
  }
}

function toResult({ allowed, tightest }: Decision): LimitResult {
  const { quota, retryAfterMs } = tightest
  const [remaining, resetMs] = [remainingUnits(tightest), timeUntilReset(tightest)]
  return { allowed, limit: quota.plan.capacity, remaining, resetMs, retryAfterMs }
}
