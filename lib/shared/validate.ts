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

const QUOTED = /^(?:(["'`]).*\1|“.*”|‘.*’)$/s
/** Digits, also as JavaScript groups them (`60_000`) and as Helm prints a large number (`3.6e+06`). */
const WHOLE_NUMBER = /^(\d+(_\d{3})*|\d(\.\d+)?e\+?\d+)$/i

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
  if (isBlank(value)) return 'blank (is its variable empty?)'
  if (typeof value === 'string') return JSON.stringify(value.slice(0, 60))
  if (typeof value === 'function') return 'a function'
  if (Array.isArray(value)) return 'an array'
  return typeof value === 'object' && value !== null ? 'an object' : String(value)
}

/**
 * Removes what an env file leaves around a value: spaces, a byte order mark, the CR of a CRLF line, and the quotes that
 * Docker's --env-file keeps.
 */
export function clean(value: string): string {
  const trimmed = value.trim()
  return QUOTED.test(trimmed) ? trimmed.slice(1, -1).trim() : trimmed
}

/** Whether a value is what an empty variable gives. */
export function isBlank(value: unknown): boolean {
  return isWord(value, '')
}

/** Whether a value is `word` as text, in any case. It is for options that take a word beside their usual values. */
export function isWord(value: unknown, word: string): boolean {
  return typeof value === 'string' && clean(value).toLowerCase() === word
}

/** Blank text still goes to `parse`: with `process.env.WINDOW ?? '1h'`, the app did not mean the kit's default. */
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

function toNumber(value: unknown): unknown {
  const digits = typeof value === 'string' && WHOLE_NUMBER.exec(clean(value))?.[0]
  return digits ? Number(digits.replaceAll('_', '')) : value
}

/** A duration's milliseconds, of any size or sign. NaN if the value is no duration. */
export function toMilliseconds(value: unknown, name: string): number {
  const given = toNumber(value)
  if (typeof given !== 'string') return typeof given === 'number' ? given : Number.NaN
  const typed = clean(given)
  if (/\d *M$/.test(typed))
    throw badOption(name, "written with 'm' for minutes, or as days ('30d'), since 'M' could mean months", value)
  // Without a unit, '60.000' could be 60 or 60,000.
  return /^-\d+$|[a-z]$/i.test(typed) ? (ms(typed as ms.StringValue) ?? Number.NaN) : Number.NaN
}

function durationBetween(min: number, max: number): Parser<number> {
  return (value, name) => {
    const span = toMilliseconds(value, name)
    if (span >= min && span <= max) return Math.round(span)
    throw badOption(name, `milliseconds or a duration such as '30m', from ${ms(min)} to ${ms(max)}`, value)
  }
}

/** So few milliseconds were most likely meant as seconds, and would then limit nothing. */
function withUnitIfShort(parse: Parser<number>): Parser<number> {
  return (value, name) => {
    const span = parse(value, name)
    if (span === 0 || span >= 1000 || typeof toNumber(value) !== 'number') return span
    throw badOption(name, `given a unit when it is under 1000: '${span}s' or '${span}ms'`, value)
  }
}

export const duration = durationBetween(1, MAX_DURATION_MS)
export const durationOrZero = durationBetween(0, MAX_DURATION_MS)
/** A duration that one timer can wait. */
export const delay = durationBetween(1, MAX_DELAY_MS)
/** How long a window, a block or a session lasts. */
export const period = withUnitIfShort(duration)
export const periodOrZero = withUnitIfShort(durationOrZero)

export function integer(min: number, max = Number.MAX_SAFE_INTEGER): Parser<number> {
  return (value, name) => {
    const number = toNumber(value)
    if (typeof number === 'number' && Number.isInteger(number) && number >= min && number <= max) return number
    throw badOption(name, `a whole number from ${min} to ${max}`, value)
  }
}

export function boolean(value: unknown, name: string): boolean {
  const word = typeof value === 'object' ? '' : clean(String(value)).toLowerCase()
  if (['true', '1', 'yes', 'on'].includes(word)) return true
  if (['false', '0', 'no', 'off'].includes(word)) return false
  throw badOption(name, 'true or false', value)
}

/** One of `choices`, in any case, and with spaces or underscores for its hyphens. */
export function oneOf<const Choice extends string>(...choices: Choice[]): Parser<Choice> {
  const letters = (word: string) =>
    clean(word)
      .toLowerCase()
      .replace(/[\s_-]/g, '')
  return (value, name) => {
    const choice = typeof value === 'string' && choices.find((word) => letters(word) === letters(value))
    if (choice) return choice
    throw badOption(name, `one of ${choices.map((word) => `'${word}'`).join(', ')}`, value)
  }
}

export function text(value: unknown, name: string): string {
  if (typeof value === 'string' && !isBlank(value)) return clean(value)
  throw badOption(name, 'text that is not blank', value)
}

/**
 * A name that data is stored under. Quotes around it may be an env file's, yet the data may be stored with them, so they
 * are neither kept nor removed unasked. A second pair says that the inner one belongs to the name.
 */
export function storedName(value: unknown, name: string): string {
  if (typeof value !== 'string' || !QUOTED.test(value.trim())) return text(value, name)
  if (QUOTED.test(clean(value))) return clean(value)
  throw badOption(name, 'without quotes around it (if its data is stored with them, add a second pair)', value)
}

/**
 * A secret or a password, where every character counts and so cleaning would be a guess. The error never shows the value.
 * `ifMeant` tells how to give one that really has such characters.
 */
export function verbatim(ifMeant: string): Parser<string> {
  return (value, name) => {
    if (typeof value !== 'string' || isBlank(value)) throw badOption(name, 'text that is not blank')
    if (value === clean(value)) return value
    throw badOption(name, `exact, but it ${describeEdges(value)}. Remove that or, if it belongs there, ${ifMeant}`)
  }
}

function describeEdges(value: string): string {
  if (/\r\n?$/.test(value)) return 'ends in a carriage return (CR), as the lines of a CRLF file do'
  if (value.endsWith('\n')) return 'ends in a line break'
  if (value.startsWith('\uFEFF')) return 'starts with a byte order mark (BOM)'
  return value === value.trim() ? 'has quotes around it' : 'has white space at its start or end'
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

/** An array, or words in one text, as a variable holds them: with commas, semicolons or spaces between. */
export function wordsOf<Value>(parse: Parser<Value>): Parser<Value[]> {
  const split = (words: string) => clean(words).match(/[^\s,;"']+/g) ?? []
  return (value, name) => listOf(parse)(typeof value === 'string' ? split(value) : value, name)
}

/** Text, a finite number or a bigint as text. Anything else gives undefined: as text, many values would be the same. */
export function idToString(value: unknown): string | undefined {
  return typeof value === 'string' || typeof value === 'bigint' || Number.isFinite(value) ? String(value) : undefined
}
