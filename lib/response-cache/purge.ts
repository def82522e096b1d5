import type { Request, Response } from 'express'
import { addHooks } from '../http/gate'
import { KitError } from '../shared/errors'
import { extractPath, getHost } from './key'
import type { CacheConfig } from './options'

export function purge(urls: string[], { store }: CacheConfig): Promise<void> {
  return store.invalidate.paths(urls.map(extractPath))
}

/**
 * A successful POST, PUT, PATCH or DELETE invalidates its path, and those that its response names (RFC 9111, section 4.4).
 * The response waits for that, so that the client's next request cannot get an old one.
 */
export function purgeOnSuccess(req: Request, res: Response, config: CacheConfig): void {
  const report = ({ code, message, cause }: KitError) => {
    const context = `A ${req.method} succeeded, but the cached responses to its path are purged only once Redis answers again`
    config.store.redis.report(new KitError(code, `${context}. ${message}`, { cause }))
  }
  const beforeHead = () =>
    res.statusCode < 400 ? purge([req.originalUrl, ...findLocations(req, res)], config).catch(report) : undefined
  addHooks(res, { beforeHead })
}

/** A response must not invalidate another origin's responses. */
function findLocations(req: Request, res: Response): string[] {
  const origin = `${req.protocol}://${getHost(req.headers)}`
  const target = origin + extractPath(req.originalUrl)
  return [res.getHeader('Location'), res.getHeader('Content-Location')]
    .filter((location): location is string => typeof location === 'string' && URL.canParse(location, target))
    .map((location) => new URL(location, target))
    .filter((url) => url.origin === new URL(target).origin)
    .map((url) => url.pathname)
}
