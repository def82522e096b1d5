import type { NextFunction, Request, Response } from 'express'
import { type Decision, remainingOf } from './decision'
import { seconds } from './headers'
import type { FromRequest, OptionsInUse, RateLimitInfo } from './options'
import type { MiddlewareSettings } from './settings'

export function infoOf({ allowed, tightest }: Decision, cost: number): RateLimitInfo {
  const { meter, used, resetMs } = tightest
  return {
    limit: meter.capacity,
    used: allowed ? used : used + cost,
    remaining: remainingOf(tightest),
    resetTime: new Date(Date.now() + resetMs),
    key: meter.client,
  }
}

/** Returns the function that answers a denied request. */
export function denier(settings: MiddlewareSettings, optionsInUse: OptionsInUse) {
  const { retryAfter, statusCode, message, handler = sendMessage } = settings
  const sendsHeaders = settings.legacyHeaders || settings.standardHeaders

  async function sendMessage(req: Request, res: Response): Promise<void> {
    if (!res.headersSent) res.status(statusCode)
    const body = await forRequest(message, req, res)
    if (res.headersSent) res.end()
    else res.send(body)
  }

  return async (req: Request, res: Response, next: NextFunction, retryAfterMs: number): Promise<void> => {
    const wait = (await forRequest(retryAfter, req, res)) ?? seconds(retryAfterMs)
    if (sendsHeaders && wait < Infinity && !res.headersSent) res.setHeader('Retry-After', `${wait}`)
    await handler(req, res, next, optionsInUse)
  }
}

/** Waits for the response to end. A client that left before it counts as a failure. */
export async function earnsRefund(settings: MiddlewareSettings, req: Request, res: Response): Promise<boolean> {
  if (!res.closed) await new Promise((resolve) => res.once('close', resolve))
  const succeeded = res.writableEnded && (await settings.requestWasSuccessful(req, res))
  return succeeded ? settings.skipSuccessfulRequests : settings.skipFailedRequests
}

function forRequest<Value>(option: Value | FromRequest<Value>, req: Request, res: Response): Value | Promise<Value> {
  return typeof option === 'function' ? (option as FromRequest<Value>)(req, res) : option
}
