import type { NextFunction, Request, Response } from 'express'
import { KitError } from '../shared/errors'
import type { Decision, QuotaState } from './core/quota'
import { toSeconds } from './headers'
import type { MiddlewareSettings } from './options'
import { resolveOption } from './request-handler'
import type { OptionsInUse, RateLimitOptions } from './types'

/** Returns the function that answers a denied request: it sets `Retry-After`, then calls `handler`. */
export function createDenialSender(settings: MiddlewareSettings, { logger, validate }: RateLimitOptions) {
  const { retryAfter, handler } = settings
  const sendsHeaders = settings.legacyHeaders || settings.standardHeaders

  /** `handler` sees `logger` and `validate` as the user gave them, and this request's `window` and `burst`. */
  function listOptions({ states }: Decision): OptionsInUse {
    const first = states[0] as QuotaState
    const limits = settings.limits?.map((entry, index) => resolvePlan(entry, states[index] ?? first))
    const windowMs = first.quota.plan.window.ms
    return { ...resolvePlan(settings, first), limits, logger, validate, windowMs } as OptionsInUse
  }

  return async (req: Request, res: Response, next: NextFunction, decision: Decision): Promise<void> => {
    const seconds = (await resolveOption(retryAfter, req, res)) ?? toSeconds(decision.tightest.retryAfterMs)
    if (sendsHeaders && seconds < Infinity && !res.headersSent) res.setHeader('Retry-After', `${seconds}`)
    await (handler ? handler(req, res, next, listOptions(decision)) : sendMessage(req, res, settings))
  }
}

export async function sendMessage(
  req: Request,
  res: Response,
  { statusCode, message }: { statusCode: number; message: unknown },
): Promise<void> {
  if (!res.headersSent) res.status(statusCode)
  const body = await resolveOption(message, req, res)
  if (res.headersSent) res.end()
  else res.send(body)
}

/** The error for a request that `onOutage: 'deny'` turns away. */
export function outageError(cause: KitError): KitError {
  return new KitError(cause.code, 'The rate limit cannot be checked now', { cause, status: 503 })
}

function resolvePlan<Options extends { window?: unknown; windowMs?: unknown; burst?: unknown }>(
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
