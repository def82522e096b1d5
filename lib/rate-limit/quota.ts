import type { KitError } from '../shared/errors'
import type { Plan, Policy } from './policy'

/** A policy applied to one client, such as "100 a minute for 192.0.2.1". A request has one quota for each policy. */
export interface Quota {
  policy: Policy
  plan: Plan
  clientKey: string
  /** The units that the request asks of this quota. */
  cost: number
  /** The Redis key of the client, and the label of this count in it. */
  key: string
  label: string
}

/** A quota's usage after a check. */
export interface QuotaState {
  quota: Quota
  used: number
  /** The time until the count makes more units available, whatever the block. It is 0 if none are in use. */
  refillMs: number
  /** The time until this quota allows the cost: 0 if it does now, Infinity if the cost exceeds its capacity. */
  retryAfterMs: number
  /** The time until the client's block ends, or 0 if there is none. */
  blockedMs: number
  /** Where and when the units were charged, if they were. */
  receipt: Receipt | undefined
}

/** What a settlement needs to find the window that was charged. `time` is on the clock of the store. */
export interface Receipt {
  store: 'redis' | 'memory'
  time: number
}

/** A check either charges the cost if it is allowed (`'consume'`), or only says whether it would be (`'peek'`). */
export type CheckMode = 'consume' | 'peek'

export interface Decision {
  allowed: boolean
  /** One state for each quota, in the same order. */
  states: QuotaState[]
  /** The state that the client is told about: see `tighter`. */
  tightest: QuotaState
  /** Set if Redis failed and `onOutage` is `'allow'` or `'deny'`, so that nothing was counted. */
  outage: KitError | undefined
}

/** A request is allowed only if none of its quotas makes it wait. */
export function decide(states: QuotaState[], outage?: KitError): Decision {
  const tightest = states.reduce(tighter)
  return { allowed: isAllowed(tightest), states, tightest, outage }
}

/** Picks the state with the longer wait. A tie goes to the fewest units left, and then to the later reset. */
export function tighter(a: QuotaState, b: QuotaState): QuotaState {
  const order =
    a.retryAfterMs - b.retryAfterMs || remainingUnits(b) - remainingUnits(a) || timeUntilReset(a) - timeUntilReset(b)
  return order >= 0 ? a : b
}

export function isAllowed({ retryAfterMs }: QuotaState): boolean {
  return retryAfterMs === 0
}

/** An unlimited quota counts nothing, but it can be blocked. */
export function isLimited({ plan }: Quota): boolean {
  return plan.limit !== Infinity
}

export function unusedState(quota: Quota): QuotaState {
  return { quota, used: 0, refillMs: 0, retryAfterMs: 0, blockedMs: 0, receipt: undefined }
}

/** The units that cannot be consumed now. A blocked quota counts as full. */
export function unavailableUnits({ quota, used, blockedMs }: QuotaState): number {
  return blockedMs > 0 && isLimited(quota) ? Math.max(used, quota.plan.capacity) : used
}

export function remainingUnits({ quota, used, blockedMs }: QuotaState): number {
  return blockedMs > 0 ? 0 : Math.max(0, quota.plan.capacity - used)
}

/** The time until `remainingUnits` grows. */
export function timeUntilReset({ quota, used, refillMs, blockedMs }: QuotaState): number {
  return blockedMs > 0 && used < quota.plan.capacity ? blockedMs : Math.max(blockedMs, refillMs)
}

/** The usage at which one more unit is available. A lowered limit or a settlement can leave usage above the capacity. */
export function refillTarget(used: number, capacity: number): number {
  return Math.min(used, capacity || used) - 1
}
