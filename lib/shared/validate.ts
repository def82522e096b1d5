import { IncomingMessage } from 'node:http'
import { closest, distance } from 'fastest-levenshtein'
import ms from 'ms'
import { KitError } from './errors'

/** Milliseconds, or text such as `'30m'`. */
export type Duration = number | string

/** Turns a setting as it was typed into its clean value, or throws an error that gives `name`. */
export type Parser<Value> = (value: unknown, name: string) => Value

export type Settings<Parsers> = { [Name in keyof Parsers]: Parsers[Name] extends Parser<infer Value> ? Value : never }

const MAX_DURATION_MS = ms('100y')
/** Node runs a timer at once if its delay does not fit in 31 bits. */
const MAX_DELAY_MS = ms('24d')

/** Parses each option and refuses unknown ones. `apiName` starts every error message, as in `'session()'`. */
export function parseOptions<Parsers extends Record<string, Parser<unknown>>>(
  apiName: string,
  options: unknown,
  parsers: Parsers,
): Settings<Parsers> {
  if (options instanceof IncomingMessage)
    throw new KitError(
      'ERK_BAD_OPTION',
      `${apiName} was mounted without being called. Call it with its options, and mount the result`,
    )
  if ('sendCommand' in Object(options))
    throw badOption(`${apiName} options`, 'an object such as { redis }, not the client itself')
  const given = record(options ?? {}, `${apiName} options`)
  const unknownKeys = Object.keys(given).filter((name) => !Object.hasOwn(parsers, name))
  if (unknownKeys.length > 0)
    refuseUnknown(
      apiName,
      unknownKeys,
      Object.keys(parsers).filter((name) => !('misplaced' in Object(parsers[name]))),
    )
  const settings: Record<string, unknown> = {}
  for (const [name, parse] of Object.entries(parsers)) settings[name] = parse(given[name], `${apiName} option ${name}`)
  return settings as Settings<Parsers>
}

export function refuseUnknown(apiName: string, names: string[], known: string[]): void {
  const unknownKey = names.find((name) => !known.includes(name))
  if (unknownKey === undefined) return
  const nearest = closest(unknownKey, known)
  const advice =
    distance(unknownKey, nearest) <= unknownKey.length / 3 + 1
      ? `Did you mean ${nearest}?`
      : `It takes ${known.join(', ')}.`
  throw new KitError('ERK_UNKNOWN_OPTION', `${apiName} has no option ${unknownKey}. ${advice}`)
}

/** The error for a bad setting. Leave `found` out where the value may be a secret. */
export function badOption(name: string, expected: string, ...found: [unknown?]): KitError {
  const instead = found.length ? `, not ${describe(found[0])}` : ''
  return new KitError('ERK_BAD_OPTION', `${name} must be ${expected}${instead}`)
}

function describe(value: unknown): string {
  if (typeof value === 'string') return JSON.stringify(value.slice(0, 60))
  if (typeof value === 'function') return 'a function'
  if (Array.isArray(value)) return 'an array'
  return typeof value === 'object' && value !== null ? 'an object' : String(value)
}

export function optional<Value>(parse: Parser<Value>): Parser<Value | undefined>
export function optional<Value>(parse: Parser<Value>, fallback: NoInfer<Value>): Parser<Value>
export function optional<Value>(parse: Parser<Value>, fallback?: Value): Parser<Value | undefined> {
  return (value, name) => (value == null ? fallback : parse(value, name))
}

/** An option that people bring from another package. It is refused with `advice`, and never suggested. */
export function misplaced(advice: string): Parser<undefined> {
  const refuse = optional<never>((_value, name) => {
    throw badOption(name, advice)
  })
  return Object.assign(refuse, { misplaced: true })
}

function durationBetween(min: number, max: number): Parser<number> {
  return (value, name) => {
    const span = typeof value === 'string' && value.trim() ? ms(value.trim() as ms.StringValue) : value
    if (typeof span === 'number' && span >= min && span <= max) return Math.round(span)
    throw badOption(name, `milliseconds or a duration such as '30m', from ${ms(min)} to ${ms(max)}`, value)
  }
}

export const duration = durationBetween(1, MAX_DURATION_MS)
export const durationOrZero = durationBetween(0, MAX_DURATION_MS)
/** A duration that one timer can wait. */
export const delay = durationBetween(1, MAX_DELAY_MS)

export function integer(min: number, max = Number.MAX_SAFE_INTEGER): Parser<number> {
  return (value, name) => {
    const number = typeof value === 'string' && /^\s*\d+\s*$/.test(value) ? Number(value) : value
    if (typeof number === 'number' && Number.isInteger(number) && number >= min && number <= max) return number
    throw badOption(name, `a whole number from ${min} to ${max}`, value)
  }
}

export function boolean(value: unknown, name: string): boolean {
  const word = typeof value === 'object' ? '' : String(value).trim().toLowerCase()
  if (['true', '1', 'yes', 'on'].includes(word)) return true
  if (['false', '0', 'no', 'off'].includes(word)) return false
  throw badOption(name, 'true or false', value)
}

/** One of `choices`, in any case, and with spaces or underscores for its hyphens. */
export function oneOf<const Choice extends string>(...choices: Choice[]): Parser<Choice> {
  const letters = (word: string) => word.toLowerCase().replace(/[\s_-]/g, '')
  return (value, name) => {
    const choice = typeof value === 'string' && choices.find((word) => letters(word) === letters(value))
    if (choice) return choice
    throw badOption(name, `one of ${choices.map((word) => `'${word}'`).join(', ')}`, value)
  }
}

/** Text that is not blank, without the spaces around it. */
export function text(value: unknown, name: string): string {
  if (typeof value === 'string' && value.trim()) return value.trim()
  throw badOption(name, 'text that is not blank', value)
}

/** Removes the spaces and quotes around an environment variable. Docker's --env-file keeps such quotes. */
export function unquote(value: string): string {
  return value.trim().replace(/^(["'])(.*)\1$/, '$2')
}

export function callable<Callback>(value: unknown, name: string): NonNullable<Callback> {
  if (typeof value === 'function') return value as unknown as NonNullable<Callback>
  throw badOption(name, 'a function', value)
}

export function record(value: unknown, name: string): Record<string, unknown> {
  if (typeof value === 'object' && value !== null && !Array.isArray(value)) return value as Record<string, unknown>
  throw badOption(name, 'an object')
}

export function listOf<Value>(parse: Parser<Value>): Parser<Value[]> {
  return (value, name) => {
    if (Array.isArray(value)) return value.map((item, index) => parse(item, `${name}[${index}]`))
    throw badOption(name, 'an array')
  }
}

/** Text, a finite number or a bigint as text. Anything else gives undefined: as text, many values would be the same. */
export function idToString(value: unknown): string | undefined {
  return typeof value === 'string' || typeof value === 'bigint' || Number.isFinite(value) ? String(value) : undefined
}
