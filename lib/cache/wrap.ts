import { types } from 'node:util'
import { KitError } from '../shared/errors'
import { MAX_DEPTH } from '../shared/serializer'
import { traced } from '../shared/tracing'
import { type CacheContext, Call } from './get-or-load'
import type { EntrySettings } from './options'
import type { CachedFunction } from './types'

/** `invalidate` compares this many of the first arguments. */
const MAX_TAGGED_ARGUMENTS = 8
const UUID_OR_OBJECT_ID = /^[\da-f-]{24,36}$/i

export type Wrappable = (...args: unknown[]) => unknown

/**
 * Gives `fn` an entry for each list of arguments. Entries are told apart exactly, since `fn` may treat 7 and '7'
 * differently. An invalidation is generous instead: each entry has a tag for every start of its list, loosely described.
 */
export function wrap(
  context: CacheContext,
  name: string,
  fn: Wrappable,
  settings: EntrySettings,
): CachedFunction<unknown[], unknown> {
  const { keys, invalidate } = context.store
  // The name is quoted, so that no name can end in what looks like an argument.
  const quoted = JSON.stringify(name)

  /** From the tag of all the function's entries to that of these very arguments. */
  function tagsFor(args: unknown[]): string[] {
    const given = args.slice(0, args.findLastIndex((arg) => arg !== undefined) + 1).slice(0, MAX_TAGGED_ARGUMENTS)
    const texts = given.map((arg) => describe(arg, [], true))
    return [...texts, ''].map((_, count) => keys.callTag(`${quoted}(${texts.slice(0, count).join()})`))
  }

  async function cached(...args: unknown[]): Promise<unknown> {
    const text = describeArguments(args)
    const call = new Call(context, settings, tagsFor(args))
    const item = call.item(keys.entry(`call ${quoted}${text}`), `${name}${text}`, args)
    await call.getOrLoad([item], async () => {
      // The function runs later than the call, and its result for other arguments must not be stored under this key.
      if (describeArguments(args) !== text)
        throw new KitError('ERK_BAD_KEY', 'An argument of a wrapped function was changed during the call. Pass a copy')
      return [await fn(...args)]
    })
    return item.value
  }

  return Object.assign(traced('cache.getOrLoad')(cached), {
    async invalidate(...args: unknown[]) {
      // A parameter with a default value does not count in `fn.length`, and a call may have left it out.
      const required = fn.length > 0 ? args.slice(0, fn.length) : args
      await invalidate.tags(tagsFor(required).slice(-1))
    },
  })
}

/** Returns a text that two lists share only if they are equal by value. */
function describeArguments(args: unknown[]): string {
  return `(${args.map((arg) => describe(arg, [], false)).join()})`
}

/** With `loosely`, values that a database would take for the same get the same text, such as 7 and '7'. */
function describe(value: unknown, ancestors: object[], loosely: boolean): string {
  if (typeof value === 'function' || typeof value === 'symbol') throw badArgumentError(`a ${typeof value}`)
  if (typeof value !== 'object' || value === null) {
    if (loosely) return JSON.stringify(normalize(String(value as string)))
    if (typeof value === 'string') return JSON.stringify(value)
    return typeof value === 'bigint' ? `${value}n` : String(value as string)
  }
  if (ancestors.includes(value)) throw badArgumentError('a circular reference')
  if (ancestors.length === MAX_DEPTH) throw badArgumentError(`more than ${MAX_DEPTH} levels of nesting`)
  const path = [...ancestors, value]
  return describeObject(value, (child) => describe(child, path, loosely), loosely)
}

function describeObject(value: object, describeChild: (child: unknown) => string, loosely: boolean): string {
  const inAnyOrder = (items: Iterable<unknown>) => Array.from(items, describeChild).sort().join()
  const describePairs = (pairs: Iterable<[unknown, unknown]>) =>
    Array.from(pairs, ([key, item]) => `${describeChild(key)}:${describeChild(item)}`)
      .sort()
      .join()
  if (Array.isArray(value)) return `[${Array.from(value, describeChild).join()}]`
  if (types.isDate(value)) return loosely ? describeChild(value.toJSON()) : `Date(${value.getTime()})`
  if (types.isRegExp(value)) return `RegExp(${describeChild([value.source, value.flags])})`
  if (types.isUint8Array(value)) return `Bytes(${Buffer.from(value).toString('base64')})`
  if (types.isSet(value)) return `Set(${inAnyOrder(value)})`
  if (types.isMap(value)) return `Map(${describePairs(value)})`
  if (isPlain(value)) {
    if (Object.getOwnPropertySymbols({ ...value }).length > 0) throw badArgumentError('a symbol as a key')
    return `Object(${describePairs(Object.entries(value).filter(([, field]) => !loosely || field !== undefined))})`
  }
  const className = value.constructor?.name
  if ('toJSON' in value && typeof value.toJSON === 'function')
    return loosely ? describeChild(value.toJSON()) : `Instance(${describeChild([className, value.toJSON()])})`
  // Private fields cannot be read, so two instances that differ could look the same.
  throw badArgumentError(`an instance of ${className || 'a class'} without toJSON`)
}

/** An id from a URL may have spaces, a plus, leading zeros or capitals that the database ignores. */
function normalize(text: string): string {
  const id = text.trim().replace(/^\+?0*(?=\d+$)/, '')
  return UUID_OR_OBJECT_ID.test(id) ? id.toLowerCase() : id
}

/** Also true for an object from another realm, and for one whose prototype is only an empty object without any. */
function isPlain(value: object): boolean {
  const prototype = Object.getPrototypeOf(value)
  return prototype === null || (Object.getPrototypeOf(prototype) === null && Object.keys(prototype).length === 0)
}

function badArgumentError(what: string): KitError {
  return new KitError(
    'ERK_BAD_KEY',
    `A wrapped function's arguments are its key, so they cannot hold ${what}. Pass plain data`,
  )
}
