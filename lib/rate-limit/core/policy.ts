import { KitError } from '../../shared/errors'
import { getOrAdd } from '../../shared/maps'
import { badOption, integer, isWord } from '../../shared/validate'
import { type AlgorithmName, algorithms } from './algorithms'
import { type CalendarUnit, CalendarWindow, type Window, type WindowSetting } from './window'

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
interface LimitSettings {
  name?: string
  algorithm?: AlgorithmName
  limit?: number | PerRequest
  window?: WindowSetting | PerRequest
  burst?: number | PerRequest
  timeZone?: string
  blockFor?: number
}

/** A limiter's options describe one limit, or list several in `limits`. */
export interface PolicySettings extends LimitSettings {
  limits?: LimitSettings[]
}

/** What a policy allows one client. It differs between clients if the policy has functions of the request. */
export interface Plan {
  /** The algorithm's key kind, such as `'rc1'`. It also selects the algorithm in the Lua scripts. */
  kind: string
  window: Window
  /** Infinity if there is no limit. */
  limit: number
  /** The most units that can be in use at once: a token bucket's `burst`, or else the limit. */
  capacity: number
  maxCost: number
}

/** One configured limit, such as "100 a minute". `limit`, `window` and `burst` are undefined if they are functions. */
export class Policy {
  readonly name: string | undefined
  readonly limit: number | undefined
  readonly window: WindowSetting | undefined
  readonly burst: number | undefined
  readonly blockFor: number
  /** The plan of all clients, unless the policy has a function of the request. */
  readonly fixedPlan: Plan | undefined
  readonly #algorithm: AlgorithmName
  readonly #timeZone: string
  readonly #calendars = new Map<CalendarUnit, CalendarWindow>()

  /** `label` starts every error message, as in `'rateLimit() option limits[0]'`. `inherited` is the limiter's settings. */
  constructor(label: string, own: LimitSettings, inherited: LimitSettings = {}) {
    const { limit, burst, window = inherited.window ?? DEFAULT_WINDOW_MS } = own
    this.name = own.name
    this.limit = typeof limit === 'function' ? undefined : parseLimit(limit, `${label} option limit`)
    this.window = typeof window === 'function' ? undefined : window
    this.burst = typeof burst === 'function' ? undefined : burst
    this.blockFor = own.blockFor ?? inherited.blockFor ?? 0
    this.#timeZone = own.timeZone ?? inherited.timeZone ?? 'UTC'
    const isCalendar = typeof window === 'string'
    this.#algorithm = isCalendar ? 'fixed-window' : (own.algorithm ?? inherited.algorithm ?? 'sliding-counter')

    if (own.algorithm && own.algorithm !== this.#algorithm)
      throw badOption(`${label} option algorithm`, `'fixed-window' or left out for a calendar window`, own.algorithm)
    if (burst && this.#algorithm !== 'token-bucket')
      throw badOption(`${label} option burst`, `left out unless algorithm is 'token-bucket'`)
    if (own.timeZone && typeof window === 'number')
      throw badOption(`${label} option timeZone`, `left out unless window is 'calendar-day' or 'calendar-month'`)
    this.fixedPlan = [limit, window, burst].some((value) => typeof value === 'function') ? undefined : this.plan()
  }

  /** Makes a plan from the results of the policy's functions. A calendar window is a fixed window, with no burst. */
  plan(limit = this.limit ?? 0, setting = this.window ?? DEFAULT_WINDOW_MS, burst = this.burst): Plan {
    const isCalendar = typeof setting === 'string'
    const { kind, maxCost = MAX_COUNT } = algorithms[isCalendar ? 'fixed-window' : this.#algorithm]
    const window = isCalendar
      ? getOrAdd(this.#calendars, setting, () => new CalendarWindow(setting, this.#timeZone))
      : { id: `${setting}`, ms: setting, endsAt: 0 }
    // A limit of 0 denies everything and Infinity allows everything, whatever the burst.
    const capacity = isCalendar || limit === 0 || limit === Infinity ? limit : (burst ?? limit)
    return { kind, window, limit, capacity, maxCost }
  }

  /** Tells the policy from the limiter's others that have the same algorithm and window. Redis keys contain this text. */
  get id(): string {
    return this.name ? `/${this.name}` : `=${this.limit ?? 'any'}${this.window ? '' : '*'}`
  }

  /** Identifies a policy that has no name. An unnamed limiter's Redis keys contain this text, so it must not change. */
  describe(): string {
    const { kind, window } = this.plan()
    return `${kind}/${this.window ? window.id : 'any'}/${this.limit ?? 'any'}`
  }
}

/** Makes a limiter's policies. Entries of `limits` inherit `algorithm`, `window`, `timeZone` and `blockFor`. */
export function createPolicies(apiName: string, settings: PolicySettings): Policy[] {
  if (!settings.limits) return [new Policy(apiName, settings)]
  for (const option of ['limit', 'burst'] as const)
    if (settings[option] !== undefined) throw badOption(`${apiName} option ${option}`, 'given inside each of limits')

  const names = new Set<string>()
  return settings.limits.map((entry, index) => {
    const label = `${apiName} option limits[${index}]`
    const policy = new Policy(label, entry, settings)
    const name = policy.name ?? policy.describe()
    if (names.has(name)) throw badOption(`${label} option name`, 'a name that no other of the limits has', policy.name)
    names.add(name)
    return policy
  })
}

/** Units of time: the length in milliseconds, the singular and the plural. */
const UNITS = [
  [86_400_000, 'day', 'days'],
  [3_600_000, 'hr', 'hrs'],
  [60_000, 'min', 'min'],
] as const

/** Names a limit that has no name as express-rate-limit does, such as `100-in-15min`. */
export function describePlan({ limit, window: { id, ms, endsAt } }: Plan): string {
  if (endsAt) return `${limit}-in-${id.split('@')[0]}`
  const [length, singular, plural] = UNITS.find(([length]) => ms >= length) ?? [1000, 'sec', 'sec']
  return `${limit}-in-${ms / length}${ms > length ? plural : singular}`
}

/** Whether costs are given by the names of limits, and not as one number. */
export function isByName(costs: unknown): costs is Record<string, unknown> {
  return typeof costs === 'object' && costs !== null && Object.keys(costs).length > 0
}

/** Parses the cost of one call, whose maximum depends on the algorithm. */
export function parseCost(value: unknown, name: string, { maxCost }: Plan): number {
  return integer(0, maxCost)(value, name)
}

export function costTooHigh(apiName: string, cost: number, capacity: number): KitError {
  const message = `${apiName} can never pass a cost of ${cost}: it allows ${capacity} at most. Lower the cost, or raise limit or burst`
  return new KitError('ERK_COST_TOO_HIGH', message)
}
