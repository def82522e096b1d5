import { KitError } from '../shared/errors'
import { deserialize, serialize } from '../shared/serializer'

/** An object with named fields, such as the data of a session. */
export type Data = Record<string, unknown>

export const EMPTY_TEXT = '{}'

export function isData(value: unknown): value is Data {
  return typeof value === 'object' && value !== null && !Array.isArray(value)
}

/** Plain data gives plain JSON. Throws ERK_BAD_SESSION_DATA for what would not come back as it is. */
export function encode(value: unknown): string {
  return serialize(value, refuse)
}

export function decode(text: string): Data {
  return deserialize(text) as Data
}

/** express-session compares sessions by `JSON.stringify`, which throws on a BigInt: it could never load such a one. */
export function encodeForExpressSession(value: unknown): string {
  const text = encode(value)
  if (text[0] === '{') return text
  try {
    JSON.stringify(value)
    return text
  } catch {
    throw refuse('a BigInt, which express-session cannot hold')
  }
}

function refuse(what: string): KitError {
  return new KitError('ERK_BAD_SESSION_DATA', `The session was not saved, because it holds ${what}`, { status: 500 })
}

const KINDS: Record<string, 'record' | 'map' | 'array' | 'set'> = {
  '[object Object]': 'record',
  '[object Map]': 'map',
  '[object Array]': 'array',
  '[object Set]': 'set',
}

/** Undefined for a value that has no parts to merge, such as a number, a Date or an object with `toJSON`. */
export function kindOf(value: unknown): (typeof KINDS)[string] | undefined {
  if (typeof value !== 'object' || value === null || typeof (value as Data).toJSON === 'function') return undefined
  return KINDS[Object.prototype.toString.call(value)]
}

export function hasFields(value: unknown): boolean {
  const kind = kindOf(value)
  return kind === 'record' || kind === 'map'
}

/** The parts of an object, Map or Set by name. The name of a Map's key or a Set's member is its encoded text. */
export function fieldsOf(value: unknown): Map<string, unknown> {
  const kind = kindOf(value)
  if (kind === 'map') return new Map(Array.from(value as Map<unknown, unknown>, ([key, item]) => [encode(key), item]))
  if (kind === 'set') return new Map(Array.from(value as Set<unknown>, (member) => [encode(member), true]))
  return new Map(kind === 'record' ? Object.entries(value as Data) : [])
}

/** The reverse of `fieldsOf`, for a value of the same kind as `model`. */
export function fromFields(model: unknown, fields: Map<string, unknown>): unknown {
  const kind = kindOf(model)
  if (kind === 'map') return new Map(Array.from(fields, ([name, item]) => [deserialize(name), item]))
  return kind === 'set' ? new Set(Array.from(fields.keys(), deserialize)) : Object.fromEntries(fields)
}

/** Names a place in a session's data. It is a hash, so that a deep place costs no more than a shallow one. */
export type Path = number

export const ROOT: Path = 0x811c9dc5 | 0

/** FNV-1a, with a value that no character has between the names. */
export function pathTo(parent: Path, name: string): Path {
  let hash = Math.imul(parent ^ 0x10000, 0x01000193)
  for (let index = 0; index < name.length; index++) hash = Math.imul(hash ^ name.charCodeAt(index), 0x01000193)
  return hash
}
