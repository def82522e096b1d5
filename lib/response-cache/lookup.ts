import type { Response } from 'express'
import { Lease } from '../cache/lease'
import type { Found, Wanted } from '../cache/reader'
import { copyRequest } from '../http/detached-request'
import { getTransport, isDisconnected } from '../http/runtime'
import { setImmediate } from '../shared/timers'
import { traced } from '../shared/tracing'
import { type ForwardReason, keyParameter, setCacheStatus } from './cache-status'
import { decide } from './decide'
import { addressDownstream } from './downstream'
import { publishHit } from './events'
import { hasNoStore } from './fields'
import type { Run } from './load'
import { asMarker, type Page } from './page'
import { Recorder } from './recorder'
import { prepareReply, type Reply, replay } from './replay'
import { Visit } from './visit'

/** Without a limit, a route whose `Vary` keeps changing could send a request from variant to variant for ever. */
const MAX_VARIANT_READS = 4
/** The status that logs show for a request whose client left while it waited, as in nginx. */
const CLIENT_CLOSED = 499

type Outcome = 'hit' | 'stale' | 'miss'

/** The response cache's loop, for one request. */
export class Lookup extends Visit {
  /** The entry of the URL, and later that of the request's variant. */
  #entryKey = this.config.store.keys.entry(this.key.name)
  #variantReads = 0
  #hasWaited = false

  /** Read; send a hit; or take the lease and run the handler; or wait and read again. */
  @traced('response-cache.lookup', (outcome: Outcome) => outcome)
  async serve(): Promise<Outcome> {
    const { res, config, key } = this
    let found = await this.#read(true)
    // Other middleware, such as a timeout, may answer while the request waits.
    while (this.#isOpen) {
      const decision = decide(this, found)
      switch (decision.action) {
        case 'send': {
          const isStale = found.ageMs >= decision.page.lifetime.fresh
          if (isStale && !getTransport(res) && (await this.#refreshInForeground(found, decision.page))) return 'miss'
          const preparing = prepareReply(res, this.headers, config, found)
          const reply = preparing instanceof Promise ? await preparing : preparing
          if (reply && this.#isOpen) return this.#send(found, reply)
          found = { ...found, entry: undefined }
          break
        }
        case 'select-variant':
          if (++this.#variantReads > MAX_VARIANT_READS) return this.#forward({ found, detail: 'vary' })
          this.#entryKey = config.store.keys.entry(`${key.name} ${decision.variant}`)
          found = await this.#read(false, found.entry)
          break
        case 'pass':
          return this.#forward({ found, page: decision.page, detail: decision.detail })
        case 'try':
          return this.#forward({ found, page: decision.page, lease: found.lease })
        case 'load': {
          if (found.lease) return this.#forward({ found, lease: found.lease })
          const next = await this.#loadOrWait(found, decision.page)
          if (typeof next === 'string') return next
          found = next
        }
      }
    }
    return this.#abandon(found.lease)
  }

  get #isOpen(): boolean {
    return !this.res.headersSent && !isDisconnected(this.res)
  }

  get #mayLoad(): boolean {
    return this.method === 'GET' && !this.headers.range && !hasNoStore(this.headers)
  }

  #read(mayLease = false, wanted: Wanted = this): Promise<Found> {
    const { store } = this.config
    const entryKey = this.#entryKey
    if (this.isDetached) this.refreshes.noteArrival(entryKey)
    if (mayLease && store.reader.expectsMiss(entryKey) && this.#mayLoad) return store.readOrLease(entryKey, this)
    return store.read(entryKey, wanted)
  }

  /** Resolves with the outcome if the request has been dealt with, and otherwise with what to decide on next. */
  async #loadOrWait(found: Found, page: Page | undefined): Promise<Outcome | Found> {
    const { res, config } = this
    const handedOver = this.isDetached ? this.refreshes.takeLease(found.key) : undefined
    const claim = handedOver ?? (await config.store.claim(found, this))
    if (claim instanceof Lease) {
      // A page that was invalidated since it was read must not come back through a 304.
      const isStillValid = page && (await this.#read()).entry?.token === page.token
      return this.#forward({ found, page: isStillValid ? page : undefined, lease: claim })
    }
    // Another request is loading the page, which is all that a detached one is for.
    if (claim && this.isDetached) {
      res.status(204).end()
      return 'miss'
    }

    this.#hasWaited ||= Boolean(claim)
    res.once('close', endAbandoned)
    try {
      config.store.assertMayWait(this)
      const outcome = claim && this.#isOpen ? await config.store.waitFor(found.key, claim, this) : undefined
      // A marker has no content, so it cannot be out of date.
      if (!outcome || (this.cameAt > outcome.validAt && !asMarker(outcome.entry))) return this.#read()
      return { ...found, entry: outcome.entry, seen: outcome.entry.token, ageMs: 0 }
    } catch {
      // Another request's error page is never shared. This one gets a stale page, or runs the handler itself.
      const stale = page && (await this.findStaleIfError(found, this.headers))
      if (stale && this.#isOpen) return this.#send(...stale, 'fwd=stale; collapsed; detail=stale-if-error')
      return this.#forward({ found, page })
    } finally {
      res.off('close', endAbandoned)
    }
  }

  #send(found: Found, reply: Reply, cacheStatus?: string): Outcome {
    const { res, config, key } = this
    const { head, lifetime, tags } = found.entry as Page
    const ttlMs = lifetime.fresh - found.ageMs
    const body = replay(res, this.headers, found, reply)
    addressDownstream(res, config, tags)
    const parameters = this.#hasWaited ? 'fwd=uri-miss; collapsed' : `hit; ttl=${Math.floor(ttlMs / 1000)}`
    setCacheStatus(res, cacheStatus ?? parameters + keyParameter(key.headers, head.read))
    if (!this.isDetached) publishHit(key.url, head.route, ttlMs <= 0)
    if (ttlMs <= 0 && !cacheStatus) this.#refreshInBackground(found)
    res.end(body)
    return ttlMs <= 0 ? 'stale' : 'hit'
  }

  /** It waits for the end of this response, which may hold a slot that the refresh needs. */
  #refreshInBackground({ key, isLoading }: Found): void {
    const { req, res, refreshes } = this
    if (isLoading || refreshes.has(key) || hasNoStore(this.headers) || !getTransport(res)) return
    const request = copyRequest(req)
    res.once('close', () => setImmediate(() => refreshes.add(key, request)))
  }

  /** A serverless platform freezes the process once it has answered. So one client waits, and the others get the stale page. */
  async #refreshInForeground(found: Found, page: Page): Promise<boolean> {
    const lease = this.#mayLoad && !found.isLoading && (await this.config.store.claim(found, this))
    if (lease instanceof Lease) await this.#forward({ found, page, lease })
    return lease instanceof Lease
  }

  /** The handler is asked about a page only if its body is at hand, in case the answer is a 304. */
  #forward(run: Omit<Run, 'fwd'>): Outcome | Promise<Outcome> {
    const body = run.page && !run.detail ? this.config.store.reader.readBody(run.found.key, run.page) : undefined
    return body instanceof Promise ? body.then((body) => this.#runHandler(run, body)) : this.#runHandler(run, body)
  }

  #runHandler({ found, page, lease, detail }: Omit<Run, 'fwd'>, body: Buffer | undefined): Outcome {
    if (!this.#isOpen) return this.#abandon(lease)
    const miss = this.#variantReads ? 'vary-miss' : 'uri-miss'
    const fwd: ForwardReason = detail === 'range' ? 'bypass' : page ? (this.key.reload ? 'request' : 'stale') : miss
    new Recorder(this, { found, page, lease, detail, body, fwd })
    this.trace.run(this.next)
    return 'miss'
  }

  #abandon(lease: Lease | undefined): Outcome {
    void lease?.release()
    endAbandoned.call(this.res)
    return 'miss'
  }
}

/** Nobody else will end a request that stops at the cache, and a concurrency limit in front holds its slot until then. */
function endAbandoned(this: Response): void {
  if (this.headersSent || this.writableEnded) return
  this.statusCode = CLIENT_CLOSED
  this.end()
}
