import { randomBytes } from 'node:crypto'
import { LRUCache } from 'lru-cache'

/** The kinds of key that the cache uses, with their format versions. */
export const KIND = { entry: 'c1', lease: 'cl1', tag: 'ct1', epoch: 'ce1' }

export const TOKEN_LENGTH = 16
const HEADER_START = TOKEN_LENGTH + 13

const PROCESS = randomBytes(6).toString('base64url')
let issued = 0

/** Text that no process will make again. */
export function newToken(): string {
  return PROCESS + (issued++).toString(36).padStart(TOKEN_LENGTH - PROCESS.length, '0')
}

/** For each tag's key, the token that it held before a load began. */
export type Stamp = Map<string, string>

/** In milliseconds. The windows all start when freshness ends. */
export interface Lifetime {
  fresh: number
  whileRevalidate: number
  ifError: number
  /** How long the entry stays, for its owner to look at, though it cannot be served. */
  keep: number
}

/** What a load made. */
export interface Draft {
  body: Buffer
  /** What the owner needs to know without reading the body, as JSON data. */
  head?: unknown
  lifetime: Lifetime
  /** The keys of the tags that were known only after the load. */
  tags: string[]
}

export interface Entry extends Omit<Draft, 'tags'> {
  stamp: Stamp
  loadMs: number
  /** When it was stored, by `performance.now()`. */
  storedAt: number
}

/** What a look at a key found. */
export interface Found {
  /** Fresh or stale, but never invalidated. */
  entry?: Entry
  /** How the key's bytes began, valid or not, in Latin-1. A claim shows this, to prove that it has not missed a store. */
  version: string
}

export const NO_LIFETIME: Lifetime = { fresh: 0, whileRevalidate: 0, ifError: 0, keep: 0 }

export function lifespan({ fresh, whileRevalidate, ifError, keep }: Lifetime): number {
  return fresh + Math.max(whileRevalidate, ifError, keep)
}

export function ageOf(entry: Entry): number {
  return performance.now() - entry.storedAt
}

export function isFresh(entry: Entry): boolean {
  return ageOf(entry) < entry.lifetime.fresh
}

export function isWithin(entry: Entry, window: 'whileRevalidate' | 'ifError'): boolean {
  return ageOf(entry) < entry.lifetime.fresh + entry.lifetime[window]
}

/** An entry that lacks a tag would outlive that tag's invalidation, so it is no answer to a caller who names it. */
export function carries(entry: Entry, tags: string[]): boolean {
  return tags.every((tag) => entry.stamp.has(tag))
}

type Header = [size: number, ...times: [number, number, number, number, number], [string, string][], head?: unknown]

/** A line of JSON and the body. Redis stores them behind the lease's token and its own time, in 13 digits. */
export function encodeEntry({ body, head, lifetime, stamp, loadMs }: Entry): Buffer {
  const { fresh, whileRevalidate, ifError, keep } = lifetime
  const header: Header = [body.length, fresh, whileRevalidate, ifError, keep, loadMs, [...stamp], head]
  return Buffer.concat([Buffer.from(`${JSON.stringify(header)}\n`), body])
}

/** An entry without its body, and with `storedAt` by Redis's clock. */
interface Outline extends Omit<Entry, 'body'> {
  bodyStart: number
  length: number
}

/** Those of the entries read lately, by their token and time, which no two share. Parsing is a tenth of a hit. */
const outlines = new LRUCache<string, Outline>({ maxSize: 500_000, sizeCalculation: ({ bodyStart }) => bodyStart })

/** Throws if the bytes are no entry. */
export function decodeEntry(bytes: Buffer, clockOffset: number): Entry {
  const name = bytes.toString('latin1', 0, HEADER_START)
  let outline = outlines.get(name)
  if (outline?.length !== bytes.length) {
    outline = parseOutline(bytes)
    outlines.set(name, outline)
  }
  const { head, lifetime, stamp, loadMs, storedAt, bodyStart } = outline
  return { body: bytes.subarray(bodyStart), head, lifetime, stamp, loadMs, storedAt: storedAt + clockOffset }
}

function parseOutline(bytes: Buffer): Outline {
  const { length } = bytes
  const bodyStart = bytes.indexOf(0x0a) + 1
  const header: Header = JSON.parse(bytes.toString('utf8', HEADER_START, bodyStart))
  const [size, fresh, whileRevalidate, ifError, keep, loadMs, tokens, head] = header
  const lifetime = { fresh, whileRevalidate, ifError, keep }
  const storedAt = Number(bytes.toString('latin1', TOKEN_LENGTH, HEADER_START))
  const stamped =
    tokens.length > 0 && tokens.every(([tag, token]) => typeof tag === 'string' && typeof token === 'string')
  if (length - bodyStart !== size || Number.isNaN(storedAt + lifespan(lifetime)) || !stamped)
    throw new RangeError('The entry is damaged')
  return { head, lifetime, stamp: new Map(tokens), loadMs, storedAt, bodyStart, length }
}
