import { commonOptions } from '../redis/scoped-client'
import { KitError } from '../shared/errors'
import {
  badOption,
  boolean,
  callable,
  delay,
  durationOrZero,
  integer,
  listOf,
  oneOf,
  optional,
  type Parser,
  parseOptions,
  periodOrZero,
  record,
  type Settings,
  storedName,
  text,
} from '../shared/validate'
import { type AlgorithmName, algorithms } from './algorithms'
import { parseSubnet } from './client-key'
import type { ConcurrencyLimitOptions, SemaphoreOptions } from './concurrency/types'
import { count, MAX_COUNT, parseLimit } from './policy'
import type { Draft, FromRequest, LimiterOptions, RateLimitOptions } from './types'
import { parseValidate } from './validations'
import { parseResetDay, parseTimeZone, parseWindow, parseWindowMs } from './window'

/** The names that start each function's error messages. */
export const RATE_LIMIT = 'rateLimit()'
export const CREATE_LIMITER = 'createLimiter()'
export const CONCURRENCY_LIMIT = 'concurrencyLimit()'
export const CREATE_SEMAPHORE = 'createSemaphore()'

/** Stands for a function in a limiter's recorded definition. */
export const PER_REQUEST = 'per request'

const MAX_LIMITS = 100

const parseOnOutage = oneOf('local', 'allow', 'deny')
export const parseBurst = integer(1, MAX_COUNT)

/** The options that both functions take for the limiter as a whole. */
const sharedOptions = { ...commonOptions, onOutage: optional(parseOnOutage) }

/** The options of one limit. They are given at the top level, or in each entry of `limits`. */
const limitOptions = {
  name: optional(storedName),
  algorithm: optional(oneOf(...(Object.keys(algorithms) as AlgorithmName[]))),
  window: optional(parseWindow),
  timeZone: optional(parseTimeZone),
  resetDay: optional(parseResetDay),
  burst: optional(parseBurst),
  blockFor: optional(periodOrZero),
  limit: optional(parseLimit),
}

const requestLimitOptions = {
  ...limitOptions,
  limit: optional(orFunction(parseLimit)),
  window: optional(orFunction(parseWindow)),
  windowMs: optional(orFunction(parseWindowMs)),
  burst: optional(orFunction(parseBurst)),
  resetDay: optional(orFunction(parseResetDay)),
  cost: optional(orFunction(count)),
  keyGenerator: optional(callable<FromRequest<unknown>>),
}

/** The options that `rateLimit()` and `concurrencyLimit()` share. */
const requestOptions = {
  keyGenerator: requestLimitOptions.keyGenerator,
  ipv6Subnet: optional(orFromRequest(parseSubnet), 56),
  skip: optional(callable<FromRequest<unknown>>),
  statusCode: optional(integer(200, 599), 429),
  message: (value: unknown = 'Too many requests, please try again later.') => value,
  validate: parseValidate,
}

const limiterOptions = {
  ...sharedOptions,
  ...limitOptions,
  limits: limitList({ ...limitOptions, cost: optional(count) }),
}

const middlewareOptions = {
  ...sharedOptions,
  ...requestLimitOptions,
  ...requestOptions,
  limits: limitList(requestLimitOptions),
  max: requestLimitOptions.limit,
  cost: optional(orFunction(count), 1),
  dryRun: optional(boolean, false),
  skipSuccessfulRequests: optional(boolean, false),
  skipFailedRequests: optional(boolean, false),
  requestWasSuccessful: optional(callable<FromRequest<unknown>>),
  handler: optional(callable<RateLimitOptions['handler']>),
  legacyHeaders: optional(boolean),
  headers: optional(boolean),
  standardHeaders: optional(parseDraft, false),
  identifier: optional(orFromRequest(text)),
  retryAfter: optional(orFromRequest(parseSeconds)),
  requestPropertyName: optional(text, 'rateLimit'),
  passOnStoreError: optional(boolean),
  logger: optional(parseLogger),
}

const slotOptions = {
  ...commonOptions,
  name: limitOptions.name,
  wait: optional(durationOrZero, 0),
  maxQueue: optional(integer(0, 10_000), 100),
  maxHold: optional(delay, 15 * 60_000),
  onOutage: optional(parseOnOutage, 'local'),
}

const recordedLimitOptions = {
  ...limitOptions,
  name: optional(String),
  limit: orRecordedFunction(parseLimit),
  window: optional(orRecordedFunction(parseWindowMs)),
  burst: optional(orRecordedFunction(parseBurst)),
  resetDay: optional(orRecordedFunction(parseResetDay)),
  blockFor: optional(durationOrZero),
  subnet: optional((value, name) => (value === 'any' ? ('any' as const) : parseSubnet(value, name))),
  isListed: boolean,
}

export type SlotSettings = Settings<typeof slotOptions> & { limit: unknown }

export function parseSemaphoreOptions(options: SemaphoreOptions) {
  return parseOptions(CREATE_SEMAPHORE, options, { ...slotOptions, limit: parseLimit })
}

export function parseConcurrencyOptions(options: ConcurrencyLimitOptions) {
  return parseOptions(CONCURRENCY_LIMIT, options, {
    ...slotOptions,
    ...requestOptions,
    limit: orFromRequest(parseLimit),
    handler: optional(callable<ConcurrencyLimitOptions['handler']>),
  })
}

export function parseRecordedLimit(limit: unknown) {
  return parseOptions('A recorded limit', limit, recordedLimitOptions)
}

export function parseLimiterOptions(options: LimiterOptions) {
  return parseOptions(CREATE_LIMITER, options, limiterOptions)
}

export type MiddlewareSettings = ReturnType<typeof parseMiddlewareOptions>

/** Parses the options of `rateLimit()`, and translates those that have express-rate-limit's names. */
export function parseMiddlewareOptions(options: RateLimitOptions) {
  if ((options as { store?: unknown } | undefined)?.store)
    throw new KitError(
      'ERK_UNKNOWN_OPTION',
      `${RATE_LIMIT} has no option store. Give it redis, an ioredis client, instead`,
    )
  const given = parseOptions(RATE_LIMIT, options, middlewareOptions)
  const { limits, onOutage, passOnStoreError } = given

  if (onOutage && passOnStoreError !== undefined)
    throw badOption(`${RATE_LIMIT} option passOnStoreError`, 'left out when onOutage is given')
  if (limits && given.identifier)
    throw badOption(`${RATE_LIMIT} option identifier`, 'given as the name of each of limits')

  // Only a limit without a `keyGenerator` is sure to use the limiter's subnet.
  const subnetOf = ({ keyGenerator = given.keyGenerator }) =>
    keyGenerator || typeof given.ipv6Subnet === 'function' ? ('any' as const) : given.ipv6Subnet

  return {
    ...given,
    subnet: subnetOf(given),
    limit: resolveAlias(given, 'limit', 'max') ?? (limits ? undefined : 5),
    hasDefaultLimit: !limits && (given.limit ?? given.max) === undefined,
    window: resolveAlias(given, 'window', 'windowMs'),
    limits: limits?.map((entry) => ({
      ...entry,
      subnet: subnetOf(entry),
      window: resolveAlias(entry, 'window', 'windowMs'),
    })),
    legacyHeaders: resolveAlias(given, 'legacyHeaders', 'headers') ?? true,
    onOutage: passOnStoreError === undefined ? onOutage : passOnStoreError ? ('allow' as const) : ('deny' as const),
    onError: given.onError ?? given.logger,
    refunds: given.skipSuccessfulRequests || given.skipFailedRequests,
  }
}

/** Returns the value of an option that has two names. Giving both is refused, unless they agree. */
function resolveAlias<Given, Name extends keyof Given & string>(given: Given, name: Name, alias: Name): Given[Name] {
  const value = given[name] ?? given[alias]
  if (value === (given[alias] ?? value)) return value
  throw badOption(`${RATE_LIMIT} option ${alias}`, `left out when ${name} is given, since both mean the same`)
}

/** Makes the parser for `limits`: a list of objects, each with the options in `parsers`. */
function limitList<Parsers extends Record<string, Parser<unknown>>>(
  parsers: Parsers,
): Parser<Settings<Parsers>[] | undefined> {
  const parseEntries = listOf((entry, name) => parseOptions(name, record(entry, name), parsers))
  return optional((value, name) => {
    const entries = parseEntries(value, name)
    if (entries.length > 0 && entries.length <= MAX_LIMITS) return entries
    throw badOption(name, `a list of 1 to ${MAX_LIMITS} limits`)
  })
}

/** Lets an option also be a function of the request. Each result of the function goes through `parse`. */
function orFromRequest<Value>(parse: Parser<Value>): Parser<Value | FromRequest<Value>> {
  return (value, name) => {
    if (typeof value !== 'function') return parse(value, name)
    return async (req, res) => parse(await value(req, res), `the result of ${name}`)
  }
}

/** Lets an option also be a function, which is kept as it is because `handler` receives it. Its caller parses the results. */
function orFunction<Value>(parse: Parser<Value>): Parser<Value | FromRequest<unknown>> {
  return (value, name) => (typeof value === 'function' ? (value as FromRequest<unknown>) : parse(value, name))
}

function orRecordedFunction<Value>(parse: Parser<Value>): Parser<Value | (() => void)> {
  return (value, name) => (value === PER_REQUEST ? () => {} : parse(value, name))
}

function parseDraft(value: unknown, name: string): Draft | false {
  if (/draft/i.test(String(value))) return oneOf('draft-6', 'draft-7', 'draft-8')(value, name)
  return boolean(value, `${name}, if not a draft such as 'draft-8',`) && 'draft-6'
}

function parseSeconds(value: unknown, name: string): number {
  return count(typeof value === 'number' ? Math.ceil(value) : value, name)
}

function parseLogger(value: unknown, name: string): (error: KitError) => unknown {
  const write = callable<(error: KitError) => unknown>(record(value, name).error, `${name}.error`)
  return write.bind(value)
}
