// What to do with a request, given what was found for it. lookup.ts carries the decision out.
import type { IncomingHttpHeaders } from 'node:http'
import { hasTags } from '../cache/entry'
import type { Found } from '../cache/reader'
import { hasNoStore } from './fields'
import type { PageKey } from './key'
import { asMarker, asPage, type Page } from './page'

export interface PageRequest {
  method: string
  headers: IncomingHttpHeaders
  key: PageKey
  /** Whether it was sent to refresh the page, and so has no use for a stale one. */
  isDetached: boolean
  /** Hashes the request's values for some traits. */
  variantFor(traits: string[]): string
}

/** An optional `page` is one that was not sent, but may still be revalidated or sent in place of a 5xx. */
export type Decision =
  /** Send the page. If it is stale, have it refreshed. */
  | { action: 'send'; page: Page }
  /** The entry is for other values of its traits. Read the entry of this request's variant. */
  | { action: 'select-variant'; variant: string }
  /** Run the handler, and store nothing. */
  | { action: 'pass'; detail: 'head' | 'range' | 'no-store'; page?: Page | undefined }
  /** Run the handler without waiting for anyone, and store the response if it turns out that it may be. */
  | { action: 'try'; page?: Page | undefined }
  /** Run the handler and store the response, or wait for the request that is doing so (RFC 9111, section 4). */
  | { action: 'load'; page?: Page | undefined }

/** The first case that applies wins. */
export function decide(request: PageRequest, { entry, ageMs }: Pick<Found, 'entry' | 'ageMs'>): Decision {
  const { method, headers, key } = request
  const stored = asPage(entry)
  const variant = stored && request.variantFor(stored.head.vary)
  if (variant && variant !== stored.head.variant) return { action: 'select-variant', variant }

  const isForOthers = key.hasCredentials && (stored ? !stored.head.shared : asMarker(entry) === 'credentials')
  // A page that lacks one of the request's tags would survive that tag's invalidation, so it counts as a miss.
  const page = stored && !isForOthers && hasTags(stored, key.tags) ? stored : undefined
  if (page && !key.reload) {
    const { fresh, whileRevalidate } = page.lifetime
    if (ageMs < fresh + (request.isDetached ? 0 : whileRevalidate)) return { action: 'send', page }
  }

  // The response to a HEAD has no body to store, and that to a range has only a part.
  if (method === 'HEAD') return { action: 'pass', detail: 'head', page }
  if (headers.range) return { action: 'pass', detail: 'range' }
  if (hasNoStore(headers)) return { action: 'pass', detail: 'no-store', page }

  // Waiting helps only if those who wait can use the response.
  const isUseless = isForOthers || asMarker(entry) === 'all' || page?.lifetime.fresh === 0
  return { action: isUseless || key.reload ? 'try' : 'load', page }
}
