import type { IncomingMessage } from 'node:http'
import { performance } from '../../shared/timers'
import { traced } from '../../shared/tracing'
import type { CookieAttributes } from '../cookie/cookie'
import type { SessionInfo } from '../types'
import { completeHeader, type Group } from './groups'
import { publishRevoked, subjectsOf } from './logouts'
import { SessionReader } from './reader'
import {
  ANY_RECORD,
  type Content,
  type Device,
  type EndOptions,
  type Header,
  KEEP_TTL,
  type Stored,
  type Swap,
} from './records'
import { sameTimeouts } from './timeouts'
import { slotOf } from './versions'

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

/** Finds the store behind a `session()` middleware or a RedisStore, without making it part of their API. */
export const stores = new WeakMap<object, SessionStore>()

/** Writes and ends sessions by id. It needs no secret and no request, only `parseOptions(…, storeOptions)`. */
export class SessionStore extends SessionReader {
  /** Whether a cookie without a signature can open a session. */
  readonly acceptsUnsigned: boolean = false
  /** Whether instances without the kit still serve these sessions. They know neither markers nor signatures. */
  readonly isShared: boolean = false

  /** Stores a session under an id that no client knows yet. */
  async create(id: string, draft: Draft): Promise<Stored> {
    const checkedAt = performance.now()
    const header = completeHeader(this.settings.indexes, draft, draft.user)
    const slot = header.device && slotOf(header.device)
    const version = slot === undefined ? undefined : this.versions.lastRead(slot)
    const [result] = await Promise.all([
      this.records.write(id, ANY_RECORD, { ...draft, header }),
      this.indexes.add(header, draft.header, describeClient(draft.writer)),
      this.notes.share(draft.user !== undefined),
      slot !== undefined && !version && this.versions.read(slot),
    ])
    const stored = result.stored as Stored
    // A version vouches for the entries that were added after it had been read. Any others have to be checked.
    const listing =
      version && !draft.header.device ? { isListed: true, version } : await this.checkListing(header, false)
    if (listing.isListed) this.remember(id, stored, listing.version, true, checkedAt)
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
    return this.logouts.endGroup(group, kept?.header.device?.handle)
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

  async #logOut(id: string, known: Header | undefined, options: EndOptions): Promise<void> {
    publishRevoked({ reason: 'destroy', user: await this.end(id, known, options) })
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
      this.checkListing(stored.header, slides),
      this.indexes.discard(this.indexes.entriesOf(before, header)),
      this.notes.share(draft.user !== undefined),
      !isSameDevice && this.logouts.tellWatchers(subjectsOf(id, [])),
    ])
    if (isListed) this.remember(id, stored, version, slides, checkedAt)
    return result
  }
}

/** What `list` shows of the client that signed in. */
function describeClient({ req }: Writer): string {
  const lines = [req?.ip ?? req?.socket?.remoteAddress, req?.headers['user-agent']]
  return lines.map((line = '') => line.slice(0, MAX_DETAIL_LENGTH)).join('\n')
}
