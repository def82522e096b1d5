import type { RequestHandler } from 'express'
import onHeaders from 'on-headers'
import { prepareRequest } from '../http/runtime'
import { badOption } from '../shared/validate'
import { markBypass } from './cache-status'
import { parseConfig, type ResponseCacheOptions } from './options'
import { purge, purgeOnSuccess } from './purge'
import { createCacheKey } from './request/cache-key'
import { watchMountOrder } from './request/credentials'
import { ResponseRecorder } from './response/recorder'
import { CacheLookup } from './serve'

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

  const middleware: RequestHandler = (req, res, next) => {
    prepareRequest(req, res)
    const { method } = req
    if (method !== 'GET' && method !== 'HEAD') {
      if (method !== 'OPTIONS' && method !== 'TRACE') purgeOnSuccess(req, res, config)
      return next()
    }
    const result = createCacheKey(req, config)
    ResponseRecorder.stopOuter(res, result.bypass ? undefined : result.key)
    if (result.bypass) {
      markBypass(res, result.detail)
      if (result.detail === 'no-scope') onHeaders(res, watchMountOrder(req, config))
      return next()
    }
    new CacheLookup(req, res, next, config, result.key, middleware).serve().catch(next)
  }

  return Object.assign(middleware, {
    async purge(path: string) {
      if (typeof path !== 'string' || !/^(\/|https?:\/\/)/i.test(path.trim()))
        throw badOption('purge() path', "a path such as '/products/7'", path)
      await purge([path.trim()], config)
    },
  })
}
