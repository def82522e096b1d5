import { IncomingMessage } from 'node:http'
import { closest, distance } from 'fastest-levenshtein'
import ms from 'ms'
import { KitError } from './errors'

/** Milliseconds, or text such as `'30m'`. */
export type Duration = number | string

/** Turns a setting as it was typed into its clean value, or throws an error that gives `name`. */
export type Reader<Value> = (value: unknown, name: string) => Value

export type Settings<Readers> = { [Name in keyof Readers]: Readers[Name] extends Reader<infer Value> ? Value : never }

const LONGEST_DURATION = ms('100y')
/** Node runs a timer at once if its delay does not fit in 31 bits. */
const LONGEST_DELAY = ms('24d')

/** Reads each option with its reader and refuses any other. `owner` opens every message, as in `'session()'`. */
export function readOptions<Readers extends Record<string, Reader<unknown>>>(
  owner: string,
  options: unknown,
  readers: Readers,
): Settings<Readers> {
  if (options instanceof IncomingMessage)
    throw new KitError(
      'ERK_BAD_OPTION',
      `${owner} was mounted without being called. Call it with its options, and mount the result`,
    )
  if ('sendCommand' in Object(options))
    throw badOption(`${owner} options`, 'an object such as { redis }, not the client itself')
  const given = record(options ?? {}, `${owner} options`)
  const strangers = Object.keys(given).filter((name) => !Object.hasOwn(readers, name))
  if (strangers.length > 0)
    refuseUnknown(
      owner,
      strangers,
      Object.keys(readers).filter((name) => !('misplaced' in Object(readers[name]))),
    )
  const settings: Record<string, unknown> = {}
  for (const [name, read] of Object.entries(readers)) settings[name] = read(given[name], `${owner} option ${name}`)
  return settings as Settings<Readers>
}

export function refuseUnknown(owner: string, names: string[], known: string[]): void {
  const stranger = names.find((name) => !known.includes(name))
  if (stranger === undefined) return
  const nearest = closest(stranger, known)
  const advice =
    distance(stranger, nearest) <= stranger.length / 3 + 1
      ? `Did you mean ${nearest}?`
      : `It takes ${known.join(', ')}.`
  throw new KitError('ERK_UNKNOWN_OPTION', `${owner} has no option ${stranger}. ${advice}`)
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

export function optional<Value>(read: Reader<Value>): Reader<Value | undefined>
export function optional<Value>(read: Reader<Value>, fallback: NoInfer<Value>): Reader<Value>
export function optional<Value>(read: Reader<Value>, fallback?: Value): Reader<Value | undefined> {
  return (value, name) => (value == null ? fallback : read(value, name))
}

/** An option that people bring from another package. It is refused with `advice`, and never suggested. */
export function misplaced(advice: string): Reader<undefined> {
  const refuse = optional<never>((_value, name) => {
    throw badOption(name, advice)
  })
  return Object.assign(refuse, { misplaced: true })
}

function durationBetween(least: number, most: number): Reader<number> {
  return (value, name) => {
    const span = typeof value === 'string' && value.trim() ? ms(value.trim() as ms.StringValue) : value
    if (typeof span === 'number' && span >= least && span <= most) return Math.round(span)
    throw badOption(name, `milliseconds or a duration such as '30m', from ${ms(least)} to ${ms(most)}`, value)
  }
}

export const duration = durationBetween(1, LONGEST_DURATION)
export const durationOrZero = durationBetween(0, LONGEST_DURATION)
/** A duration that one timer can wait. */
export const delay = durationBetween(1, LONGEST_DELAY)

export function integer(least: number, most = Number.MAX_SAFE_INTEGER): Reader<number> {
  return (value, name) => {
    const number = typeof value === 'string' && /^\s*\d+\s*$/.test(value) ? Number(value) : value
    if (typeof number === 'number' && Number.isInteger(number) && number >= least && number <= most) return number
    throw badOption(name, `a whole number from ${least} to ${most}`, value)
  }
}

export function boolean(value: unknown, name: string): boolean {
  const word = typeof value === 'object' ? '' : String(value).trim().toLowerCase()
  if (['true', '1', 'yes', 'on'].includes(word)) return true
  if (['false', '0', 'no', 'off'].includes(word)) return false
  throw badOption(name, 'true or false', value)
}

/** One of `choices`, in any case, and with spaces or underscores for its hyphens. */
export function oneOf<const Choice extends string>(...choices: Choice[]): Reader<Choice> {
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

export function callable<Callback>(value: unknown, name: string): NonNullable<Callback> {
  if (typeof value === 'function') return value as unknown as NonNullable<Callback>
  throw badOption(name, 'a function', value)
}

export function record(value: unknown, name: string): Record<string, unknown> {
  if (typeof value === 'object' && value !== null && !Array.isArray(value)) return value as Record<string, unknown>
  throw badOption(name, 'an object')
}

export function listOf<Value>(read: Reader<Value>): Reader<Value[]> {
  return (value, name) => {
    if (Array.isArray(value)) return value.map((item, index) => read(item, `${name}[${index}]`))
    throw badOption(name, 'an array')
  }
}
