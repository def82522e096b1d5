import type { Request } from 'express'
import { addHooks, type Gate, type Hooks, type Wait } from '../http/gate'
import { makePrivate } from '../http/headers'
import { KitError } from '../shared/errors'
import type { CookieAttributes } from './cookie/cookie'
import { formatToken } from './cookie/header'
import { type CookieContext, isCookieDue, sendCookie, type Visit } from './cookie/sender'
import { isOutage, replacedError, rethrowWithStatus, withStatus } from './errors'
import type { SessionSettings } from './options'
import { PendingOperations } from './pending-operations'
import { type SessionHolder, SessionObject } from './session-object'
import { isRotated } from './store/old-ids'
import type { Loaded, Stored } from './store/records'
import type { TrackedSession } from './tracked-session'
import { isCurrent } from './turn'
import type { Watchers } from './watch'

/** What all requests through one `session()` middleware share. */
export interface Context extends CookieContext {
  settings: SessionSettings
  watchers: Watchers
  generateId(req: Request): string
}

const SESSION = Symbol('session')
type RequestWithSession = Request & { [SESSION]?: RequestSession }

/** `req.sessionID` is an accessor, because the id changes as soon as the app sets a user. */
const SESSION_ID: PropertyDescriptor & ThisType<RequestWithSession> = {
  configurable: true,
  enumerable: true,
  get() {
    return this[SESSION]?.id
  },
  set(value: unknown) {
    Object.defineProperty(this, 'sessionID', { configurable: true, enumerable: true, writable: true, value })
  },
}

/** Undefined for anything but a request that has passed the session middleware. */
export function findRequestSession(req: unknown): RequestSession | undefined {
  return (req as RequestWithSession | undefined)?.[SESSION]
}

export function isSafeMethod({ method }: Request): boolean {
  return method === 'GET' || method === 'HEAD'
}

/** For a request whose changes were dropped: it must not pass for a success. */
export function refuseSuccess(req: Request, status: number): Promise<never> | undefined {
  return status < 400 && !isSafeMethod(req) ? Promise.reject(replacedError()) : undefined
}

/** The session of one request: it attaches `req.session`, saves it before the head goes out, and sets the cookie. */
export class RequestSession implements Hooks, SessionHolder {
  readonly req: Request
  readonly appCookie: CookieAttributes
  readonly passive: boolean
  /** The session behind `req.session`. `regenerate` replaces it, though the app may still use the old one. */
  #tracked!: TrackedSession
  #operations: PendingOperations | undefined
  /** Whether the client can still be told a new id, which ends when the head goes out. */
  #canTellClient: boolean
  #idAfterSignIn: string | undefined
  readonly #cameWithUser: boolean
  /** Whether the presented id stands for a session that this request cannot see, though a logout is meant for that one. */
  readonly #hasHiddenSession: boolean
  #hasRegenerated = false
  /** Whether the presented id is known to have been replaced, so that the browser has been sent a newer cookie. */
  #wasReplaced: boolean
  #wantsCookie = false
  #hasSentCookie = false
  readonly #gate: Gate | undefined
  #lastReportedError: unknown

  /** `loaded` is what the presented id holds. A request that is `'detached'`, or that goes on in an `'outage'`, saves nothing. */
  constructor(
    private readonly context: Context,
    private readonly visit: Visit,
    loaded?: Loaded,
    private readonly readOnly?: 'detached' | 'outage',
  ) {
    const { req, res, presented } = visit
    this.req = req
    this.appCookie = visit.cookie.attributes
    this.passive = visit.passive
    // socket.io passes a stand-in for the response, which has no flushHeaders and cannot carry a cookie.
    this.#canTellClient = typeof res.flushHeaders === 'function' && !res.headersSent
    this.#cameWithUser = Boolean(loaded?.header.device?.user)
    this.#hasHiddenSession = readOnly ? readOnly === 'outage' : loaded !== undefined && isRotated(loaded)
    const marker = loaded?.header.marker
    this.#wasReplaced = marker !== undefined
    visit.loadedOverrides = loaded?.data.cookie
    if (presented && loaded && (!marker || marker.status === 'readable')) this.#attach(presented.id, loaded)
    else this.#attach(context.generateId(req), undefined)
    ;(req as RequestWithSession)[SESSION] = this
    Object.defineProperty(req, 'sessionID', SESSION_ID)
    if (this.#canTellClient) this.#gate = addHooks(res, this)
  }

  get id(): string {
    return this.req.session ? this.idOf(this.#tracked) : this.#tracked.id
  }

  /** The old store of a migration has no place for a marker. */
  get oldId(): string | undefined {
    return this.#canTellClient && !this.context.store.isShared ? this.visit.presented?.id : undefined
  }

  /** Created on first use, because most requests only read their session. */
  get operations(): PendingOperations {
    this.#operations ??= new PendingOperations((error) => this.onError(error))
    return this.#operations
  }

  /** The id that the session will have once its present data is saved. */
  idOf(tracked: TrackedSession): string {
    return this.#movesAtSignIn(tracked) && tracked.signsIn ? this.idAfterSignIn(tracked) : tracked.id
  }

  idAfterSignIn(tracked: TrackedSession): string {
    if (!this.#movesAtSignIn(tracked)) return tracked.id
    if (this.#idAfterSignIn) return this.#idAfterSignIn
    let generated: string | undefined
    // The app's genid may read req.sessionID, which must not call genid again.
    this.#idAfterSignIn = tracked.id
    try {
      generated = this.context.generateId(this.req)
      return generated
    } finally {
      this.#idAfterSignIn = generated
    }
  }

  /** Under `onOutage: 'anonymous'`, a visitor who has no session gets the page just as one who has. */
  absorbs(error: unknown): boolean {
    const isAbsorbed =
      isOutage(error) &&
      this.context.settings.onOutage === 'anonymous' &&
      isSafeMethod(this.req) &&
      !this.#hasRegenerated
    if (isAbsorbed) this.onError(error)
    return isAbsorbed
  }

  async destroy(tracked: TrackedSession): Promise<void> {
    if (tracked === this.#tracked) Reflect.deleteProperty(this.req, 'session')
    await this.#end(tracked, ({ header }) => this.context.store.destroy(tracked.id, header))
  }

  async regenerate(): Promise<void> {
    const { store, generateId } = this.context
    const tracked = this.#tracked
    await this.#end(tracked, async (stored) => {
      if (tracked.id !== this.oldId) return store.destroy(tracked.id, stored.header)
      await store.regenerate(tracked.id, stored, !this.#cameWithUser && !stored.header.device?.user)
      this.#hasRegenerated = true
    })
    this.#attach(generateId(this.req), undefined)
  }

  async rotate(tracked: TrackedSession): Promise<void> {
    if (this.#canTellClient) return tracked.rotate(this.context.generateId(this.req))
    const message = 'rotate() needs a response that has not begun, to tell the client the new id'
    throw new KitError('ERK_SESSION_FAILED', message, { status: 500 })
  }

  /** Saves the session, and resolves with its bearer token. */
  async token(): Promise<string> {
    await this.#operations?.settle()
    const tracked = this.#tracked
    if (this.req.session) await this.operations.add(tracked.save().catch(rethrowWithStatus), 'write')
    if (!this.#isLive)
      throw new KitError('ERK_SESSION_ENDED', 'The session has ended, so it has no token', { status: 401 })
    if (tracked.id !== this.visit.presented?.id && !this.visit.usesCookie) tracked.hasClaimedId = true
    return formatToken(tracked.id, this.visit.secret)
  }

  watch(onEnd: () => unknown): () => void {
    return this.context.watchers.add(this.#tracked, () => this.#canTellClient && !this.visit.res.destroyed, onEnd)
  }

  /** Most requests only read their session, so their head has nothing to wait for. */
  letsPass(): boolean {
    const tracked = this.#tracked
    if (this.#operations || this.req.session !== (tracked.changes.session as unknown) || !tracked.isUntouched)
      return false
    if (!tracked.stored && this.context.settings.saveUninitialized) return false
    const isDue = this.#isCookieDue
    if (isDue && !isCurrent(tracked.seenIn)) return false
    this.#wantsCookie = isDue
    this.onHead(this.#gate as Gate)
    return true
  }

  /** Saves the session before the response starts, so that the browser's next request finds the changes. */
  beforeHead({ status }: Gate): Wait {
    const afterSave = () => after(this.#decideOnCookie(), () => this.#refuseLostChanges(status))
    return after(this.#saveAll(), afterSave)?.catch(rethrowWithStatus)
  }

  onHead(gate: Gate): void {
    this.#canTellClient = false
    // Even a failed response must tell the client of an id that an earlier save has given the session.
    const isDue = this.#tracked.hasClaimedId
      ? this.#wantsCookie || (gate.failed && this.visit.usesCookie)
      : this.#wantsCookie && !this.#wasReplaced
    if (!isDue || !this.#isLive || !sendCookie(this.context, this.visit, this.#tracked)) return
    this.#hasSentCookie = true
    makePrivate(gate.res)
    gate.watchHeaders()
  }

  /** Earlier middleware may still say how to cache the response. */
  onHeader(name: string, { res }: Gate): void {
    if (this.#hasSentCookie && /control$|^x-accel-expires$/.test(name)) makePrivate(res)
  }

  /** Saves what changed while the response was streaming. It is too late for an error status, so errors are reported. */
  beforeEnd({ streamed, failed }: Gate): Wait {
    // Storing a new session is useless once its cookie can no longer be sent.
    if (!streamed || failed || !this.#tracked.stored) return undefined
    return this.#saveAll()?.catch((error) => this.onError(error))
  }

  /** One failure can arrive twice, from the app's own call and from the response that waited for it. */
  onError(error: unknown): void {
    const isNews = error !== this.#lastReportedError && (error as KitError | undefined)?.code !== 'ERK_SESSION_REPLACED'
    if (isNews) this.context.store.redis.report(withStatus(error))
    this.#lastReportedError = error
  }

  /** Whether `req.session` is stored, as far as the request knows. */
  get #isLive(): boolean {
    const { stored, ended } = this.#tracked
    return Boolean(this.req.session && stored && !ended && !stored.header.marker)
  }

  get #isCookieDue(): boolean {
    return this.#isLive && !this.#tracked.isReadOnly && isCookieDue(this.context, this.visit, this.#tracked)
  }

  #attach(id: string, loaded: Loaded | undefined): void {
    const session = new SessionObject(this.context.store, this, id, loaded)
    this.#tracked = SessionObject.trackedOf(session)
    this.#tracked.isReadOnly = this.readOnly !== undefined
    this.req.session = session as unknown as Request['session']
  }

  /** An id that this request made needs no change, since no client knows it yet. */
  #movesAtSignIn({ id, stored, ended }: TrackedSession): boolean {
    return this.#canTellClient && id === this.visit.presented?.id && stored !== undefined && !ended
  }

  /** A logout in an outage rejects, and is repeated later. */
  async #end(tracked: TrackedSession, logOut: (stored: Stored) => Promise<void>): Promise<void> {
    const { presented } = this.visit
    if (this.#hasHiddenSession && presented) await this.context.store.destroy(presented.id)
    await tracked.end(logOut)
  }

  /** Returns no promise if there is nothing to wait for, so that the response can go out at once. */
  #saveAll(): Promise<unknown> | undefined {
    return this.#operations?.settle()?.then(() => this.#saveChanges()) ?? this.#saveChanges()
  }

  #saveChanges(): Promise<void> | undefined {
    const { unset, saveUninitialized } = this.context.settings
    const tracked = this.#tracked
    if (this.req.session) return tracked.saveChanges(saveUninitialized)
    return unset === 'destroy' && !tracked.ended ? this.destroy(tracked) : undefined
  }

  /**
   * A browser keeps the cookie that arrives last, so the answer to a request with an old id must carry none, unless this
   * request has itself signed in or rotated. Returns a promise if Redis has to tell what has become of the presented id.
   */
  #decideOnCookie(): Wait {
    const { store } = this.context
    const { presented } = this.visit
    const tracked = this.#tracked
    this.#wantsCookie = this.#isCookieDue
    if (!presented || tracked.hasClaimedId) return undefined
    const isResend = tracked.id === presented.id
    if (this.#hasRegenerated && !isResend)
      return this.#settlePendingMarker(presented.id).catch((error) => this.onError(error))
    if (!this.#wantsCookie || this.#wasReplaced || (isResend && isCurrent(tracked.seenIn))) return undefined
    // A new session needs its cookie even if Redis does not answer. One that the browser has can wait.
    this.#wantsCookie = !isResend
    return store.load(presented.id, false).then(
      (found) => {
        this.#wasReplaced = found?.header.marker !== undefined
        this.#wantsCookie ||= found !== undefined
      },
      (error) => this.onError(error),
    )
  }

  /** Tells the requests that wait at the old id that no sign-in followed `regenerate()`. */
  async #settlePendingMarker(id: string): Promise<void> {
    const { oldIds } = this.context.store
    const earlierSignIn = await (this.#isLive ? oldIds.leaveMarker(id, undefined) : oldIds.deletePending(id))
    this.#wasReplaced = earlierSignIn !== undefined
  }

  /** What was stored under an id that the client is not told is as lost as what was not stored. */
  #refuseLostChanges(status: number): Wait {
    const { id, hasClaimedId, isDropped, changes } = this.#tracked
    const isUnreachable = this.#wasReplaced && !hasClaimedId && id !== this.visit.presented?.id && this.#isLive
    const isLost = isDropped || (isUnreachable && Object.keys(changes.fields()).length > 0)
    return isLost ? refuseSuccess(this.req, status) : undefined
  }
}

/** Calls `next` at once if there is nothing to wait for. */
function after(wait: Wait, next: () => Wait): Wait {
  return wait ? wait.then(next) : next()
}
