import { KitError } from '../shared/errors'
import { userIdToString } from '../shared/ids'
import { idToString } from '../shared/validate'
import { type Data, isData } from './data'

/** The `userId` option, or one of `indexes`. */
export type Finder = (data: Data) => unknown

/** The default of the `userId` option. It looks where apps and passport usually keep the user. */
export function findUserId(data: Data): unknown {
  return data.userId ?? findPassportUser(data.passport) ?? idField(data.user) ?? findOtherSpelling(data)
}

function findPassportUser(passport: unknown): unknown {
  const user = isData(passport) ? passport.user : undefined
  return isData(user) && isUserObject(user) ? (idField(user) ?? user) : user
}

/** These fields may hold something else, so a value that is no id is passed over and not refused. */
function findOtherSpelling({ user, user_id, userID, userid, uid, account }: Data): unknown {
  return [idToString(user), user_id, userID, userid, uid, idField(account)].find(userIdToString)
}

/** A Mongoose document has an `id`, but once it has been stored it has only `_id`. */
function idField(user: unknown): unknown {
  return isData(user) ? (user.id ?? user._id) : undefined
}

/**
 * Tells a whole user from an id that is an object, such as an ObjectId. A Mongoose document has a custom `toString`
 * just as an id has, so it is recognised by a `toJSON` that returns an object.
 */
function isUserObject(value: Data): boolean {
  return (typeof value.toJSON === 'function' && isData(value.toJSON())) || !userIdToString(value)
}

export function parseUserId(id: unknown): string {
  const user = userIdToString(id)
  if (user) return user
  const message =
    'A user id must be a string, a number or an object with its own toString. ' +
    'If the session holds a whole user, pick its id with the userId option'
  throw new KitError('ERK_BAD_USER_ID', message, { status: 500 })
}

/** Apps use all of these for "nobody" and "none". */
export function isNone(id: unknown): boolean {
  return id == null || id === '' || id === false
}

export function parseOptionalUserId(id: unknown): string | undefined {
  return isNone(id) ? undefined : parseUserId(id)
}

/** For stored data, where an id that cannot be read must not fail the request. */
export function tryFindUser(find: Finder, data: Data): string | undefined {
  try {
    return parseOptionalUserId(find(data))
  } catch {
    return undefined
  }
}

/** Returns `data` with `id` as text, for an id that is an object and could not be stored. Ids lie near the top. */
export function withIdAsText(data: Data, id: unknown, depth = 4): Data {
  const convert = (value: unknown) => {
    if (value === id) return userIdToString(id)
    const isPlain = isData(value) && value.constructor?.name === 'Object'
    return isPlain && depth > 1 ? withIdAsText(value, id, depth - 1) : value
  }
  return Object.fromEntries(Object.entries(data).map(([name, value]) => [name, convert(value)]))
}
