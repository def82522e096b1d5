// Parses the header fields that HTTP caching depends on, each by its own grammar.
import type { IncomingHttpHeaders } from 'node:http'
import { parseDictionary } from 'structured-headers'
import { parseList } from '../http/headers'

/** Each directive's argument by its name in lower case. A directive without one has ''. */
export type Directives = ReadonlyMap<string, string>

const NO_DIRECTIVES: Directives = new Map()

/** RFC 9111, section 1.2.2. */
export const MAX_SECONDS = 2 ** 31

const DIRECTIVE = /([^\s,;="]+)(?:\s*=\s*(?:"((?:[^"\\]|\\.)*)"|([^\s,;]*)))?/g
const TAKES_SECONDS = ['max-age', 's-maxage', 'stale-while-revalidate', 'stale-if-error']

const MONTHS = 'jan feb mar apr may jun jul aug sep oct nov dec'.split(' ')
const WEEKDAY = '(?:mon|tue|wed|thu|fri|sat|sun)'
const TIME = String.raw`(?<hour>[01]\d|2[0-3]):(?<minute>[0-5]\d):(?<second>[0-5]\d|60)`
/** IMF-fixdate, then the obsolete forms of RFC 850 and of asctime (RFC 9110, section 5.6.7). */
const DATE_FORMS = [
  String.raw`${WEEKDAY}, (?<day>\d\d) (?<month>\w{3}) (?<year>\d{4}) ${TIME} gmt`,
  String.raw`(?:mon|tues|wednes|thurs|fri|satur|sun)day, (?<day>\d\d)-(?<month>\w{3})-(?<year>\d\d) ${TIME} gmt`,
  String.raw`${WEEKDAY} (?<month>\w{3}) (?<day>[ \d]\d) ${TIME} (?<year>\d{4})`,
].map((form) => new RegExp(`^${form}$`))

/** Of two directives with the same name, the first counts (RFC 9111, sections 5.2 and 4.2.1). */
export function parseCacheControl(value: unknown): Directives {
  if (!value) return NO_DIRECTIVES
  const matches = [...String(value).toLowerCase().matchAll(DIRECTIVE)]
  return new Map(matches.reverse().map(([, name = '', quoted, unquoted]) => [name, quoted ?? unquoted ?? '']))
}

/** A targeted field is a Structured Fields Dictionary. An empty or invalid one counts as absent (RFC 9213, section 2.1). */
export function parseTargeted(value: unknown): Directives | undefined {
  if (value === undefined) return undefined
  let dictionary: ReturnType<typeof parseDictionary>
  try {
    dictionary = parseDictionary(String(value).trim())
  } catch {
    return undefined
  }
  if (dictionary.size === 0) return undefined
  const directives = new Map<string, string>()
  for (const [name, [item]] of dictionary) {
    // A value of the wrong type is not coerced, and `?0` turns a directive off.
    if (TAKES_SECONDS.includes(name)) {
      if (Number.isInteger(item)) directives.set(name, (item as number).toString())
    } else if (name === 'public' ? item === true : item !== false) directives.set(name, '')
  }
  return directives
}

/** Parses delta-seconds. A missing or invalid value counts as 0. */
export function parseSeconds(text: string | undefined): number {
  return text && /^\d+$/.test(text) ? Math.min(Number(text), MAX_SECONDS) : 0
}

/** Of a list, the first member counts (RFC 9111, section 5.1). */
export function parseAge(value: unknown): number {
  return parseSeconds(parseList(value)[0])
}

/** Returns NaN for anything but an HTTP date. `Date.parse` would take '3600' for a year, and asctime for local time. */
export function parseHttpDate(value: unknown): number {
  const text = String(Array.isArray(value) ? value[0] : value)
    .trim()
    .toLowerCase()
  const parts = DATE_FORMS.map((form) => form.exec(text)?.groups).find(Boolean)
  if (!parts) return Number.NaN
  const month = MONTHS.indexOf(parts.month ?? '')
  let year = Number(parts.year)
  if (parts.year?.length === 2) {
    const latestYear = new Date().getUTCFullYear() + 50
    year = latestYear - ((latestYear - year) % 100)
  }
  const day = new Date(0)
  day.setUTCFullYear(year, month, Number(parts.day))
  if (day.getUTCMonth() !== month) return Number.NaN
  return day.setUTCHours(Number(parts.hour), Number(parts.minute), Number(parts.second))
}

let lastDate = { second: 0, text: '' }

/** The present time, for a Date header. */
export function httpDate(): string {
  const second = Math.floor(Date.now() / 1000)
  if (second !== lastDate.second) lastDate = { second, text: new Date(second * 1000).toUTCString() }
  return lastDate.text
}

/** Whether a request says `no-store` (RFC 9111, section 5.2.1). */
export function hasNoStore(headers: IncomingHttpHeaders): boolean {
  return parseCacheControl(headers['cache-control']).has('no-store')
}

/** Whether a request says `no-cache` or `max-age=0`. */
export function asksForReload(headers: IncomingHttpHeaders): boolean {
  const directives = parseCacheControl(headers['cache-control'] ?? headers.pragma)
  return directives.has('no-cache') || /^0+$/.test(directives.get('max-age') ?? '')
}

export function parseVary(value: unknown): string[] {
  return parseList(value).map((name) => name.toLowerCase())
}
