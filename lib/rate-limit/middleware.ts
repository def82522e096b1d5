import type { NextFunction, Request, Response } from 'express'
import { isDetached } from '../http/detached-request'
import { outageError, resolveOption, sendMessage, toMiddleware } from './answer'
import { keyFromAddress, keyFromGenerator } from './client-key'
import { noteCheck, setHeaders, toSeconds } from './headers'
import { block, inspect, readStates, reset } from './inspect'
import { RateLimiter } from './limiter'
import { type MiddlewareSettings, parseMiddlewareOptions, RATE_LIMIT } from './options'
import { count, createPolicies, describePlan, type Plan } from './policy'
import {
  type Decision,
  type Quota,
  type QuotaState,
  remainingUnits,
  tighter,
  timeUntilReset,
  unavailableUnits,
} from './quota'
import { listRequestLimits } from './request-limits'
import { Reservation, Settlement } from './settle'
import type { Keys, OptionsInUse, RateLimitInfo, RateLimitOptions, RateLimitRequestHandler } from './types'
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
  const { skip, ipv6Subnet, identifier, dryRun, requestPropertyName } = settings
  const limiter = new RateLimiter(RATE_LIMIT, settings, createPolicies(RATE_LIMIT, settings))
  const limits = listRequestLimits(limiter, settings)
  const validator = new Validator(RATE_LIMIT, settings.validate, limiter.redis.report)
  if (settings.refunds) limiter.expectRefunds()

  // A request with an estimated cost may be settled just after `res.end()`. It is too late to hold the response then.
  const holdsResponse = settings.refunds || limits.some(({ cost }) => cost !== 1)
  // `settle(5)` corrects an only limit, or else those that were charged the limiter's own `cost`.
  const takesNumber = (index: number) => limits.length === 1 || (options.cost != null && !limits[index]?.hasOwnCost)
  const reserve = (req: Request, res: Response, { states }: Decision) =>
    new Settlement(req, res, settings, new Reservation(limiter, states, takesNumber)).reservation

  /** Every `await` slows each request down, so this is one function, which awaits only what may be a promise. */
  async function admit(req: Request, res: Response, next: NextFunction): Promise<boolean> {
    limiter.noteUse()
    // A detached request is the cache's own refresh. The client whose request it copies has been charged.
    if (isDetached(req) || (skip && (await skip(req, res)))) return true
    const quotas: Quota[] = []
    for (const { policy, keyGenerator, cost, sameKeyAs, sameCostAs, getPlan } of limits) {
      let clientKey = sameKeyAs === undefined ? undefined : quotas[sameKeyAs]?.clientKey
      if (!clientKey && keyGenerator) {
        const key = keyFromGenerator(req, res, keyGenerator, validator)
        clientKey = typeof key === 'string' ? key : await key
      }
      clientKey ??= keyFromAddress(
        req,
        typeof ipv6Subnet === 'function' ? await ipv6Subnet(req, res) : ipv6Subnet,
        validator,
      )
      const plan = policy.fixedPlan ?? (await getPlan(req, res))
      let units = sameCostAs === undefined ? undefined : quotas[sameCostAs]?.cost
      units ??= typeof cost === 'number' ? cost : count(await cost(req, res), COST_RESULT)
      quotas.push(limiter.store.quota(policy, plan, clientKey, units))
    }

    const decision = await limiter.check(quotas, 'consume')
    const passes = decision.allowed || dryRun
    if (decision.outage && !passes) throw outageError(decision.outage)
    if (decision.outage) return true

    const info = showDecision(req, res, decision)
    const earlier = noteCheck(res, settings, decision)
    if (earlier) validator.checkCountedOnce(quotas, earlier)
    const policyName = typeof identifier === 'function' ? await identifier(req, res) : identifier
    setHeaders(res, settings, decision, earlier, info.resetTime, policyName)
    if (!passes) await deny(req, res, next, decision)
    return passes
  }

  /** Sets `req.rateLimit`. A dry run leaves that of a live limiter. */
  function showDecision(req: Request, res: Response, decision: Decision): RateLimitInfo {
    let reservation = decision.allowed && holdsResponse ? reserve(req, res, decision) : undefined
    const settle = (costs: unknown) => {
      reservation ??= reserve(req, res, decision)
      return reservation.settle(costs)
    }
    const { name } = decision.tightest.quota.policy
    const info = name ? Object.assign(new RequestInfo(decision, settle), { name }) : new UnnamedInfo(decision, settle)
    // Reflect.set would need no cast, but V8 runs it much more slowly than an assignment.
    const properties = req as unknown as Record<string, unknown>
    if (!dryRun || properties[requestPropertyName] === undefined) properties[requestPropertyName] = info
    return info
  }

  async function deny(req: Request, res: Response, next: NextFunction, decision: Decision): Promise<void> {
    const { retryAfter, handler, legacyHeaders, standardHeaders } = settings
    const seconds = (await resolveOption(retryAfter, req, res)) ?? toSeconds(decision.tightest.retryAfterMs)
    if ((legacyHeaders || standardHeaders) && seconds < Infinity && !res.headersSent)
      res.setHeader('Retry-After', `${seconds}`)
    await (handler
      ? handler(req, res, next, listOptions(options, settings, decision))
      : sendMessage(req, res, settings))
  }

  return Object.assign(toMiddleware(RATE_LIMIT, admit), {
    inspect: (key: Keys) => inspect(limiter, key),
    resetKey: (key: Keys) => reset(limiter, key),
    block: (key: Keys, duration: unknown) => block(limiter, key, duration),
    async getKey(key: Keys) {
      const inUse = (await readStates(limiter, key)).filter((state) => timeUntilReset(state) > 0)
      if (inUse.length === 0) return undefined
      const state = inUse.reduce(tighter)
      return { totalHits: unavailableUnits(state), resetTime: new Date(Date.now() + timeUntilReset(state)) }
    },
  })
}

/** `req.rateLimit`, but for its name. */
class RequestInfo {
  readonly limit: number
  readonly used: number
  readonly remaining: number
  readonly resetTime: Date
  readonly key: string

  constructor(
    { allowed, tightest }: Decision,
    readonly settle: RateLimitInfo['settle'],
  ) {
    const { plan, cost, clientKey } = tightest.quota
    this.limit = plan.capacity
    this.used = unavailableUnits(tightest) + (allowed ? 0 : cost)
    this.remaining = remainingUnits(tightest)
    this.resetTime = new Date(Date.now() + timeUntilReset(tightest))
    this.key = clientKey
  }
}

/** The name of a limit that has none is made only if it is read, and stays out of JSON. */
class UnnamedInfo extends RequestInfo {
  readonly #plan: Plan

  constructor(decision: Decision, settle: RateLimitInfo['settle']) {
    super(decision, settle)
    this.#plan = decision.tightest.quota.plan
  }

  get name(): string {
    return describePlan(this.#plan)
  }
}

/** `handler` sees `logger` and `validate` as the user gave them, and this request's `window` and `burst`. */
function listOptions({ logger, validate }: RateLimitOptions, settings: MiddlewareSettings, { states }: Decision) {
  const first = states[0] as QuotaState
  const limits = settings.limits?.map((entry, index) => withPlan(entry, states[index] ?? first))
  const { requestWasSuccessful = (_req: Request, res: Response) => res.statusCode < 400 } = settings
  const windowMs = first.quota.plan.window.ms
  return { ...withPlan(settings, first), limits, logger, validate, requestWasSuccessful, windowMs } as OptionsInUse
}

function withPlan<Options extends { window?: unknown; windowMs?: unknown; burst?: unknown }>(
  options: Options,
  { quota: { plan } }: QuotaState,
): Options {
  const resolve = (option: unknown, value: number) => (typeof option === 'function' ? value : option)
  const { window, windowMs, burst } = options
  return {
    ...options,
    window: resolve(window, plan.window.ms),
    windowMs: resolve(windowMs, plan.window.ms),
    burst: resolve(burst, plan.capacity),
  }
}
