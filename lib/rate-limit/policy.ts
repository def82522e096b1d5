import { KitError } from '../shared/errors'
import { badOption, integer, isWord } from '../shared/validate'
import { type AlgorithmName, algorithms } from './algorithms'
import { escapeField, formatLabel } from './sections'
import { DAY_MS, getWindow, type Window, type WindowSetting } from './window'

/** An integer in a structured header has at most 15 digits (RFC 9651, section 3.3.1). */
export const MAX_COUNT = 999_999_999_999_999

const DEFAULT_WINDOW_MS = 60_000

export const count = integer(0, MAX_COUNT)

/** A count, or Infinity for no limit. */
export function parseLimit(value: unknown, name: string): number {
  return value === Infinity || isWord(value, 'infinity') ? Infinity : count(value, name)
}

type PerRequest = (...args: never[]) => unknown

/** The parsed options of one limit. Durations are in milliseconds. */
export interface LimitSettings {
  name?: string
  algorithm?: AlgorithmName
  limit?: number | PerRequest
  window?: WindowSetting | PerRequest
  burst?: number | PerRequest
  resetDay?: number | PerRequest
  timeZone?: string
  blockFor?: number
  /** How a request's address becomes its key: by this prefix length, or in any way. Outside HTTP, keys are not addresses. */
  subnet?: number | false | 'any'
}

/** What a policy's functions returned for one request. */
export interface Terms {
  limit?: number
  window?: WindowSetting
  burst?: number
  resetDay?: number
}

/** What a policy allows one client. It differs between clients if the policy has functions of the request. */
export interface Plan {
  algorithm: AlgorithmName
  window: Window
  /** Infinity if there is no limit. */
  limit: number
  /** The most units that can be in use at once: a token bucket's `burst`, or else the limit. */
  capacity: number
  /** False for a stand-in, under which a count can be read though the client's limit is not known. */
  isKnown: boolean
  /** The algorithm and the window. Each pair has its own count. */
  counter: string
  /** The label of a client's count: see `sections.ts`. */
  label: string
  /** The longest that a count or a block lasts after its last charge. */
  lifetimeMs: number
}

/** One configured limit, such as "100 a minute". `limit`, `window` and `burst` are undefined if they are functions. */
export class Policy {
  readonly name: string | undefined
  /** Tells it from the limiter's other limits in Redis. It is empty for a limiter without `limits`. */
  readonly id: string
  readonly algorithm: AlgorithmName
  readonly limit: number | undefined
  readonly window: WindowSetting | undefined
  readonly burst: number | undefined
  readonly blockFor: number
  /** The plan of all clients, unless the policy has a function of the request. */
  readonly fixedPlan: Plan | undefined

  /** `isListed` says that it is an entry of `limits`. */
  constructor(
    readonly settings: LimitSettings,
    readonly isListed: boolean,
  ) {
    const { name, limit, window = DEFAULT_WINDOW_MS, burst, resetDay } = settings
    this.name = name
    this.algorithm = typeof window === 'string' ? 'fixed-window' : (settings.algorithm ?? 'sliding-log')
    this.limit = unlessFunction(limit)
    this.window = unlessFunction(window)
    this.burst = unlessFunction(burst)
    this.blockFor = settings.blockFor ?? 0
    this.id = !isListed ? '' : name ? `/${escapeField(name)}` : `=${this.describe()}`
    const isFixed = [limit, window, burst, resetDay].every((option) => typeof option !== 'function')
    this.fixedPlan = isFixed ? { ...this.plan(), isKnown: true } : undefined
  }

  /** Makes a plan from the results of the policy's functions, or a stand-in without them. */
  plan(terms: Terms = {}): Plan {
    const { limit = this.limit ?? 0, window: setting = this.window ?? DEFAULT_WINDOW_MS, burst = this.burst } = terms
    const resetDay = terms.resetDay ?? unlessFunction(this.settings.resetDay) ?? 1
    const window = getWindow(setting, this.settings.timeZone ?? 'UTC', resetDay)
    const algorithm = window.endsAt ? 'fixed-window' : this.algorithm
    // A limit of 0 denies everything and Infinity allows everything, whatever the burst.
    const capacity = algorithm === 'token-bucket' && limit > 0 && limit < Infinity ? (burst ?? limit) : limit
    const { code, windows } = algorithms[algorithm]
    const isKnown = terms.limit !== undefined
    const counter = `${code} ${window.id}`
    const label = formatLabel(this.id, counter, isKnown ? `${limit} ${capacity} ${resetDay}` : '')
    const lifetimeMs = Math.max(windows(limit, capacity) * window.ms, this.blockFor)
    return { algorithm, window, limit, capacity, isKnown, counter, label, lifetimeMs }
  }

  /** Stands for the policy in the name of a limiter that has none. Counts are stored under it, so it must not change. */
  describe(): string {
    const { window } = this.plan()
    const { tag } = algorithms[window.endsAt ? 'fixed-window' : (this.settings.algorithm ?? 'sliding-counter')]
    return `${tag}/${this.window ? window.id : 'any'}/${this.limit ?? 'any'}`
  }
}

function unlessFunction<Value>(option: Value | PerRequest): Value | undefined {
  return typeof option === 'function' ? undefined : option
}

/** Makes a limiter's one policy, or one for each of its `limits`, which inherit what they leave out. */
export function createPolicies(apiName: string, settings: LimitSettings & { limits?: LimitSettings[] }): Policy[] {
  const { limits } = settings
  if (!limits) return [createPolicy(apiName, settings)]
  for (const option of ['limit', 'burst'] as const)
    if (settings[option] !== undefined) throw badOption(`${apiName} option ${option}`, 'given inside each of limits')

  const policies = limits.map((entry, index) => createPolicy(`${apiName} option limits[${index}]`, entry, settings))
  for (const [index, { id, name }] of policies.entries()) {
    if (policies.findIndex((other) => other.id === id) === index) continue
    throw badOption(`${apiName} option limits[${index}] option name`, 'a name that no other of the limits has', name)
  }
  if (settings.resetDay && !policies.some(mayBeMonthly)) throw needsMonth(apiName)
  return policies
}

/** `label` starts every error message, as in `'rateLimit() option limits[0]'`. */
function createPolicy(label: string, own: LimitSettings, inherited?: LimitSettings): Policy {
  const { name, limit, burst, subnet } = own
  const { algorithm = inherited?.algorithm, window = inherited?.window, blockFor = inherited?.blockFor } = own
  const { timeZone = inherited?.timeZone, resetDay = inherited?.resetDay } = own
  if (limit === undefined) parseLimit(limit, `${label} option limit`)
  const settings: LimitSettings = { name, limit, burst, subnet, algorithm, window, blockFor, timeZone }
  if (window === 'calendar-month' || typeof window === 'function') settings.resetDay = resetDay
  const policy = new Policy(settings, inherited !== undefined)

  if (own.algorithm && own.algorithm !== policy.algorithm)
    throw badOption(`${label} option algorithm`, `'fixed-window' or left out for a calendar window`, own.algorithm)
  if (burst && policy.algorithm !== 'token-bucket')
    throw badOption(`${label} option burst`, `left out unless algorithm is 'token-bucket'`)
  if (own.timeZone && typeof policy.window === 'number')
    throw badOption(`${label} option timeZone`, `left out unless window is a calendar day, week or month`)
  if (own.resetDay && !mayBeMonthly(policy)) throw needsMonth(label)
  return policy
}

function mayBeMonthly({ window }: Policy): boolean {
  return window === undefined || window === 'calendar-month'
}

function needsMonth(label: string): KitError {
  return badOption(`${label} option resetDay`, `left out unless window is 'calendar-month'`)
}

/** Units of time: the length in milliseconds, the singular and the plural. */
const UNITS = [
  [DAY_MS, 'day', 'days'],
  [3_600_000, 'hr', 'hrs'],
  [60_000, 'min', 'min'],
] as const

/** Names a limit that has no name as express-rate-limit does, such as `100-in-15min`. */
export function describePlan({ limit, window: { setting, ms } }: Plan): string {
  if (typeof setting === 'string') return `${limit}-in-${setting}`
  const [length, singular, plural] = UNITS.find(([length]) => ms >= length) ?? [1000, 'sec', 'sec']
  return `${limit}-in-${ms / length}${ms > length ? plural : singular}`
}

export function costTooHigh(apiName: string, cost: number, capacity: number): KitError {
  const message = `${apiName} can never pass a cost of ${cost}: it allows ${capacity} at most. Lower the cost, or raise limit or burst`
  return new KitError('ERK_COST_TOO_HIGH', message)
}

export function unknownLimit(apiName: string, policies: Policy[], name: string): KitError {
  const names = policies.flatMap((policy) => policy.name ?? []).join(', ')
  return badOption(`${apiName} limit name`, `one that a limit has (${names || 'none has a name'})`, name)
}
