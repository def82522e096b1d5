import { LRUCache } from 'lru-cache'
import { ScopedClient } from '../../redis/scoped-client'
import { performance } from '../../shared/timers'
import { traced } from '../../shared/tracing'
import type { StoreSettings } from '../options'
import { tryFindUser } from '../user-id'
import { type Group, groupsOf, isInGroup, joinGroups, withoutEntries } from './groups'
import { type CheckMode, type Entry, Indexes } from './indexes'
import { Logouts } from './logouts'
import { Notes } from './notes'
import { OldIds } from './old-ids'
import { type Header, KEEP_TTL, type Loaded, type ParsedLine, parseAs, Records, type Stored, userOf } from './records'
import { resolveTimeouts, slackOf } from './timeouts'
import { slotOf, type Version, Versions } from './versions'

const MAX_KNOWN_SESSIONS = 50_000
/** A revoked record stays this long, so that `sessionStore.set` with a copy of its data is not taken for a sign-in. */
const REVOKED_RECORD_TTL_MS = 10_000

/** A session that this process has checked. It never makes one valid: Redis is asked on every read. */
export interface Known extends ParsedLine {
  /** The record, and for a listed session its version. */
  keys: [string] | [string, string]
  version: Version | undefined
  hasSlid: boolean
  /** When the check began, on the clock of `performance.now()`. */
  checkedAt: number
  dueAt: number
  /** Whether the process has dropped this, or put another in its place. */
  isForgotten: boolean
}

/** A verified cookie, in which `load` keeps what is known of its id. That spares a lookup in a table too large for the CPU's caches. */
export interface Bookmark {
  known: Known | undefined
}

/** Loads sessions. One is valid if its record exists, and every index that its header names lists it. */
export class SessionReader {
  readonly redis: ScopedClient
  readonly records: Records
  readonly indexes: Indexes
  readonly versions: Versions
  readonly logouts: Logouts
  readonly oldIds: OldIds
  readonly notes: Notes
  readonly #known = new LRUCache<string, Known>({
    maxSize: MAX_KNOWN_SESSIONS,
    // A long header takes the place of several.
    sizeCalculation: ({ line }) => 1 + (line.length >> 8),
    dispose: (known) => Object.assign(known, { isForgotten: true }),
  })

  constructor(
    readonly settings: StoreSettings,
    /** The `maxAge` of the app's cookie. Null if there is none, or if it differs from request to request. */
    readonly appMaxAge: number | null = null,
  ) {
    const timeouts = resolveTimeouts(settings, appMaxAge)
    this.redis = new ScopedClient(settings)
    this.records = new Records(this.redis, timeouts)
    this.indexes = new Indexes(this.redis)
    this.versions = new Versions(this.redis, timeouts.idle)
    this.logouts = new Logouts(this.redis, this, settings.waitForReplicas)
    this.oldIds = new OldIds(this.records)
    this.notes = new Notes(this.redis, settings.migrateFrom !== undefined)
  }

  /** Resolves with the session if it is valid, or with the marker of an old id. Until a slide is due, that is one MGET. */
  @traced('session.load', (found) => (found ? 'found' : 'missing'))
  load(id: string, slides: boolean, bookmark?: Bookmark): Promise<Loaded | undefined> {
    const known = bookmark?.known?.isForgotten === false ? bookmark.known : this.#known.peek(id)
    if (bookmark) bookmark.known = known
    if (!known) return this.#check(id, slides)
    const now = performance.now()
    if (now >= known.dueAt || (slides && !known.hasSlid)) return this.#checkAgain(id, slides, known, now)
    return this.redis.mgetText(known.keys).then((values) => {
      const isListed = !known.version || this.versions.holds(known.version, values[1])
      const loaded = isListed && values[0] && parseAs(values[0], known)
      return loaded || this.#checkAgain(id, slides, known, performance.now())
    })
  }

  /** Resolves with what is stored, even if it has been revoked. `known` spares making the key and parsing the header. */
  read(id: string, slides: boolean, known?: Known): Promise<Loaded | undefined> {
    return this.records.read(id, slides, known, known?.keys[0])
  }

  /** Whether every index that the header names still lists the session. */
  isListed({ header }: Stored, mode: CheckMode = 'read'): Promise<boolean> {
    return this.indexes.check(header, mode)
  }

  /** Checks a record against the indexes. */
  protected async validate(id: string, found: Loaded, slides: boolean): Promise<Loaded | undefined> {
    const { header } = found
    if (header.marker) return this.#validateMarker(id, found)
    const checkedAt = performance.now()
    const { isListed, version } = await this.checkListing(header, slides)
    if (!isListed) {
      // Another request may have moved the session to other entries since it was read.
      const again = await this.records.read(id, false)
      if (again && again.line !== found.line) return this.validate(id, again, slides)
      const ttlMs = Math.min(REVOKED_RECORD_TTL_MS, header.timeouts.idle)
      if (again) this.records.expire(id, again.revision, ttlMs).catch(() => {})
      return undefined
    }
    const adopting = this.#adoptIfUnlisted(id, found)
    if (!adopting) this.remember(id, found, version, slides, checkedAt)
    return adopting ?? found
  }

  /** The version is read first, so that it vouches for the entries that are then found. */
  protected async checkListing(header: Header, slides: boolean) {
    if (!header.device) return { isListed: true, version: undefined }
    const slot = slotOf(header.device)
    const version = this.versions.lastRead(slot) ?? (await this.versions.read(slot))
    return { isListed: await this.indexes.check(header, slides ? 'slide' : 'read'), version }
  }

  protected remember(
    id: string,
    from: Stored,
    version: Version | undefined,
    hasSlid: boolean,
    checkedAt: number,
  ): void {
    const { header } = from
    const dueAt = checkedAt + slackOf(header.timeouts.idle)
    // In V8 a substring keeps its whole parent string alive, so this is a copy and not a slice of the record.
    const line = Buffer.from(from.line).toString()
    const key = this.records.key(id)
    const keys: Known['keys'] = version ? [key, version.key] : [key]
    this.#known.set(id, { line, header, keys, version, hasSlid, checkedAt, dueAt, isForgotten: false })
  }

  async #check(id: string, slides: boolean): Promise<Loaded | undefined> {
    this.#known.delete(id)
    const found = await this.read(id, slides)
    return found && this.validate(id, found, slides)
  }

  /** Reads a record, and in the same round trip checks the entries that it had last time. */
  async #checkAgain(id: string, slides: boolean, known: Known, now: number): Promise<Loaded | undefined> {
    const { header } = known
    // The entries of a session that may have expired must not slide.
    if (now >= known.checkedAt + header.timeouts.idle) return this.#check(id, slides)
    const slot = known.version?.slot
    const version = slot === undefined ? undefined : (this.versions.lastRead(slot) ?? (await this.versions.read(slot)))
    const checking = this.indexes.check(header, slides ? 'slide' : 'read')
    const [found, isListed] = await Promise.all([this.read(id, slides, known), checking])
    if (!isListed || found?.line !== known.line) {
      this.#known.delete(id)
      if (!found && isListed && header.device) void this.indexes.discardUnshared(header.device)
      return found && this.validate(id, found, slides)
    }
    const adopting = this.#adoptIfUnlisted(id, found)
    if (adopting) return adopting
    known.version = version
    known.hasSlid = slides
    known.checkedAt = now
    known.dueAt = now + slackOf(header.timeouts.idle)
    return found
  }

  /** The marker of a sign-in ends with that sign-in. */
  async #validateMarker(id: string, found: Loaded): Promise<Loaded | undefined> {
    const marker = await this.oldIds.settle(id, found)
    const successor = marker?.header.marker?.successor
    return successor && !(await this.indexes.check({ ...found.header, device: successor }, 'read')) ? undefined : marker
  }

  /** Returns undefined if the session is in every index that its data calls for. */
  #adoptIfUnlisted(id: string, found: Loaded): Promise<Loaded | undefined> | undefined {
    const { header, data } = found
    const user = header.left ? userOf(header) : tryFindUser(this.settings.userId, data)
    void this.notes.share(Boolean(user ?? header.device?.user))
    const groups = groupsOf(this.settings.indexes, user, data)
    return groups.every((group) => isInGroup(header, group)) ? undefined : this.#adopt(id, found, user, groups)
  }

  /** Lists a session that was stored before the app had its present `userId` or `indexes`, unless a logout has come since. */
  async #adopt(id: string, found: Loaded, user: string | undefined, groups: Group[]): Promise<Loaded | undefined> {
    const before = found.header
    this.#known.delete(id)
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
}
