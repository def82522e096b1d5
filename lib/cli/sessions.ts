import { escapePattern } from '../redis/keys'
import type { CommonSettings } from '../redis/scoped-client'
import { storeOptions } from '../session/options'
import { SessionStore } from '../session/store/store'
import { createUserSessions } from '../session/user-sessions'
import { parseOptions } from '../shared/validate'
import { type Command, describeNothing, open } from './command'
import { formatCount, formatNumber, table } from './output'
import { forEachKey, scan } from './scan'

const MAX_HEADER_BYTES = 65_536
const MIGRATING =
  "The app is migrating from another store, and the sessions that are still there are out of this command's reach"

export function openSessionStore(connection: CommonSettings): SessionStore {
  return new SessionStore(parseOptions('sessions', connection, storeOptions))
}

/** What a result may hide: sessions in another store, or a prefix that is not the app's. */
async function readCaveats(store: SessionStore, count: number): Promise<{ isMigrating: boolean; caveats: string[] }> {
  const { hasSessions, isMigrating } = await store.notes.read()
  const isEmpty = !hasSessions && count === 0
  const empty = `${describeNothing('No instance has noted a session', store.redis.prefix)}. In the migration phase 'prepare', all sessions are in the old store, out of this command's reach`
  return { isMigrating, caveats: isMigrating ? [MIGRATING] : isEmpty ? [empty] : [] }
}

const list: Command = {
  usage: 'sessions list USER',
  summary: "Lists a user's sessions",
  details: 'A handle stands for a session, and cannot open it.',
  async run(options, user) {
    const store = openSessionStore(await open(options))
    const sessions = await createUserSessions(store).list(user)
    const time = (date: Date) => `${date.toISOString().slice(0, 19)}Z`
    const rows = sessions.map(({ handle, createdAt, lastSeenAt, ip = '-', userAgent = '-' }) => [
      handle,
      time(createdAt),
      time(lastSeenAt),
      ip,
      userAgent,
    ])
    const lines = rows.length
      ? table(['HANDLE', 'SIGNED IN', 'LAST SEEN', 'ADDRESS', 'USER AGENT'], rows)
      : [`The user ${user} has no session`]
    return { json: sessions, lines, caveats: (await readCaveats(store, rows.length)).caveats }
  },
}

const end: Command = {
  usage: 'sessions end USER',
  summary: 'Ends all sessions of a user, as logoutAll does',
  async run(options, user) {
    const store = openSessionStore(await open(options))
    const ended = await createUserSessions(store).logoutAll(user)
    const { isMigrating, caveats } = await readCaveats(store, ended)
    const advice = isMigrating ? ['To end those too, call logoutAll in the app'] : []
    return {
      json: { ended, isMigrating },
      lines: [`Ended ${formatCount(ended, 'session')} of the user ${user}`],
      caveats: [...caveats, ...advice],
    }
  },
}

const count: Command = {
  usage: 'sessions count',
  summary: 'Counts the valid sessions',
  details: 'It scans all keys, and extends no session.',
  async run(options) {
    const connection = await open(options)
    const store = openSessionStore(connection)
    const start = store.records.key('-').slice(0, -'-}'.length)
    const counts = { signedIn: 0, anonymous: 0 }
    const countOne = async (record: unknown) => {
      const header = store.records.parseHeader(/^[^\n]*\n/.exec(String(record))?.[0] ?? '')
      // A record outlasts its logout for a while, so it counts only if it is still listed.
      if (header && !header.marker && (await store.indexes.check(header, 'read')))
        counts[header.device?.user ? 'signedIn' : 'anonymous']++
    }
    const gaps = await scan(connection, `${escapePattern(start)}*}`, async (keys, master) => {
      const records = await forEachKey(master, keys, (key) => ['GETRANGE', key, '0', `${MAX_HEADER_BYTES}`])
      await Promise.all(records.map(countOne))
    })
    const total = counts.signedIn + counts.anonymous
    const { isMigrating, caveats } = await readCaveats(store, total)
    const line = `${formatCount(total, 'session')}: ${formatNumber(counts.signedIn)} signed in, ${formatNumber(counts.anonymous)} anonymous`
    return {
      json: { count: total, ...counts, isMigrating, gaps },
      lines: [...(total > 0 || gaps.length === 0 ? [line] : []), ...gaps],
      caveats,
      hasFailed: gaps.length > 0,
    }
  },
}

export const sessions = [list, end, count]
