import { type CookieAttributes, toExpressCookie } from './cookie/cookie'
import type { Data } from './data'
import { passToCallback, withStatus } from './errors'
import { SessionObject } from './session-object'
import type { Loaded } from './store/records'
import type { SessionStore } from './store/store'
import { type Holder, TrackedSession } from './tracked-session'
import type { Callback } from './types'

/**
 * Offers the store through the callback interface of express-session's. It is `req.sessionStore`, and does the work of
 * RedisStore. That interface has one `set` for new and loaded sessions alike, so the adapter remembers which objects it
 * has handed out, and saves only the changes to those.
 */
export class StoreAdapter {
  readonly #store: SessionStore
  readonly #holder: Holder
  readonly #tracked = new WeakMap<object, TrackedSession>()

  constructor(store: SessionStore, appCookie: CookieAttributes) {
    this.#store = store
    this.#holder = { appCookie, req: undefined, passive: false }
  }

  get(id: string, callback: Callback<Data | null>, slides = false): void {
    this.#callbackOrReport(this.#load(id, slides), callback)
  }

  set(id: string, session: object, callback?: Callback): void {
    if (session instanceof SessionObject && session.id === id) void session.save(callback)
    else this.#callbackOrReport(this.#save(id, session as Data), callback)
  }

  destroy(id: string, callback?: Callback): void {
    this.#callbackOrReport(this.#store.destroy(id), callback)
  }

  /** Undefined for an object that is neither from `get` nor tracked. */
  trackedOf(session: object): TrackedSession | undefined {
    return this.#tracked.get(session)
  }

  /** Tracks an object that express-session has made, from what is `loaded` or as a new session. */
  track(id: string, session: Data, holder: Holder, loaded: Loaded | undefined): void {
    this.#tracked.set(session, new TrackedSession(this.#store, holder, id, session, loaded, { ...session }))
  }

  report(error: unknown): void {
    this.#store.redis.report(withStatus(error))
  }

  async #load(id: string, slides: boolean): Promise<Data | null> {
    const loaded = await this.#store.load(id, slides)
    if (!loaded || loaded.header.marker) return null
    const cookie = toExpressCookie({ ...this.#holder.appCookie, ...(loaded.data.cookie as object) })
    const data = { ...loaded.data, cookie }
    this.#tracked.set(data, new TrackedSession(this.#store, this.#holder, id, data, loaded, data))
    return data
  }

  /**
   * An unknown object replaces the data of whatever is stored under its id, even a revoked session. Saving it as a new
   * session would count as a sign-in, and would undo the revocation.
   */
  async #save(id: string, session: Data): Promise<void> {
    const known = this.#tracked.get(session)
    if (known?.id === id) return known.save()
    const data = { ...session }
    const stored = (await this.#store.load(id, false)) ?? (await this.#store.read(id, false))
    const tracked = new TrackedSession(this.#store, this.#holder, id, data, stored, data)
    tracked.seenIn = undefined
    for (const name of Object.keys(tracked.changes.fields())) tracked.changes.assign(name, data[name])
    await tracked.save()
  }

  #callbackOrReport<Value>(operation: Promise<Value>, callback: Callback<Value> | undefined): void {
    passToCallback(operation, callback ?? ((error) => error && this.report(error)))
  }
}
