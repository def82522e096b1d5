import type { IncomingMessage } from 'node:http'
import { KitError } from '../../shared/errors'
import { type CookieAttributes, parseCookieOverrides } from '../cookie/cookie'
import type { StoreSettings } from '../options'
import { merge } from './merge'
import type { SessionContent, StoredSession } from './stored-session'
import { resolveTimeouts } from './timeouts'

/** An attempt fails only when another process has written, so only a flood of writes to one session reaches this. */
const MAX_ATTEMPTS = 200

/** The session as the request last loaded or saved it. It is the base of the three-way merge. */
export type Snapshot = Pick<SessionContent, 'json' | 'indexEntry'>

/** What a request wants to store. */
export interface PendingWrite {
  json: string
  snapshot: Snapshot
  /** The user who is signed in according to `json`. */
  user: string | undefined
  appCookie: CookieAttributes
  /** Undefined for a write from outside a request. The app's cookie options may be unknown then. */
  req: (IncomingMessage & { ip?: string | undefined }) | undefined
  /** A passive write does not extend the expiry. */
  passive: boolean
}

/** `'replaced'` means that nothing was written, because the session has a new id. `stored` is what the old id holds. */
export type SaveResult = { status: 'saved' | 'replaced'; stored: StoredSession } | { status: 'ended' }

/** Returns what to store: the write, merged with `current` if another request has written since the snapshot. */
export function applyWrite(settings: StoreSettings, write: PendingWrite, current?: SessionContent): SessionContent {
  const { maxSize } = settings
  let { json } = write
  if (current && current.json !== write.snapshot.json) {
    const { cookie, ...fields } = merge(JSON.parse(write.snapshot.json), JSON.parse(json), JSON.parse(current.json))
    // `serialize` puts the cookie last. In another order, the next request would take the session for changed.
    json = JSON.stringify({ ...fields, cookie })
  }
  const size = Buffer.byteLength(json)
  // A migrated session may be over the limit already. It may still shrink, or its user could not sign out.
  if (size > maxSize && size > Buffer.byteLength(current?.json ?? '')) {
    const message = `A session of ${size} bytes was not saved, since maxSize is ${maxSize}. Keep large data elsewhere`
    throw new KitError('ERK_SESSION_TOO_LARGE', message, { status: 500 })
  }
  const maxAge = parseCookieOverrides(json)?.originalMaxAge
  const keepsTimeouts = current && !write.req && maxAge === parseCookieOverrides(current.json)?.originalMaxAge
  const timeouts = keepsTimeouts ? current.timeouts : resolveTimeouts(settings, write.appCookie.originalMaxAge, maxAge)
  return { json, indexEntry: current?.indexEntry, timeouts, unsigned: current?.unsigned ?? false }
}

export function assertAttemptsLeft(attempt: number): void {
  if (attempt <= MAX_ATTEMPTS) return
  throw new KitError('ERK_SESSION_BUSY', 'Too many processes are writing to one session', { status: 503 })
}
