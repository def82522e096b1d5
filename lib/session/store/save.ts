import { randomBytes } from 'node:crypto'
import { applyWrite, assertAttemptsLeft, type PendingWrite, type SaveResult } from './pending-write'
import type { SessionRepository } from './repository'
import type { CasResult, IndexEntry, SessionContent, StoredSession } from './stored-session'
import type { ClientInfo } from './user-index'

/** The ids that a save deals with. */
interface SaveIds {
  /** The id that the session has before this save. */
  id: string
  /** Differs from `id` if the session moves to a new id. */
  newId: string
  /** The id that the client sent, if that is not `id`, as after `regenerate()`. */
  oldId: string | undefined
}

/**
 * One save that creates a session or changes its user, with its retries. If a logout gets in before any of its steps,
 * the session stays ended.
 */
export class Save {
  /** Set if this save signs a user in. */
  readonly #newEntry: IndexEntry | undefined
  readonly #client: ClientInfo
  // These two steps must not be repeated by a retry.
  #addedToIndex = false
  #signedOutPreviousUser = false

  constructor(
    private readonly repository: SessionRepository,
    private readonly write: PendingWrite,
    private readonly ids: SaveIds,
  ) {
    const { user, req } = write
    // The address is read now, because a socket forgets it when its client hangs up.
    this.#client = { ip: req?.ip ?? req?.socket?.remoteAddress, userAgent: req?.headers['user-agent'] }
    if (user) this.#newEntry = { user, handle: randomBytes(9).toString('base64url') }
  }

  /** Stores a session for the first time. */
  async create(): Promise<SaveResult> {
    return this.#finish(await this.#insert(this.#buildContent()))
  }

  /** Signs in, signs out or switches users, and merges the request's other changes into the stored session. */
  async changeUser(lastKnown: StoredSession): Promise<SaveResult> {
    const { id, newId } = this.ids
    let current = lastKnown
    for (let attempt = 1; ; attempt++) {
      assertAttemptsLeft(attempt)
      if (current.replacement) return this.#signInAgain(current, current === lastKnown)
      // After another request's change of user, a merge could sign a user back in or mix the data of two users.
      if (current.indexEntry?.handle !== this.write.snapshot.indexEntry?.handle) return this.#abandon()
      const content = this.#buildContent(current)
      if ((await this.#signOutPreviousUser(current)) === 'ended') return this.#switchUserAgain()
      const result = await (newId === id ? this.#replace(current, content) : this.#moveToNewId(current, content))
      if (result.status === 'ended') return this.#abandon()
      if (result.status === 'done') {
        const logged = this.repository.logoutLog.append({ id, user: current.indexEntry?.user })
        return this.#finish(result.stored).finally(() => logged)
      }
      current = result.current
    }
  }

  #buildContent(current?: StoredSession): SessionContent {
    return { ...applyWrite(this.repository.settings, this.write, current), indexEntry: this.#newEntry }
  }

  /**
   * Removes the previous user's index entry. If the entry is gone already, a logout came first, and the session's data
   * must not live on as an anonymous session or under the next user.
   */
  async #signOutPreviousUser({ indexEntry, inLegacyStore }: StoredSession): Promise<'proceed' | 'ended'> {
    if (!indexEntry || this.#signedOutPreviousUser) return 'proceed'
    // A move that failed at its last step leaves the signed-in original in the legacy store.
    if (!inLegacyStore) await this.repository.deleteFromLegacyStore(this.ids.id)
    this.#signedOutPreviousUser = await this.repository.logouts.revoke(indexEntry, 'sign-out')
    // A session in the legacy store has no entry to lose. A logout deletes it, which the compare-and-set notices.
    return this.#signedOutPreviousUser || inLegacyStore ? 'proceed' : 'ended'
  }

  /** Does nothing unless this save signs a user in. */
  async #addToIndex({ timeouts: { idle, absolute } }: SessionContent): Promise<void> {
    if (!this.#newEntry || this.#addedToIndex) return
    this.#addedToIndex = true
    await this.repository.userIndex.add(this.#newEntry, Math.min(idle, absolute || idle), this.#client)
  }

  async #removeFromIndex(): Promise<void> {
    if (this.#addedToIndex && this.#newEntry) await this.repository.userIndex.remove(this.#newEntry)
  }

  async #insert(content: SessionContent): Promise<StoredSession> {
    const { repository, write } = this
    const [stored] = await Promise.all([
      repository.create(this.ids.newId, { ...content, unsigned: false }, write.appCookie),
      repository.inPreparePhase ? undefined : this.#addToIndex(content),
    ])
    // Even in the phase 'prepare', a session goes to Redis if the legacy store cannot hold it.
    if (!stored.inLegacyStore) await this.#addToIndex(content)
    return stored
  }

  async #replace(current: StoredSession, content: SessionContent): Promise<CasResult> {
    if (!current.inLegacyStore) await this.#addToIndex(content)
    const kind = this.#newEntry ? 'sign-in' : 'sign-out'
    return this.repository.replaceIfUnchanged(this.ids.id, current, content, this.write.appCookie, kind)
  }

  /**
   * Stores the session under the new id and ends the original. No client knows the new id yet, so the copy can safely
   * be made first, and deleted again if the original turns out to have changed or ended.
   */
  async #moveToNewId(current: StoredSession, content: SessionContent): Promise<CasResult> {
    const stored = await this.#insert(content)
    const result = await this.repository.endIfUnchanged(this.ids.id, current, stored)
    if (result.status === 'done') return { status: 'done', stored }
    await this.repository.delete(this.ids.newId)
    return result
  }

  /**
   * Another sign-in has replaced the id, and the browser may have dropped its answer, as it does on a double click. So
   * this sign-in gets a session too, made from the anonymous one. If it names another user, it counts only if its
   * request came after that sign-in (`cameLater`).
   */
  async #signInAgain(found: StoredSession, cameLater: boolean): Promise<SaveResult> {
    const { repository, write, ids } = this
    if (write.snapshot.indexEntry) return this.#switchUserAgain()
    if (ids.newId === ids.id) return this.#abandon()
    const old = await repository.replacedIds.reread(ids.id, found)
    const replacement = old?.replacement
    if (replacement?.status !== 'signed-in' || !replacement.isReadable) return this.#abandon()
    const content = this.#buildContent(old)
    if (replacement.successor.user === write.user) {
      return (await this.#joinSignIn(replacement.successor, content)) ?? this.#abandon()
    }
    return cameLater ? this.#finish(await this.#insert(content)) : this.#abandon()
  }

  /**
   * The previous user has been signed out by someone else. If that was the first click of a double click, which names
   * the same new user, this save joins its sign-in. After a logout, the session stays ended.
   */
  async #switchUserAgain(): Promise<SaveResult> {
    const { repository, write, ids } = this
    const previous = write.snapshot.indexEntry
    if (!previous || ids.newId === ids.id) return this.#abandon()
    const first = await repository.replacedIds.waitForSwitch(ids.id, previous)
    if (!first || first.user !== write.user) return this.#abandon()
    return (await this.#joinSignIn(first, this.#buildContent())) ?? this.#abandon()
  }

  /**
   * Stores the session under an earlier sign-in's index entry, so that the two count as one device and a logout of
   * either ends both. Resolves with undefined if that sign-in has ended.
   */
  async #joinSignIn(indexEntry: IndexEntry, content: SessionContent): Promise<SaveResult | undefined> {
    const { repository, write, ids } = this
    if (!(await repository.userIndex.touch(indexEntry, content.timeouts))) return undefined
    const [stored] = await Promise.all([
      repository.create(ids.newId, { ...content, indexEntry, unsigned: false }, write.appCookie),
      this.#removeFromIndex(),
    ])
    return { status: 'saved', stored }
  }

  async #finish(stored: StoredSession): Promise<SaveResult> {
    const { repository } = this
    const { oldId } = this.ids
    if (!this.#addedToIndex || !this.#newEntry) return { status: 'saved', stored }
    const earlier = oldId ? await repository.replacedIds.markSignedIn(oldId, this.#newEntry) : undefined
    const joined = earlier?.user === this.#newEntry.user && (await this.#joinSignIn(earlier, stored))
    if (joined) return joined
    await repository.logouts.enforceMaxPerUser(this.#newEntry)
    return { status: 'saved', stored }
  }

  async #abandon(): Promise<SaveResult> {
    await this.#removeFromIndex()
    return { status: 'ended' }
  }
}
