import type { Request, RequestHandler, Response } from 'express'
import { addHooks } from '../http/gate'
import { parseList } from '../http/headers'
import { prepareRequest } from '../http/runtime'
import { badOption } from '../shared/validate'
import { setCacheStatus } from './cache-status'
import { watchMountOrder } from './credentials'
import { addressDownstream } from './downstream'
import { type Bypass, createKey, hideQuery } from './key'
import { Lookup } from './lookup'
import { type CacheConfig, parseConfig, type ResponseCacheOptions } from './options'
import { purge, purgeOnSuccess } from './purge'
import { Recorder } from './recorder'
import { Refreshes } from './refresh'
import { followRequests } from './request-start'

/** These methods change nothing, so they purge nothing. */
const OTHER_SAFE_METHODS = ['OPTIONS', 'TRACE', 'QUERY', 'SEARCH', 'PROPFIND', 'REPORT']

export interface ResponseCache extends RequestHandler {
  /** Invalidates the responses to a path, for every host, query, variant and scope. Rejects if Redis did not confirm. */
  purge(path: string): Promise<void>
}

/**
 * A shared HTTP cache (RFC 9111) for the routes behind it. A hit skips all that is mounted later, so it goes after
 * authentication.
 *
 * @example
 * const pages = responseCache({ redis, ttl: '5m', tags: (req) => [`product:${req.params.id}`] })
 * app.get('/products/:id', pages, handler)
 * await pages.purge('/products/7')
 */
export function responseCache(options: ResponseCacheOptions): ResponseCache {
  const config = parseConfig(options)
  const refreshes = new Refreshes(config)
  followRequests(config.isCautious)

  const middleware: RequestHandler = (req, res, next) => {
    prepareRequest(req, res)
    const { method } = req
    if (method !== 'GET' && method !== 'HEAD') {
      if (!OTHER_SAFE_METHODS.includes(method)) purgeOnSuccess(req, res, config)
      return next()
    }
    if (config.ignoreQuery) hideQuery(req, res, config.ignoreQuery)
    const key = createKey(req, res, config)
    Recorder.stopOuter(res, typeof key === 'string' ? undefined : key.name)
    if (typeof key !== 'string') return void new Lookup(req, res, next, config, refreshes, key).serve().catch(next)
    bypass(req, res, config, key)
    next()
  }

  return Object.assign(middleware, {
    async purge(path: string) {
      if (typeof path !== 'string' || !/^(\/|https?:\/\/)/i.test(path.trim()))
        throw badOption('purge() path', "a path such as '/products/7'", path)
      await purge([path.trim()], config)
    },
  })
}

function bypass(req: Request, res: Response, config: CacheConfig, detail: Bypass): void {
  const { tags, tagHeader, store } = config
  const reportUserBehind = detail === 'no-scope' ? watchMountOrder(req, config) : undefined
  // A CDN may keep what this cache does not, unless a `scope` function makes it private.
  const names = tagHeader && !reportUserBehind ? (typeof tags === 'function' ? tags(req) : tags) : []
  addHooks(res, {
    onHead() {
      reportUserBehind?.()
      addressDownstream(res, config, store.keys.namedTags([...names, ...parseList(res.getHeader('cache-tag'))]))
      setCacheStatus(res, `fwd=bypass; detail=${detail}`)
    },
  })
}
