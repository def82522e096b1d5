import type { Request, Response } from 'express'
import { addHooks, type Gate, type Hooks } from '../http/gate'
import { withTimeout } from '../shared/async'
import { KitError } from '../shared/errors'
import { traced } from '../shared/tracing'
import { badOption } from '../shared/validate'
import type { RateLimiter } from './limiter'
import { type MiddlewareSettings, RATE_LIMIT } from './options'
import { count, unknownLimit } from './policy'
import type { Quota, QuotaState, Receipt } from './quota'

/** What one quota has been charged for the request. Each receipt covers `units`. */
interface Account {
  quota: Quota
  charges: { units: number; receipt: Receipt }[]
  isSettled: boolean
}

/** Whether costs are given by the names of limits, and not as one number. */
export function isCostsByName(costs: unknown): costs is Record<string, unknown> {
  return typeof costs === 'object' && costs !== null && Object.keys(costs).length > 0
}

/** The charges of one check, which can be corrected afterwards. */
export class Reservation {
  readonly #accounts: Account[]
  /** Corrections run one after another, because each starts from the charges that the last one left. Never rejects. */
  corrected: Promise<unknown> | undefined

  /** `takesNumber` tells the quotas that a plain number settles. */
  constructor(
    readonly limiter: RateLimiter,
    states: QuotaState[],
    readonly takesNumber: (index: number) => boolean,
  ) {
    this.#accounts = states.map(({ quota, receipt }) => ({
      quota,
      charges: receipt ? [{ units: quota.cost, receipt }] : [],
      isSettled: false,
    }))
  }

  /** Corrects each named limit to its real cost, the first time that it is named. Rejects only for a bad cost. */
  @traced('rate-limit.settle')
  async settle(costs: unknown): Promise<void> {
    const unsettled = this.#parseCosts(costs).filter(([account]) => !account.isSettled)
    this.limiter.expectRefunds()
    await this.#correct(unsettled)
  }

  /** Takes back all charges, settled or not. Never rejects. */
  async refund(): Promise<void> {
    await this.#correct(this.#accounts.map((account) => [account, 0]))
  }

  #parseCosts(costs: unknown): [Account, number][] {
    const { apiName, policies } = this.limiter
    const name = `${apiName} settle() cost`
    if (isCostsByName(costs)) {
      return Object.entries(costs).map(([limitName, cost]) => {
        const account = this.#accounts.find(({ quota }) => quota.policy.name === limitName)
        if (account) return [account, count(cost, `${name} ${limitName}`)]
        throw unknownLimit(apiName, policies, limitName)
      })
    }
    const accounts = this.#accounts.filter((_, index) => this.takesNumber(index))
    if (accounts.length === 0) throw badOption(name, `given by each limit's name, as in { tokens: 1234 }`, costs)
    return accounts.map((account) => [account, count(costs, name)])
  }

  #correct(realCosts: [Account, number][]): Promise<unknown> {
    for (const [account] of realCosts) account.isSettled = true
    const correctAll = () => Promise.all(realCosts.map(([account, cost]) => this.#correctOne(account, cost)))
    this.corrected = this.corrected?.then(correctAll) ?? correctAll()
    return this.corrected
  }

  /** A refund goes to the window that paid. An excess is charged to the present window, since that is when it is known. */
  async #correctOne({ quota, charges }: Account, realCost: number): Promise<void> {
    const [first] = charges
    if (!first) return
    let excess = realCost - charges.reduce((sum, { units }) => sum + units, 0)
    try {
      for (const charge of charges.toReversed()) {
        const units = Math.min(charge.units, -excess)
        if (units <= 0) continue
        charge.units -= units
        excess += units
        await this.limiter.adjust(quota, -units, charge.receipt)
      }
      if (excess > 0) charges.push({ units: excess, receipt: await this.limiter.adjust(quota, excess, first.receipt) })
    } catch (error) {
      this.limiter.redis.report(error as KitError)
    }
  }
}

/**
 * Holds a response's end until its request's charge is corrected. The client's next request then sees the correction, and
 * a serverless platform does not freeze the process before it.
 */
export class Settlement implements Hooks {
  constructor(
    readonly req: Request,
    readonly res: Response,
    readonly settings: MiddlewareSettings,
    readonly reservation: Reservation,
  ) {
    addHooks(res, this)
  }

  /** A hang-up refunds nothing by itself, because the handler does its work all the same. */
  async beforeEnd({ status }: Gate): Promise<void> {
    const { refunds, timeout } = this.settings
    // The handler may settle just after it has ended the response, so this lets it return first.
    await Promise.resolve()
    // The wait is bounded, because `requestWasSuccessful` may itself wait for the response to finish.
    if (refunds) await withTimeout(this.#refundIfSkipped(status), 2 * timeout, () => {})
    await this.reservation.corrected
  }

  async #refundIfSkipped(status: number): Promise<void> {
    const { req, res, settings, reservation } = this
    try {
      const { requestWasSuccessful } = settings
      const succeeded = requestWasSuccessful ? await requestWasSuccessful(req, res) : status < 400
      if (succeeded ? settings.skipSuccessfulRequests : settings.skipFailedRequests) await reservation.refund()
    } catch (cause) {
      const message = `${RATE_LIMIT} option requestWasSuccessful threw, so the request stays counted`
      reservation.limiter.redis.report(new KitError('ERK_CALLBACK_FAILED', message, { cause }))
    }
  }
}
