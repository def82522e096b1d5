// Turns a request's change into what is to be stored, given what is stored now.
import { KitError } from '../shared/errors'
import { type Data, decode, encode, type Path, pathTo, ROOT } from './data'
import { leftBy, stillLeft } from './inheritance'
import { Edit, type Origin } from './merge'
import { addStamps, pathsStampedSince, stamp } from './stamps'
import { type Content, userOf } from './store/records'
import type { Draft, Writer } from './store/store'
import { resolveTimeouts, sameTimeouts, type TimeoutSettings } from './store/timeouts'

const COOKIE_PATH = pathTo(ROOT, 'cookie')

/** A session's data at one moment. */
export interface Snapshot {
  text: string
  /** The cookie attributes that differ from the app's. They are in `text` too. */
  overrides: Data | undefined
}

export interface Change {
  writer: Writer
  base: Content
  baseOverrides: Data | undefined
  mine: Snapshot
  origins: Map<Path, Origin>
  newStamps: string
  /** The fields that were assigned since `base`. */
  assigned?: Set<string>
  /** Set if the user changes. With `startsOver`, one user replaces another, and nothing is merged in. */
  signIn?: { user: string | undefined; startsOver: boolean } | undefined
  wasAssigned(name: string): boolean
}

/** The cookie goes last. In another order, the next request would take the session for changed. */
export function withCookie(fields: Data, overrides: Data | undefined): Data {
  return overrides ? { ...fields, cookie: overrides } : fields
}

export function editOf(baseText: string, text: string, origins: Map<Path, Origin>): Edit {
  return new Edit(decode(baseText), decode(text), origins)
}

export function findStamps(baseText: string, text: string, origins: Map<Path, Origin>): string {
  return origins.size ? stamp(editOf(baseText, text, origins).findReassigned()) : ''
}

export function toDraft(settings: TimeoutSettings & { maxSize: number }, change: Change, current: Content): Draft {
  const { writer, base, signIn } = change
  const { text, overrides } = merge(change, current)
  assertFits(text, current.text, settings.maxSize)
  const before = current.header
  const maxAge = overrides?.originalMaxAge
  // Outside a request, the app's cookie may be unknown.
  const keepsTimeouts = !writer.req && before.createdAt && maxAge === change.baseOverrides?.originalMaxAge
  const timeouts = keepsTimeouts ? before.timeouts : resolveTimeouts(settings, writer.appCookie.originalMaxAge, maxAge)
  const stamps = addStamps(current.stamps, change.newStamps)
  if (!signIn) {
    const left = stillLeft(before.left, change.wasAssigned)
    const isSameHeader = left === before.left && sameTimeouts(timeouts, before.timeouts)
    return {
      header: isSameHeader ? before : { ...before, timeouts, left },
      text,
      stamps,
      user: userOf(before),
      writer,
    }
  }
  const [previous, { user }] = [userOf(base.header), signIn]
  const left = user === undefined && previous ? leftBy(previous, decode(text)) : undefined
  // A sign-in starts the absolute timeout anew.
  const createdAt = user === undefined ? before.createdAt : 0
  return { header: { createdAt, timeouts, unsigned: before.unsigned, left }, text, stamps, user, writer }
}

function merge({ base, mine, origins, assigned, signIn }: Change, current: Content): Snapshot {
  if ((current.text === base.text && current.stamps === base.stamps) || signIn?.startsOver) return mine
  const edit = editOf(base.text, mine.text, new Map(origins).set(COOKIE_PATH, 'assigned'))
  const reassignedByThem = pathsStampedSince(base.stamps, current.stamps)
  const { cookie, ...fields } = edit.applyTo(decode(current.text), reassignedByThem, assigned)
  const overrides = cookie as Data | undefined
  return { text: encode(withCookie(fields, overrides)), overrides }
}

/** A migrated session may be over the limit already. It may still shrink, or its user could not sign out. */
function assertFits(text: string, before: string, maxSize: number): void {
  const size = text.length * 3 > maxSize ? Buffer.byteLength(text) : 0
  if (size <= maxSize || size <= Buffer.byteLength(before)) return
  const message = `A session of ${size} bytes was not saved, since maxSize is ${maxSize}. Keep large data elsewhere`
  throw new KitError('ERK_SESSION_TOO_LARGE', message, { status: 500 })
}
