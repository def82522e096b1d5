import type { NextFunction, Request, RequestHandler, Response } from 'express'
import type { CommonOptions } from '../redis/scoped-client'
import type { Client } from '../redis/topology'
import type { Duration } from '../shared/validate'
import type { AlgorithmName } from './algorithms'

/** Identifies the client whose usage is counted. 42 and '42' are one key. An object needs a `toString` of its own. */
export type ClientKey = string | number | bigint | { toString(): string }

/** One limit. An entry of `limits` inherits all but `name`, `limit` and `burst` from the limiter's options. */
export interface Limit {
  /**
   * Limiters with the same name, algorithm and window share their counts. Inside `limits`, it identifies the limit.
   * A limiter with a window or a block of a day or more must have one.
   * @default made from the algorithm, window and limit
   */
  name?: string
  /** The units that one key may consume in a window. 0 denies everything, and Infinity nothing. */
  limit: number
  /**
   * The period that `limit` applies to: a duration, `'calendar-day'`, `'calendar-week'` or `'calendar-month'`.
   * @default '1m'
   */
  window?: Duration | undefined
  /**
   * The time zone of a calendar window, such as `'Europe/Paris'`.
   * @default 'UTC'
   */
  timeZone?: string | undefined
  /**
   * The day on which a `'calendar-month'` starts. In a month that is too short for it, the last day stands in.
   * @default 1
   */
  resetDay?: number
  /**
   * The algorithm that counts usage.
   * @default 'sliding-log'
   */
  algorithm?: AlgorithmName
  /**
   * The size of a token bucket: the most units that can be consumed at once.
   * @default limit
   */
  burst?: number
  /**
   * Denies a key for at least this long once it goes over the limit. Further attempts do not extend the block.
   * @default 0
   */
  blockFor?: Duration | undefined
}

/** An entry of `createLimiter()`'s `limits`. */
export interface ListedLimit extends Limit {
  /**
   * The units that each call consumes of this limit, unless the call gives a cost by this limit's name.
   * @default the call's cost
   */
  cost?: number
}

export interface LimiterOptions extends CommonOptions, Partial<Limit> {
  /**
   * Several limits in place of `limit`. If any of them denies a request, none is charged.
   * @default one limit, for which `limit` is required
   */
  limits?: ListedLimit[]
  /**
   * What to do while Redis is unavailable: count on in this process, allow everything or deny everything.
   * @default 'local'
   */
  onOutage?: 'local' | 'allow' | 'deny'
}

/** With several limits, this describes the tightest: the one with the longest wait, or else the fewest units left. */
export interface LimitResult {
  allowed: boolean
  /** The most that `remaining` can be: the limit, or a token bucket's `burst`. */
  limit: number
  /** The units that could be consumed now. */
  remaining: number
  /** Milliseconds until `remaining` grows; 0 if it is at `limit`. */
  resetMs: number
  /** Milliseconds until this cost can pass: 0 if it was allowed, Infinity if it is more than `limit`. */
  retryAfterMs: number
}

/** One key for every limit, or a key for each of `limits` by its name. */
export type Keys = ClientKey | Record<string, ClientKey>

/** A number of units, or the units for some of `limits` by their names. */
export type Costs = number | Record<string, number>

export interface Reservation extends LimitResult {
  /**
   * Corrects the charge to the real cost, even past the limit. Only the first settlement of each limit counts. It does
   * nothing if the reservation was denied. A failure of Redis goes to `onError`, and the estimate stays charged.
   */
  settle(cost: Costs): Promise<void>
}

/** A client's standing under one limit. */
export interface LimitStatus {
  name: string
  /** With a function for `limit`, `window` or `burst`, that of the client's last request. Undefined if it has made none. */
  limit: number | undefined
  used: number
  /** The units that could be consumed now: 0 while the client is blocked. Undefined if `limit` is. */
  remaining: number | undefined
  /** Milliseconds until `remaining` grows; 0 if it is at `limit`. */
  resetMs: number
  /** Milliseconds until the client's block ends; 0 if it is not blocked. */
  blockedMs: number
}

export interface Limiter {
  /** Consumes `cost` units (default 1) if they are all available. A denied call consumes nothing. */
  consume(key: Keys, cost?: Costs): Promise<LimitResult>
  /** Consumes an estimate, which the result's `settle` corrects later. */
  reserve(key: Keys, cost?: Costs): Promise<Reservation>
  /** Tells whether `cost` units (default 1) are available, without consuming them. */
  peek(key: Keys, cost?: Costs): Promise<LimitResult>
  /** The key's standing under every limit, or under those that `key` names. Rejects if Redis is unavailable. */
  inspect(key: Keys): Promise<LimitStatus[]>
  /** Clears the key's usage and block under every limit, or under those that `key` names. Rejects if Redis is unavailable. */
  reset(key: Keys): Promise<void>
  /** Denies the key for at least this long, or until a `reset`. Rejects if Redis is unavailable. */
  block(key: Keys, duration: Duration): Promise<void>
}

/** A version of the IETF draft that defines the `RateLimit` headers. */
export type Draft = 'draft-6' | 'draft-7' | 'draft-8'

/** Turns validations on or off by name. `default` applies to those that are not named. */
export type Validations = Record<string, boolean | undefined>

/** An option given as a function, which is called for each request. */
export type FromRequest<Value> = (req: Request, res: Response) => Value | Promise<Value>

/** One limit on requests. An entry of `limits` also inherits `keyGenerator` and `cost` from the limiter's options. */
export interface RequestLimit extends Omit<Limit, 'limit' | 'window' | 'burst' | 'resetDay'> {
  /**
   * The units that one client may consume in a window. 0 denies everything, and Infinity nothing.
   * @default 5, but required inside `limits`
   */
  limit: number | FromRequest<number>
  /**
   * The period that `limit` applies to: a duration, `'calendar-day'`, `'calendar-week'` or `'calendar-month'`.
   * Each has its own count.
   * @default '1m'
   */
  window?: Duration | FromRequest<Duration> | undefined
  /** Another name for `window`. */
  windowMs?: Duration | FromRequest<Duration> | undefined
  /**
   * The size of a token bucket: the most units that can be consumed at once.
   * @default limit
   */
  burst?: number | FromRequest<number>
  /**
   * The day on which a `'calendar-month'` starts. In a month that is too short for it, the last day stands in.
   * @default 1
   */
  resetDay?: number | FromRequest<number>
  /**
   * The units that a request consumes, or an estimate that `req.rateLimit.settle` corrects.
   * @default 1
   */
  cost?: number | FromRequest<number>
  /**
   * Identifies the client. If it returns no id, the address is used and the mistake reported once.
   * @default the client's address
   */
  keyGenerator?: FromRequest<ClientKey | null | undefined>
}

export interface RateLimitOptions
  extends Omit<LimiterOptions, 'limit' | 'limits' | 'window' | 'burst' | 'resetDay'>,
    Partial<RequestLimit> {
  /**
   * Several limits in place of `limit`. If any of them denies a request, none is charged.
   * @default one limit
   */
  limits?: RequestLimit[]
  /** Another name for `limit`. */
  max?: number | FromRequest<number>
  /**
   * Counts apart from live limiters and publishes denials, but lets every request pass. It sets the headers and
   * `req.rateLimit` only where no live limiter does.
   * @default false
   */
  dryRun?: boolean
  /**
   * IPv6 addresses that share a prefix of this many bits count as one client. False counts each address separately.
   * @default 56
   */
  ipv6Subnet?: number | false | FromRequest<number | false>
  /**
   * Lets a request pass uncounted.
   * @default none is skipped
   */
  skip?: FromRequest<boolean>
  /**
   * Refunds a request that succeeded.
   * @default false
   */
  skipSuccessfulRequests?: boolean
  /**
   * Refunds a request that failed. The handler's own status decides, even if the client has left.
   * @default false
   */
  skipFailedRequests?: boolean
  /**
   * Tells success from failure, once the response has ended.
   * @default a status below 400
   */
  requestWasSuccessful?: FromRequest<boolean>
  /**
   * The status of a denial.
   * @default 429
   */
  statusCode?: number
  /**
   * The body of a denial, for `res.send`.
   * @default 'Too many requests, please try again later.'
   */
  message?: FromRequest<unknown> | string | object
  /**
   * Answers a denied request.
   * @default sends `statusCode` and `message`
   */
  handler?: (req: Request, res: Response, next: NextFunction, options: OptionsInUse) => unknown
  /**
   * Sends `X-RateLimit-Limit`, `-Remaining` and `-Reset`.
   * @default true
   */
  legacyHeaders?: boolean
  /** Another name for `legacyHeaders`. */
  headers?: boolean
  /**
   * Sends the `RateLimit` headers of that IETF draft. True means `'draft-6'`.
   * @default false
   */
  standardHeaders?: boolean | Draft
  /**
   * The limit's name in the headers of draft 8.
   * @default `name`, else such as '100-in-15min'
   */
  identifier?: string | FromRequest<string>
  /**
   * The seconds to send as `Retry-After`.
   * @default the time until the request can pass
   */
  retryAfter?: number | FromRequest<number>
  /**
   * The property of `req` that gets the limit's state.
   * @default 'rateLimit'
   */
  requestPropertyName?: string
  /**
   * True means `onOutage: 'allow'`, and false `'deny'`.
   * @default `onOutage` decides
   */
  passOnStoreError?: boolean
  /**
   * Turns off all checks for mistakes in the deployment, or single ones by name.
   * @default true
   */
  validate?: boolean | Validations
  /**
   * Its `error` method is used if there is no `onError`.
   * @default process warnings
   */
  logger?: { error(error: unknown): void }
}

/** Options in which a function for `window` or `burst` has been replaced by its result. */
type Resolved<Options> = Omit<Options, 'window' | 'windowMs' | 'burst' | 'limits' | 'redis'> &
  Pick<Limit, 'window' | 'burst'> & { windowMs?: Duration | undefined }

/** What `handler` is given: the options with their defaults. With several limits, `windowMs` is the first one's. */
export type OptionsInUse = Resolved<RateLimitOptions> &
  Required<Pick<RateLimitOptions, 'statusCode' | 'message'>> & {
    windowMs: number
    limits?: Resolved<RequestLimit>[]
    redis: Client
  }

/** The state of the tightest limit: the one with the longest wait, or else the fewest units left. */
export interface RateLimitInfo {
  /** The limit that these figures describe: its `name`, or else one such as '100-in-15min'. */
  name: string
  limit: number
  /** The units in use, including this request's cost. It exceeds `limit` if the request is denied. */
  used: number
  remaining: number
  /** When `remaining` grows next. */
  resetTime: Date
  key: string
  /**
   * Corrects the request's charge to its real cost, even past the limit. With several limits, give each cost by name.
   * Only the first settlement of each limit counts. The response does not end before it is stored.
   */
  settle(cost: Costs): Promise<void>
}

export interface RateLimitRequestHandler extends RequestHandler {
  /** Clears the key's usage and block under every limit, or under those that `key` names. Rejects if Redis is unavailable. */
  resetKey(key: Keys): Promise<void>
  /** Denies the key for at least this long, or until a `resetKey`. Rejects if Redis is unavailable. */
  block(key: Keys, duration: Duration): Promise<void>
  /** The key's standing under every limit, or under those that `key` names. Rejects if Redis is unavailable. */
  inspect(key: Keys): Promise<LimitStatus[]>
  /** The key's usage under its tightest limit, or undefined if it has none. Rejects if Redis is unavailable. */
  getKey(key: Keys): Promise<{ totalHits: number; resetTime: Date } | undefined>
}

declare global {
  namespace Express {
    interface Request {
      /** Set by `rateLimit()`, unless it skipped the request. */
      rateLimit?: RateLimitInfo
    }
  }
}
