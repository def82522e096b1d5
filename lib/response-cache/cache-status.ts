// The Cache-Status header (RFC 9211), in which the cache says what it did with a request.
import type { ServerResponse } from 'node:http'

/** The `fwd` parameter: why a request went to the handler. `request` means that the client asked for a reload. */
export type ForwardReason = 'uri-miss' | 'vary-miss' | 'stale' | 'request' | 'bypass'

/** A client can send any number of headers, so only so many are named. */
const MAX_NAMED_TRAITS = 10

export function getCacheStatus(res: ServerResponse): string {
  const value = res.getHeader('cache-status') ?? ''
  return Array.isArray(value) ? value.join(', ') : String(value)
}

/** Adds this cache's member after `upstream`, which are those of the caches nearer to the origin. */
export function setCacheStatus(res: ServerResponse, parameters: string, upstream = getCacheStatus(res)): void {
  res.setHeader('Cache-Status', `${upstream && `${upstream}, `}express-redis-kit; ${parameters}`)
}

/** The `key` parameter, which names what has split a page beyond its URL and its `Vary`. */
export function keyParameter(headers: string[], read: string[]): string {
  if (headers.length + read.length === 0) return ''
  const names = [...new Set([...headers, ...read])].slice(0, MAX_NAMED_TRAITS)
  return `; key="${names.map((name) => name.slice(0, 64).replace(/[^\w.:*=-]/g, '_')).join(' ')}"`
}
