import type { NextFunction, Request, Response } from 'express'
import { keyFromAddress, keyFromGenerator, listAddressKeys } from './client-key'
import { RateLimiter } from './core/limiter'
import { inspect, parseTargets, readTightest, reset } from './core/lookup'
import { parseCost } from './core/policy'
import { type Decision, type Quota, unavailableUnits } from './core/quota'
import { Reservation } from './core/reservation'
import { createDenialSender, outageError } from './denial'
import { setHeaders } from './headers'
import { createMiddlewareLimits } from './middleware-limit'
import { parseMiddlewareOptions, RATE_LIMIT } from './options'
import { createMiddleware, type Outcome } from './request-handler'
import { RequestInfo } from './request-info'
import { Settlement } from './settlement'
import type { Keys, RateLimitOptions, RateLimitRequestHandler } from './types'
import { Validator } from './validations'

const COST_RESULT = `the result of ${RATE_LIMIT} option cost`

/**
 * Limits how often a client may make requests, across all processes.
 *
 * @example
 * app.use(rateLimit({ redis, limit: 100, window: '1m' }))
 */
export function rateLimit(options: RateLimitOptions): RateLimitRequestHandler {
  const settings = parseMiddlewareOptions(options)
  const { skip, ipv6Subnet: subnet, identifier, dryRun, requestPropertyName } = settings
  const limiter = new RateLimiter(RATE_LIMIT, settings)
  const limits = createMiddlewareLimits(limiter, settings)
  const validator = new Validator(RATE_LIMIT, settings.validate, limiter.report, limiter.origin)
  const sendDenial = createDenialSender(settings, options)
  if (settings.refunds) limiter.expectRefunds()

  const sharesKey = limits.every(({ keyGenerator }) => keyGenerator === limits[0]?.keyGenerator)
  // A request with an estimated cost may be settled just after `res.end()`. It is too late to hold the response then.
  const holdsResponse = settings.refunds || limits.some(({ cost }) => cost !== 1)
  // `settle(5)` corrects an only limit, or else those that were charged the limiter's own `cost`.
  const takesNumber = (index: number) => limits.length === 1 || (options.cost != null && !limits[index]?.hasOwnCost)
  const createSettlement = (req: Request, res: Response, { states }: Decision) =>
    new Settlement(req, res, settings, new Reservation(limiter, states, takesNumber))

  /** Every `await` slows each request down, so this is one function, which awaits only what may be a promise. */
  async function handleRequest(req: Request, res: Response, next: NextFunction): Promise<Outcome> {
    validator.checkCreatedInHandler()
    if (skip && (await skip(req, res))) return 'pass'

    const quotas: Quota[] = []
    for (const { policy, keyGenerator, cost, sameKeyAs, sameCostAs, getPlan } of limits) {
      let clientKey = sameKeyAs === undefined ? undefined : quotas[sameKeyAs]?.clientKey
      if (!clientKey && keyGenerator) {
        const result = keyGenerator(req, res)
        clientKey = keyFromGenerator(req, typeof result === 'string' ? result : await result, validator)
      }
      clientKey ??= keyFromAddress(req, typeof subnet === 'function' ? await subnet(req, res) : subnet, validator)
      const plan = policy.fixedPlan ?? (await getPlan(req, res))
      const units =
        typeof cost === 'number'
          ? cost
          : parseCost(sameCostAs === undefined ? await cost(req, res) : quotas[sameCostAs]?.cost, COST_RESULT, plan)
      quotas.push(limiter.quota(policy, plan, clientKey, units))
    }
    validator.checkCountedOnce(req, quotas)

    const decision = await limiter.check(quotas, 'consume', sharesKey)
    const { allowed, outage } = decision
    if (outage) {
      if (allowed || dryRun) return 'pass'
      throw outageError(outage)
    }

    let settlement = allowed && holdsResponse ? createSettlement(req, res, decision) : undefined
    const info = new RequestInfo(decision, (costs) => {
      settlement ??= createSettlement(req, res, decision)
      return settlement.settle(costs)
    })
    // Reflect.set would need no cast, but V8 runs it much more slowly than an assignment.
    const properties = req as unknown as Record<string, unknown>
    if (!dryRun || properties[requestPropertyName] === undefined) properties[requestPropertyName] = info
    const policyName = typeof identifier === 'function' ? await identifier(req, res) : identifier
    setHeaders(res, settings, decision, info.resetTime, policyName)

    settlement?.holdResponse()
    if (allowed || dryRun) return 'pass'
    await sendDenial(req, res, next, decision)
    return 'stop'
  }

  /** Only a limit without a `keyGenerator` is sure to use the limiter's subnet. */
  const findTargets = (keys: Keys) =>
    parseTargets(limiter, keys, (key, index) =>
      listAddressKeys(key, limits[index]?.keyGenerator || typeof subnet === 'function' ? 'any' : subnet),
    )

  return Object.assign(createMiddleware(RATE_LIMIT, handleRequest), {
    resetKey: async (key: Keys) => reset(limiter, findTargets(key)),
    inspect: async (key: Keys) => inspect(limiter, findTargets(key)),
    async getKey(key: Keys) {
      const state = await readTightest(limiter, findTargets(key))
      return state && { totalHits: unavailableUnits(state), resetTime: new Date(Date.now() + state.resetMs) }
    },
  })
}
