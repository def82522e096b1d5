import type { Response } from 'express'
import { type Decision, type Meter, type Reading, remainingOf } from './decision'

export type Draft = 'draft-6' | 'draft-7' | 'draft-8'

export const seconds = (milliseconds: number): number => Math.ceil(milliseconds / 1000)

export function setLegacyHeaders(res: Response, tightest: Reading, resetTime: Date): void {
  res.setHeader('X-RateLimit-Limit', `${tightest.meter.capacity}`)
  res.setHeader('X-RateLimit-Remaining', `${remainingOf(tightest)}`)
  res.setHeader('X-RateLimit-Reset', `${seconds(resetTime.getTime())}`)
}

/** The fields of the IETF's draft-ietf-httpapi-ratelimit-headers. Before draft 8 they show only one limit's state. */
export function setStandardHeaders(res: Response, draft: Draft, decision: Decision, identifier?: string): void {
  const { readings, tightest } = decision
  if (draft === 'draft-8') {
    for (const reading of readings) {
      const { meter, resetMs } = reading
      const name = quote(identifier ?? meter.rule.name ?? describe(meter))
      res.append('RateLimit-Policy', `${name};q=${meter.limit};w=${seconds(meter.rule.window)}`)
      res.append('RateLimit', `${name};r=${remainingOf(reading)};t=${seconds(resetMs)}`)
    }
    return
  }

  const [limit, remaining, reset] = [tightest.meter.capacity, remainingOf(tightest), seconds(tightest.resetMs)]
  const policies = readings.map(({ meter }) => `${meter.limit};w=${seconds(meter.rule.window)}`)
  res.setHeader('RateLimit-Policy', policies.join(', '))
  if (draft === 'draft-7') {
    res.setHeader('RateLimit', `limit=${limit}, remaining=${remaining}, reset=${reset}`)
  } else {
    res.setHeader('RateLimit-Limit', `${limit}`)
    res.setHeader('RateLimit-Remaining', `${remaining}`)
    res.setHeader('RateLimit-Reset', `${reset}`)
  }
}

/** Each unit's length, and its word for one and for more. */
const UNITS = [
  [86_400_000, 'day', 'days'],
  [3_600_000, 'hr', 'hrs'],
  [60_000, 'min', 'min'],
] as const

/** Such as `100-in-15min`, the name that clients of express-rate-limit know. */
function describe({ limit, rule: { window } }: Meter): string {
  const [length, one, more] = UNITS.find(([length]) => window >= length) ?? [1000, 'sec', 'sec']
  return `${limit}-in-${window / length}${window > length ? more : one}`
}

/** A structured field's string holds only printable ASCII (RFC 9651, section 3.3.3). */
function quote(text: string): string {
  return JSON.stringify(text.replace(/[^ -~]+/g, (other) => encodeURIComponent(Buffer.from(other).toString())))
}
