// What `rateLimit()` and `concurrencyLimit()` do alike with a request.
import type { NextFunction, Request, Response } from 'express'
import { prepareRequest } from '../http/runtime'
import { KitError } from '../shared/errors'
import type { FromRequest } from './types'

/**
 * `admit` resolves with whether the request goes on, and answers one that does not. `next` runs in a later microtask. So
 * all the requests of a batch are judged before the first reaches its socket, which pushes our code out of the CPU's caches.
 */
export function toMiddleware(
  apiName: string,
  admit: (req: Request, res: Response, next: NextFunction) => Promise<boolean>,
) {
  return function middleware(req: Request, res: Response, next: NextFunction): Promise<void> {
    prepareRequest(req, res)
    return admit(req, res, next).then(
      (passes) => void (passes && next()),
      (error) => next(toRequestError(apiName, error)),
    )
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

/** The error for a request that `onOutage: 'deny'` turns away, or that comes after the client was closed. */
export function outageError(cause: KitError): KitError {
  return new KitError(cause.code, 'The rate limit cannot be checked now', { cause, status: 503 })
}

/** What to pass to `next`. Express treats `next(undefined)` as success, so a rejection without a reason needs one. */
function toRequestError(apiName: string, error: unknown): unknown {
  if (error instanceof KitError && error.code === 'ERK_REDIS_CLOSED') return outageError(error)
  return error || new KitError('ERK_CALLBACK_FAILED', `An option of ${apiName} threw`)
}

export function resolveOption<Value>(
  option: Value | FromRequest<Value>,
  req: Request,
  res: Response,
): Value | Promise<Value> {
  return typeof option === 'function' ? (option as FromRequest<Value>)(req, res) : option
}
