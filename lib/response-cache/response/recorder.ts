import type { IncomingHttpHeaders } from 'node:http'
import type { Response } from 'express'
import { type LoadResult, tooLargeError } from '../../cache/core/store'
import { addHooks, type Gate, type Hooks, type Wait } from '../../http/gate'
import { type ForwardReason, getCacheStatus, markStored, setCacheStatus } from '../cache-status'
import type { CacheConfig } from '../options'
import type { CacheKey } from '../request/cache-key'
import { type Metadata, ResponseCheck } from './check'
import { convertToNotModified } from './conditional'
import { DisconnectWatch } from './disconnect'
import { HeaderDiff } from './header-diff'
import { LateHeaders } from './late-headers'
import { freshen, setValidators } from './revalidation'
import { notStorable } from './storability'
import { createHitForMiss, replay, type StoredResponse } from './stored-response'

/** Why and how a request is forwarded to the handler. */
export interface ForwardOptions {
  fwd: ForwardReason
  /** Why the response will not be stored, if that is known before the handler runs. */
  detail?: string
  /** Hides the client's validators from the handler, because the cache needs a whole response and not the client's 304. */
  replaceValidators?: boolean
  /** A stale response whose validators the handler gets. If it answers 304, this response is sent and stored again. */
  revalidate?: StoredResponse
  /** Finds a stale response to send in place of a 5xx. */
  staleIfError?: (requestHeaders: IncomingHttpHeaders) => Promise<StoredResponse | undefined>
  /** Request headers that the response varies by, whether or not it says so. */
  knownVary?: string[]
  /** Settles when the response is in Redis. Its last chunk waits for that, so that the client's next request is a hit. */
  committed?: Promise<unknown>
}

/** The outcome of the handler's run. `incomplete` and `error` say nothing about the route, so they leave its entry alone. */
export type Recording =
  | { status: 'storable' | 'hit-for-miss'; result: LoadResult }
  | { status: 'incomplete' }
  | { status: 'error'; statusCode: number }

const RECORDER = Symbol('recorder')
type RecordedResponse = Response & { [RECORDER]?: ResponseRecorder }

/** Stands between the handler and the client for one forwarded request. It answers the client and says what to store. */
export class ResponseRecorder {
  readonly recording: Promise<Recording>
  #resolve!: (recording: Recording) => void
  /** The headers as the client sent them, before the cache or the handler changed any. */
  readonly #requestHeaders: IncomingHttpHeaders
  readonly #diff: HeaderDiff
  #isStorable: boolean | undefined
  readonly #check: ResponseCheck
  /** Only for a load, which other requests may be waiting for. */
  readonly #watch: DisconnectWatch | undefined
  readonly #hooks: Hooks = {
    beforeHead: (gate) => (this.res.statusCode >= 500 ? this.#onServerError(gate) : this.#onHead(gate)),
  }

  constructor(
    private readonly res: RecordedResponse,
    private readonly config: CacheConfig,
    private readonly key: CacheKey,
    private readonly options: ForwardOptions,
  ) {
    this.recording = new Promise((resolve) => {
      this.#resolve = resolve
    })
    this.#requestHeaders = { ...res.req.headers }
    if (options.replaceValidators) setValidators(res.req.headers, options.revalidate)
    this.#diff = new HeaderDiff(res)
    this.#check = new ResponseCheck(res, config, key, this.#requestHeaders)
    if (options.committed) this.#watch = new DisconnectWatch(res, config, () => this.#finish({ status: 'incomplete' }))
    addHooks(res, this.#hooks)
    res[RECORDER] = this
  }

  /** If two response caches are on one route, the inner one stores the response, since it knows the tags and the scope. */
  static stopOuter(res: RecordedResponse, innerKey: CacheKey | undefined): void {
    const outer = res[RECORDER]
    if (!outer) return
    outer.options.detail = 'nested'
    // A marker keeps requests from waiting at the outer cache, but it must not overwrite the inner cache's entry.
    if (innerKey?.name === outer.key.name) outer.#finish({ status: 'incomplete' })
    else outer.#finishAsHitForMiss()
  }

  /** Call this when Redis has stored the recording's result. */
  onStored(): void {
    if (this.#isStorable) markStored(this.res)
  }

  #onHead(gate: Gate): undefined {
    const { res, options } = this
    const { statusCode } = res
    const revalidated = res.statusCode === 304 ? options.revalidate : undefined
    const isOtherVersion = revalidated && !freshen(this.#diff, revalidated)
    const checked = isOtherVersion ? notStorable('validator') : this.#check.checkHead(this.#diff, options.knownVary)
    const contentLength = Number(res.getHeader('Content-Length') ?? (revalidated ? undefined : gate.body?.length))
    const clientHasIt = options.replaceValidators && convertToNotModified(res, this.#requestHeaders)
    if (clientHasIt) gate.replace()
    else if (revalidated) gate.replace(revalidated.body)
    const setOutcome = this.#startCacheStatus(revalidated ? '; fwd-status=304' : '')

    if (!checked.storable) {
      setOutcome(`; detail=${checked.detail}`)
      // An error such as a 429 is about one request, so the stored response stays for others.
      const isClientError = checked.detail === 'status' && res.statusCode >= 400
      const hasStored = options.fwd === 'stale' || options.fwd === 'request'
      if (isClientError && hasStored) this.#finish({ status: 'error', statusCode: res.statusCode })
      else this.#finishAsHitForMiss()
      return
    }

    const { metadata } = checked
    metadata.lateTags.push(...(revalidated?.tagVersions.keys() ?? []))
    setOutcome(options.detail ? `; detail=${options.detail}` : '')
    const late = new LateHeaders(res, this.config)
    // Earlier middleware may set headers inside `writeHead`. Cache-Status must be corrected before that call returns.
    // Assigned directly, the function would keep the request in memory.
    const onSet = (name: string) => {
      const rechecked = name === 'cache-status' ? checked : this.#check.recheck(metadata, late)
      if (rechecked.storable) return
      setOutcome(`; detail=${rechecked.detail}`)
      this.#finishAsHitForMiss()
    }
    this.#diff.onSet = onSet
    this.#record({ metadata, late, statusCode, contentLength, body: revalidated?.body })
  }

  #record(head: {
    metadata: Metadata
    late: LateHeaders
    statusCode: number
    contentLength: number
    body?: Buffer
  }): void {
    const { config, options } = this
    const { contentLength } = head
    const chunks: Buffer[] = []
    let size = 0
    const onBody = (chunk: Buffer, isEnd: boolean, gate: Gate): Wait => {
      this.#watch?.noteWrite()
      if (this.#watch?.clientLeft) gate.replace()
      chunks.push(chunk)
      size += chunk.length
      const tooLarge = size > config.maxSize
      // A client that has Content-Length bytes may disconnect before the handler calls `end`, so that is complete too.
      if (!tooLarge && !isEnd && size !== contentLength) return undefined
      this.#hooks.recording = false
      if (tooLarge) {
        config.store.redis.report(tooLargeError(size, config.maxSize))
        return void this.#finishAsHitForMiss()
      }
      const body = head.body ?? Buffer.concat(chunks)
      // A bare `end()` is how a handler gives up, so a length of 0 proves nothing.
      const cutShort =
        this.#watch?.isCutShort(contentLength > 0) || (contentLength >= 0 && contentLength !== body.length)
      // An error handler may end a response that had begun. The status that it sets too late is the only sign of that.
      if (cutShort || gate.failed || gate.status !== head.statusCode) this.#finish({ status: 'incomplete' })
      else this.#finishWithBody(head.metadata, head.late, body)
      return options.committed
    }
    Object.assign(this.#hooks, { recording: true, onBody })
  }

  #finishWithBody(metadata: Metadata, late: LateHeaders, body: Buffer): void {
    const checked = this.#check.recheck(metadata, late)
    if (!checked.storable) return void this.#finishAsHitForMiss()
    if (metadata.head.status !== 204) checked.metadata.head.set.push(['Content-Length', `${body.length}`])
    this.#finish({ status: 'storable', result: { body, ...checked.metadata } })
  }

  #onServerError(gate: Gate): Wait {
    const { res, options } = this
    const { statusCode } = res
    this.#finish({ status: 'error', statusCode })
    const answer = (stale?: StoredResponse): undefined => {
      if (stale) this.#diff.undo()
      const body = stale && replay(res, stale, this.#requestHeaders)
      this.#startCacheStatus(`; fwd-status=${statusCode}`)(`; detail=${stale ? 'stale-if-error' : 'status'}`)
      if (stale) gate.replace(body)
    }
    return options.staleIfError
      ? options.staleIfError(this.#requestHeaders).then((stale) => () => answer(stale))
      : answer()
  }

  /** Returns a function that sets the rest of this cache's Cache-Status. It may be called again until the head is out. */
  #startCacheStatus(parameters: string): (outcome: string) => void {
    const { res, options } = this
    const upstream = getCacheStatus(res)
    res.removeHeader('Cache-Tag')
    return (outcome) => {
      if (options.detail !== 'nested') setCacheStatus(res, `fwd=${options.fwd}${parameters}${outcome}`, upstream)
    }
  }

  #finish(recording: Recording): void {
    this.#watch?.stop()
    this.#isStorable ??= recording.status === 'storable'
    this.#resolve(recording)
  }

  #finishAsHitForMiss(): void {
    this.#finish({ status: 'hit-for-miss', result: createHitForMiss(this.key.hasCredentials ? 'credentials' : 'all') })
  }
}
