import type { Request, Response } from 'express'
import type { RateLimiter } from './core/limiter'
import { costTooHigh, type Plan, type Policy, parseCost, parseLimit } from './core/policy'
import { parseWindow, parseWindowMs } from './core/window'
import { type MiddlewareSettings, parseBurst, RATE_LIMIT } from './options'
import type { FromRequest } from './types'

/** One of the middleware's limits, with the options that may be functions of the request. */
export interface MiddlewareLimit {
  policy: Policy
  keyGenerator: FromRequest<unknown> | undefined
  cost: number | FromRequest<unknown>
  /** The index of an earlier limit with the same `keyGenerator`. Its result is used again, in place of a second call. */
  sameKeyAs: number | undefined
  /** The same for `cost`. */
  sameCostAs: number | undefined
  /** Whether it has a `cost` other than the limiter's. */
  hasOwnCost: boolean
  /** Calls the limit's functions. A policy with a `fixedPlan` has none. */
  getPlan(req: Request, res: Response): Promise<Plan>
}

export function createMiddlewareLimits(limiter: RateLimiter, settings: MiddlewareSettings): MiddlewareLimit[] {
  return limiter.policies.map((policy, index) => {
    const entry = settings.limits?.[index]
    const { limit, burst, window = settings.window, keyGenerator = settings.keyGenerator } = entry ?? settings
    const cost = entry?.cost ?? settings.cost
    const parse = [entry?.windowMs, settings.windowMs].includes(window) ? parseWindowMs : parseWindow
    if (typeof cost === 'number') checkFixedCost(policy, cost, typeof burst === 'function')

    async function getPlan(req: Request, res: Response): Promise<Plan> {
      const name = `the result of ${RATE_LIMIT} option`
      const ownLimit = typeof limit === 'function' ? parseLimit(await limit(req, res), `${name} limit`) : limit
      // An unlimited plan need not have a window or a burst.
      if (ownLimit === Infinity) return policy.plan(Infinity)
      const givenWindow = typeof window === 'function' ? await window(req, res) : window
      return policy.plan(
        ownLimit,
        policy.window ?? parse(givenWindow, `${name} window`),
        typeof burst === 'function' && ownLimit !== 0 ? parseBurst(await burst(req, res), `${name} burst`) : undefined,
      )
    }
    function findEarlier(option: 'keyGenerator' | 'cost', value: unknown): number | undefined {
      const first = settings.limits?.findIndex((other) => (other[option] ?? settings[option]) === value)
      return first === index ? undefined : first
    }
    const [sameKeyAs, sameCostAs] = [findEarlier('keyGenerator', keyGenerator), findEarlier('cost', cost)]
    return { policy, keyGenerator, cost, sameKeyAs, sameCostAs, hasOwnCost: entry?.cost !== undefined, getPlan }
  })
}

/** Refuses, at start-up, a cost so high that every request would be denied. A limit of 0 is meant to do that. */
function checkFixedCost(policy: Policy, cost: number, burstVaries: boolean): void {
  const plan = policy.plan()
  const capacity = policy.limit === undefined ? policy.burst : plan.capacity
  if (capacity && cost > capacity && !burstVaries) throw costTooHigh(RATE_LIMIT, cost, capacity)
  parseCost(cost, `${RATE_LIMIT} option cost`, plan)
}
