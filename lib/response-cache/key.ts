import type { IncomingHttpHeaders } from 'node:http'
import { unescape as percentDecode } from 'node:querystring'
import type { Request, Response } from 'express'
import { parseName } from '../cache/options'
import { getHttp2Stream } from '../http/runtime'
import { userIdToString } from '../shared/ids'
import { SINGLE_BYTE_RANGE } from './conditional'
import { explainScopeError, hasCredentials } from './credentials'
import { asksForReload } from './fields'
import type { CacheConfig } from './options'
import { findReadPreferences } from './preferences'
import { findUnusualHeaders, hashTraits, listFields } from './traits'
import { observe } from './watch'

const NONE: string[] = []

/** Says which stored page a request may use (RFC 9111, section 2). */
export interface PageKey {
  /** The name of the entry. */
  name: string
  url: string
  /** The Redis keys of the tags that the entry must have. Its path's tag need not be among them: the name implies it. */
  tags: string[]
  /** The headers whose values are part of the name. */
  headers: string[]
  /** A request with credentials shares only pages that are marked `public` or `s-maxage`. False if there is a `scope`. */
  hasCredentials: boolean
  /** Set if the client asked for a reload and `allowReload` lets it, to the headers that `allowReload` went by. */
  reload: string[] | undefined
}

/** Why a request bypasses the cache, as Cache-Status gives it. */
export type Bypass = 'range' | 'precondition' | 'stream' | 'body' | 'no-scope'

/** Builds the key of a GET or HEAD request, unless the request has to bypass the cache. */
export function createKey(req: Request, res: Response, config: CacheConfig): PageKey | Bypass {
  const { headers, originalUrl } = req
  if (headers.range && !SINGLE_BYTE_RANGE.test(headers.range)) return 'range'
  if (headers['if-match'] || headers['if-unmodified-since']) return 'precondition'
  if (headers.accept === 'text/event-stream') return 'stream'
  if (hasBody(req, res)) return 'body'
  const user = typeof config.scope === 'function' ? findScopeUser(req, config.scope) : ''
  if (user === undefined) return 'no-scope'

  const { keys } = config.store
  const custom = config.key && parseName(config.key(req), 'What responseCache() option key returns')
  const fields = config.isCautious ? listFields(req) : NONE
  const reload = config.allowReload && asksForReload(headers) ? checkReload(req, config) : undefined
  // A reload's token must not give it a page of its own, or it could never replace anyone else's.
  const unusual = config.isCautious
    ? findUnusualHeaders(headers, reload ?? NONE).concat(findReadPreferences(req))
    : NONE

  const forwardedHost = headers['x-forwarded-host']
  let name = `page ${word(req.protocol)} ${word(getHost(headers))} ${custom ? '' : word(originalUrl)} `
  name += config.scope === 'public' ? 'public' : config.isCautious ? 'alike' : 'marked'
  // Earlier middleware may have rewritten the URL, and so have picked another page.
  const target = custom || req.url === originalUrl ? '' : req.baseUrl + req.url
  const rewritten = target === originalUrl ? '' : target
  if (user || custom || rewritten || forwardedHost || fields.length + unusual.length > 0) {
    const route = custom ? [req.baseUrl, String(req.route?.path), custom] : rewritten
    const values = hashTraits(unusual.sort(), (header) => headers[header])
    name += JSON.stringify([user, forwardedHost, route, fields.sort().join(), values])
  }
  const tags = keys.namedTags(typeof config.tags === 'function' ? config.tags(req) : config.tags)
  // With a custom key, `purge` reaches the page by that key too.
  if (custom) tags.push(keys.pathTag(extractPath(req.baseUrl + custom)))
  return {
    name,
    url: originalUrl,
    tags,
    headers: unusual,
    hasCredentials: !config.scope && hasCredentials(req),
    reload,
  }
}

export function getHost(headers: IncomingHttpHeaders): string {
  return String(headers.host ?? headers[':authority'])
}

/** Strips the origin, the query and the fragment from a URL. */
export function extractPath(url: string): string {
  return url.replace(/^https?:\/\/[^/?#]*|[?#].*/gis, '')
}

/** Takes the ignored parameters out of the request. A log that is written at the end still gets the client's URL. */
export function hideQuery(req: Request, res: Response, ignored: RegExp): void {
  const { originalUrl } = req
  req.originalUrl = withoutParameters(originalUrl, ignored)
  req.url = withoutParameters(req.url, ignored)
  if (req.originalUrl === originalUrl) return
  // Express 4 has parsed the query already.
  if (Object.hasOwn(req, 'query')) for (const name in req.query) if (ignored.test(name)) delete req.query[name]
  res.prependOnceListener('finish', () => Object.assign(req, { originalUrl }))
}

function withoutParameters(url: string, ignored: RegExp): string {
  const start = url.indexOf('?')
  if (start < 0) return url
  const isKept = (pair: string) => !ignored.test(percentDecode(pair.replace(/=.*/s, '').replaceAll('+', ' ')))
  const pairs = url.slice(start + 1).split('&')
  const kept = pairs.filter(isKept)
  return kept.length > 0 ? `${url.slice(0, start)}?${kept.join('&')}` : url.slice(0, start)
}

/** Spaces separate the parts of a name. */
function word(text: string): string {
  return text.includes(' ') ? text.replaceAll(' ', '%20') : text
}

function hasBody({ headers, httpVersionMajor }: Request, res: Response): boolean {
  if (headers['content-length']) return Number(headers['content-length']) !== 0
  return httpVersionMajor === 2 ? getHttp2Stream(res)?.endAfterHeaders === false : Boolean(headers['transfer-encoding'])
}

/** Returns the headers that `allowReload` went by, or undefined if it forbids the reload. */
function checkReload(req: Request, { allowReload }: CacheConfig): string[] | undefined {
  if (typeof allowReload !== 'function') return NONE
  const { headers } = req
  const read: string[] = []
  const setHeaders = (value: object) =>
    Object.defineProperty(req, 'headers', { value, configurable: true, writable: true })
  setHeaders(observe(headers, (name) => read.push(name)))
  try {
    return allowReload(req) === true ? read : undefined
  } finally {
    setHeaders(headers)
  }
}

/** Calls the app's `scope` function. Returns the user's name, or undefined if there is no user. */
function findScopeUser(req: Request, scope: (req: Request) => unknown): string | undefined {
  let user: unknown
  try {
    user = scope(req)
  } catch (error) {
    throw explainScopeError(req, error)
  }
  if (user == null || user === '' || user === false) return undefined
  return parseName(userIdToString(user) ?? user, 'What responseCache() option scope returns')
}
