import { TaskQueues } from '../../shared/async'
import { KitError } from '../../shared/errors'
import { traced } from '../../shared/tracing'
import { type CookieAttributes, findCookieOverrides, parseCookieOverrides } from '../cookie/cookie'
import type { Data } from '../data'
import type { PendingWrite, SaveResult, Snapshot } from './pending-write'
import type { SessionRepository } from './repository'
import { Save } from './save'
import type { IndexEntry, LoadedSession, StoredSession } from './stored-session'
import { parseOptionalUserId, userIdToString } from './user-id'

export const EMPTY_JSON = '{}'
const EMPTY_SNAPSHOT: Snapshot = { json: EMPTY_JSON, indexEntry: undefined }

/** Returns the JSON to store: the session's fields, and only those cookie attributes that differ from the app's. */
export function serialize({ cookie, ...fields }: Data, appCookie: CookieAttributes, storedMaxAge?: unknown): string {
  const overrides = cookie ? findCookieOverrides(cookie, appCookie, storedMaxAge) : undefined
  try {
    return JSON.stringify(overrides ? { ...fields, cookie: overrides } : fields)
  } catch (cause) {
    const message = 'The session was not saved: it holds something that JSON cannot, such as a cycle or a BigInt'
    throw new KitError('ERK_BAD_SESSION_DATA', message, { cause, status: 500 })
  }
}

interface SaveOptions {
  req?: PendingWrite['req']
  passive?: boolean
  /** Gives the id that the session gets at a sign-in, against session fixation. Without it, the id stays. */
  idAfterSignIn?: () => string
  /** The id that the client sent. A sign-in under another id records there that it has been replaced. */
  oldId?: string | undefined
}

/**
 * A session as one request knows it. It keeps a snapshot of what the request last loaded or saved, so that a save can
 * write the request's own changes and keep those of other requests.
 */
export class TrackedSession {
  /** The last known stored state. Undefined for a new session that has not been saved. */
  stored: StoredSession | undefined
  /** Once this is true, saves do nothing. */
  ended = false
  #snapshot: Snapshot
  #runningSaves = 0
  /** Created on first use, because most requests only read their session. */
  #queue: TaskQueues | undefined

  constructor(
    private readonly repository: SessionRepository,
    public id: string,
    stored?: StoredSession,
  ) {
    this.stored = stored
    this.#snapshot = stored ?? EMPTY_SNAPSHOT
  }

  /** The cookie attributes in the snapshot, which are those that differ from the app's. */
  get cookieOverrides(): Data | undefined {
    return parseCookieOverrides(this.#snapshot.json)
  }

  get isSaving(): boolean {
    return this.#runningSaves > 0
  }

  /** Whether saving `session` would sign a user in. A user id that cannot be read is left for the save to refuse. */
  signsIn(session: Data): boolean {
    try {
      const user = this.#findUser(session)
      return user !== undefined && user !== this.#snapshot.indexEntry?.user
    } catch {
      return false
    }
  }

  /** `json` is what `serialize` returned for `session`. */
  @traced('session.save')
  async save(session: Data, json: string, appCookie: CookieAttributes, options: SaveOptions = {}): Promise<void> {
    const { passive = false } = options
    const req = options.req?.headers && options.req
    const user = this.#findUser(session)
    this.#runningSaves++
    try {
      await this.#enqueue(() => this.#write({ json, snapshot: this.#snapshot, user, appCookie, req, passive }, options))
    } finally {
      this.#runningSaves--
    }
  }

  reload(touch: boolean): Promise<LoadedSession> {
    return this.#enqueue(async () => {
      const loaded = this.ended ? undefined : await this.repository.load(this.id, touch)
      if (!loaded) {
        // The message is express-session's, because apps compare against it.
        throw new KitError('ERK_SESSION_ENDED', 'failed to load session', { status: 401 })
      }
      this.stored = loaded
      this.#snapshot = loaded
      return loaded
    })
  }

  destroy(): Promise<void> {
    return this.#end((indexEntry) => this.repository.logouts.destroy(this.id, indexEntry))
  }

  /** Like `destroy`, when the client may get a new id. With `keepsData`, a sign-in can leave the old data readable. */
  regenerate(keepsData: boolean): Promise<void> {
    return this.#end((indexEntry) => this.repository.logouts.regenerate(this.id, indexEntry, keepsData))
  }

  #end(logOut: (indexEntry: IndexEntry | undefined) => Promise<void>): Promise<void> {
    return this.#enqueue(async () => {
      if (this.stored) await logOut(this.stored.indexEntry)
      this.ended = true
    })
  }

  async #write(write: PendingWrite, { idAfterSignIn, oldId }: SaveOptions): Promise<void> {
    const { id, stored, repository } = this
    const { snapshot } = write
    const changesUser = write.user !== snapshot.indexEntry?.user
    const unchanged = stored && write.json === snapshot.json && !changesUser
    if (this.ended || unchanged) return

    const signsIn = changesUser && write.user !== undefined
    const newId = stored && signsIn && idAfterSignIn ? idAfterSignIn() : id
    const ids = { id, newId, oldId: id === oldId ? undefined : oldId }
    let result: SaveResult
    if (!stored) result = await new Save(repository, write, ids).create()
    else if (!changesUser) result = await repository.updates.save(id, stored, write)
    else result = await repository.saveQueues.run(id, () => new Save(repository, write, ids).changeUser(stored))
    if (result.status === 'ended') {
      this.ended = true
      return
    }
    this.stored = result.stored
    // The changes were not stored, and stay in the request's object. A sign-in can still take them to a new id.
    if (result.status === 'replaced') return
    this.id = newId
    // The snapshot leaves out what was merged in from other requests, since this request's object does not have it.
    this.#snapshot = { json: write.json, indexEntry: changesUser ? result.stored.indexEntry : snapshot.indexEntry }
  }

  #findUser(session: Data): string | undefined {
    const { userId } = this.repository.settings
    const { json, indexEntry } = this.#snapshot
    const id = userId(session)
    // An id object without toJSON loses its toString when it is stored. If its fields are unchanged, so is the user.
    const isStoredIdObject =
      indexEntry && !userIdToString(id) && JSON.stringify(id) === JSON.stringify(userId(JSON.parse(json)))
    return isStoredIdObject ? indexEntry.user : parseOptionalUserId(id)
  }

  /** Runs operations in the order in which the app called them, even if it does not wait for each. */
  #enqueue<Result>(operation: () => Promise<Result>): Promise<Result> {
    this.#queue ??= new TaskQueues()
    return this.#queue.run('operations', operation)
  }
}
