// What `rateLimit()` and `concurrencyLimit()` do alike with a request.
import type { NextFunction, Request, Response } from 'express'
import { prepareRequest } from '../http/runtime'
import { KitError } from '../shared/errors'
import type { FromRequest } from './types'

/** Whether a request goes on to the next handler. */
export type Outcome = 'pass' | 'stop'

/** Makes the middleware that calls `next` if `handleRequest` lets the request pass, or with its error. */
export function createMiddleware(
  apiName: string,
  handleRequest: (req: Request, res: Response, next: NextFunction) => Promise<Outcome>,
) {
  return function middleware(req: Request, res: Response, next: NextFunction): Promise<void> {
    prepareRequest(req, res)
    return handleRequest(req, res, next).then(
      (outcome) => void (outcome === 'pass' && next()),
      // Express treats next(undefined) as success, so a rejection without a reason would let the request through.
      (error) => next(error || new KitError('ERK_CALLBACK_FAILED', `An option of ${apiName} threw`)),
    )
  }
}

export function resolveOption<Value>(
  option: Value | FromRequest<Value>,
  req: Request,
  res: Response,
): Value | Promise<Value> {
  return typeof option === 'function' ? (option as FromRequest<Value>)(req, res) : option
}
