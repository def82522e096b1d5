// Each unnamed limiter has counts of its own, so a handler that creates one for every request would limit nothing.
import { LRUCache } from 'lru-cache'
import { KitError } from '../../shared/errors'
import { getOrAdd } from '../../shared/maps'
import { performance } from '../../shared/timers'

export const CREATED_IN_HANDLER =
  'A limiter was created during a request. Without a name, each new one counts from zero. Create it once, at start-up'

/** Matches the stack frame in which Express 5 or 4 calls a handler. */
const HANDLER_FRAME = /Layer\.handle(Request| \[as handle_request\])/

const MAX_CALL_SITES = 1000
const MAX_TALLY_BYTES = 1_000_000

/** A client may meet this many new limiters whatever the limit, because an app may create one for each route or tenant. */
const ALWAYS_ALLOWED = 3

/** What one call asks of one limit. */
export interface Demand {
  key: string
  cost: number
  limit: number
  windowMs: number
}

/** A call stack that creates unnamed limiters with equal settings. */
interface CallSite {
  isUsed: boolean
  /** Whether one of its limiters has seen its first client again, which shows that the app keeps them. */
  keepsLimiters: boolean
  /** For each client, what the first calls of all these limiters have let through. */
  tallies?: LRUCache<string, { limiters: number; units: number; endsAt: number }>
}

const callSitesByClient = new WeakMap<object, LRUCache<string, CallSite>>()

/** Where a limiter was created, and whether that place creates a new one for every request. */
export class Origin {
  /** After an `await`, Express is no longer on the stack. A handler then shows itself by creating a used limiter again. */
  readonly isInHandler: boolean
  /** Whether new limiters may refuse a client. A dry run and `validate` turn that off. */
  mayRefuse = true
  readonly #apiName: string
  /** Undefined for a limiter that is not watched: it has a name, or its first use showed that it may refuse nobody. */
  #site: CallSite | undefined
  #isJustCreated = true
  /** Whether Express was on the stack, or the first call came in the tick that created the limiter. */
  #isMadeOnDemand: boolean
  #firstKey: string | undefined

  /** `description` is given for an unnamed limiter. */
  constructor(apiName: string, client: object, description?: string) {
    const { stack = '' } = new Error()
    const sites = getOrAdd(callSitesByClient, client, () => new LRUCache<string, CallSite>({ max: MAX_CALL_SITES }))
    this.#apiName = apiName
    if (description)
      this.#site = getOrAdd<string, CallSite>(sites, description + stack, () => ({
        isUsed: false,
        keepsLimiters: false,
      }))
    this.#isMadeOnDemand = HANDLER_FRAME.test(stack)
    this.isInHandler = this.#isMadeOnDemand || this.#site?.isUsed === true
    queueMicrotask(() => {
      this.#isJustCreated = false
    })
  }

  /** For the functions without `validate`. A limiter with a name is not reported, since it keeps its counts. */
  reportIfInHandler(report: (error: KitError) => void): void {
    if (this.#site && this.isInHandler) report(this.#createError())
  }

  /** Returns whether the limiter is called in the same tick that created it, as a handler does and start-up code does not. */
  noteCall(): boolean {
    if (this.#isJustCreated) this.#isMadeOnDemand = true
    return this.#isJustCreated
  }

  /** Whether `admit` has to be told of a use. */
  get isInDoubt(): boolean {
    return this.#site?.keepsLimiters === false
  }

  /**
   * Throws if a client would pass its limit only because each of its calls meets a new limiter. Those limiters cannot
   * simply share counts, since an app that keeps one for each tenant needs them apart.
   * Returns a function that takes the demands back.
   */
  admit(demands: Demand[]): (() => void) | undefined {
    const site = this.#site as CallSite
    const key = demands[0]?.key
    if (this.#firstKey !== undefined) {
      site.keepsLimiters = key === this.#firstKey
      return undefined
    }
    this.noteCall()
    this.#firstKey = key
    site.isUsed = true
    if (!this.#isMadeOnDemand || !this.mayRefuse) {
      this.#site = undefined
      return undefined
    }

    site.tallies ??= new LRUCache({ maxSize: MAX_TALLY_BYTES, sizeCalculation: (_, key) => 100 + key.length })
    const { tallies } = site
    const now = performance.now()
    const entries = demands.map(({ key, cost, limit, windowMs }) => {
      const found = tallies.get(key)
      const tally = found && now < found.endsAt ? found : { limiters: 0, units: 0, endsAt: now + windowMs }
      tallies.set(key, tally)
      if (tally.limiters >= ALWAYS_ALLOWED && cost <= limit && tally.units + cost > limit) throw this.#createError(429)
      return { tally, cost }
    })
    const add = (sign: 1 | -1) => {
      for (const { tally, cost } of entries) {
        tally.limiters += sign
        tally.units += sign * cost
      }
    }
    add(1)
    return () => add(-1)
  }

  #createError(status?: number): KitError {
    return new KitError('ERK_LIMITER_IN_HANDLER', `${this.#apiName}: ${CREATED_IN_HANDLER}`, { status })
  }
}
