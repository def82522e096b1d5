import { inspect, promisify } from 'node:util'
import type { Request } from 'express'
import expressSession, { Store as ExpressStore, type Session, type SessionData } from 'express-session'
import { StoreAdapter } from '../session/adapter'
import { watchNewFields } from '../session/changes'
import { type CookieAttributes, DEFAULT_COOKIE, toExpressCookie } from '../session/cookie/cookie'
import type { Data } from '../session/data'
import { endedError, passToCallback, rethrowKitError, rethrowWithStatus } from '../session/errors'
import { openStore } from '../session/migration/migrating-store'
import { type RedisStoreOptions as Options, storeOptions } from '../session/options'
import { guardResponse } from '../session/response-guard'
import type { Loaded } from '../session/store/records'
import { stores } from '../session/store/store'
import type { TrackedSession } from '../session/tracked-session'
import type { Callback, IndexValue, UserId, UserSessions } from '../session/types'
import { createUserSessions } from '../session/user-sessions'
import { createLru, getOrAdd } from '../shared/maps'
import { callable, parseOptions } from '../shared/validate'

const MAX_REMEMBERED_COOKIES = 50_000

type Generate = (req: Request) => void
type ExpressSession = Session & SessionData & { req: Request }

export interface RedisStoreOptions extends Omit<Options, 'userId' | 'indexes'> {
  /**
   * Finds the signed-in user in a session's data.
   * @default the first of userId, passport.user, user.id, user, user_id, userID, userid, uid and account.id
   */
  userId?: ((data: Partial<SessionData>) => UserId | null | undefined) | undefined
  /**
   * Functions that give a session's value, or values, under each name. `logoutBy` ends the sessions that have a value.
   * @default none
   */
  indexes?: Record<string, (data: Partial<SessionData>) => IndexValue> | undefined
}

/**
 * A store for express-session, with the same data as `session()`, final logouts and merged writes. Its sessions have
 * `update` and `rotate`.
 * @example
 * const store = new RedisStore({ redis })
 * app.use(expressSession({ store, secret, resave: false, saveUninitialized: false }))
 * await store.logoutAll(42)
 */
export class RedisStore extends ExpressStore implements UserSessions {
  declare readonly logoutAll: UserSessions['logoutAll']
  declare readonly logoutBy: UserSessions['logoutBy']
  declare readonly list: UserSessions['list']
  declare readonly revoke: UserSessions['revoke']
  readonly #adapter: StoreAdapter
  /** What every session of this store has in the place of express-session's own prototype. */
  readonly #prototype: object
  /** express-session does not pass its options to the store. But it gives the store this, which makes a new session. */
  #generate: Generate | undefined
  /** The app's cookie by id, for the sessions that this process saw last. */
  readonly #appCookies = createLru<CookieAttributes>(MAX_REMEMBERED_COOKIES)

  constructor(options: RedisStoreOptions) {
    super()
    const store = openStore(parseOptions('RedisStore', options, storeOptions))
    this.#adapter = new StoreAdapter(store, DEFAULT_COOKIE)
    this.#prototype = this.#createPrototype()
    Object.assign(this, createUserSessions(store))
    stores.set(this, store)
    const generate = (req: Request) => {
      this.#generate?.(req)
      this.#track(req, { ...req.session.cookie } as CookieAttributes, undefined)
    }
    const set = (given: Generate) => {
      this.#generate = given.bind(this)
    }
    Object.defineProperty(this, 'generate', { configurable: true, get: () => this.#generate && generate, set })
  }

  get(id: string, callback: Callback<SessionData | null>): void {
    this.#adapter.get(id, callback as Callback<object | null>, true)
  }

  set(id: string, session: SessionData, callback?: Callback): void {
    const tracked = this.#adapter.trackedOf(session)
    if (tracked?.holder.req) this.#appCookies.set(id, tracked.holder.appCookie)
    this.#adapter.set(id, session, callback)
  }

  /**
   * `get` has already extended the expiry. But express-session also calls `touch`, not `set`, when only the cookie or a Map
   * has changed, so a tracked session is saved here. That writes nothing if it is unchanged.
   */
  override touch(id: string, session: SessionData, callback?: Callback): void {
    if (this.#adapter.trackedOf(session)) this.#adapter.set(id, session, callback)
    else this.get(id, (error) => callback?.(error))
  }

  destroy(id: string, callback?: Callback): void {
    this.#adapter.destroy(id, callback)
  }

  override createSession(req: Request, data: SessionData): Session & SessionData {
    const { stored, overrides } = this.#adapter.trackedOf(data) ?? {}
    const appCookie = this.#findAppCookie(req)
    const session = super.createSession(
      req,
      Object.assign(data, { cookie: toExpressCookie({ ...appCookie, ...overrides }) }),
    )
    if (stored) this.#track(req, appCookie, { ...stored, data: { cookie: overrides } })
    return session
  }

  #track(req: Request, appCookie: CookieAttributes, loaded: Loaded | undefined): void {
    const { session, sessionID } = req
    if (req.res) guardResponse(this.#adapter, req, req.res)
    Object.setPrototypeOf(session, this.#prototype)
    const holder = { appCookie, req: req.headers && req, passive: false, needsJson: true }
    this.#adapter.track(sessionID, session as unknown as Data, holder, loaded)
  }

  /** For a session that another process made, `generate` runs once on a throwaway request. That calls the app's genid. */
  #findAppCookie(req: Request): CookieAttributes {
    if (!this.#generate || !req.headers) return DEFAULT_COOKIE
    const generateCookie = () => ({ ...this.#generateFor(req).session.cookie }) as CookieAttributes
    return getOrAdd<string, CookieAttributes>(this.#appCookies, req.sessionID, generateCookie)
  }

  #generateFor(req: Request): Request {
    const throwaway: Request = Object.create(req)
    this.#generate?.(throwaway)
    return throwaway
  }

  /** express-session's id cannot change, so the request gets another session object, as it does from `regenerate`. */
  async #rotate(session: ExpressSession): Promise<void> {
    const { req } = session
    const tracked = this.#trackedOf(session)
    await tracked.rotate(this.#generateFor(req).sessionID)
    await tracked.save()
    const data = await promisify(this.get).call(this, tracked.id)
    if (!data) throw endedError()
    req.sessionID = tracked.id
    this.#appCookies.set(tracked.id, tracked.holder.appCookie)
    this.createSession(req, data as SessionData)
  }

  #trackedOf(session: ExpressSession): TrackedSession {
    const tracked = this.#adapter.trackedOf(session)
    if (tracked) return tracked
    throw endedError()
  }

  #createPrototype(): object {
    const store = this
    const methods: ThisType<ExpressSession> = {
      async update(change: (data: Data) => unknown) {
        return store.#trackedOf(this).update(callable(change, "update()'s argument")).catch(rethrowKitError)
      },
      rotate(callback?: Callback) {
        const rotating = store.#rotate(this).catch(rethrowWithStatus)
        if (callback) passToCallback(rotating, callback)
        return callback ? this : rotating
      },
      [inspect.custom]() {
        return { ...this }
      },
    }
    const prototype = Object.create(
      watchNewFields((expressSession as unknown as { Session: typeof Object }).Session.prototype),
    )
    for (const name of Reflect.ownKeys(methods))
      Object.defineProperty(prototype, name, { value: Reflect.get(methods, name), writable: true })
    return prototype
  }
}
