import { KitError } from '../shared/errors'
import { traced } from '../shared/tracing'
import { badOption, optional, parseOptions } from '../shared/validate'
import { parseIndexValue } from './store/groups'
import { publishRevoked } from './store/logouts'
import type { SessionStore } from './store/store'
import type { SessionInfo, UserSessions } from './types'
import { parseUserId } from './user-id'

const requestSessionId = optional((value, name) => {
  const { sessionID } = value as { sessionID?: unknown }
  if (typeof sessionID === 'string') return sessionID
  throw badOption(name, 'a request that has passed the session middleware')
})

/** Builds the public methods that reach sessions by their user, or by one of the app's indexes. */
export function createUserSessions(store: SessionStore): UserSessions {
  /** For a call that has found nothing. If the kit cannot see the app's users, that must not pass for success. */
  async function assertUsersAreKnown(method: string): Promise<void> {
    const { hasSessions, hasUsers } = await store.notes.read()
    if (hasUsers || !hasSessions) return
    const message =
      `${method} found no session, and no session has ever had a user that the kit could find. ` +
      'If users do sign in, give the userId option, a function that picks the id from the data of a session'
    throw new KitError('ERK_NO_USER_FOUND', message, { status: 500 })
  }

  const logoutAll: UserSessions['logoutAll'] = async (userId, options) => {
    const user = parseUserId(userId)
    const { except } = parseOptions('logoutAll()', options, { except: requestSessionId })
    const count = await store.endGroup({ value: user }, except)
    if (!count) await assertUsersAreKnown('logoutAll()')
    publishRevoked({ reason: 'logoutAll', user })
    return count
  }

  const logoutBy: UserSessions['logoutBy'] = async (name, value) => {
    const { indexes = new Map() } = store.settings
    const expected = indexes.size
      ? `one of the indexes: ${[...indexes.keys()].join(', ')}`
      : 'named in the option indexes'
    if (!indexes.has(name)) throw badOption("logoutBy()'s first argument", expected, name)
    const count = await store.endGroup({ name, value: parseIndexValue(name, value) })
    publishRevoked({ reason: 'logoutBy', user: undefined })
    return count
  }

  return {
    logoutAll: traced('session.logoutAll')(logoutAll),
    logoutBy: traced('session.logoutBy')(logoutBy),

    async list(userId, options) {
      const user = parseUserId(userId)
      const { current } = parseOptions('list()', options, { current: requestSessionId })
      const byHandle = new Map<string, SessionInfo>()
      for await (const info of store.list(user)) byHandle.set(info.handle, info)
      if (!byHandle.size) await assertUsersAreKnown('list()')
      const sessions = [...byHandle.values()].sort((one, other) => one.createdAt.getTime() - other.createdAt.getTime())
      if (current === undefined) return sessions
      const currentHandle = (await store.read(current, false))?.header.device?.handle
      return sessions.map((info) => ({ ...info, current: info.handle === currentHandle }))
    },

    async revoke(userId, handle) {
      const user = parseUserId(userId)
      if (typeof handle !== 'string') throw badOption("revoke()'s handle", 'a string that list() gave', handle)
      const wasListed = await store.revoke({ user, handle })
      if (!wasListed) await assertUsersAreKnown('revoke()')
      return wasListed
    },
  }
}
