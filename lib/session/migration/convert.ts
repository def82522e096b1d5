// Between a session as express-session keeps it and as the kit does.
import { createHash } from 'node:crypto'
import { KitError } from '../../shared/errors'
import { findCookieOverrides, toExpressCookie } from '../cookie/cookie'
import { type Data, decode, encode, isData } from '../data'
import type { Device, Header, Loaded } from '../store/records'
import type { Draft, SessionStore } from '../store/store'
import { resolveTimeouts } from '../store/timeouts'
import { parseOptionalUserId } from '../user-id'
import type { OldSession } from './source'

/**
 * What plain JSON cannot hold travels in the cookie, under the name `kit`. express-session passes over it, and drops it when
 * it writes the session, so it is never older than the data.
 */
interface Extras {
  text?: string | undefined
  left?: Header['left']
  stamps?: string | undefined
}

export interface Converted {
  session?: Loaded
  error?: KitError
}

/** Gives neither a session nor an error if it has expired, or is a row of the app's own table that signs nobody in. */
export function fromOldSession({ settings, appMaxAge }: SessionStore, old: OldSession, unsigned: boolean): Converted {
  const { id, ttlMs, revision } = old
  try {
    const oldData = ttlMs !== null && ttlMs <= 0 ? undefined : old.parseData()
    if (oldData === undefined) return {}
    if (!isData(oldData)) throw new TypeError('The data is not an object')
    const { cookie, ...fields } = oldData
    const { originalMaxAge, kit = {} } = (cookie ?? {}) as { originalMaxAge?: unknown; kit?: Extras }
    // Of the cookie only the age is kept, since the other attributes were the old app's settings.
    const overrides = isData(cookie)
      ? findCookieOverrides({ originalMaxAge }, { originalMaxAge: appMaxAge })
      : undefined
    const text = kit.text ?? encodeOrStringify(overrides ? { ...fields, cookie: overrides } : fields)
    const device = deriveDevice(id, kit.left ? undefined : parseOptionalUserId(settings.userId(fields)))
    const timeouts = resolveTimeouts(settings, appMaxAge, overrides?.originalMaxAge)
    const header = { createdAt: 0, timeouts, unsigned, device, left: kit.left }
    return { session: { header, text, stamps: kit.stamps ?? '', line: '', revision, data: decode(text) } }
  } catch (error) {
    // JSON.parse quotes its input in its errors, and session data must not reach a log.
    const cause = (error as Error | undefined)?.name === 'SyntaxError' ? new SyntaxError('Not JSON') : error
    return { error: new KitError('ERK_CORRUPT_SESSION', 'A session in the old store could not be read', { cause }) }
  }
}

/** Instances that still run express-session expect all of the cookie's attributes in the data. */
export function toOldData({ header: { left }, text, stamps, writer }: Draft): Data {
  const data = decode(text)
  const kit: Extras = { text: text.startsWith('{') ? undefined : text, left, stamps: stamps || undefined }
  const cookie = toExpressCookie({ ...writer.appCookie, ...(data.cookie as object) })
  return { ...data, cookie: kit.text || left || stamps ? { ...cookie, kit } : cookie }
}

/** For the old instances. They could never store a BigInt, so they get it as text. */
export function toOldJson(data: Data): string {
  return JSON.stringify(data, (_name, value) => (typeof value === 'bigint' ? String(value) : value))
}

/** The old store has no place for a handle, so the handle is a hash of the id and the user. A move keeps it. */
export function deriveDevice(id: string, user: string | undefined): Device | undefined {
  if (user === undefined) return undefined
  return { user, handle: createHash('sha256').update(`${id}\n${user}`).digest('base64url').slice(0, 12) }
}

/** What express-session could store must move, even if the kit would refuse it as new data. */
function encodeOrStringify(data: Data): string {
  try {
    return encode(data)
  } catch {
    return JSON.stringify(data)
  }
}
