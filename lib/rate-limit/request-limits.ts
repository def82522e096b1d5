import type { Request, Response } from 'express'
import type { RateLimiter } from './limiter'
import { type MiddlewareSettings, parseBurst, RATE_LIMIT } from './options'
import { costTooHigh, type Plan, type Policy, parseLimit, type Terms } from './policy'
import type { FromRequest } from './types'
import { parseResetDay, parseWindow, parseWindowMs } from './window'

/** How the middleware gets one policy's quota from a request. */
export interface QuotaSource {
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

const RESULT = `the result of ${RATE_LIMIT} option`

export function listRequestLimits(limiter: RateLimiter, settings: MiddlewareSettings): QuotaSource[] {
  const isNamedAfterLimits = !settings.name && limiter.policies.some(({ limit }) => limit !== undefined)

  return limiter.policies.map((policy, index) => {
    const entry = settings.limits?.[index]
    const { limit, burst, window = settings.window, resetDay = settings.resetDay } = entry ?? settings
    const keyGenerator = entry?.keyGenerator ?? settings.keyGenerator
    const cost = entry?.cost ?? settings.cost
    const parseResult = [entry?.windowMs, settings.windowMs].includes(window) ? parseWindowMs : parseWindow
    if (typeof cost === 'number' && typeof burst !== 'function') refuseImpossibleCost(policy, cost)

    async function getPlan(req: Request, res: Response): Promise<Plan> {
      const terms: Terms = { limit: policy.limit, window: policy.window }
      if (typeof limit === 'function') terms.limit = parseLimit(await limit(req, res), `${RESULT} limit`)
      // An unlimited plan need not have a window, a burst or a billing day.
      if (terms.limit === Infinity) return policy.plan(terms)
      if (typeof window === 'function') {
        terms.window = parseResult(await window(req, res), `${RESULT} window`)
        if (isNamedAfterLimits) limiter.requireName([terms.window])
      }
      if (typeof burst === 'function' && terms.limit !== 0)
        terms.burst = parseBurst(await burst(req, res), `${RESULT} burst`)
      if (typeof resetDay === 'function' && terms.window === 'calendar-month')
        terms.resetDay = parseResetDay(await resetDay(req, res), `${RESULT} resetDay`)
      return policy.plan(terms)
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
function refuseImpossibleCost(policy: Policy, cost: number): void {
  const capacity = policy.limit === undefined ? policy.burst : policy.plan().capacity
  if (capacity && cost > capacity) throw costTooHigh(RATE_LIMIT, cost, capacity)
}
