import type { IncomingHttpHeaders } from 'node:http'
import type { Readable } from 'node:stream'
import type { Response } from 'express'
import { newToken } from '../cache/entry'
import { tooLargeError } from '../cache/errors'
import { type Content, Lease } from '../cache/lease'
import type { Found } from '../cache/reader'
import { tagsOf } from '../cache/tags'
import type { Source } from '../cache/trace'
import { copyRequest, type DetachedRequest } from '../http/detached-request'
import { addHooks, type Gate, type Hooks, type Wait } from '../http/gate'
import { parseList } from '../http/headers'
import { appendToUnsentHeader, getHttp2Stream, getTransport, isDisconnected } from '../http/runtime'
import type { KitError } from '../shared/errors'
import { type ForwardReason, getCacheStatus, keyParameter, setCacheStatus } from './cache-status'
import { Check } from './check'
import { isNotModified } from './conditional'
import { addressDownstream, keepFromSharedCaches } from './downstream'
import { chooseEncoding } from './encodings'
import { publishMiss, routeOf } from './events'
import { HeaderDiff } from './header-diff'
import {
  asMarker,
  asPage,
  canReplaceError,
  createMarker,
  type HeadChanges,
  MARKER_TTL_MS,
  type Page,
  type PageHead,
} from './page'
import type { Refresh } from './refresh'
import { applyReply, encodeOnce, type Reply, replay } from './replay'
import { freshen, setValidators } from './revalidation'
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

const RECORDER = Symbol('recorder')
type RecordedResponse = Response & { [RECORDER]?: Recorder }

/** Stands between the handler and the client for one run of the handler. It answers the client, and stores the page. */
export class Recorder implements Hooks {
  recording = false
  /** The stream that is piped to the response. */
  source: Readable | undefined
  /** The headers as the client sent them, before the cache or the handler changed any. */
  readonly #requestHeaders: IncomingHttpHeaders
  readonly #diff: HeaderDiff
  readonly #check: Check
  /** What to send through the app again, if the client leaves. */
  readonly #copy: DetachedRequest | undefined
  /** Whether the handler sees no validator of the client's, because the cache needs a whole response. */
  readonly #hidesValidators: boolean
  #head: (HeadChanges & Pick<PageHead, 'id' | 'route'>) | undefined
  #tags: string[] = []
  #upstream = ''
  #parameters: string
  #isRevalidated = false
  #isNested = false
  #isFinished = false
  #isPublished = false
  #refresh: Refresh | undefined
  readonly #chunks: Buffer[] = []
  #size = 0
  #contentLength = Number.NaN

  constructor(
    private readonly visit: Visit,
    private readonly run: Run,
  ) {
    const { req, res, isDetached } = visit
    const { found, page, body, lease, detail } = run
    this.#requestHeaders = { ...req.headers }
    this.#parameters = `fwd=${run.fwd}`
    this.#hidesValidators = !detail && Boolean(lease || page || visit.key.reload || !found.entry)
    if (this.#hidesValidators) setValidators(req.headers, body && page)
    this.#copy = lease?.isInRedis && !isDetached && getTransport(res) ? copyRequest(req) : undefined
    this.#diff = new HeaderDiff(res)
    this.#check = new Check(visit, this.#requestHeaders, !detail)
  }

  start(): void {
    const { visit, run } = this
    const res: RecordedResponse = visit.res
    if (run.lease) this.#begin(run.lease)
    if (visit.req.route) this.#publish()
    res[RECORDER] = this
    res.on('close', onClose).on('pipe', onPipe)
    addHooks(res, this).watchHeaders()
  }

  /** If two response caches are on one route, the inner one stores the page, since it knows the tags and the scope. */
  static stopOuter(res: RecordedResponse, innerName: string | undefined): void {
    const outer = res[RECORDER]
    if (!outer) return
    outer.#isNested = true
    outer.#check.refusal = 'nested'
    // A marker keeps requests from waiting at the outer cache, but it must not overwrite the inner cache's entry.
    void (innerName === outer.visit.key.name ? outer.#giveUp() : outer.#storeMarker())
  }

  beforeHead(gate: Gate): Wait {
    const { visit, run } = this
    const { res, config } = visit
    const check = this.#check
    this.#publish()
    this.#upstream = getCacheStatus(res)
    if (res.statusCode >= 500) return this.#onServerError(gate)

    const confirmed = res.statusCode === 304 && run.body ? run.page : undefined
    if (confirmed) {
      this.#isRevalidated = true
      this.#parameters += '; fwd-status=304'
      if (!freshen(this.#diff, confirmed)) check.refusal ??= 'validator'
      this.#upstream = getCacheStatus(res)
    }
    check.checkHead(this.#diff, 'path' in (this.source ?? {}), confirmed?.head)
    const body = confirmed ? run.body : gate.body
    this.#contentLength = Number(res.getHeader('content-length') ?? body?.length)
    this.#refuseIfOver(this.#contentLength)
    this.#tags = config.store.keys.namedTags(parseList(res.getHeader('cache-tag')))
    this.#head = Object.assign(this.#diff.getChanges(), {
      id: confirmed?.head.id ?? newToken(),
      route: routeOf(visit.req),
    })
    this.recording = !check.refusal && !run.detail && !this.#isFinished
    const header = (name: string) => res.getHeader(name)
    const reply: Reply = {
      isNotModified: this.#hidesValidators && isNotModified(res.statusCode, header, this.#requestHeaders),
      encoding:
        config.compress && this.recording
          ? chooseEncoding(header, this.#contentLength, this.#requestHeaders)
          : undefined,
      body: undefined,
    }
    // A stream goes out as it is written. Only its hits are compressed.
    if (reply.encoding && (!body || visit.isDetached)) reply.encoding = 'identity'
    const answer = (encoded?: Buffer) => {
      reply.body = encoded ?? (confirmed && body)
      applyReply(res, reply)
      if (reply.isNotModified || reply.body) gate.replace(reply.isNotModified ? undefined : reply.body)
    }
    if (body && reply.encoding && reply.encoding !== 'identity' && !reply.isNotModified)
      return Promise.resolve(encodeOnce(this.#head.id, reply.encoding, () => body)).then(
        (encoded) => () => answer(encoded),
      )
    answer()
    return this.recording ? undefined : this.#onRefusal(gate)
  }

  onHead(): void {
    const { res, config, key, trace } = this.visit
    const sources = config.tagHeader ? this.#sources(trace.sources) : []
    addressDownstream(
      res,
      config,
      config.tagHeader ? [...key.tags, ...this.#tags, ...sources.flatMap(tagsOf)] : key.tags,
    )
    if (this.#check.isFile && (key.hasCredentials || this.#check.refusal === 'credentials'))
      keepFromSharedCaches(res, config)
    this.#setCacheStatus()
  }

  onHeader(name: string): void {
    const { res, config } = this.visit
    if (!this.#head) return void this.#diff.setByHandler.add(name)
    if (this.recording) this.#check.checkLateHeader(name)
    if (typeof config.scope === 'function') keepFromSharedCaches(res, config)
    if (!this.recording || !this.#check.refusal) return
    this.#setCacheStatus()
    void this.#storeMarker()
  }

  /** The last chunk waits for Redis, so that the client's next request is a hit. */
  onBody(chunk: Buffer, isEnd: boolean, gate: Gate): Wait {
    const { visit, run } = this
    const check = this.#check
    const head = this.#head as PageHead
    if (chunk.length > 0) this.#chunks.push(chunk)
    this.#size += chunk.length
    if (this.#refuseIfOver(this.#size)) return void this.#storeMarker()
    // A client that has Content-Length bytes may disconnect before the handler calls `end`, so that is complete too.
    if (!isEnd && (this.#isRevalidated || this.#size !== this.#contentLength)) return undefined

    if (hasLeft(visit.res)) return void this.onHangUp()
    const body = this.#isRevalidated ? (run.body as Buffer) : this.#joinChunks()
    // An error handler may end a response that had begun. The status that it sets too late is the only sign of that.
    const hasFailed = gate.failed || gate.status !== (this.#isRevalidated ? 304 : head.status)
    const hasLostSource = this.source?.destroyed && this.source.readableEnded === false
    if (hasFailed || hasLostSource || (this.#contentLength >= 0 && this.#contentLength !== body.length))
      return this.#giveUp()
    check.checkEnd()
    if (check.refusal) return this.#storeMarker()

    // Node would give each hit a new Date, and the page would look younger than it is (RFC 9110, section 6.6.1).
    if (visit.res.sendDate && !visit.res.hasHeader('date')) head.set.push(['Date', new Date().toUTCString()])
    if (head.status !== 204) head.set.push(['Content-Length', `${body.length}`])
    Object.assign(head, check.describeVariant(), { shared: check.shared, age: check.age })
    const bodyChecksum = this.#isRevalidated ? run.page?.bodyChecksum : undefined
    return this.#commit({ body, bodyChecksum, head, lifetime: check.lifetime, tags: this.#tags }, true)
  }

  /** A concurrency limit may have turned the detached request away, while this handler still held its slot. */
  beforeEnd(): undefined {
    const refresh = this.#refresh
    if (refresh && !refresh.hasArrived) this.visit.refreshes.addAgain(this.run.found.key, refresh)
  }

  onError(error: unknown): void {
    this.visit.config.store.redis.report(error as KitError)
    void this.#giveUp()
  }

  /** The handler may have cut its response short, so that is never stored. A detached request loads the page instead. */
  onHangUp(): void {
    const { lease, found } = this.run
    const copy = this.#copy
    if (this.#isFinished || !copy || lease?.hasEnded) return void this.#giveUp()
    this.#finish()
    this.#refresh = this.visit.refreshes.add(found.key, copy, lease)
  }

  #onRefusal(gate: Gate): Wait {
    const { visit, run } = this
    const { res } = visit
    // Nobody reads the body of a detached request, and an event stream would never end.
    if (visit.isDetached) {
      res.removeHeader('content-length')
      gate.replace()
    }
    // An error such as a 429 is about one request, so the stored page stays for others.
    const isAboutRequest = run.page && this.#check.refusal === 'status' && res.statusCode >= 400
    return isAboutRequest ? this.#fail() : this.#storeMarker()
  }

  #onServerError(gate: Gate): Wait {
    const { visit, run } = this
    const { res } = visit
    this.#parameters += `; fwd-status=${res.statusCode}`
    this.#check.refusal = 'status'
    this.#head = { status: res.statusCode, set: [], append: [], remove: [], id: '', route: undefined }
    const failing = this.#fail()
    if (!run.page || visit.isDetached || !canReplaceError(run.found)) return failing
    const finding = visit.findStaleIfError(run.found, this.#requestHeaders).catch(() => undefined)
    return Promise.all([finding, failing]).then(([stale]) => () => {
      if (!stale) return
      this.#diff.undo()
      gate.replace(replay(res, this.#requestHeaders, ...stale))
      if (res.hasHeader('set-cookie')) keepFromSharedCaches(res, visit.config)
      this.#check.refusal = 'stale-if-error'
      this.#tags = stale[0].entry?.tags ?? []
      this.#upstream = getCacheStatus(res)
    })
  }

  #publish(): void {
    const { req, key, isDetached } = this.visit
    if (!isDetached && !this.#isPublished && this.run.fwd !== 'bypass') publishMiss(key.path, req, this.run.fwd)
    this.#isPublished = true
  }

  #setCacheStatus(): void {
    if (this.#isNested) return
    const { res, key } = this.visit
    const { found, lease, detail: known } = this.run
    const isDown = lease ? !lease.isInRedis : found.isDown
    const refusal = known === 'range' ? known : this.#check.refusal
    const detail = refusal ?? known ?? (isDown ? 'redis-unavailable' : undefined)
    const split = detail ? '' : keyParameter(key.headers, this.#check.findReadTraits())
    setCacheStatus(res, `${this.#parameters}${split}${detail ? `; detail=${detail}` : ''}`, this.#upstream)
  }

  #refuseIfOver(size: number): boolean {
    const { maxSize, store } = this.visit.config
    if (!(size > maxSize) || this.#check.refusal) return false
    store.redis.report(tooLargeError(size, maxSize))
    this.#check.refusal = 'too-large'
    return true
  }

  #joinChunks(): Buffer {
    return this.#chunks.length === 1 ? (this.#chunks[0] as Buffer) : Buffer.concat(this.#chunks)
  }

  /** A page that a 304 has confirmed is made from all that the old one was. */
  #sources(used: Source[]): Source[] {
    const { found, page } = this.run
    if (!this.#isRevalidated || !page) return used
    return [...used, { store: this.visit.config.store, since: found.readAt, tags: page.tags, versions: page.versions }]
  }

  #begin(lease: Lease): void {
    const { config, key, cameAt } = this.visit
    // With a custom key, `key.tags` has the key's path. The URL's own path is added, so that `purge` works with both.
    lease.begin(config.key ? [...key.tags, config.store.keys.pathTag(key.path)] : key.tags, cameAt)
  }

  #finish(): void {
    this.#isFinished = true
    this.recording = false
    this.#chunks.length = 0
    this.#check.stop()
  }

  /** Only a serverless platform, which freezes the process once it has answered, makes the client wait for this. */
  #inBackground(work: Promise<unknown> | undefined): Wait {
    return getTransport(this.visit.res) ? undefined : work
  }

  #giveUp(): Wait {
    if (this.#isFinished) return undefined
    this.#finish()
    return this.#inBackground(this.run.lease?.release())
  }

  #fail(): Wait {
    if (this.#isFinished) return undefined
    this.#finish()
    return this.#inBackground(this.run.lease?.fail(new Error('The handler answered with an error')))
  }

  #storeMarker(): Wait {
    const { found, page, lease, detail } = this.run
    const isYoungMarker = asMarker(found.entry) && found.ageMs < MARKER_TTL_MS / 2
    const isPageOfOthers = asPage(found.entry) && !page
    if (this.#isFinished || detail || (!lease && (isYoungMarker || isPageOfOthers))) return this.#giveUp()
    return this.#inBackground(this.#commit(createMarker(this.visit.key.hasCredentials ? 'credentials' : 'all'), false))
  }

  async #commit(content: Content, isPage: boolean): Promise<void> {
    const { visit, run } = this
    this.#finish()
    const sources = isPage ? this.#sources(visit.trace.close()) : []
    const lease =
      run.lease ??
      (run.found.isDown ? undefined : await visit.config.store.claim(run.found, visit).catch(() => undefined))
    if (!(lease instanceof Lease)) return
    if (!run.lease) this.#begin(lease)
    await lease.commit(content, sources)
    // The head has been written, since earlier middleware may add to it what forbids storing. If it has also gone out, it stays.
    const outcome = lease.isStored ? '; stored' : lease.hadNoRoom ? '; detail=memory' : ''
    if (isPage && outcome) appendToUnsentHeader(visit.res, 'Cache-Status', outcome)
  }
}

function onClose(this: RecordedResponse): void {
  this[RECORDER]?.onHangUp()
}

function onPipe(this: RecordedResponse, source: Readable): void {
  ;(this[RECORDER] as Recorder).source = source
}

/** A client that has closed its side is gone too, though Node has yet to say so. */
function hasLeft(res: Response): boolean {
  const stream = getHttp2Stream(res)
  return isDisconnected(res) || (stream ? stream.aborted : getTransport(res)?.writable === false)
}
