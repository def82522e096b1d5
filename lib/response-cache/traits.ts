// A trait is something by which a page can tell requests apart: a header, the client's address, or a field that earlier
// middleware has put on `req` or `res.locals`. A header goes by its name, and any other by a name such as `req.ip`.
import { createHash } from 'node:crypto'
import { type IncomingHttpHeaders, IncomingMessage } from 'node:http'
import type { Socket } from 'node:net'
import type { Request } from 'express'
import { serialize } from '../shared/serializer'
import { CREDENTIAL_HEADERS } from './credentials'

/** As the keys of an object, the words are strings that V8 compares by address. */
const words = (text: string) => Object.keys(Object.fromEntries(text.split(/\s+/).map((word) => [word, true])))

/** The cache itself answers for these headers, or has them in every key. */
const PROTOCOL_HEADERS = new Set(
  words(`host x-forwarded-host cache-control pragma range if-range if-none-match if-modified-since if-match
  if-unmodified-since connection keep-alive te content-length`),
)

/** What browsers, proxies and tracers send with every request. These count only for a page that reads them. */
const ORDINARY_HEADERS = new Set(
  words(`accept accept-charset accept-encoding accept-language alt-used content-type dnt early-data origin priority
  purpose referer save-data sec-fetch-dest sec-fetch-mode sec-fetch-site upgrade-insecure-requests user-agent x-requested-with

  cdn-loop cf-connecting-ip cf-ipcountry cf-ray cf-request-id cf-visitor connect-time fastly-client-ip fastly-ff
  fastly-ssl fly-client-ip fly-forwarded-port fly-forwarded-proto fly-forwarded-ssl fly-region fly-request-id forwarded
  total-route-time true-client-ip via x-amz-cf-id x-arr-log-id x-azure-ref x-envoy-attempt-count
  x-envoy-expected-rq-timeout-ms x-envoy-external-address x-envoy-internal x-forwarded-for x-forwarded-port
  x-forwarded-proto x-forwarded-scheme x-forwarded-server x-forwarded-ssl x-original-forwarded-for x-real-ip
  x-request-start x-scheme x-timer x-varnish x-vercel-id x-vercel-forwarded-for x-vercel-proxied-for client-ip
  x-client-ip x-client-port x-azure-clientip x-azure-socketip rndr-id

  b3 baggage elastic-apm-traceparent newrelic postman-token request-id sentry-trace traceparent tracestate uber-trace-id
  x-amzn-trace-id x-cloud-trace-context x-correlation-id x-request-id`),
)
const ORDINARY_FAMILY = /^(sec-(fetch|ch)-|sec-gpc$|sec-purpose$|cloudfront-|x-vercel-ip-|x-b3-|x-datadog-)/
const KNOWN_HEADERS = new Set([...PROTOCOL_HEADERS, ...ORDINARY_HEADERS, ...CREDENTIAL_HEADERS])

/** The fields of Node, Express and sessions. */
const USUAL_FIELDS = new Set([
  ...Object.keys(new IncomingMessage(undefined as never)),
  ...words('app baseUrl connection headers next originalUrl params parser query res route session sessionStore'),
])
/** The fields for logs. They differ for each request, and say nothing of who is asking. */
const LOG_FIELD = /^(id|log|logger|startTime|(req|request|trace|span|correlation)_?(id|time))$/i
/** What Node, the router, body parsers and morgan keep on `req` for themselves. */
const INTERNAL_FIELD = /^_(events|parsed|read|body$|startAt$)/
/** Who has these is settled by the rules for credentials and bodies, or by the request's being detached. */
const OPTIONAL_FIELDS = new Set(['user', 'auth', 'sessionID', 'rateLimit', 'body'])

const NOT_DATA = new TypeError('Not data')

export function isProtocolHeader(name: string): boolean {
  return PROTOCOL_HEADERS.has(name) || name.startsWith(':')
}

export function isOrdinaryHeader(name: string): boolean {
  return ORDINARY_HEADERS.has(name) || ORDINARY_FAMILY.test(name)
}

/** The headers that the cache knows nothing of, other than those in `exempt`. Any of them may name a user. */
export function findUnusualHeaders(headers: IncomingHttpHeaders, exempt: string[]): string[] {
  const names: string[] = []
  for (const name in headers)
    if (!KNOWN_HEADERS.has(name) && !ORDINARY_FAMILY.test(name) && name[0] !== ':' && !exempt.includes(name))
      names.push(name)
  return names
}

/** The names of what earlier middleware has put on `req` or `res.locals`, private and hidden fields too. */
export function findFieldsToWatch(target: object, isRequest: boolean): string[] {
  const isUsual = (name: string) => isRequest && (USUAL_FIELDS.has(name) || INTERNAL_FIELD.test(name))
  return Object.getOwnPropertyNames(target).filter((name) => !isUsual(name) && !LOG_FIELD.test(name.replace(/^_+/, '')))
}

/** A read of a missing field cannot be noticed, so requests share a page only if they have the same fields. */
export function listFields(req: Request): string[] {
  const locals = req.res?.locals ?? {}
  const names: string[] = []
  for (const name of Object.keys(req)) if (!USUAL_FIELDS.has(name) && isListed(req, name)) names.push(name)
  for (const name of Object.keys(locals)) if (isListed(locals, name)) names.push(`.${name}`)
  return names
}

function isListed(target: object, name: string): boolean {
  return !isPrivateOrForLogs(name) && !OPTIONAL_FIELDS.has(name) && Reflect.get(target, name) !== undefined
}

function isPrivateOrForLogs(name: string): boolean {
  return name[0] === '_' || LOG_FIELD.test(name)
}

/** Whether earlier middleware has made `req.query` say something other than the URL. */
export function hasChangedQuery(req: Request): boolean {
  if (!Object.hasOwn(req, 'query')) return false
  const parsed: unknown = req.app?.get('query parser fn')?.(/\?([^#]*)/.exec(req.url)?.[1] ?? '')
  return describeValue(req.query) !== describeValue(parsed ?? {})
}

/** An object that cannot be serialized, such as a model or a database's client, is described by its public fields that can. */
export function describeValue(value: unknown, isField = false): string {
  try {
    return serialize(value, () => NOT_DATA)
  } catch {
    if (isField || typeof value !== 'object') return typeof value
    const names = Object.keys(value as object).filter((name) => !isPrivateOrForLogs(name))
    return JSON.stringify(names.map((name) => describeValue(Reflect.get(value as object, name), true)))
  }
}

/** The trait that a page has if the cache stood before its route: the path's segments that the route spells out. */
export function routeTrait({ baseUrl, route }: Request): string {
  const pattern: unknown = route.path
  const segments = typeof pattern === 'string' ? `${baseUrl}${pattern}`.split('/') : []
  return `route:${segments.map((segment) => (/[:*({?]/.test(segment) ? '*' : '=')).join('')}`
}

/** `headers` are those that the client sent. */
export function traitOf(name: string, req: Request, headers: IncomingHttpHeaders): unknown {
  if (name === 'req.socket') return describeValue((req.socket as Socket).remoteAddress)
  if (name.startsWith('req.')) return describeValue(Reflect.get(req, name.slice('req.'.length)))
  if (name.startsWith('res.locals.')) return describeValue(req.res?.locals[name.slice('res.locals.'.length)])
  if (!name.startsWith('route:')) return Object.hasOwn(headers, name) ? headers[name] : null
  const segments = req.originalUrl.replace(/\/?(\?.*)?$/s, '').split('/')
  return segments.map((segment, index) => (name['route:'.length + index] === '*' ? '' : segment.toLowerCase()))
}

/** Hashes a request's values for some traits (RFC 9111, section 4.1). They may be secrets, so they are never stored. */
export function hashTraits(names: string[], getValue: (name: string) => unknown): string {
  if (names.length === 0) return ''
  const values = names.map((name) => [name, getValue(name)])
  return createHash('sha256').update(JSON.stringify(values)).digest('base64url')
}
