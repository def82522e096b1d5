import { KitError } from '../shared/errors'
import { setImmediate } from '../shared/timers'
import type { Callback } from './types'

/**
 * Returns the error as a KitError with a status for Express's error handler: 503 if Redis or the old store failed,
 * and 500 for a fault in the app's code or options.
 */
export function withStatus(error: unknown): KitError {
  if (!(error instanceof KitError)) {
    const message = 'The session failed on an error in the app, which is given as the cause'
    return new KitError('ERK_SESSION_FAILED', message, { cause: error, status: 500 })
  }
  if (error.status) return error
  // The error is copied, because during an outage the rate limiter and the cache get the same error object.
  const status = error.code === 'ERK_BAD_OPTION' ? 500 : 503
  return new KitError(error.code, error.message, { cause: error.cause, status })
}

/** The message is express-session's, because apps compare against it. */
export function endedError(): KitError {
  return new KitError('ERK_SESSION_ENDED', 'failed to load session', { status: 401 })
}

export function replacedError(): KitError {
  const message = 'The change was not saved, because another request has given the session a new id. Send it again'
  return new KitError('ERK_SESSION_REPLACED', message, { status: 409 })
}

export function isOutage(error: unknown): boolean {
  return (error as KitError | undefined)?.code === 'ERK_REDIS_UNAVAILABLE'
}

export function rethrowWithStatus(error: unknown): never {
  throw withStatus(error)
}

/** Runs the callback outside the promise chain, so that an exception in it does not turn into a rejection. */
export function passToCallback<Value>(operation: Promise<Value>, callback: Callback<Value>): void {
  operation.then(
    (value) => setImmediate(callback, undefined, value),
    (error) => setImmediate(callback, withStatus(error)),
  )
}

/** Like `rethrowWithStatus`, but passes the app's own errors on as they are. */
export function rethrowKitError(error: unknown): never {
  throw error instanceof KitError ? withStatus(error) : error
}
