import type { NextFunction, Request, Response } from 'express'
import type { CommonOptions } from '../../redis/scoped-client'
import type { Duration } from '../../shared/validate'
import type { ClientKey, FromRequest, RateLimitOptions } from '../types'

export interface SemaphoreOptions extends CommonOptions {
  /**
   * Limits with the same name share their slots.
   * @default made from the limit
   */
  name?: string
  /** How many may run at once for one key. 0 refuses all, and Infinity none. */
  limit: number
  /**
   * How long a caller waits in the queue for a slot.
   * @default 0
   */
  wait?: Duration | undefined
  /**
   * The most callers that may wait for one key, across all processes. Further ones are refused at once.
   * @default 100
   */
  maxQueue?: number
  /**
   * Frees a slot after this long, even if its work has not ended.
   * @default '15m'
   */
  maxHold?: Duration | undefined
  /**
   * What to do while Redis is unavailable: apply the limit in this process, allow everything or deny everything.
   * @default 'local'
   */
  onOutage?: 'local' | 'allow' | 'deny'
}

export interface Semaphore {
  /**
   * Runs `work` while it holds one of the key's slots. Rejects with ERK_NO_SLOT if it gets none within `wait`.
   * `signal` aborts if the slot is lost: after `maxHold`, when its lease could not be renewed, or when the client is closed.
   */
  run<Result>(key: ClientKey, work: (signal: AbortSignal) => Result | PromiseLike<Result>): Promise<Result>
}

export interface ConcurrencyLimitOptions
  extends Omit<SemaphoreOptions, 'limit'>,
    Pick<RateLimitOptions, 'keyGenerator' | 'ipv6Subnet' | 'skip' | 'statusCode' | 'message' | 'validate'> {
  /** How many requests of one client may run at once. 0 refuses all, and Infinity none. */
  limit: number | FromRequest<number>
  /**
   * Answers a request that got no slot.
   * @default sends `statusCode` and `message`
   */
  handler?: (req: Request, res: Response, next: NextFunction) => unknown
}
