import { idToString } from './validate'

/**
 * The text of a user's or a client's id: text, a number, bytes, or an object with a `toString` of its own, as an ObjectId
 * has. Returns undefined for a value whose text would be the same for everybody, such as `[object Object]`.
 */
export function userIdToString(id: unknown): string | undefined {
  if (typeof id !== 'object' || id === null || Array.isArray(id)) return idToString(id)
  if (ArrayBuffer.isView(id)) return Buffer.from(id.buffer, id.byteOffset, id.byteLength).toString('hex')
  const text: unknown = typeof id.toString === 'function' ? (id as { toString(): unknown }).toString() : undefined
  return typeof text === 'string' && !text.startsWith('[object ') ? text : undefined
}
