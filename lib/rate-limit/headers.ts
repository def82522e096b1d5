import type { Response } from 'express'
import { describePlan } from './policy'
import { type Decision, isLimited, type QuotaState, remainingUnits, tighter, timeUntilReset } from './quota'
import type { Draft } from './types'

const HEADER_NAME = /^(x-)?ratelimit(-|$)/

interface HeaderSettings {
  legacyHeaders: boolean
  standardHeaders: Draft | false
  dryRun: boolean
}

/** What one of the limiters on a request's path has decided. */
export interface Check {
  settings: HeaderSettings
  decision: Decision
}

const CHECKS = Symbol('the rate limits that have checked this request')
const SET_BY_DRY_RUN = Symbol('whether the rate-limit headers are those of a dry run')

/** Rounds up, so that a client which waits this long does not come back too early. */
export const toSeconds = (milliseconds: number): number => Math.ceil(milliseconds / 1000)

/** Leaves a limiter's decision for the next limiter on the request's path. Returns those of the earlier ones. */
export function noteCheck(
  res: Response & { [CHECKS]?: Check[] },
  settings: HeaderSettings,
  decision: Decision,
): Check[] | undefined {
  const earlier = res[CHECKS]
  res[CHECKS] = earlier ? [...earlier, { settings, decision }] : [{ settings, decision }]
  return earlier
}

/**
 * Sets a limiter's headers. A format with room for one limit keeps that of an earlier limiter if it is tighter. A dry run
 * sets headers only where nobody else does. An unlimited quota has none.
 */
export function setHeaders(
  res: Response & { [SET_BY_DRY_RUN]?: boolean },
  { legacyHeaders, standardHeaders, dryRun }: HeaderSettings,
  decision: Decision,
  earlier: Check[] | undefined,
  resetTime: Date,
  identifier: string | undefined,
): void {
  if (res.headersSent || (dryRun && (earlier || listHeaders(res).length > 0))) return
  if (earlier && res[SET_BY_DRY_RUN]) for (const name of listHeaders(res)) res.removeHeader(name)
  if (dryRun || earlier) res[SET_BY_DRY_RUN] = dryRun
  const { tightest } = decision
  if (!isLimited(tightest.quota)) return

  if (legacyHeaders && !showsTighter(earlier, 'legacy', tightest)) setLegacyHeaders(res, tightest, resetTime)
  if (standardHeaders === 'draft-8') appendDraft8(res, decision, identifier)
  else if (standardHeaders && !showsTighter(earlier, standardHeaders, tightest))
    setDraft6Or7(res, standardHeaders, decision)
}

function showsTighter(earlier: Check[] | undefined, format: 'legacy' | Draft, state: QuotaState): boolean {
  if (!earlier) return false
  return earlier.some(({ settings, decision }) => {
    const usesFormat = format === 'legacy' ? settings.legacyHeaders : settings.standardHeaders === format
    return usesFormat && !settings.dryRun && tighter(state, decision.tightest) !== state
  })
}

function listHeaders(res: Response): string[] {
  return res.getHeaderNames().filter((name) => HEADER_NAME.test(name))
}

function setLegacyHeaders(res: Response, tightest: QuotaState, resetTime: Date): void {
  res.setHeader('X-RateLimit-Limit', `${tightest.quota.plan.capacity}`)
  res.setHeader('X-RateLimit-Remaining', `${remainingUnits(tightest)}`)
  res.setHeader('X-RateLimit-Reset', `${toSeconds(resetTime.getTime())}`)
}

/** The drafts are those of draft-ietf-httpapi-ratelimit-headers. */
function appendDraft8(res: Response, { states }: Decision, identifier: string | undefined): void {
  for (const state of states.filter(({ quota }) => isLimited(quota))) {
    const { policy, plan } = state.quota
    const name = quote(identifier ?? policy.name ?? describePlan(plan))
    res.append('RateLimit-Policy', `${name};q=${plan.limit};w=${toSeconds(plan.window.ms)}`)
    res.append('RateLimit', `${name};r=${remainingUnits(state)};t=${toSeconds(timeUntilReset(state))}`)
  }
}

function setDraft6Or7(res: Response, draft: Draft, { states, tightest }: Decision): void {
  const limit = tightest.quota.plan.capacity
  const [remaining, reset] = [remainingUnits(tightest), toSeconds(timeUntilReset(tightest))]
  const plans = states.filter(({ quota }) => isLimited(quota)).map(({ quota }) => quota.plan)
  res.setHeader('RateLimit-Policy', plans.map((plan) => `${plan.limit};w=${toSeconds(plan.window.ms)}`).join(', '))
  if (draft === 'draft-7') {
    res.setHeader('RateLimit', `limit=${limit}, remaining=${remaining}, reset=${reset}`)
  } else {
    res.setHeader('RateLimit-Limit', `${limit}`)
    res.setHeader('RateLimit-Remaining', `${remaining}`)
    res.setHeader('RateLimit-Reset', `${reset}`)
  }
}

/** A string in a structured header may hold only printable ASCII (RFC 9651, section 3.3.3), so the rest is escaped. */
function quote(text: string): string {
  return JSON.stringify(
    text.replace(/[^ -~]+/g, (unprintable) => encodeURIComponent(Buffer.from(unprintable).toString())),
  )
}
