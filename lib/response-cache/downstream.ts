// What the caches between this one and the client are told of a page.
import type { ServerResponse } from 'node:http'
import { labelsOf } from '../cache/keys'
import { makePrivate } from '../http/headers'
import type { CacheConfig } from './options'

/** Node's own client, and most proxies, refuse a head that is much larger. */
const MAX_TAG_HEADER_BYTES = 8192
/** The headers whose tags are separated by spaces. All others take commas. */
const TAKES_SPACES = /^(surrogate-key|xkey)$/i

const labelsByTags = new WeakMap<string[], string[]>()

/** `tags` are the page's, as Redis keys. */
export function addressDownstream(res: ServerResponse, config: CacheConfig, tags: string[]): void {
  const { scope, tagHeader } = config
  if (typeof scope === 'function') keepFromSharedCaches(res, config)
  if (res.hasHeader('cache-tag')) res.removeHeader('cache-tag')
  if (!tagHeader) return
  const labels = labelsByTags.get(tags) ?? labelsOf(tags)
  labelsByTags.set(tags, labels)
  const own = String(res.getHeader(tagHeader) ?? '').match(/[^\s,]+/g) ?? []
  const value = [...new Set([...own, ...labels])].join(TAKES_SPACES.test(tagHeader) ? ' ' : ',')
  // A CDN must not keep a page that it could not purge by every tag.
  if (value.length > MAX_TAG_HEADER_BYTES) keepFromSharedCaches(res, config)
  else if (value) res.setHeader(tagHeader, value)
}

export function keepFromSharedCaches(res: ServerResponse, { targetedHeaders }: CacheConfig): void {
  for (const name of targetedHeaders) res.removeHeader(name)
  makePrivate(res)
}
