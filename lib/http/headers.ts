import { type ServerResponse, STATUS_CODES } from 'node:http'
import { getHttp2Stream, setStatus } from './runtime'

/** The CORS headers stay on an error response. Without them a browser would hide the error from the page's script. */
const CORS_HEADER = /^(access-control-|vary$)/
/** A CDN obeys these in place of Cache-Control. The first form is RFC 9213's, as in `CDN-Cache-Control`. */
const CDN_HEADER = /-cache-control$|^(surrogate-control|edge-control|x-accel-expires)$/
/** `private="Set-Cookie"` lets a shared cache keep the rest, so it goes too. */
const SHARING_DIRECTIVE = /^(public|private|s-maxage)\s*(=|$)/i
/** A directive of Cache-Control. A quoted value may have commas. */
const DIRECTIVE = /[^\s,](?:"[^"]*"|[^,])*/g

export type Header = [name: string, value: string | string[]]
type HeaderValue = string | string[] | undefined

/** A copy of a response's headers. Two arrays are much faster to make and to search than the result of `getHeaders`. */
export class HeaderSnapshot {
  /** In lower case, and in the order in which they were first set. */
  readonly names: string[]
  readonly #values: HeaderValue[]

  constructor(res: ServerResponse) {
    this.names = res.getHeaderNames()
    this.#values = this.names.map((name) => copyValue(res, name))
  }

  get(name: string): HeaderValue {
    const index = this.names.indexOf(name)
    return index < 0 ? undefined : this.#values[index]
  }

  /** Takes over the value that a header has now. */
  update(res: ServerResponse, name: string): void {
    if (!this.names.includes(name)) this.names.push(name)
    this.#values[this.names.indexOf(name)] = copyValue(res, name)
  }
}

/** Node adds to an array in place. */
function copyValue(res: ServerResponse, name: string): HeaderValue {
  const value = res.getHeader(name)
  return Array.isArray(value) ? value.map(String) : value === undefined ? value : String(value)
}

/** Splits a header that is a comma-separated list (RFC 9110, section 5.6.1). */
export function parseList(value: unknown): string[] {
  if (value == null) return []
  return String(value)
    .split(',')
    .map((member) => member.trim())
    .filter(Boolean)
}

/** Forbids shared caches to keep the response, and leaves what it says to the browser. */
export function makePrivate(res: ServerResponse): void {
  for (const name of res.getHeaderNames()) if (CDN_HEADER.test(name)) res.removeHeader(name)
  const directives = res.getHeader('cache-control')?.toString().match(DIRECTIVE)
  const kept = directives?.filter((directive) => !SHARING_DIRECTIVE.test(directive))
  res.setHeader('Cache-Control', kept?.length ? `private, ${kept.join(', ')}` : 'private')
}

/** Over HTTP/1, Node adds Content-Length to a body that comes in one piece, but not if the head is written first. */
export function addContentLength(res: ServerResponse, body: Buffer | undefined): void {
  const hasFraming = res.hasHeader('content-length') || res.hasHeader('transfer-encoding') || res.hasHeader('trailer')
  const hasBody = res.req.method !== 'HEAD' && res.statusCode !== 204 && res.statusCode !== 304
  if (!hasFraming && hasBody && !getHttp2Stream(res)) res.setHeader('Content-Length', body?.length ?? 0)
}

/** Replaces the head with that of a plain 409, 503 or 500. Returns the body that goes with it. */
export function setErrorHead(res: ServerResponse, error: unknown): Buffer {
  const given = (error as { status?: number } | undefined)?.status
  const status = given === 503 || given === 409 ? given : 500
  const body = Buffer.from(`${STATUS_CODES[status]}\n`)
  for (const name of res.getHeaderNames()) if (!CORS_HEADER.test(name)) res.removeHeader(name)
  res.setHeader('Content-Type', 'text/plain; charset=utf-8')
  res.setHeader('Content-Length', body.length)
  res.setHeader('Cache-Control', 'no-store')
  setStatus(res, status)
  return body
}
