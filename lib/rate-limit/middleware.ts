import type { NextFunction, Request, Response } from 'express'
import { KitError } from '../errors'
import { Checks } from './checks'
import { addressKey, type ClientKey, keyText, readKey } from './client-key'
import { type Decision, decide, type Meter, remainingOf } from './decision'
import { Engine } from './engine'
import { seconds, setLegacyHeaders, setStandardHeaders } from './headers'
import type { FromRequest, OptionsInUse, RateLimitInfo, RateLimitOptions, RateLimitRequestHandler } from './options'
import { costTooHigh, rulesOf } from './rules'
import { OWNER, readSettings } from './settings'

/**
 * Limits how often a client may make requests, across all processes.
 *
 * @example
 * app.use(rateLimit({ redis, limit: 100, window: '1m' }))
 */
export function rateLimit(options: RateLimitOptions): RateLimitRequestHandler {
  const settings = readSettings(options)
  const { skip, ipv6Subnet, identifier, legacyHeaders, standardHeaders, dryRun } = settings
  const engine = new Engine(OWNER, rulesOf(OWNER, settings), settings)
  const checks = new Checks(engine, settings.validate)
  const costOf = typeof settings.cost === 'function' ? settings.cost : fixedCost(engine, settings.cost)
  const limits = engine.rules.map((rule, index) => {
    const { limit, keyGenerator = settings.keyGenerator } = settings.limits?.[index] ?? settings
    return { rule, keyGenerator, limitOf: typeof limit === 'function' ? limit : undefined }
  })
  const optionsInUse = {
    ...settings,
    logger: options.logger,
    validate: options.validate,
    windowMs: engine.rules[0]?.window,
  } as OptionsInUse

  /** Resolves with whether the request goes on. It awaits only the options that are functions. */
  async function admit(req: Request, res: Response, next: NextFunction): Promise<boolean> {
    checks.arrival()
    if (skip && (await skip(req, res))) return true

    const meters: Meter[] = []
    for (const { rule, keyGenerator, limitOf } of limits) {
      const client =
        (keyGenerator && customKey(req, await keyGenerator(req, res))) ??
        clientAddress(req, typeof ipv6Subnet === 'function' ? await ipv6Subnet(req, res) : ipv6Subnet)
      const limit = limitOf && rule.readLimit(await limitOf(req, res), `the result of ${OWNER} option limit`)
      meters.push(engine.meter(rule, client, limit))
    }
    const cost =
      typeof costOf === 'number'
        ? costOf
        : engine.readCost(await costOf(req, res), `the result of ${OWNER} option cost`)

    checks.counting(req, meters)
    const decision = await engine.consume(meters, cost)
    const { allowed, outage } = decision
    if (outage && (allowed || dryRun)) return true
    if (outage) throw new KitError(outage.code, 'The rate limit cannot be checked now', { cause: outage, status: 503 })

    const info = infoOf(decision, cost)
    ;(req as unknown as Record<string, unknown>)[settings.requestPropertyName] = info
    const name = typeof identifier === 'function' ? await identifier(req, res) : identifier
    if (legacyHeaders && !res.headersSent) setLegacyHeaders(res, decision.tightest, info.resetTime)
    if (standardHeaders && !res.headersSent) setStandardHeaders(res, standardHeaders, decision, name)

    if (allowed && settings.refunds && cost > 0) void refundIfDue(req, res, () => engine.refund(meters, cost, decision))
    if (allowed || dryRun) return true
    await deny(req, res, next, decision.tightest.retryAfterMs)
    return false
  }

  function customKey(req: Request, value: unknown): string | undefined {
    const key = keyText(value)
    if (key === undefined) checks.found('missingKey')
    else checks.customKey(req, key)
    return key
  }

  function clientAddress(req: Request, subnet: number | false): string {
    const { ip } = req
    checks.proxy(req, ip)
    const key = addressKey(ip, subnet)
    if (key) return key
    checks.found('ip')
    return addressKey(req.socket.remoteAddress, subnet) ?? 'unknown'
  }

  async function deny(req: Request, res: Response, next: NextFunction, retryAfterMs: number): Promise<unknown> {
    const wait = (await forRequest(settings.retryAfter, req, res)) ?? seconds(retryAfterMs)
    if ((legacyHeaders || standardHeaders) && wait < Infinity && !res.headersSent)
      res.setHeader('Retry-After', `${wait}`)
    if (settings.handler) return settings.handler(req, res, next, optionsInUse)
    if (!res.headersSent) res.status(settings.statusCode)
    const message = await forRequest(settings.message, req, res)
    return res.headersSent ? res.end() : res.send(message)
  }

  async function refundIfDue(req: Request, res: Response, refund: () => Promise<void>): Promise<void> {
    if (!res.closed) await new Promise((resolve) => res.once('close', resolve))
    try {
      const succeeded = res.writableEnded && (await settings.requestWasSuccessful(req, res))
      if (succeeded ? settings.skipSuccessfulRequests : settings.skipFailedRequests) await refund()
    } catch (cause) {
      const message = `${OWNER} option requestWasSuccessful threw, so the request stays counted`
      engine.report(new KitError('ERK_CALLBACK_FAILED', message, { cause }))
    }
  }

  function middleware(req: Request, res: Response, next: NextFunction): void {
    // Express takes next(undefined) for success, so a rejection without a reason would lift the limit.
    const fail = (error: unknown) => next(error || new KitError('ERK_CALLBACK_FAILED', `An option of ${OWNER} threw`))
    admit(req, res, next).then((admitted) => admitted && next(), fail)
  }

  const metersOf = (key: ClientKey) => engine.rules.map((rule) => engine.meter(rule, readKey(key, `${OWNER} key`)))
  return Object.assign(middleware, {
    resetKey: async (key: ClientKey) => engine.reset(metersOf(key)),
    async getKey(key: ClientKey) {
      const inUse = (await engine.inspect(metersOf(key))).filter(({ resetMs }) => resetMs > 0)
      if (inUse.length === 0) return undefined
      const { used, resetMs } = decide(inUse).tightest
      return { totalHits: used, resetTime: new Date(Date.now() + resetMs) }
    },
  })
}

function fixedCost(engine: Engine, cost: number): number {
  for (const rule of engine.rules) {
    const capacity = rule.limit === undefined ? rule.burst : rule.capacity(rule.limit)
    if (capacity && cost > capacity) throw costTooHigh(OWNER, cost, capacity)
  }
  return engine.readCost(cost, `${OWNER} option cost`)
}

function infoOf({ allowed, tightest }: Decision, cost: number): RateLimitInfo {
  const { meter, used, resetMs } = tightest
  return {
    limit: meter.capacity,
    used: allowed ? used : used + cost,
    remaining: remainingOf(tightest),
    resetTime: new Date(Date.now() + resetMs),
    key: meter.client,
  }
}

function forRequest<Value>(option: Value | FromRequest<Value>, req: Request, res: Response): Value | Promise<Value> {
  return typeof option === 'function' ? (option as FromRequest<Value>)(req, res) : option
}
