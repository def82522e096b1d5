import type { NextFunction, Request, RequestHandler, Response } from 'express'
import { ageMs, type EntryKeys, type PeekResult, type ReadResult } from '../cache/core/store'
import { addHooks } from '../http/gate'
import { isDisconnected } from '../http/runtime'
import { publisher } from '../shared/events'
import { performance } from '../shared/timers'
import { traced } from '../shared/tracing'
import { type ForwardReason, markBypass, setCacheStatus } from './cache-status'
import { decide, type Found } from './decide'
import { Forwarder, tagsToStore } from './forward'
import type { CacheConfig } from './options'
import { prepareRefresh } from './refresh/background-refresh'
import { type CacheKey, hashVariant } from './request/cache-key'
import { hasNoStore, isAllowedReload } from './request/directives'
import { LateHeaders } from './response/late-headers'
import { replay, type StoredResponse } from './response/stored-response'

/** Without a limit, a route whose `Vary` keeps changing could send a request from variant to variant for ever. */
const MAX_VARIANT_READS = 3

const publishHit = publisher('express-redis-kit:response-cache:hit')

/** Answers one GET or HEAD request: reads the cache, asks `decide` what to do, and does it. */
export class CacheLookup {
  /** The Redis keys of the URL's entry, and later those of the request's variant. */
  #entryKeys: EntryKeys
  #variantReads = 0
  /** When the request first waited for a load. */
  #waitingSince: number | undefined

  constructor(
    private readonly req: Request,
    private readonly res: Response,
    private readonly next: NextFunction,
    private readonly config: CacheConfig,
    private readonly key: CacheKey,
    private readonly middleware: RequestHandler,
  ) {
    this.#entryKeys = config.store.entryKeys(key.name)
  }

  @traced('response-cache.lookup')
  async serve(): Promise<void> {
    const { req, res, key } = this
    const request = { method: req.method, headers: req.headers, key, reload: isAllowedReload(req, this.config) }
    let found: Found = await this.#read()
    // Other middleware, such as a timeout, may answer while the request waits.
    while (!res.headersSent && !isDisconnected(res)) {
      const decision = decide(request, found, performance.now())
      switch (decision.action) {
        case 'hit':
          return this.#send(decision.stored)
        case 'hit-and-refresh':
          return this.#sendAndRefresh(decision.stored, decision.lastRead)
        case 'bypass-range':
          markBypass(res, 'range')
          return this.next()
        case 'forward':
          return this.#createForwarder(decision.stored).forward(decision.detail)
        case 'forward-and-recheck':
          return this.#createForwarder().forwardAndRecheck()
        case 'forward-and-store':
          return this.#createForwarder(decision.stored, request.reload).forwardAndStore(
            decision.lastRead,
            decision.replaceValidators,
          )
        case 'collapse': {
          this.#waitingSince ??= performance.now()
          const outcome = await this.#createForwarder(decision.stored).collapse(decision.lastRead, this.#waitingSince)
          if (outcome.status === 'forwarded') return
          if (outcome.status === 'failed') return this.#recoverFromFailedLoad(decision.stored)
          found = outcome.status === 'loaded' ? outcome : await this.#read()
          break
        }
        case 'select-variant':
          if (++this.#variantReads > MAX_VARIANT_READS) return this.#createForwarder().forward('vary')
          this.#selectVariant(decision.stored)
          found = await this.#read()
          break
        case 'verify':
          found = await decision.verified
          break
        case 'read-again':
          found = await this.#read()
      }
    }
  }

  #read(): Promise<PeekResult> {
    const { req, config, key } = this
    const keys = this.#entryKeys
    const mayLoad = req.method === 'GET' && !req.headers.range && !hasNoStore(req.headers)
    if (!mayLoad) return config.store.peek(keys, key.tags)
    return config.store.peekToLoad({ keys, tags: tagsToStore(config, key), mayAddTags: true })
  }

  /**
   * The first response to a URL is stored under the URL's name. Every other variant is stored under that name and the
   * variant's hash, and probably has the same tags.
   */
  #selectVariant({ head, tagVersions }: StoredResponse): void {
    const { store } = this.config
    this.#entryKeys = store.entryKeys(`${this.key.name} ${hashVariant(head.vary, this.req.headers)}`)
    store.guessTags(this.#entryKeys, tagVersions.keys())
  }

  #send(stored: StoredResponse, cacheStatus?: string): void {
    if (!this.res.headersSent) this.res.end(this.#replay(stored, cacheStatus))
  }

  /** Sets the head, and returns the body to send. */
  #replay(stored: StoredResponse, cacheStatus?: string): Buffer | undefined {
    const { req, res } = this
    const ttlMs = stored.lifetime.fresh - ageMs(stored)
    const body = replay(res, stored, req.headers)
    cacheStatus ??= this.#waitingSince ? 'fwd=uri-miss; collapsed' : `hit; ttl=${Math.floor(ttlMs / 1000)}`
    setCacheStatus(res, cacheStatus)
    publishHit({ path: this.key.path, stale: ttlMs <= 0 })
    return body
  }

  async #sendAndRefresh(stored: StoredResponse, lastRead: ReadResult): Promise<void> {
    const { req, res, config, key } = this
    const createRefresh = prepareRefresh(req, res, this.middleware)
    if (!createRefresh) {
      const forwarded = await this.#createForwarder(stored).refreshInForeground(lastRead)
      return forwarded ? undefined : this.#send(stored)
    }
    const body = this.#replay(stored)
    const late = new LateHeaders(res, config)
    let headWentOut = false
    // The body is seen only after the head has passed earlier middleware.
    addHooks(res, {
      recording: true,
      onBody() {
        headWentOut = true
        return undefined
      },
    })
    res.once('close', () => {
      // Earlier middleware does not see the refresh, so this is its only chance to say that the request's page is personal.
      if (!headWentOut || late.findReasonNotToStore()) return
      const refresh = createRefresh()
      const context = { ...refresh, config, key, entryKeys: this.#entryKeys, stored, fwd: 'stale' as const }
      void new Forwarder(context).refreshInBackground(lastRead, () => refresh.error)
    })
    res.end(body)
  }

  /** Another request's error page is never shared. This request gets a stale response, or runs the handler itself. */
  async #recoverFromFailedLoad(stored: StoredResponse | undefined): Promise<void> {
    const forwarder = this.#createForwarder()
    const stale = stored && (await forwarder.findStaleIfError(this.req.headers))
    if (stale) this.#send(stale, 'fwd=stale; collapsed; detail=stale-if-error')
    else forwarder.forward('concurrent')
  }

  #createForwarder(stored?: StoredResponse, reload = false): Forwarder {
    const { res, next, config, key } = this
    const miss = this.#variantReads ? 'vary-miss' : 'uri-miss'
    const fwd: ForwardReason = stored ? (reload ? 'request' : 'stale') : miss
    return new Forwarder({ res, next, config, key, entryKeys: this.#entryKeys, stored, fwd })
  }
}
