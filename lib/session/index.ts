export { type SessionMiddleware, session } from './middleware'
export type { SessionOptions } from './options'
export type { MoveOptions, MoveProgress, SessionSource } from './source'
export type { CookieOptions, Session, SessionData, SessionInfo } from './types'
