// Nobody inherits what was not theirs. When one user takes the place of another, at once or after a sign-out, only what
// the request itself has put in the session stays.
import { createHash } from 'node:crypto'
import { type Data, kindOf } from './data'
import type { Edit } from './merge'
import type { Header } from './store/records'
import { type Finder, findUserId, tryFindUser } from './user-id'

/** What a sign-out notes in the header, so that a later sign-in knows whose these fields are. */
export function leftBy(user: string, data: Data): Header['left'] {
  return [digest(user), ...Object.keys(data)]
}

/** A field that the anonymous visitor assigns is no longer the former user's. */
export function stillLeft(left: Header['left'], wasAssigned: (name: string) => boolean): Header['left'] {
  if (!left) return undefined
  const [user, ...fields] = left
  if (!fields.some(wasAssigned)) return left
  const remaining = fields.filter((name) => !wasAssigned(name))
  return remaining.length ? [user, ...remaining] : undefined
}

/**
 * For an edit after which `find` gives `user`, who is not the header's. Returns who is signed in, and the data that this
 * user may keep if that is not all.
 */
export function takeOver(
  { device, left }: Header,
  edit: Edit,
  user: string,
  find: Finder,
  wasAssigned: (name: string) => boolean,
): { user: string | undefined; own?: Data } {
  // If the stored data named this user too, then only the app's `userId` option has changed.
  const isSwitch = Boolean(device?.user) && tryFindUser(find, edit.base) !== user
  const leftFields = new Set(left && left[0] !== digest(user) ? left.slice(1) : [])
  if (!isSwitch && !leftFields.size) return { user }
  const own = edit.withoutInherited((name) => wasAssigned(name) || !(isSwitch || leftFields.has(name)))
  const ownUser = tryFindUser(find, own)
  if (ownUser === user) return { user, own }
  // The default has found an id among the leftovers, such as `account.id` once `userId` is gone. That is no sign-in.
  if (find === findUserId) return ownUser === undefined ? { user: undefined } : { user: ownUser, own }
  // The app's function makes the id of several fields, such as a tenant and a number. Those that it reads stay.
  find(copyOnRead(edit.mine, own))
  return { user, own }
}

function copyOnRead(from: Data, to: Data): Data {
  return new Proxy(from, {
    get(_, name: string) {
      const value = from[name]
      if (!Object.hasOwn(from, name) || name === '__proto__') return value
      const isRecord = kindOf(value) === 'record'
      if (!Object.hasOwn(to, name)) to[name] = isRecord ? {} : value
      return isRecord ? copyOnRead(value as Data, to[name] as Data) : value
    },
  })
}

function digest(user: string): string {
  return createHash('sha256').update(user).digest('base64url').slice(0, 16)
}
