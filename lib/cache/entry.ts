// An entry is one Redis string:
//   29 bytes   the lease: a load's token and the time at which it runs out, or dashes while no load runs
//   16 bytes   the entry's token, which no other entry ever has
//   a line     a checksum, and the header as JSON
//   the body   unless it is large, in which case it has a key of its own
//   the rest   the version of each of the header's tags, 16 bytes each
// While a cold key is being loaded, the string is the lease alone.
import { createHash, randomBytes } from 'node:crypto'

export const TOKEN_LENGTH = 16
export const CHECKSUM_LENGTH = 27
export const LEASE_LENGTH = TOKEN_LENGTH + 13
export const NO_LEASE = '-'.repeat(LEASE_LENGTH)
/** A larger body stays out of the entry. So reading any entry moves few bytes, and a 304 moves no body. */
export const MAX_INLINE_BYTES = 16_384

/** Up to this many tags, searching a list is quicker than building a table. */
export const MAX_TAGS_TO_SEARCH = 8

/** The first character of a lease's token says what holds it. A failed load leaves word of that for those who wait. */
export const HOLDER = { load: 'L', write: 'W', failed: '!' } as const

const CHECKSUM_START = LEASE_LENGTH + TOKEN_LENGTH
const HEADER_START = CHECKSUM_START + CHECKSUM_LENGTH
const LEASE = /^(?:-{29}|[LW!][\w-]{15}\d{13})$/

const PROCESS_ID = randomBytes(6).toString('base64url').slice(1)
let tokenCount = 0

/** Makes a string that no process will make again. It identifies a lease and its entry, or one version of a tag. */
export function newToken(holder: string = HOLDER.load): string {
  return holder + PROCESS_ID + (tokenCount++).toString(36).padStart(TOKEN_LENGTH - PROCESS_ID.length - 1, '0')
}

/** All in milliseconds. The last three count from the end of `fresh`. */
export interface Lifetime {
  fresh: number
  /** How long the stale entry is served while a load refreshes it. */
  whileRevalidate: number
  /** How long the stale entry is served if a load fails. */
  ifError: number
  /** How long the stale entry stays in Redis without being served, so that a 304 can make it fresh again. */
  keep: number
}

/** A result with this lifetime is not stored. */
export const NO_LIFETIME: Lifetime = { fresh: 0, whileRevalidate: 0, ifError: 0, keep: 0 }

/** How long Redis keeps an entry: its fresh time and the longest of its stale times. */
export function totalLifetimeMs({ fresh, whileRevalidate, ifError, keep }: Lifetime): number {
  return fresh + Math.max(whileRevalidate, ifError, keep)
}

export interface Entry {
  token: string
  /** JSON data that describes the body. The response cache keeps the status and the headers here. */
  head: unknown
  /** Undefined if it is in a key of its own. */
  body: Buffer | undefined
  size: number
  /** The checksum of a body that is in a key of its own. */
  bodyChecksum: string
  lifetime: Lifetime
  /** When its load ended, in milliseconds on Redis's clock. */
  madeAt: number
  loadMs: number
  /** The Redis keys of its tags. It is valid while each of them holds the version at the same place in `versions`. */
  tags: string[]
  versions: string[]
}

type Header = [
  madeAt: number,
  fresh: number,
  whileRevalidate: number,
  ifError: number,
  keep: number,
  loadMs: number,
  size: number,
  bodyChecksum: string,
  tags: string[],
  head: unknown,
]

/** A caller must not use an entry that lacks one of the caller's tags: invalidating that tag would not remove it. */
export function hasTags({ tags }: Entry, wanted: string[]): boolean {
  if (wanted.length <= MAX_TAGS_TO_SEARCH) return wanted.every((tag) => tags.includes(tag))
  const present = new Set(tags)
  return wanted.every((tag) => present.has(tag))
}

/** It covers the key too, so that bytes which were copied from another key count as damaged. */
export function checksum(key: string, bytes: Buffer): string {
  return createHash('sha1').update(key).update(bytes).digest('base64url')
}

/** An entry that has no versions yet gets dashes in their place. */
export function encodeEntry(key: string, entry: Entry): Buffer {
  const { token, head, body, size, bodyChecksum, lifetime, madeAt, loadMs, tags, versions } = entry
  const { fresh, whileRevalidate, ifError, keep } = lifetime
  const header: Header = [madeAt, fresh, whileRevalidate, ifError, keep, loadMs, size, bodyChecksum, tags, head]
  const line = `${JSON.stringify(header)}\n`
  const bodyStart = HEADER_START + Buffer.byteLength(line)
  const bodyEnd = bodyChecksum ? bodyStart : bodyStart + size
  const bytes = Buffer.allocUnsafe(bodyEnd + tags.length * TOKEN_LENGTH)
  bytes.write(line, HEADER_START)
  if (!bodyChecksum) body?.copy(bytes, bodyStart)
  bytes.write(NO_LEASE + token + checksum(key + token, bytes.subarray(HEADER_START, bodyEnd)), 'latin1')
  if (versions.length > 0) bytes.write(versions.join(''), bodyEnd, 'latin1')
  else for (let index = bodyEnd; index < bytes.length; index++) bytes[index] = 0x2d
  return bytes
}

/** Returns undefined for a lease alone, and throws if the bytes are damaged. A damaged version matches no tag's. */
export function decodeEntry(key: string, bytes: Buffer): Entry | undefined {
  const start = bytes.toString('latin1', 0, HEADER_START)
  if (!LEASE.test(start.slice(0, LEASE_LENGTH))) throw new RangeError('No lease')
  if (bytes.length === LEASE_LENGTH && start !== NO_LEASE) return undefined
  const token = start.slice(LEASE_LENGTH, CHECKSUM_START)
  const bodyStart = bytes.indexOf(0x0a, HEADER_START) + 1
  const header: Header = JSON.parse(bytes.toString('utf8', HEADER_START, bodyStart))
  const [madeAt, fresh, whileRevalidate, ifError, keep, loadMs, size, bodyChecksum, tags, head] = header
  const bodyEnd = bodyChecksum ? bodyStart : bodyStart + size
  if (bytes.length !== bodyEnd + tags.length * TOKEN_LENGTH) throw new RangeError('Wrong length')
  if (checksum(key + token, bytes.subarray(HEADER_START, bodyEnd)) !== start.slice(CHECKSUM_START))
    throw new RangeError('Wrong checksum')
  const allVersions = bytes.toString('latin1', bodyEnd)
  const versions = tags.map((_, index) => allVersions.slice(index * TOKEN_LENGTH, (index + 1) * TOKEN_LENGTH))
  const body = bodyChecksum ? undefined : bytes.subarray(bodyStart, bodyEnd)
  const lifetime = { fresh, whileRevalidate, ifError, keep }
  return { token, head, body, size, bodyChecksum, lifetime, madeAt, loadMs, tags, versions }
}

/** The bytes in the place of the entry's token, whatever the string holds. */
export function tokenBytes(bytes: Buffer): Buffer {
  return bytes.subarray(LEASE_LENGTH, CHECKSUM_START)
}

/** When the lease in a sound entry runs out, on Redis's clock. It is 0 if no load holds it. */
export function leaseEnd(bytes: Buffer): number {
  const holder = String.fromCharCode(bytes[0] as number)
  if (holder !== HOLDER.load && holder !== HOLDER.write) return 0
  return Number(bytes.toString('latin1', TOKEN_LENGTH, LEASE_LENGTH))
}
