import type * as root from '../index'
import * as part from '../session'
import type { Session, SessionData } from '../session/types'

/**
 * The module itself is the `session` function, so that a default import and a plain `require` work.
 *
 * @example
 * app.use(session({ redis, secret }))
 */
function entry(options: part.SessionOptions): part.SessionMiddleware {
  return part.session(options)
}

declare namespace entry {
  export const connectRedisSessions: typeof part.connectRedisSessions
  export const session: typeof part.session
  export const storeSessions: typeof part.storeSessions
  export type ConnectRedisSessionsOptions = part.ConnectRedisSessionsOptions
  export type Cookie = part.Cookie
  export type CookieOptions = part.CookieOptions
  export type MoveOptions = part.MoveOptions
  export type MoveProgress = part.MoveProgress
  export type SessionInfo = part.SessionInfo
  export type SessionMiddleware = part.SessionMiddleware
  // TypeScript lets an app augment 'express-redis-kit' only if something that the app imports refers to that module.
  export type SessionOptions = root.SessionOptions
  export type SessionSource = part.SessionSource
  export type StoreSessionsOptions = part.StoreSessionsOptions
  // These two are exported directly, because an app can augment an interface but not a type alias.
  export type { Session, SessionData }
}

// Node finds the names that `import` may ask for by looking for assignments of this form.
exports.connectRedisSessions = part.connectRedisSessions
exports.session = part.session
exports.storeSessions = part.storeSessions
Object.assign(entry, exports)

export = entry
