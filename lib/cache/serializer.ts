import { KitError } from '../shared/errors'
import { deserialize, serialize } from '../shared/serializer'

export function encodeValue(value: unknown): Buffer {
  return Buffer.from(serialize(value, notCacheableError).replace(/^\$/, ''))
}

export function decodeValue(bytes: Buffer): unknown {
  const text = bytes.toString()
  return deserialize(text.includes('{"$":') ? `$${text}` : text)
}

function notCacheableError(what: string): KitError {
  return new KitError('ERK_VALUE_NOT_CACHEABLE', `A value that holds ${what} cannot be cached. Use plain data`)
}
