import type { IncomingHttpHeaders } from 'node:http'
import type { Readable } from 'node:stream'
import type { Response } from 'express'
import { newToken } from '../cache/entry'
import { tooLargeError } from '../cache/errors'
import { tagsOf } from '../cache/tags'
import type { Source } from '../cache/trace'
import { addHooks, type Gate, type Hooks, type Wait } from '../http/gate'
import { HeaderSnapshot, parseList } from '../http/headers'
import { getHttp2Stream, getTransport, isDisconnected } from '../http/runtime'
import type { KitError } from '../shared/errors'
import { getCacheStatus, keyParameter, setCacheStatus } from './cache-status'
import { Check } from './check'
import { isNotModified } from './conditional'
import { addressDownstream, keepFromSharedCaches } from './downstream'
import { chooseEncoding } from './encodings'
import { publishMiss, routeOf } from './events'
import { httpDate } from './fields'
import { HeaderDiff } from './header-diff'
import { PageLoad, type Run } from './load'
import { canReplaceError, type HeadChanges, type Page, type PageHead } from './page'
import { applyReply, encodeOnce, replay } from './replay'
import { freshen, setValidators } from './revalidation'
import type { Visit } from './visit'

const RECORDER = Symbol('recorder')
type RecordedResponse = Response & { [RECORDER]?: Recorder }

/** Stands between the handler and the client for one run of the handler. It answers the client, and copies the page. */
export class Recorder implements Hooks {
  recording = false
  /** The stream that is piped to the response. */
  source: Readable | undefined
  /** The headers as the client sent them, before the cache or the handler changed any. */
  readonly #requestHeaders: IncomingHttpHeaders
  /** Whether the handler sees no validator of the client's, because the cache needs a whole response. */
  readonly #hidesValidators: boolean
  readonly #load: PageLoad
  readonly #diff: HeaderDiff
  readonly #check: Check
  #isPublished = false
  /** The handler's own status, once its head has come. */
  #status = 0
  /** The `req.params` of the handler that may end a stream. */
  #params: unknown
  /** The stale page that the handler has confirmed with a 304. */
  #confirmed: Page | undefined
  #changes!: HeadChanges
  #id = ''
  #tags: string[] = []
  /** The Cache-Status of the caches behind this one. */
  #upstream = ''
  readonly #chunks: Buffer[] = []
  #size = 0
  #contentLength = Number.NaN

  constructor(
    private readonly visit: Visit,
    private readonly run: Run,
  ) {
    const { req, key } = visit
    const { found, page, body, lease, detail } = run
    const res: RecordedResponse = visit.res
    this.#requestHeaders = { ...req.headers }
    this.#hidesValidators = !detail && Boolean(lease || page || key.reload || !found.entry)
    if (this.#hidesValidators) setValidators(req.headers, body && page)
    if (req.route) this.#publish()
    this.#load = new PageLoad(visit, run)
    this.#diff = new HeaderDiff(res)
    res[RECORDER] = this
    res.on('close', onClose).on('pipe', onPipe)
    addHooks(res, this).watchHeaders()
    // From here on, whatever is read of the request counts as read by the handler.
    this.#check = new Check(visit, this.#requestHeaders, !detail)
  }

  /** If two response caches are on one route, the inner one stores the page, since it knows the tags and the scope. */
  static stopOuter(res: RecordedResponse, innerName: string | undefined): void {
    const outer = res[RECORDER]
    if (!outer) return
    outer.#check.refusal = 'nested'
    // A marker keeps requests from waiting at the outer cache, but it must not overwrite the inner cache's entry.
    void (innerName === outer.visit.key.name ? outer.#stop().giveUp() : outer.#stop().storeMarker())
  }

  beforeHead(gate: Gate): Wait {
    const { visit, run } = this
    const { res, config } = visit
    const check = this.#check
    this.#publish()
    this.#status = res.statusCode
    if (this.#status >= 500) return this.#onServerError(gate)

    const confirmed = this.#status === 304 && run.body ? run.page : undefined
    if (confirmed && !freshen(this.#diff, confirmed)) check.refusal ??= 'validator'
    const headers = new HeaderSnapshot(res)
    check.checkHead(headers, this.#diff, Boolean(this.source && 'path' in this.source), confirmed?.head)
    const body = confirmed ? run.body : gate.body
    this.#confirmed = confirmed
    this.#id = confirmed?.head.id ?? newToken()
    this.#tags = config.store.keys.namedTags(parseList(res.getHeader('cache-tag')))
    this.#contentLength = Number(headers.get('content-length') ?? body?.length)
    this.#refuseIfOver(this.#contentLength)
    this.recording = !check.refusal && !run.detail && !this.#load.hasEnded
    if (this.recording) this.#changes = this.#diff.getChanges(headers)
    if (this.recording && !(this.#contentLength >= 0)) this.#followHandler()
    return this.#answer(gate, body) ?? (this.recording ? undefined : this.#onRefusal(gate))
  }

  onHead(): void {
    const { res, config, key, trace } = this.visit
    const used = config.tagHeader ? this.#withConfirmed(trace.sources).flatMap(tagsOf) : []
    addressDownstream(res, config, [...key.tags, ...this.#tags, ...used])
    const { isFile, refusal } = this.#check
    if (isFile && (key.hasCredentials || refusal === 'credentials')) keepFromSharedCaches(res, config)
    this.#upstream = getCacheStatus(res)
    this.#setCacheStatus()
  }

  onHeader(name: string, _gate: Gate, spelling: string): void {
    const { res, config } = this.visit
    if (!this.#status) return void this.#diff.setByHandler.set(name, spelling)
    if (this.recording) this.#check.checkLateHeader(name)
    if (typeof config.scope === 'function') keepFromSharedCaches(res, config)
    if (!this.recording || !this.#check.refusal) return
    this.#setCacheStatus()
    void this.#stop().storeMarker()
  }

  /** The last chunk waits for Redis, so that the client's next request is a hit. */
  onBody(chunk: Buffer, isEnd: boolean, gate: Gate): Wait {
    const chunks = this.#chunks
    if (chunk.length > 0) chunks.push(chunk)
    this.#size += chunk.length
    if (this.#refuseIfOver(this.#size)) return this.#stop().storeMarker()
    // A client that has Content-Length bytes may disconnect before the handler calls `end`, so that is complete too.
    if (!isEnd && (this.#confirmed || this.#size !== this.#contentLength)) return undefined
    if (hasLeft(this.visit.res)) return void this.onHangUp()

    const whole = this.#confirmed ? this.run.body : chunks.length === 1 ? chunks[0] : undefined
    const body = whole ?? Buffer.concat(chunks)
    const hasLeftHandler = this.#params !== undefined && this.#params !== this.visit.req.params
    const hasFailed = gate.failed || gate.status !== this.#status || hasLeftHandler
    const hasLostSource = this.source?.destroyed && this.source.readableEnded === false
    const load = this.#stop()
    if (hasFailed || hasLostSource || (this.#contentLength >= 0 && this.#contentLength !== body.length))
      return load.giveUp()
    this.#check.checkEnd()
    return this.#check.refusal ? load.storeMarker() : this.#store(body)
  }

  beforeEnd(): undefined {
    this.#load.onHandlerEnd()
  }

  onError(error: unknown): void {
    this.visit.config.store.redis.report(error as KitError)
    void this.#stop().giveUp()
  }

  onHangUp(): void {
    this.#stop().handOver()
  }

  /**
   * An error handler may end a stream that had begun. So only the handler that began it may end it, or the last route that
   * it reached. Express gives each middleware its own `params`, and a route sets `route` as it starts.
   */
  #followHandler(): void {
    const { req } = this.visit
    let { route } = req
    this.#params = req.params
    Object.defineProperty(req, 'route', {
      configurable: true,
      enumerable: true,
      get: () => route,
      set: (newRoute) => {
        route = newRoute
        this.#params = req.params
      },
    })
  }

  /** Gives the client a 304, the confirmed page or a compressed body in place of the handler's, where one of those applies. */
  #answer(gate: Gate, body: Buffer | undefined): Wait {
    const { res, config, isDetached } = this.visit
    const request = this.#requestHeaders
    const header = (name: string) => res.getHeader(name)
    const notModified = this.#hidesValidators && isNotModified(res.statusCode, header, request)
    let encoding = config.compress && this.recording ? chooseEncoding(header, this.#contentLength, request) : undefined
    // A stream goes out as it is written. Only its hits are compressed.
    if (encoding && (!body || isDetached)) encoding = 'identity'
    const answer = (replacement = this.#confirmed && body) => {
      applyReply(res, { isNotModified: notModified, encoding, body: replacement })
      if (notModified || replacement) gate.replace(notModified ? undefined : replacement)
    }
    if (!body || !encoding || encoding === 'identity' || notModified) return void answer()
    return Promise.resolve(encodeOnce(this.#id, encoding, () => body)).then((encoded) => () => answer(encoded))
  }

  #store(body: Buffer): Promise<void> {
    const { req, res, trace } = this.visit
    const { shared, age, lifetime } = this.#check
    const { status, message, set, append, remove } = this.#changes
    const { vary, variant, read } = this.#check.describeVariant()
    // Node would give each hit a new Date, and the page would look younger than it is (RFC 9110, section 6.6.1).
    if (res.sendDate && !res.hasHeader('date')) set.push(['Date', httpDate()])
    if (status !== 204) set.push(['Content-Length', `${body.length}`])
    const [id, route] = [this.#id, routeOf(req)]
    const head: PageHead = { status, message, set, append, remove, vary, variant, read, id, shared, age, route }
    const content = { body, bodyChecksum: this.#confirmed?.bodyChecksum, head, lifetime, tags: this.#tags }
    return this.#load.storePage(content, this.#withConfirmed(trace.close()))
  }

  #onRefusal(gate: Gate): Wait {
    const { res, isDetached } = this.visit
    // Nobody reads the body of a detached request, and an event stream would never end.
    if (isDetached) {
      res.removeHeader('content-length')
      gate.replace()
    }
    // An error such as a 429 is about one request, so the stored page stays for others.
    const isAboutRequest = this.run.page && this.#check.refusal === 'status' && this.#status >= 400
    return isAboutRequest ? this.#stop().fail() : this.#stop().storeMarker()
  }

  #onServerError(gate: Gate): Wait {
    const { visit, run } = this
    const { res } = visit
    this.#check.refusal ??= 'status'
    const failing = this.#stop().fail()
    if (!run.page || visit.isDetached || !canReplaceError(run.found)) return failing
    const finding = visit.findStaleIfError(run.found, this.#requestHeaders).catch(() => undefined)
    return Promise.all([finding, failing]).then(([stale]) => () => {
      if (!stale) return
      this.#diff.undo()
      gate.replace(replay(res, this.#requestHeaders, ...stale))
      if (res.hasHeader('set-cookie')) keepFromSharedCaches(res, visit.config)
      this.#check.refusal = 'stale-if-error'
      this.#tags = stale[0].entry?.tags ?? []
    })
  }

  /** A cache that stands before the route learns its name only with the head. */
  #publish(): void {
    const { req, key, isDetached } = this.visit
    if (!isDetached && !this.#isPublished && this.run.fwd !== 'bypass') publishMiss(key.url, req, this.run.fwd)
    this.#isPublished = true
  }

  #setCacheStatus(): void {
    const { res, key } = this.visit
    const { fwd, found, lease, detail: known } = this.run
    const { refusal } = this.#check
    if (refusal === 'nested') return
    const isDown = lease ? !lease.isInRedis : found.isDown
    const detail = fwd === 'bypass' ? known : (refusal ?? known ?? (isDown ? 'redis-unavailable' : undefined))
    const status = this.#confirmed || this.#status >= 500 ? `; fwd-status=${this.#status}` : ''
    const outcome = detail ? `; detail=${detail}` : keyParameter(key.headers, this.#check.findReadTraits())
    setCacheStatus(res, `fwd=${fwd}${status}${outcome}`, this.#upstream)
  }

  #refuseIfOver(size: number): boolean {
    const { maxSize, store } = this.visit.config
    if (!(size > maxSize) || this.#check.refusal) return false
    store.redis.report(tooLargeError(size, maxSize))
    this.#check.refusal = 'too-large'
    return true
  }

  /** A page that a 304 has confirmed is made from all that the old one was. */
  #withConfirmed(used: Source[]): Source[] {
    if (!this.#confirmed) return used
    const { tags, versions } = this.#confirmed
    return [...used, { store: this.visit.config.store, since: this.run.found.readAt, tags, versions }]
  }

  /** Stops copying and watching, and returns the load for the caller to end. */
  #stop(): PageLoad {
    this.recording = false
    this.#chunks.length = 0
    this.#check.stop()
    return this.#load
  }
}

function onClose(this: RecordedResponse): void {
  this[RECORDER]?.onHangUp()
}

function onPipe(this: RecordedResponse, source: Readable): void {
  const recorder = this[RECORDER]
  if (recorder) recorder.source = source
}

/** A client that has closed its side is gone too, though Node has yet to say so. */
function hasLeft(res: Response): boolean {
  const stream = getHttp2Stream(res)
  return isDisconnected(res) || (stream ? stream.aborted : getTransport(res)?.writable === false)
}
