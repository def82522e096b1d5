// The two kinds of entry that the response cache stores: pages, and markers in place of those that it could not store.
import type { ServerResponse } from 'node:http'
import { type Entry, NO_LIFETIME } from '../cache/entry'
import type { Content } from '../cache/lease'
import type { Found } from '../cache/reader'
import { type Header, parseList } from '../http/headers'
import { setStatus } from '../http/runtime'

export const MARKER_TTL_MS = 60_000

/** The handler's status, and its changes to the headers. What earlier middleware sets is not stored: it runs on a hit too. */
export interface HeadChanges {
  status: number
  message?: string | undefined
  set: Header[]
  /** Values that the handler added to a header that earlier middleware had set. */
  append: Header[]
  remove: string[]
}

export interface PageHead extends HeadChanges {
  /** Identifies the body, which a 304 from the handler leaves as it is. */
  id: string
  /** The traits of a request that the page depends on: the headers in `Vary`, and what else the handler has read. */
  vary: string[]
  /** The hash of those traits' values in the request that the page was made for. */
  variant: string
  /** The traits that `Vary` does not name, for Cache-Status. */
  read: string[]
  /** Whether requests with credentials may use the page. */
  shared: boolean
  /** The `Age` that the handler gave it, in seconds. */
  age: number
  /** The route that made it, for events. */
  route: string | undefined
}

export type Page = Entry & { head: PageHead }

export function asPage(entry: Entry | undefined): Page | undefined {
  return (entry?.head as PageHead | undefined)?.status ? (entry as Page) : undefined
}

/** Whether a page is recent enough to be sent in place of a 5xx. */
export function canReplaceError({ entry, ageMs }: Found): boolean {
  if (!entry) return false
  const { fresh, ifError, whileRevalidate } = entry.lifetime
  return ageMs < fresh + Math.max(ifError, whileRevalidate)
}

export function findHeader({ set }: HeadChanges, lowerName: string): string | undefined {
  return set.find(([name]) => name.length === lowerName.length && name.toLowerCase() === lowerName)?.[1].toString()
}

export function applyChanges(res: ServerResponse, { status, message, set, append, remove }: HeadChanges): void {
  if (message) setStatus(res, status, message)
  else res.statusCode = status
  for (const name of remove) res.removeHeader(name)
  // An array is copied, because Node keeps the one that it is given and later middleware may add to it.
  for (const [name, value] of set) res.setHeader(name, typeof value === 'string' ? value : [...value])
  for (const [name, value] of append)
    if (name === 'Vary') addVary(res, String(value))
    else res.setHeader(name, [res.getHeader(name) ?? [], value].flat().map(String))
}

export function addVary(res: ServerResponse, names: string): void {
  const earlier = res.getHeader('vary')
  res.setHeader('Vary', earlier ? [...new Set([...parseList(earlier), ...parseList(names)])].join(', ') : names)
}

/**
 * A hit-for-miss marker (Varnish's term) tells the next requests not to wait for each other, since none could use
 * another's response. It applies to all requests, or only to those with credentials.
 */
export type Marker = 'all' | 'credentials'

export function createMarker(appliesTo: Marker): Content {
  return { head: appliesTo, body: Buffer.alloc(0), lifetime: { ...NO_LIFETIME, fresh: MARKER_TTL_MS }, tags: [] }
}

export function asMarker(entry: Entry | Content | undefined): Marker | undefined {
  return typeof entry?.head === 'string' ? (entry.head as Marker) : undefined
}
