import type { CipherKey } from 'node:crypto'
import { types } from 'node:util'
import type { Request } from 'express'
import { type CommonOptions, commonOptions } from '../redis/scoped-client'
import {
  badOption,
  boolean,
  callable,
  type Duration,
  integer,
  isWord,
  misplaced,
  oneOf,
  optional,
  period,
  record,
  type Settings,
  storedName,
  verbatim,
} from '../shared/validate'
import { type SessionSource, sources } from './migration/source'
import type { CookieOptions, IndexValue, SessionData, UserId } from './types'
import { type Finder, findUserId } from './user-id'

export interface RedisStoreOptions extends CommonOptions {
  /**
   * A session ends when it has not been used for this long.
   * @default cookie.maxAge, else '1d'
   */
  idleTimeout?: Duration | undefined
  /**
   * A session ends this long after it began or its user signed in, however much it is used.
   * @default '30d', or none if cookie.maxAge is given
   */
  absoluteTimeout?: Duration | undefined
  /**
   * Finds the signed-in user in a session's data.
   * @default the first of userId, passport.user, user.id, user, user_id, userID, userid, uid and account.id
   */
  userId?: ((data: Partial<SessionData>) => UserId | null | undefined) | undefined
  /**
   * Functions that give a session's value, or values, under each name. `logoutBy` ends the sessions that have a value.
   * @default none
   * @example
   * indexes: { tenant: (data) => data.tenantId }
   */
  indexes?: Record<string, (data: Partial<SessionData>) => IndexValue> | undefined
  /**
   * How many sessions a user may have. One more sign-in ends the oldest.
   * @default no limit
   */
  maxPerUser?: number | undefined
  /**
   * The maximum size of a session's data, in bytes. A larger session is not saved.
   * @default 1_048_576
   */
  maxSize?: number | undefined
  /**
   * How many replicas must confirm a logout before it resolves, so that a failover cannot undo it.
   * @default 0
   */
  waitForReplicas?: number | undefined
  /**
   * The store that holds the app's sessions so far: `postgresSessions()`, `connectRedisSessions()` or `storeSessions()`.
   * @default none
   */
  migrateFrom?: SessionSource | undefined
}

export interface SessionOptions extends RedisStoreOptions {
  /**
   * Signs the cookie. Of several, the first signs and any verifies.
   * @default the secret given to cookie-parser
   */
  secret?: CipherKey | CipherKey[] | undefined
  /**
   * The cookie's name.
   * @default 'connect.sid'
   */
  name?: string | undefined
  /** express-session's older name for `name`. */
  key?: string | undefined
  /**
   * The cookie's attributes, or a function that gives them for a request. With `false`, only bearer tokens count.
   * @default { path: '/', httpOnly: true, sameSite: 'lax' }, and secure over HTTPS
   */
  cookie?: CookieOptions | ((req: Request) => CookieOptions) | false | undefined
  /**
   * Also accepts `Authorization: Bearer` with a token from `sessions.token(req)`.
   * @default false
   */
  bearer?: boolean | undefined
  /**
   * Picks the requests that do not extend the session's life, such as polls.
   * @default none
   */
  passive?: ((req: Request) => boolean) | undefined
  /**
   * While Redis is down, `'anonymous'` gives a GET or HEAD an empty session that is never saved. Other requests get 503.
   * @default 'deny'
   */
  onOutage?: 'deny' | 'anonymous' | undefined
  /**
   * Makes a session id, which must be unguessable.
   * @default 24 random bytes in base64url
   */
  genid?: ((req: Request) => string) | undefined
  /**
   * Whether X-Forwarded-Proto tells if a request came over HTTPS.
   * @default Express's 'trust proxy' setting decides
   */
  proxy?: boolean | undefined
  /**
   * Sends the cookie with every response that is not public. A cookie with `maxAge` slides without this.
   * @default false
   */
  rolling?: boolean | undefined
  /**
   * Stores a new session even if nothing was written to it.
   * @default false
   */
  saveUninitialized?: boolean | undefined
  /** Has no effect: reading a session keeps it alive, and an unchanged one is never written. */
  resave?: boolean | undefined
  /**
   * What removing `req.session` does to the stored session.
   * @default 'keep'
   */
  unset?: 'keep' | 'destroy' | undefined
}

export const storeOptions = {
  ...commonOptions,
  idleTimeout: optional(period),
  absoluteTimeout: optional(period),
  userId: optional(callable<Finder>, findUserId),
  indexes: optional(parseIndexes),
  maxPerUser: optional(integer(1)),
  maxSize: optional(integer(2), 1 << 20),
  waitForReplicas: optional(integer(0)),
  migrateFrom: optional((value, name) => {
    const source = sources.get(value as object)
    if (source) return source
    throw badOption(name, 'what postgresSessions(), connectRedisSessions() or storeSessions() returns', value)
  }),
}

export const sessionOptions = {
  store: misplaced('left out: pass redis, and migrateFrom to take over the sessions of the old store'),
  maxAge: misplaced('given inside cookie, or as idleTimeout'),
  ttl: misplaced('given as idleTimeout'),
  ...storeOptions,
  secret: optional(parseSecretOption),
  name: optional(storedName),
  key: optional(storedName),
  // `parseCookieOption` parses this one later, because it needs the cookie's name.
  cookie: (value: unknown) => (isWord(value, 'false') ? false : value),
  bearer: optional(boolean, false),
  passive: optional(callable<(req: Request) => unknown>),
  onOutage: optional(oneOf('deny', 'anonymous'), 'deny'),
  genid: optional(callable<(req: Request) => unknown>),
  proxy: optional(boolean),
  rolling: optional(boolean, false),
  saveUninitialized: optional(boolean, false),
  resave: optional(boolean),
  unset: optional(oneOf('keep', 'destroy'), 'keep'),
}

export type StoreSettings = Settings<typeof storeOptions>
export type SessionSettings = Settings<typeof sessionOptions>

function parseIndexes(value: unknown, name: string): Map<string, Finder> | undefined {
  const finders = Object.entries(record(value, name))
  return finders.length
    ? new Map(finders.map(([index, find]) => [index, callable<Finder>(find, `${name}.${index}`)]))
    : undefined
}

const exactSecret = verbatim('pass Buffer.from(secret), which verifies the cookies that it has signed')

function parseSecretOption(value: unknown, name: string): [CipherKey, ...CipherKey[]] {
  const secrets = parseSecrets(value, name)
  for (const secret of secrets) if (typeof secret === 'string') exactSecret(secret, name)
  return secrets
}

export function parseSecrets(value: unknown, name: string): [CipherKey, ...CipherKey[]] {
  const secrets: unknown[] = Array.isArray(value) ? [...value] : [value]
  const isKey = (key: unknown): key is CipherKey =>
    typeof key === 'string' ? key.trim() !== '' : ArrayBuffer.isView(key) ? key.byteLength > 0 : types.isKeyObject(key)
  if (secrets.length && secrets.every(isKey)) return secrets as [CipherKey, ...CipherKey[]]
  throw badOption(name, 'a long random string, or an array of them with the newest first')
}

export function getCookieName({ name, key }: SessionSettings): string {
  return name ?? key ?? 'connect.sid'
}
