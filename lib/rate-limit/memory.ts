// What a process knows of its clients, and how it counts on from there while Redis is unavailable. All times are from
// `performance.now()`.
import { createLru } from '../shared/maps'
import type { Plan } from './policy'
import { type CheckMode, isLimited, type Quota, type QuotaState, refillTarget, unusedState } from './quota'

const MAX_CLIENTS = 10_000
/** Above the most limits that a limiter can have, to allow for several windows of each. */
const MAX_COUNTS_PER_CLIENT = 200

/** One count of one client. */
interface Entry {
  limitId: string
  counter: string
  /** What Redis last said, and when. `used` is 0 once the tally has taken it over. */
  used: number
  refillAt: number
  learnedAt: number
  blockedUntil: number
  /** Exists from the first outage on. */
  tally: Tally | undefined
}

export class Memory {
  readonly #byKey = createLru<Entry[]>(MAX_CLIENTS)

  /** Takes note of an answer from Redis. Returns whether Redis has lost units that were still to count. */
  learn({ quota, used, refillMs, blockedMs }: QuotaState, now: number): boolean {
    const entry = used > 0 || blockedMs > 0 ? this.#entryOf(quota) : this.#find(quota)
    if (!entry) return false
    const isLost = used <= quota.cost && entry.used > 0 && entry.refillAt > now
    entry.used = used
    entry.refillAt = now + refillMs
    entry.learnedAt = now
    entry.blockedUntil = blockedMs > 0 ? now + blockedMs : 0
    return isLost
  }

  hasLearned(quota: Quota): boolean {
    return Boolean(this.#find(quota)?.learnedAt)
  }

  /** Does what the check script does, for this process alone. */
  check(quotas: Quota[], mode: CheckMode, now: number): QuotaState[] {
    const states = quotas.map((quota) => {
      const { cost, plan, policy } = quota
      const room = plan.capacity - cost
      const waitMs = room < 0 ? Infinity : isLimited(quota) ? this.#tallyOf(quota, now, false).timeUntil(room, now) : 0
      const startsBlock = mode === 'consume' && waitMs > 0 && waitMs < Infinity && this.#timeBlocked(quota, now) === 0
      if (startsBlock && policy.blockFor) this.block(quota, policy.blockFor, now)
      const blockedMs = this.#timeBlocked(quota, now)
      return { ...unusedState(quota), blockedMs, retryAfterMs: Math.max(waitMs, blockedMs) }
    })
    const charges = mode === 'consume' && states.every(({ retryAfterMs }) => retryAfterMs === 0)

    return states.map((state) => {
      const { quota } = state
      if (!isLimited(quota)) return state
      const tally = this.#tallyOf(quota, now, charges)
      if (charges && quota.cost > 0) tally.consume(quota.cost, now)
      const used = tally.used(now)
      const refillMs = used > 0 ? tally.timeUntil(refillTarget(used, quota.plan.capacity), now) : 0
      return { ...state, used, refillMs, receipt: charges ? { store: 'memory', time: now } : undefined }
    })
  }

  /** Charges more units, or refunds some of the charge made at `chargedAt` if `units` is negative. */
  adjust(quota: Quota, units: number, chargedAt: number, now: number): void {
    const tally = this.#tallyOf(quota, now, true)
    if (units > 0) tally.consume(units, now)
    else tally.refund(-units, chargedAt, now)
  }

  block(quota: Quota, blockedMs: number, now: number): void {
    const entry = this.#entryOf(quota)
    entry.blockedUntil = Math.max(entry.blockedUntil, now + blockedMs)
  }

  reset({ key, policy }: Quota): void {
    const entries = this.#byKey.get(key)?.filter(({ limitId }) => limitId !== policy.id)
    if (entries) this.#byKey.set(key, entries)
  }

  clear(): void {
    this.#byKey.clear()
  }

  #timeBlocked({ key, policy }: Quota, now: number): number {
    const own = this.#byKey.get(key)?.filter(({ limitId }) => limitId === policy.id) ?? []
    return Math.max(0, ...own.map(({ blockedUntil }) => Math.ceil(blockedUntil - now)))
  }

  /** Redis never hears of what an outage let through, so the higher of the two counts goes on. */
  #tallyOf(quota: Quota, now: number, willChange: boolean): Tally {
    const { plan } = quota
    const create = () => (plan.algorithm === 'token-bucket' ? new Bucket(plan) : new Runs(plan))
    const entry = willChange ? this.#entryOf(quota) : this.#find(quota)
    if (!entry) return create()
    entry.tally ??= create()
    if (entry.used > 0) {
      const learned = create()
      learned.restore(entry)
      if (learned.used(now) > entry.tally.used(now)) entry.tally = learned
      entry.used = 0
    }
    entry.tally.plan = plan
    return entry.tally
  }

  #find({ key, policy, plan }: Quota): Entry | undefined {
    const entries = this.#byKey.get(key)
    if (entries)
      for (const entry of entries) if (entry.counter === plan.counter && entry.limitId === policy.id) return entry
    return undefined
  }

  #entryOf(quota: Quota): Entry {
    const found = this.#find(quota)
    if (found) return found
    const { key, policy, plan } = quota
    const known = { used: 0, refillAt: 0, learnedAt: 0, blockedUntil: 0 }
    const entry = { limitId: policy.id, counter: plan.counter, ...known, tally: undefined }
    this.#byKey.set(key, [entry, ...(this.#byKey.get(key)?.slice(0, MAX_COUNTS_PER_CLIENT) ?? [])])
    return entry
  }
}

/** A count in this process. Its methods are those of an `Algorithm`. */
interface Tally {
  plan: Plan
  /** Starts from what Redis last said. */
  restore(known: Entry): void
  used(now: number): number
  /** 0 if usage is at `target` or below. */
  timeUntil(target: number, now: number): number
  consume(units: number, now: number): void
  refund(units: number, chargedAt: number, now: number): void
}

/** Units that come back together: a fixed window has one run, and a sliding window one for each sixtieth. */
class Runs implements Tally {
  #runs: { startedAt: number; endsAt: number; units: number }[] = []

  constructor(public plan: Plan) {}

  /** Redis told only when the next unit comes back. The others may have been spent just before its answer. */
  restore({ used, refillAt, learnedAt }: Entry): void {
    const { algorithm, capacity, window } = this.plan
    const later = refillTarget(used, capacity)
    const lastEnd = algorithm === 'fixed-window' ? refillAt : Math.max(refillAt, learnedAt + window.ms)
    this.#runs = [
      { startedAt: -Infinity, endsAt: refillAt, units: used - later },
      { startedAt: -Infinity, endsAt: lastEnd, units: later },
    ]
  }

  used(now: number): number {
    this.#runs = this.#runs.filter(({ endsAt, units }) => endsAt > now && units > 0)
    return this.#runs.reduce((sum, { units }) => sum + units, 0)
  }

  timeUntil(target: number, now: number): number {
    let left = this.used(now)
    if (left <= target) return 0
    const run = this.#runs.find(({ units }) => {
      left -= units
      return left <= target
    })
    return Math.ceil((run?.endsAt ?? now) - now)
  }

  consume(units: number, now: number): void {
    const { algorithm, window } = this.plan
    const last = this.used(now) > 0 ? this.#runs.at(-1) : undefined
    window.moveTo?.(Date.now())
    const endsAt = now + (window.endsAt ? window.endsAt - Date.now() : window.ms)
    if (last && algorithm === 'fixed-window') last.units += units
    else if (last && now - last.startedAt < window.ms / 60) Object.assign(last, { endsAt, units: last.units + units })
    else this.#runs.push({ startedAt: now, endsAt, units })
  }

  refund(units: number, chargedAt: number): void {
    const run = this.#runs.findLast(({ startedAt }) => startedAt <= chargedAt)
    if (run) run.units = Math.max(0, run.units - units)
  }
}

class Bucket implements Tally {
  /** The tokens that it lacked at `#updatedAt`. It can be a fraction. */
  #taken = 0
  #updatedAt = 0
  #lastFull = 0

  constructor(public plan: Plan) {}

  restore({ used, refillAt, learnedAt }: Entry): void {
    this.#taken = Math.min(used, refillTarget(used, this.plan.capacity) + this.#tokensIn(refillAt - learnedAt))
    this.#updatedAt = learnedAt
  }

  used(now: number): number {
    return Math.ceil(this.#takenAt(now))
  }

  timeUntil(target: number, now: number): number {
    const excess = this.#takenAt(now) - target
    return excess > 0 ? Math.ceil(excess / this.#tokensIn(1)) : 0
  }

  consume(units: number, now: number): void {
    const taken = this.#takenAt(now)
    if (taken === 0) this.#lastFull = now
    this.#taken = taken + units
    this.#updatedAt = now
  }

  refund(units: number, chargedAt: number, now: number): void {
    if (chargedAt >= this.#lastFull) this.consume(-units, now)
  }

  #takenAt(now: number): number {
    return Math.max(0, this.#taken - this.#tokensIn(now - this.#updatedAt))
  }

  #tokensIn(ms: number): number {
    return (ms * Math.max(1, this.plan.limit)) / this.plan.window.ms
  }
}
