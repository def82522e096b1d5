import type { Request, Response } from 'express'
import { addHooks, type Gate, type Hooks } from '../http/gate'
import { KitError } from '../shared/errors'
import { assertValidCookie, type CookieAttributes, findCookieOverrides } from './cookie/cookie'
import { formatToken, type PresentedCookie } from './cookie/header'
import { type CookieContext, CookieSender, type RequestFacts } from './cookie/sender'
import type { Data } from './data'
import { rethrowWithStatus, withStatus } from './errors'
import { IdChange, type IdContext } from './id-change'
import type { SessionSettings } from './options'
import { PendingOperations } from './pending-operations'
import { defineSessionId, type RequestSession, setRequestSession } from './request-fields'
import { SessionObject, type SessionOperations } from './session-object'
import type { LoadedSession, StoredSession } from './store/stored-session'
import { EMPTY_JSON, serialize, TrackedSession } from './store/tracked-session'
import type { Watchers } from './watchers'

/** What all requests through one `session()` middleware share. */
export interface MiddlewareContext extends CookieContext, IdContext {
  settings: SessionSettings
  watchers: Watchers
}

type Serialized = { status: 'ok'; json: string } | { status: 'failed'; error: KitError }

/** The session state of one request. It decides when to save the session. */
export class RequestState implements Hooks, RequestSession, SessionOperations {
  /** The session behind `req.session`. `regenerate` replaces it, though the app may still use the old one. */
  #tracked!: TrackedSession
  /**
   * The data as it was loaded, or as the last save tried to store it. The automatic save runs only if the data differs
   * from this, so it does not repeat a failed save whose error the app has handled.
   */
  #baseline!: Serialized
  #ids!: IdChange
  #cookie!: CookieSender
  #operations: PendingOperations | undefined
  #lastReportedError: unknown

  constructor(
    private readonly context: MiddlewareContext,
    private readonly request: RequestFacts,
    private readonly res: Response,
  ) {}

  get appCookie(): CookieAttributes {
    return this.request.appCookie
  }

  get sessionId(): string {
    return this.idOf(this.#tracked, this.#session)
  }

  /** Created on first use, because most requests only read their session. */
  get operations(): PendingOperations {
    this.#operations ??= new PendingOperations((error) => this.report(error))
    return this.#operations
  }

  /** Sets `req.session` to what the presented id holds or to a new session, and makes the response wait for its save. */
  start(presented?: PresentedCookie, loaded?: LoadedSession): void {
    const { req } = this.request
    // socket.io passes a stand-in for the response, which has no flushHeaders and cannot carry a cookie.
    const canSendHeaders = typeof this.res.flushHeaders === 'function' && !this.res.headersSent
    setRequestSession(req, this)
    this.#ids = new IdChange(this.context, req, presented?.id, loaded?.indexEntry !== undefined, canSendHeaders)
    this.#cookie = new CookieSender(this.context, this.request, presented, loaded)
    const replacement = loaded?.replacement
    const isReadable = !replacement || (replacement.status === 'signed-in' && replacement.isReadable)
    if (presented && loaded && isReadable) this.#attachSession(presented.id, loaded)
    else this.#attachSession(this.context.generateId(req))
    if (canSendHeaders) addHooks(this.res, this)
  }

  /** The id that the session will have once its present data is saved. */
  idOf(tracked: TrackedSession, session: Data | undefined): string {
    const moves = session && this.#ids.movesAtSignIn(tracked) && tracked.signsIn(session)
    return moves ? this.#ids.idAfterSignIn(tracked) : tracked.id
  }

  async save(tracked: TrackedSession, session: Data, serialized = this.#serialize(session)): Promise<void> {
    const { req, appCookie, passive } = this.request
    if (tracked === this.#tracked) this.#baseline = serialized
    if (serialized.status === 'failed') throw serialized.error
    const cookie = { ...((session.cookie ?? appCookie) as CookieAttributes) }
    if (findCookieOverrides(cookie, appCookie)) assertValidCookie('req.session.cookie', 'any', cookie)
    const storedBefore = tracked.stored
    const idAfterSignIn = () => this.#ids.idAfterSignIn(tracked)
    const { oldId } = this.#ids
    await tracked.save(session, serialized.json, appCookie, { req, passive, idAfterSignIn, oldId })
    if (tracked.stored !== storedBefore) this.#cookie.onSaved(cookie)
  }

  async reload(tracked: TrackedSession): Promise<Data> {
    const { data, json } = await tracked.reload(!this.request.passive)
    if (tracked === this.#tracked) this.#baseline = { status: 'ok', json }
    return data
  }

  destroy(tracked: TrackedSession): Promise<void> {
    if (tracked === this.#tracked) Reflect.deleteProperty(this.request.req, 'session')
    return tracked.destroy()
  }

  async regenerate(): Promise<void> {
    await this.#ids.endForRegenerate(this.#tracked)
    this.#attachSession(this.context.generateId(this.request.req))
  }

  /** Saves the session, and resolves with its bearer token. */
  async token(): Promise<string> {
    await this.#operations?.settle()
    const session = this.#session
    if (session) await this.operations.add(this.save(this.#tracked, session), 'write', undefined)
    if (this.#liveSession) return formatToken(this.#tracked.id, this.request.secret)
    throw new KitError('ERK_SESSION_ENDED', 'The session has ended, so it has no token', { status: 401 })
  }

  watch(onEnd: () => unknown): () => void {
    return this.context.watchers.add(this.#tracked, () => this.#ids.canTellClient && !this.res.destroyed, onEnd)
  }

  /** Saves the session before the response starts, so that the browser's next request finds the changes. */
  beforeHead(): Promise<void> | undefined {
    const saving = this.#saveAll()
    return (saving ? saving.then(() => this.#prepareCookie()) : this.#prepareCookie())?.catch(rethrowWithStatus)
  }

  /**
   * Saves what changed while the response was streaming. It is too late for an error status, so errors are reported.
   */
  beforeEnd({ streamed }: Gate): Promise<void> | undefined {
    if (!streamed) return undefined
    // Storing a new session is useless once its cookie can no longer be sent.
    if (!this.#tracked.stored && !this.#ids.canTellClient) return undefined
    return this.#saveAll()?.catch((error) => this.report(error))
  }

  onError(error: unknown): void {
    this.report(error)
  }

  /** One failure can arrive twice, from the app's own call and from the response that waited for it. */
  report(error: unknown): void {
    if (error !== this.#lastReportedError) this.context.repository.redis.report(withStatus(error))
    this.#lastReportedError = error
  }

  /** Undefined if the app has destroyed or removed `req.session`. */
  get #session(): Data | undefined {
    return this.request.req.session as unknown as Data | undefined
  }

  /** The stored state of `req.session`, unless there is none or the request knows that it has ended. */
  get #liveSession(): StoredSession | undefined {
    const { stored, ended } = this.#tracked
    return this.#session && !ended && !stored?.replacement ? stored : undefined
  }

  #attachSession(id: string, loaded?: LoadedSession): void {
    const { req } = this.request
    this.#tracked = new TrackedSession(this.context.repository, id, loaded)
    this.#baseline = { status: 'ok', json: loaded?.json ?? EMPTY_JSON }
    if (loaded) defineSessionId(req)
    else req.sessionID = id
    req.session = new SessionObject(this, this.#tracked, loaded?.data ?? {}) as unknown as Request['session']
  }

  /** Returns no promise if there is nothing to wait for, so that the response can go out at once. */
  #saveAll(): Promise<void> | undefined {
    return this.#operations?.settle()?.then(() => this.#autoSave()) ?? this.#autoSave()
  }

  #autoSave(): Promise<void> | undefined {
    const { unset, saveUninitialized } = this.context.settings
    const tracked = this.#tracked
    const session = this.#session
    if (tracked.ended) return undefined
    if (!session) return unset === 'destroy' ? tracked.destroy() : undefined
    const serialized = this.#serialize(session)
    const isNew = !tracked.stored && hasJson(this.#baseline, EMPTY_JSON)
    const unchanged =
      serialized.status === 'ok' ? hasJson(this.#baseline, serialized.json) : serialized === this.#baseline
    const needsSave = isNew ? saveUninitialized || hasAppData(session) : !unchanged
    return needsSave ? this.save(tracked, session, serialized) : undefined
  }

  /** A second failure in a row returns the first, so that it does not count as a change and is not reported again. */
  #serialize(session: Data): Serialized {
    try {
      return { status: 'ok', json: serialize(session, this.appCookie) }
    } catch (error) {
      return this.#baseline.status === 'failed' ? this.#baseline : { status: 'failed', error: withStatus(error) }
    }
  }

  #prepareCookie(): Promise<void> | undefined {
    const { id } = this.#tracked
    const live = this.#liveSession
    const finishing = this.#ids.finishRegenerate(id, live)
    if (finishing) return finishing.then((hasNewerCookie) => this.#cookie.setHasNewerCookie(hasNewerCookie))
    return live && this.#cookie.checkPresentedId(id, live)
  }

  /** Runs just before the headers are written. */
  onHead(): void {
    this.#ids.canTellClient = false
    const live = this.#liveSession
    if (live) this.#cookie.send(this.res, this.#tracked.id, live)
  }
}

function hasJson(serialized: Serialized, json: string): boolean {
  return serialized.status === 'ok' && serialized.json === json
}

function hasAppData(session: Data): boolean {
  for (const field in session) if (field !== 'cookie' && session[field] !== undefined) return true
  return false
}
