import type { IncomingHttpHeaders } from 'node:http'
import type { NextFunction, Request, Response } from 'express'
import { hasTags } from '../cache/entry'
import type { Caller } from '../cache/lease'
import type { Found } from '../cache/reader'
import type { Trace } from '../cache/trace'
import { isDetached } from '../http/detached-request'
import type { PageRequest } from './decide'
import { extractPath, type PageKey } from './key'
import type { CacheConfig } from './options'
import { asPage, canReplaceError } from './page'
import type { Refreshes } from './refresh'
import { prepareReply, type Reply } from './replay'
import { traceOf } from './request-start'
import { hashTraits, traitOf } from './traits'

/** A GET or HEAD request that has come to the cache. */
export class Visit implements PageRequest, Caller {
  readonly method: string
  readonly headers: IncomingHttpHeaders
  readonly isDetached: boolean
  readonly trace: Trace
  readonly cameAt: number
  readonly loadTimeout: number
  readonly maxSize: number
  #tags: string[] | undefined

  constructor(
    readonly req: Request,
    readonly res: Response,
    readonly next: NextFunction,
    readonly config: CacheConfig,
    readonly refreshes: Refreshes,
    readonly key: PageKey,
  ) {
    this.method = req.method
    this.headers = req.headers
    this.isDetached = isDetached(req)
    this.trace = traceOf(req)
    this.cameAt = this.trace.startedAt
    this.loadTimeout = config.loadTimeout
    this.maxSize = config.maxSize
  }

  /** The tags that the page has before its handler runs. */
  get tags(): string[] {
    this.#tags ??= [...this.key.tags, this.config.store.keys.pathTag(extractPath(this.key.url))]
    return this.#tags
  }

  variantFor(traits: string[]): string {
    return traits.length === 0 ? '' : hashTraits(traits, (name) => traitOf(name, this.req, this.headers))
  }

  /** Reads the entry again, because it may have been invalidated while a handler ran. */
  async findStaleIfError(found: Found, headers: IncomingHttpHeaders): Promise<[Found, Reply] | undefined> {
    const again = await this.config.store.read(found.key, this)
    const [page, earlier] = [asPage(again.entry), asPage(found.entry)]
    if (!page || !canReplaceError(again) || !hasTags(page, this.key.tags)) return undefined
    if (page.head.variant !== earlier?.head.variant || (this.key.hasCredentials && !page.head.shared)) return undefined
    const reply = await prepareReply(this.res, headers, this.config, again)
    return reply && [again, reply]
  }
}
