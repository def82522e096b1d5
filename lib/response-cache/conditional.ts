// Answers a client's conditional and range requests from a response that the cache has (RFC 9111, section 4.3.2).
import type { IncomingHttpHeaders, ServerResponse } from 'node:http'
import fresh from 'fresh'
import parseRange from 'range-parser'
import { parseList } from '../http/headers'
import { setStatus } from '../http/runtime'
import { parseHttpDate } from './fields'

/** The only form of Range that the cache answers. */
export const SINGLE_BYTE_RANGE = /^bytes=\s*(\d+-\d*|-\d+)$/i

const BODY_HEADERS = ['Content-Type', 'Content-Length', 'Content-Encoding', 'Transfer-Encoding']
const LIFETIME_HEADER = /^expires$|(cache|surrogate)-control$/

/** Gives a response's header by its name in lower case. */
export type GetHeader = (name: string) => unknown

/** Whether the client's validators match a response. */
export function isNotModified(status: number, header: GetHeader, requestHeaders: IncomingHttpHeaders): boolean {
  const { 'if-none-match': etags, 'if-modified-since': since } = requestHeaders
  if ((!etags && !since) || status >= 300) return false
  return etags
    ? fresh({ 'if-none-match': etags }, { etag: header('etag') as string })
    : parseHttpDate(header('last-modified') ?? header('date')) <= parseHttpDate(since)
}

export function convertToNotModified(res: ServerResponse): void {
  setStatus(res, 304)
  for (const name of BODY_HEADERS) res.removeHeader(name)
}

/** Turns the response into a 206 or a 416 if the request's Range applies (RFC 9110, section 14). Returns the body to send. */
export function applyRange(res: ServerResponse, body: Buffer, requestHeaders: IncomingHttpHeaders): Buffer {
  const { range, 'if-range': ifRange } = requestHeaders
  const size = body.length
  if (!range || res.statusCode !== 200 || size === 0 || res.getHeader('Accept-Ranges') === 'none') return body
  if (ifRange && !matchesIfRange(res, String(ifRange))) return body
  // A suffix that is longer than the body means all of it, but range-parser calls it unsatisfiable.
  const ranges = parseRange(size, Number(/=\s*-(\d+)/.exec(range)?.[1]) > size ? 'bytes=0-' : range)
  const part = typeof ranges === 'number' ? undefined : ranges[0]
  // A digest describes the whole body.
  for (const name of ['Content-Digest', 'Content-MD5']) res.removeHeader(name)
  if (!part) {
    // A browser or a CDN must not keep the 416 for the lifetime of the stored response.
    const lifetimeHeaders = res.getHeaderNames().filter((name) => LIFETIME_HEADER.test(name))
    for (const name of [...BODY_HEADERS, ...lifetimeHeaders]) res.removeHeader(name)
  }
  // `compression` would otherwise encode the part, whose Content-Range would then count other bytes than it holds.
  if (part && !/^(identity\b.*)?$/i.test(String(requestHeaders['accept-encoding'] ?? '')))
    res.setHeader(
      'Cache-Control',
      [...new Set([...parseList(res.getHeader('cache-control')), 'no-transform'])].join(', '),
    )
  setStatus(res, part ? 206 : 416)
  res.setHeader('Content-Range', `bytes ${part ? `${part.start}-${part.end}` : '*'}/${size}`)
  const content = part ? body.subarray(part.start, part.end + 1) : Buffer.alloc(0)
  res.setHeader('Content-Length', content.length)
  return content
}

/** Only a strong validator matches. A date is strong if it is a second older than the response (RFC 9110, section 8.8.2.2). */
function matchesIfRange(res: ServerResponse, ifRange: string): boolean {
  if (ifRange.includes('"')) return ifRange.startsWith('"') && ifRange === res.getHeader('ETag')
  const lastModified = parseHttpDate(res.getHeader('Last-Modified'))
  return lastModified === parseHttpDate(ifRange) && lastModified !== parseHttpDate(res.getHeader('Date'))
}
