import { types } from 'node:util'

// Values are stored as JSON and not with v8.serialize, whose output an older Node.js cannot read. A value of a type that
// JSON lacks is wrapped as { "$": [type, data] }, and text that holds a wrapper starts with MARK. No JSON starts with
// that, so JSON from elsewhere is always read as JSON, whatever its fields are called.
const MARK = '$'

/** How many levels of objects and arrays a value may have. */
export const MAX_DEPTH = 500
/** Deeper data takes the slow path, which tells a cycle from depth without walking it again and again. */
const MAX_PLAIN_DEPTH = 16

/** The type of what comes back when a `Value` was stored. An object with `toJSON` comes back as what that returns. */
export type Cached<Value> = unknown extends Value
  ? Value
  : Value extends Json | bigint | Date | RegExp | Uint8Array
    ? Value
    : Value extends ReadonlyMap<infer Key, infer Item>
      ? Map<Cached<Key>, Cached<Item>>
      : Value extends ReadonlySet<infer Item>
        ? Set<Cached<Item>>
        : Value extends { toJSON(): infer Result }
          ? Cached<Result>
          : Value extends symbol | ((...args: never) => unknown)
            ? never
            : Value extends object
              ? { [Name in keyof Value]: Cached<Value[Name]> }
              : Value

type Json = string | number | boolean | null | undefined | readonly Json[] | { readonly [name: string]: Json }

/** Makes the error for a value that would not come back as it is. `what` is such as `'a function'`, and holds no data. */
export type Refuse = (what: string) => Error

/** For each wrapped type, the function that rebuilds a value from its data. */
const REVIVERS = {
  undefined: () => undefined,
  number: (text: string) => Number(text),
  bigint: (text: string) => BigInt(text),
  Date: (time: number | null) => new Date(time ?? Number.NaN),
  RegExp: ([source, flags]: [string, string]) => new RegExp(source, flags),
  Buffer: (text: string) => Buffer.from(text, 'base64'),
  Uint8Array: (text: string) => new Uint8Array(Buffer.from(text, 'base64')),
  Set: (members: unknown[]) => new Set(members),
  Map: (pairs: [unknown, unknown][]) => new Map(pairs),
  Object: (pairs: [string, unknown][]) => Object.fromEntries(pairs),
}

type Wrapper = { $: [type: keyof typeof REVIVERS, data: never] }

/** Plain data gives the same text as `JSON.stringify`, unless it has a field named `$`. */
export function serialize(value: unknown, refuse: Refuse): string {
  if (isPlainJson(value, MAX_PLAIN_DEPTH)) return JSON.stringify(value)
  const json = JSON.stringify(toJson(value, new Set(), refuse))
  return json.includes('{"$":') ? MARK + json : json
}

/** Reads what `serialize` or `JSON.stringify` wrote, as a new copy each time. Throws if the text is damaged. */
export function deserialize(text: string): unknown {
  return text.startsWith(MARK) ? revive(JSON.parse(text.slice(MARK.length))) : JSON.parse(text)
}

function isPlainJson(value: unknown, depth: number): boolean {
  if (typeof value === 'string' || typeof value === 'boolean' || value === null) return true
  if (typeof value === 'number') return Number.isFinite(value) && !Object.is(value, -0)
  if (typeof value !== 'object' || depth === 0) return false
  const prototype: unknown = Object.getPrototypeOf(value)
  if (prototype === Object.prototype) {
    const fields = value as Record<string, unknown>
    for (const name in fields) if (name === '$' || !isPlainJson(fields[name], depth - 1)) return false
    return true
  }
  if (prototype !== Array.prototype || hasNamedFields(value as unknown[])) return false
  for (const item of value as unknown[]) if (!isPlainJson(item, depth - 1)) return false
  return true
}

function hasNamedFields(array: unknown[]): boolean {
  return Object.values(array).length > array.length
}

/** Converts a value to what JSON can hold. `ancestors` are the objects that contain it. */
function toJson(value: unknown, ancestors: Set<object>, refuse: Refuse): unknown {
  if (value === null || typeof value === 'string' || typeof value === 'boolean') return value
  if (value === undefined) return wrap('undefined', null)
  if (typeof value === 'bigint') return wrap('bigint', `${value}`)
  if (Object.is(value, -0)) return wrap('number', '-0')
  if (typeof value === 'number') return Number.isFinite(value) ? value : wrap('number', `${value}`)
  if (typeof value !== 'object') throw refuse(`a ${typeof value}`)
  if (ancestors.has(value)) throw refuse('a circular reference')
  if (ancestors.size === MAX_DEPTH) throw refuse(`more than ${MAX_DEPTH} levels of nesting`)
  ancestors.add(value)
  const json = objectToJson(value, (child) => toJson(child, ancestors, refuse), refuse)
  ancestors.delete(value)
  return json
}

function objectToJson(value: object, convert: (value: unknown) => unknown, refuse: Refuse): unknown {
  const type = builtInType(value)
  const hasToJson = 'toJSON' in value && typeof value.toJSON === 'function'
  const isWhole = !addsBehaviour(value, type)
  if (hasToJson && (type === 'Object' || !isWhole)) return convert((value as { toJSON(): unknown }).toJSON())
  if (!isWhole) throw refuse(`an instance of ${className(value)} (it has methods or getters, and no toJSON)`)
  switch (type) {
    case 'Array':
      if (hasNamedFields(value as unknown[])) throw refuse('an array with named fields')
      return Array.from(value as unknown[], convert)
    case 'Date':
      return wrap(type, (value as Date).getTime())
    case 'RegExp':
      return wrap(type, [(value as RegExp).source, (value as RegExp).flags])
    case 'Buffer':
    case 'Uint8Array':
      return wrap(type, Buffer.from(value as Uint8Array).toString('base64'))
    case 'Set':
      return wrap(type, Array.from(value as Set<unknown>, convert))
    case 'Map':
      return wrap(
        type,
        Array.from(value as Map<unknown, unknown>, ([key, item]) => [convert(key), convert(item)]),
      )
    case 'Object': {
      const pairs = Object.entries(value).map(([name, field]) => [name, convert(field)])
      // An object with its own `$` field is wrapped too, or it would be mistaken for a wrapper.
      return Object.hasOwn(value, '$') ? wrap(type, pairs) : Object.fromEntries(pairs)
    }
  }
}

function builtInType(value: object) {
  if (Array.isArray(value)) return 'Array'
  if (types.isDate(value)) return 'Date'
  if (types.isRegExp(value)) return 'RegExp'
  if (types.isUint8Array(value)) return Buffer.isBuffer(value) ? 'Buffer' : 'Uint8Array'
  if (types.isSet(value)) return 'Set'
  return types.isMap(value) ? 'Map' : 'Object'
}

/**
 * Whether an instance has methods or getters that a copy of the built-in `type` would lack. Classes are told by name,
 * since each `vm` context, such as a Jest test, has built-in classes of its own.
 */
function addsBehaviour(value: object, type: string): boolean {
  for (let object = value; ; object = Object.getPrototypeOf(object)) {
    const prototype: object | null = Object.getPrototypeOf(object)
    if (prototype === null || (Object.hasOwn(prototype, 'constructor') && prototype.constructor.name === type))
      return object !== value && type === 'Object' && hasOwnBehaviour(value)
    if (Reflect.ownKeys(prototype).some((name) => name !== 'constructor')) return true
  }
}

/** A constructor can put methods and getters on the instance itself. */
function hasOwnBehaviour(instance: object): boolean {
  const fields = Object.values(Object.getOwnPropertyDescriptors(instance))
  return fields.some((field) => field.get !== undefined || typeof field.value === 'function')
}

function className(value: object): string {
  return Object.getPrototypeOf(value).constructor?.name || 'a class without a name'
}

function wrap(type: keyof typeof REVIVERS, data: unknown) {
  return { $: [type, data] }
}

/** Undoes `toJson`, in place. */
function revive(value: unknown): unknown {
  if (typeof value !== 'object' || value === null) return value
  const fields = value as Record<string, unknown>
  for (const name of Object.keys(fields)) fields[name] = revive(fields[name])
  if (!Object.hasOwn(value, '$')) return value
  const [type, data] = (value as Wrapper).$
  if (!Object.hasOwn(REVIVERS, type)) throw new SyntaxError('Unknown type')
  return REVIVERS[type](data)
}
