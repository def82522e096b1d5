import type { IncomingMessage } from 'node:http'
import ms from 'ms'
import { ScopedClient } from '../../redis/scoped-client'
import { createLru } from '../../shared/maps'
import { performance } from '../../shared/timers'
import { traced } from '../../shared/tracing'
import type { CookieAttributes } from '../cookie/cookie'
import type { StoreSettings } from '../options'
import type { SessionInfo } from '../types'
import { tryFindUser } from '../user-id'
import { completeHeader, type Group, groupsOf, isInGroup, joinGroups, withoutEntries } from './groups'
import { type CheckMode, type Entry, Indexes } from './indexes'
import { Logouts, publishRevoked, subjectsOf } from './logouts'
import { Notes } from './notes'
import { OldIds } from './old-ids'
import {
  ANY_RECORD,
  type Content,
  type Device,
  type EndOptions,
  type Header,
  type Loaded,
  type ParsedLine,
  parseAs,
  Records,
  type Stored,
  type Swap,
} from './records'
import { resolveTimeouts, sameTimeouts, slackOf } from './timeouts'
import { slotOf, type Version, Versions } from './versions'

const MAX_KNOWN_SESSIONS = 50_000
/** A revoked record stays this long, so that `sessionStore.set` with a copy of its data is not taken for a sign-in. */
const REVOKED_RECORD_TTL_MS = 10_000
const MIN_MARK_MS = ms('30d')
const MAX_DETAIL_LENGTH = 256

/** What is to be stored. Its header names the device and entries that go on, and the store adds those that are missing. */
export interface Draft extends Content {
  user: string | undefined
  writer: Writer
}

export interface Writer {
  readonly appCookie: CookieAttributes
  /** Undefined for a write from outside a request. The app's cookie options may be unknown then. */
  readonly req: (IncomingMessage & { ip?: string | undefined }) | undefined
  /** A passive request does not slide its session. */
  readonly passive: boolean
}

/** A session that this process has checked. It never makes one valid: Redis is asked on every read. */
interface Known extends ParsedLine {
  /** The record, and for a listed session its version. */
  keys: [string] | [string, string]
  version: Version | undefined
  hasSlid: boolean
  /** When the check began, on the clock of `performance.now()`. */
  checkedAt: number
  dueAt: number
}

/** Finds the store behind a `session()` middleware or a RedisStore, without making it part of their API. */
export const stores = new WeakMap<object, SessionStore>()

/** Loads, writes and ends sessions by id. It needs no secret and no request, only `parseOptions(…, storeOptions)`. */
export class SessionStore {
  readonly redis: ScopedClient
  readonly records: Records
  readonly indexes: Indexes
  readonly logouts: Logouts
  readonly oldIds: OldIds
  readonly notes: Notes
  /** Whether a cookie without a signature can open a session. */
  readonly acceptsUnsigned: boolean = false
  /** Whether instances without the kit still serve these sessions. They know neither markers nor signatures. */
  readonly isShared: boolean = false
  /** How long a logout is remembered for the sessions that no index lists yet. */
  protected markMs: number
  readonly #versions: Versions
  readonly #known = createLru<Known>(MAX_KNOWN_SESSIONS)

  constructor(
    readonly settings: StoreSettings,
    /** The `maxAge` of the app's cookie. Null if there is none, or if it differs from request to request. */
    readonly appMaxAge: number | null = null,
  ) {
    const timeouts = resolveTimeouts(settings, appMaxAge)
    const redis = new ScopedClient(settings)
    const parts = {
      records: new Records(redis, timeouts),
      indexes: new Indexes(redis),
      versions: new Versions(redis, timeouts.idle),
    }
    this.redis = redis
    this.records = parts.records
    this.indexes = parts.indexes
    this.#versions = parts.versions
    this.logouts = new Logouts(redis, parts, settings.waitForReplicas)
    this.oldIds = new OldIds(this.records)
    this.notes = new Notes(redis, settings.migrateFrom !== undefined)
    this.markMs = Math.max(timeouts.idle, MIN_MARK_MS)
  }

  /** Resolves with the session if it is valid, or with the marker of an old id. Until a slide is due, that is one MGET. */
  @traced('session.load', (found) => (found ? 'found' : 'missing'))
  load(id: string, slides: boolean): Promise<Loaded | undefined> {
    const known = this.#known.get(id)
    if (!known || performance.now() >= known.dueAt || (slides && !known.hasSlid)) return this.#check(id, slides, known)
    return this.redis.mgetText(known.keys).then(([record, version]) => {
      const isListed = !known.version || this.#versions.holds(known.version, version)
      const loaded = isListed && record && parseAs(record, known)
      return loaded || this.#check(id, slides, known)
    })
  }

  /** Resolves with what is stored, even if it has been revoked. `likely` spares parsing a header that is known. */
  read(id: string, slides: boolean, likely?: ParsedLine): Promise<Loaded | undefined> {
    return this.records.read(id, slides, likely)
  }

  /** Whether every index that the header names still lists the session. */
  isListed({ header }: Stored, mode: CheckMode = 'read'): Promise<boolean> {
    return this.indexes.check(header, mode)
  }

  /** Stores a session under an id that no client knows yet. */
  async create(id: string, draft: Draft): Promise<Stored> {
    const checkedAt = performance.now()
    const header = completeHeader(this.settings.indexes, draft, draft.user)
    const slot = header.device && slotOf(header.device)
    const version = slot === undefined ? undefined : this.#versions.lastRead(slot)
    const [result] = await Promise.all([
      this.records.write(id, ANY_RECORD, { ...draft, header }),
      this.indexes.add(header, draft.header, describeClient(draft.writer)),
      this.notes.share(draft.user !== undefined),
      slot !== undefined && !version && this.#versions.read(slot),
    ])
    const stored = result.stored as Stored
    // A version vouches for the entries that were added after it had been read. Any others have to be checked.
    const listing =
      version && !draft.header.device ? { isListed: true, version } : await this.#checkListing(header, false, slot)
    if (listing.isListed) this.#remember(id, stored, listing.version, true, checkedAt)
    return stored
  }

  /** Writes only if `expected` is still what is stored, so it cannot bring back a session that has been deleted. */
  swap(id: string, expected: Stored, draft: Draft): Promise<Swap> {
    const header = completeHeader(this.settings.indexes, draft, draft.user)
    if (header === expected.header) return this.records.write(id, expected.revision, draft, KEEP_TTL, expected.line)
    return this.#swapHeader(id, expected, draft, header)
  }

  /** Ends a session that has been copied to a new id, unless it has changed since. Its id gets `marker`. */
  async replaceId(id: string, expected: Stored, marker: Content): Promise<Swap> {
    const result = await this.records.write(id, expected.revision, marker)
    const { createdAt: createdBy, device } = expected.header
    // This spares the marker, and so ends the session only when it is repeated after a failover has brought that back.
    if (result.stored)
      await this.logouts.endSession(id, undefined, { createdBy, sparesMarker: true }, Boolean(device?.user))
    return result
  }

  /** Deletes a session that `create` stored and no client learned of. `kept` names the entries that others still need. */
  async discard(id: string, { header, revision }: Stored, kept: Header | undefined): Promise<void> {
    await Promise.all([
      this.records.expire(id, revision, 0),
      this.indexes.discard(this.indexes.entriesOf(header, kept)),
    ])
  }

  /** Ends the sign-in of a session whose id or user changes. Resolves with false if a logout came first. */
  signOut(_id: string, { header }: Stored): Promise<boolean> {
    return header.device ? this.logouts.endDevice(header.device, 'sign-out') : Promise.resolve(true)
  }

  /** `known` is the header that a request loaded. */
  @traced('session.destroy')
  destroy(id: string, known?: Header): Promise<void> {
    return this.#logOut(id, known, {})
  }

  /** Like `destroy`, if the client may get a new id. With `keepsData`, a sign-in can leave the old data readable. */
  @traced('session.regenerate')
  regenerate(id: string, { header, line }: Stored, keepsData: boolean): Promise<void> {
    const leaves = this.oldIds.header({ status: 'pending' }, keepsData ? header : undefined)
    return this.#logOut(id, header, { sparesMarker: true, leaves, keepsDataOf: keepsData ? line : undefined })
  }

  /** Ends a group's sessions, but for the one with the id `keptId`. Resolves with how many it ended. */
  async endGroup(group: Group, keptId?: string): Promise<number> {
    const kept = keptId === undefined ? undefined : await this.read(keptId, false)
    return this.logouts.endGroup(group, kept?.header.device?.handle, this.markMs)
  }

  revoke(device: Device): Promise<boolean> {
    return this.logouts.endDevice(device, 'revoke')
  }

  /** May yield a session twice. The later one is the better. */
  async *list(user: string): AsyncIterable<SessionInfo> {
    for await (const members of this.indexes.scan({ value: user })) {
      for (const { field: handle, createdAt, seenAt, detail, isLive } of members) {
        const [ip, userAgent] = detail.split('\n').map((line) => line || undefined)
        if (isLive) yield { handle, createdAt: new Date(createdAt), lastSeenAt: new Date(seenAt), ip, userAgent }
      }
    }
  }

  /** Resolves with the session's user, if it had one. */
  protected end(id: string, known: Header | undefined, options: EndOptions): Promise<string | undefined> {
    return this.logouts.endSession(id, known, options)
  }

  /** Checks a record against the indexes. `listing` is a check of them that is under way already. */
  protected async validate(id: string, found: Loaded, slides: boolean, listing?: Listing): Promise<Loaded | undefined> {
    const { header } = found
    if (header.marker) return this.#validateMarker(id, found)
    const { isListed, version, checkedAt } = await (listing ?? this.#checkListing(header, slides))
    if (!isListed) {
      // Another request may have moved the session to other entries since it was read.
      const again = await this.records.read(id, false)
      if (again && again.line !== found.line) return this.validate(id, again, slides)
      const ttlMs = Math.min(REVOKED_RECORD_TTL_MS, header.timeouts.idle)
      if (again) this.records.expire(id, again.revision, ttlMs).catch(() => {})
      return undefined
    }
    const user = header.left ? header.device?.user || undefined : tryFindUser(this.settings.userId, found.data)
    void this.notes.share(Boolean(user ?? header.device?.user))
    const groups = groupsOf(this.settings.indexes, user, found.data)
    if (!groups.every((group) => isInGroup(header, group))) return this.#adopt(id, found, user, groups)
    this.#remember(id, found, version, slides, checkedAt)
    return found
  }

  async #logOut(id: string, known: Header | undefined, options: EndOptions): Promise<void> {
    this.#known.delete(id)
    publishRevoked({ reason: 'destroy', user: await this.end(id, known, options) })
  }

  async #check(id: string, slides: boolean, known: Known | undefined): Promise<Loaded | undefined> {
    // The entries that the session had last time are checked in the same round trip, unless it may have expired since.
    if (!known || performance.now() >= known.checkedAt + known.header.timeouts.idle) {
      const found = await this.read(id, slides)
      return found && this.validate(id, found, slides)
    }
    const listing = this.#checkListing(known.header, slides, known.version?.slot)
    const [found, { isListed, version, checkedAt }] = await Promise.all([this.read(id, slides, known), listing])
    const isAsKnown = found?.line === known.line
    if (isAsKnown && isListed && !this.settings.indexes && known.header.device?.user) {
      void this.notes.share(true)
      this.#remember(id, known, version, slides, checkedAt)
      return found
    }
    this.#known.delete(id)
    if (!found && isListed && known.header.device) void this.indexes.discardUnshared(known.header.device)
    return found && this.validate(id, found, slides, isAsKnown ? listing : undefined)
  }

  async #checkListing(header: Header, slides: boolean, slot = header.device && slotOf(header.device)): Listing {
    const checkedAt = performance.now()
    if (slot === undefined) return { isListed: true, version: undefined, checkedAt }
    const version = this.#versions.lastRead(slot) ?? (await this.#versions.read(slot))
    return { isListed: await this.indexes.check(header, slides ? 'slide' : 'read'), version, checkedAt }
  }

  /** The marker of a sign-in ends with that sign-in. */
  async #validateMarker(id: string, found: Loaded): Promise<Loaded | undefined> {
    const marker = await this.oldIds.settle(id, found)
    const successor = marker?.header.marker?.successor
    return successor && !(await this.indexes.check({ ...found.header, device: successor }, 'read')) ? undefined : marker
  }

  /** Lists a session that was stored before the app had its present `userId` or `indexes`, unless a logout has come since. */
  async #adopt(id: string, found: Loaded, user: string | undefined, groups: Group[]): Promise<Loaded | undefined> {
    const before = found.header
    // A session that is listed under another user stays so until its next write, and each read asks for the marks.
    const isRelisted = user !== undefined && !before.device?.user
    const header = joinGroups(isRelisted ? withoutEntries(before) : before, groups)
    // The session stays readable while Redis refuses writes.
    const added = await this.indexes.add(header, before, '\n').catch((): Entry[] => [])
    const unlisted = groups.filter((group) => !isInGroup(before, group))
    if (await this.logouts.cameAfter(before.createdAt, unlisted)) {
      await this.logouts.endSession(id, header).catch(this.redis.report)
      return undefined
    }
    if (!added.length) return found
    const result = await this.records.write(id, found.revision, { ...found, header }, KEEP_TTL)
    await this.indexes.discard(result.stored ? this.indexes.entriesOf(before, header) : added)
    return result.stored
      ? { ...result.stored, data: found.data }
      : result.current && this.validate(id, result.current, false)
  }

  /** New entries come before the record and old ones go after it, so that a reader finds all that its header names. */
  async #swapHeader(id: string, expected: Stored, draft: Draft, header: Header): Promise<Swap> {
    const before = expected.header
    const isSameDevice = header.device === before.device
    const slides = !draft.writer.passive || !isSameDevice || !sameTimeouts(header.timeouts, before.timeouts)
    const isForced = Boolean(before.device?.user) && draft.user === undefined
    const added = await this.indexes.add(header, before, describeClient(draft.writer))
    const checkedAt = performance.now()
    const result = await this.records.write(
      id,
      expected.revision,
      { ...draft, header },
      slides ? { isForced } : KEEP_TTL,
    )
    const { stored } = result
    if (!stored) return this.indexes.discard(added).then(() => result)
    const [{ isListed, version }] = await Promise.all([
      this.#checkListing(stored.header, slides),
      this.indexes.discard(this.indexes.entriesOf(before, header)),
      this.notes.share(draft.user !== undefined),
      !isSameDevice && this.logouts.tellWatchers(subjectsOf(id, [])),
    ])
    if (isListed) this.#remember(id, stored, version, slides, checkedAt)
    return result
  }

  #remember(id: string, from: Stored | Known, version: Version | undefined, hasSlid: boolean, checkedAt: number): void {
    const { header } = from
    const dueAt = checkedAt + slackOf(header.timeouts.idle)
    if ('keys' in from) {
      Object.assign(from, { version, hasSlid, checkedAt, dueAt })
      return
    }
    // In V8 a substring keeps its whole parent string alive, so this is a copy and not a slice of the record.
    const line = Buffer.from(from.line).toString()
    const key = this.records.key(id)
    this.#known.set(id, {
      line,
      header,
      keys: version ? [key, version.key] : [key],
      version,
      hasSlid,
      checkedAt,
      dueAt,
    })
  }
}

export type Listing = Promise<{ isListed: boolean; version: Version | undefined; checkedAt: number }>

const KEEP_TTL = { ttl: 'keep' } as const

/** What `list` shows of the client that signed in. */
function describeClient({ req }: Writer): string {
  const lines = [req?.ip ?? req?.socket?.remoteAddress, req?.headers['user-agent']]
  return lines.map((line = '') => line.slice(0, MAX_DETAIL_LENGTH)).join('\n')
}
