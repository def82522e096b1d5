import type { Request } from 'express'

/**
 * What your app keeps in a session. Add your fields to it.
 * @example
 * declare module 'express-redis-kit' {
 *   interface SessionData { userId: number }
 * }
 */
export interface SessionData {
  cookie: SessionCookie
}

export interface CookieOptions {
  /**
   * How long the browser keeps the cookie after its last use. It is also the default `idleTimeout`.
   * @default until the browser closes
   */
  maxAge?: number | string | null | undefined
  /**
   * The same as a date. `maxAge` wins over it.
   * @default none
   */
  expires?: Date | null | undefined
  /** @default the host that set the cookie */
  domain?: string | undefined
  /**
   * Requests outside this path get no session.
   * @default '/'
   */
  path?: string | undefined
  /** @default true */
  httpOnly?: boolean | undefined
  /**
   * `'auto'` follows the request's protocol. With `sameSite: 'none'` or `partitioned`, the cookie is always secure.
   * @default 'auto', or true for a name that starts with `__Host-` or `__Secure-`
   */
  secure?: boolean | 'auto' | undefined
  /**
   * `'auto'` is `'none'` over HTTPS and `'lax'` otherwise.
   * @default 'lax'
   */
  sameSite?: boolean | 'lax' | 'strict' | 'none' | 'auto' | undefined
  /** @default false */
  partitioned?: boolean | undefined
  /** @default none */
  priority?: 'low' | 'medium' | 'high' | undefined
  /** Has no effect, as in express-session: the cookie is always signed. */
  signed?: boolean | undefined
}

/** The cookie of one session. A change is stored with the session. */
export interface SessionCookie extends Omit<CookieOptions, 'maxAge' | 'expires' | 'sameSite'> {
  /** Milliseconds left. Set it for "remember me": it replaces the app's timeouts for this session. */
  get maxAge(): number | undefined
  set maxAge(span: number | null | undefined)
  get expires(): Date | null | undefined
  /** `false` or `null` makes the cookie end with the browser. */
  set expires(date: Date | false | null | undefined)
  originalMaxAge: number | null
  sameSite?: boolean | 'lax' | 'strict' | 'none' | undefined
}

/** Declared through a method, whose parameters TypeScript checks loosely, so that `(error: Error) => …` fits too. */
export type Callback<Value = void> = { call(error?: Error, value?: Value): void }['call']

/** `req.session`. The methods that reach Redis take a callback, or else return a promise. */
export interface Session {
  readonly id: string
  cookie: SessionCookie
  /** Saves now, rather than before the response. A session that has ended stays ended, with no error. */
  save(): Promise<void>
  save(callback?: Callback): this
  /**
   * Applies `change` to the stored data and saves the result, atomically. It runs again after a conflict, so it must do
   * nothing else. Resolves with what it returned. Fails with ERK_SESSION_ENDED if the session has ended.
   * @example
   * await req.session.update((data) => { data.visits = (data.visits ?? 0) + 1 })
   */
  update<Result>(change: (data: Partial<Omit<SessionData, 'cookie'>>) => Result): Promise<Result>
  /** Gives the session a new id, as after a second factor. The data, the device and its handle stay. */
  rotate(): Promise<void>
  rotate(callback: Callback): this
  /** Replaces the data with what is stored. Fails with ERK_SESSION_ENDED if the session has ended. */
  reload(): Promise<void>
  reload(callback: Callback): this
  /** Ends the session and removes `req.session`. */
  destroy(): Promise<void>
  destroy(callback: Callback): this
  /** Ends the session and puts an empty one in `req.session`. */
  regenerate(): Promise<void>
  regenerate(callback: Callback): this
  /** Resets `cookie.maxAge`. The stored session does not need it: loading it extends its expiry. */
  touch(): this
  resetMaxAge(): this
}

/** `req.sessionStore`: any session by its id. */
export interface SessionsById {
  get(id: string, callback: Callback<Partial<SessionData> | null>): void
  /**
   * Saves the changes to `req.session` or to an object from `get`. Any other object replaces or creates the session.
   */
  set(id: string, data: Partial<SessionData>, callback?: Callback): void
  destroy(id: string, callback?: Callback): void
}

/** 42 and '42' are one user. An object needs a `toString` of its own, as an ObjectId has. */
export type UserId = string | number | bigint | { toString(): string }

/** What one of the `indexes` gives for a session: a value such as an id, a list of up to 100, or nothing. */
export type IndexValue = UserId | readonly UserId[] | false | null | undefined

/** One session of a user. */
export interface SessionInfo {
  /** Names the session to `revoke`. It is safe to show: it tells nothing of the session id. */
  handle: string
  createdAt: Date
  lastSeenAt: Date
  /** Recorded at sign-in. Unknown for a session that came from another store. */
  ip: string | undefined
  userAgent: string | undefined
  /** Whether this is the session of the request `current`. It is there only if `list` was given that option. */
  current?: boolean
}

export interface UserSessions {
  /** Ends all the user's sessions, apart from that of the request `except`. Resolves with how many it ended. */
  logoutAll(user: UserId, options?: { except?: Pick<Request, 'sessionID'> }): Promise<number>
  /** Ends all the sessions for which one of the `indexes` gives `value`. Resolves with how many it ended. */
  logoutBy(index: string, value: UserId): Promise<number>
  /** The user's sessions, oldest first. That of the request `current` has `current: true`. */
  list(user: UserId, options?: { current?: Pick<Request, 'sessionID'> }): Promise<SessionInfo[]>
  /** Ends one session of the user. Resolves with whether there was one with that handle. */
  revoke(user: UserId, handle: string): Promise<boolean>
}

/** What @types/express-session declares, if it is installed. */
type Declared<Name extends string> = Express.Request extends Record<Name, infer Type> ? Type : unknown

// These fields are not declared on the global Express.Request, where they would clash with express-session's.
declare module 'express-serve-static-core' {
  interface Request {
    session: Session & Partial<SessionData> & Declared<'session'>
    sessionID: string
    sessionStore: SessionsById & Declared<'sessionStore'>
  }
}
