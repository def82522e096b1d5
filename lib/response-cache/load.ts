import { type Content, Lease } from '../cache/lease'
import type { Found } from '../cache/reader'
import type { Source } from '../cache/trace'
import { copyRequest, type DetachedRequest } from '../http/detached-request'
import type { Wait } from '../http/gate'
import { appendToUnsentHeader, getTransport } from '../http/runtime'
import type { ForwardReason } from './cache-status'
import { asMarker, asPage, createMarker, MARKER_TTL_MS, type Page } from './page'
import type { Refresh } from './refresh'
import type { Visit } from './visit'

/** Why and how a request goes to the handler. */
export interface Run {
  fwd: ForwardReason
  found: Found
  /** The page that was found but not sent, usually because it is stale. */
  page?: Page | undefined
  /** That page's body. If it is given, the handler gets the page's validators, and may answer 304. */
  body?: Buffer | undefined
  /** Without one, the request asks for it at the end, if it has something to store. */
  lease?: Lease | undefined
  /** Why the response will not be stored, if that is known beforehand. */
  detail?: string | undefined
}

/** What one run of the handler means for the entry. It ends in one of five ways, and only the first counts. */
export class PageLoad {
  hasEnded = false
  /** What to send through the app again, if the client leaves. */
  readonly #copy: DetachedRequest | undefined
  #refresh: Refresh | undefined

  constructor(
    private readonly visit: Visit,
    private readonly run: Run,
  ) {
    const { req, res, isDetached } = visit
    this.#copy = run.lease?.isInRedis && !isDetached && getTransport(res) ? copyRequest(req) : undefined
    run.lease?.begin(visit.tags, visit.cameAt)
  }

  storePage(content: Content, sources: Source[]): Promise<void> {
    this.hasEnded = true
    return this.#commit(content, sources)
  }

  /** The response cannot be stored. A marker is renewed only now and then, and never replaces the page of other requests. */
  storeMarker(): Wait {
    const { found, page, lease, detail } = this.run
    const isYoungMarker = asMarker(found.entry) && found.ageMs < MARKER_TTL_MS / 2
    const isPageOfOthers = asPage(found.entry) && !page
    if (detail || (!lease && (isYoungMarker || isPageOfOthers))) return this.giveUp()
    return this.#end(() => this.#commit(createMarker(this.visit.key.hasCredentials ? 'credentials' : 'all'), []))
  }

  /** The response says nothing about the route, so its entry is left alone, and a waiting request takes over. */
  giveUp(): Wait {
    return this.#end(() => this.run.lease?.release())
  }

  /** Like `giveUp`, but the waiting requests get a stale page, or run the handler side by side. */
  fail(): Wait {
    return this.#end(() => this.run.lease?.fail(new Error('The handler answered with an error')))
  }

  /** The handler may have cut its response short, so that is never stored. A detached request loads the page instead. */
  handOver(): void {
    const { lease, found } = this.run
    if (this.hasEnded || !this.#copy || lease?.hasEnded) return void this.giveUp()
    this.hasEnded = true
    this.#refresh = this.visit.refreshes.add(found.key, this.#copy, lease)
  }

  /** A concurrency limit may have turned the detached request away, while this handler still held its slot. */
  onHandlerEnd(): void {
    if (this.#refresh && !this.#refresh.hasArrived) this.visit.refreshes.addAgain(this.run.found.key, this.#refresh)
  }

  async #commit(content: Content, sources: Source[]): Promise<void> {
    const { visit, run } = this
    if (!run.lease && run.found.isDown) return
    const lease = run.lease ?? (await visit.config.store.claim(run.found, visit).catch(() => undefined))
    if (!(lease instanceof Lease)) return
    if (!run.lease) lease.begin(visit.tags, visit.cameAt)
    await lease.commit(content, sources)
    if (asMarker(content)) return
    // The head has been written, since earlier middleware may add to it what forbids storing. If it has also gone out, it stays.
    if (lease.isStored) appendToUnsentHeader(visit.res, 'Cache-Status', '; stored')
    if (lease.hadNoRoom) appendToUnsentHeader(visit.res, 'Cache-Status', '; detail=memory')
  }

  /** Only a serverless platform, which freezes the process once it has answered, makes the client wait for the work. */
  #end(work: () => Wait): Wait {
    if (this.hasEnded) return undefined
    this.hasEnded = true
    const working = work()
    return getTransport(this.visit.res) ? undefined : working
  }
}
