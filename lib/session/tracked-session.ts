import { userIdToString } from '../shared/ids'
import { traced } from '../shared/tracing'
import { badOption } from '../shared/validate'
import { Changes } from './changes'
import { assertStorableCookie, assignCookie, findCookieOverrides, hasAssignedAge } from './cookie/cookie'
import { type Data, decode, EMPTY_TEXT, encode, encodeForExpressSession, isData, type Path } from './data'
import { type Change, editOf, findStamps, type Snapshot, toDraft, withCookie } from './draft'
import { endedError, replacedError } from './errors'
import { takeOver } from './inheritance'
import { isSame, type Origin } from './merge'
import { addStamps } from './stamps'
import { type Content, type Loaded, type Stored, userOf } from './store/records'
import { changeId, changeUser, createSession, type Ids } from './store/sign-in'
import type { Draft, SessionStore, Writer } from './store/store'
import { enqueueWrite, type Outcome, type Write } from './store/writes'
import { currentTurn, isCurrent, type Turn } from './turn'
import { parseOptionalUserId, tryFindUser, withIdAsText } from './user-id'

/** Stands for the text of data that could not be encoded. No encoded text looks like it. */
const UNENCODABLE = '?'
const CHANGES_USER = Symbol('changes user')

/** Whoever holds a session object: a request, or code that uses the store by itself. */
export interface Holder extends Writer {
  /** The id that the client sent. A sign-in under another id notes there that it has been replaced. */
  readonly oldId?: string | undefined
  /** Whether the data must pass `JSON.stringify`. */
  readonly needsJson?: boolean
  /** The id that the session gets at a sign-in, against session fixation. Without this method, the id stays. */
  idAfterSignIn?(tracked: TrackedSession): string
  /** Whether to go on without a new session that could not be stored. */
  absorbs?(error: unknown): boolean
}

type State = Snapshot & { fields: Data }

/** One session object, and what it held when it was last loaded or saved. A save writes only the difference. */
export class TrackedSession {
  /** The last known stored state. Undefined for a new session that has not been saved. */
  stored: Stored | undefined
  /** Once this is true, saves do nothing. */
  ended = false
  /** Whether the object is only for this request to look at, so that nothing is stored. */
  isReadOnly = false
  /** Whether the object holds changes that were not stored, because the session has a new id, or may have. */
  isDropped = false
  hasWritten = false
  /** Whether a sign-in or `rotate` of this very object gave it its id. */
  hasClaimedId = false
  /** When Redis last said that the id is live. */
  seenIn: Turn | undefined
  overrides: Data | undefined
  readonly changes: Changes
  #base: Content
  /** The text of a save that stored nothing. The automatic save does not repeat it, since the app may have handled it. */
  #attempted: string | undefined
  #running: Promise<unknown> | undefined

  /** `session` has its cookie. It gets the fields of `data`. */
  constructor(
    private readonly store: SessionStore,
    readonly holder: Holder,
    public id: string,
    session: Data,
    loaded: Loaded | undefined,
    data = loaded?.data ?? {},
  ) {
    this.stored = loaded
    this.seenIn = loaded && currentTurn()
    this.overrides = loaded?.data.cookie as Data | undefined
    this.changes = new Changes(session, data)
    this.#base = loaded ?? {
      header: { createdAt: 0, timeouts: store.records.appTimeouts },
      text: EMPTY_TEXT,
      stamps: '',
    }
  }

  /** True only if it is certain that there is nothing to save. */
  get isUntouched(): boolean {
    return this.changes.isUntouched && !this.overrides && !this.#findOverrides()
  }

  get isBusy(): boolean {
    return this.#running !== undefined
  }

  /** Whether a save would now sign a user in. What a save would refuse is left for it to refuse. */
  get signsIn(): boolean {
    try {
      if (this.changes.isUntouched || this.#findUser(this.changes.fields()) === this.#user) return false
      const state = this.#capture()
      const { user } = this.#identify(state, this.changes.findOrigins(state.fields).origins)
      return user !== undefined && user !== this.#user && state.text !== this.#base.text
    } catch {
      return false
    }
  }

  save(): Promise<void> {
    return this.#inOrder(() => this.#save())
  }

  /** Returns no promise if there is nothing to save. A new session that has no fields is saved only if `savesEmpty`. */
  saveChanges(savesEmpty: boolean): Promise<void> | undefined {
    const isUnsaved = !this.stored && this.#attempted === undefined
    if (this.ended || this.isReadOnly) return undefined
    if (isUnsaved && savesEmpty) return this.save()
    if (this.isUntouched) return undefined
    let state: State
    try {
      state = this.#capture()
    } catch {
      return this.#attempted === UNENCODABLE ? undefined : this.save()
    }
    if (isUnsaved ? !Object.keys(state.fields).length : state.text === (this.#attempted ?? this.#base.text))
      return undefined
    return this.isBusy ? this.save() : this.#inOrder(() => this.#save(state))
  }

  /** Resolves with what `change` returned for the data that was stored. */
  update<Result>(change: (data: Data) => Result): Promise<Result> {
    return this.#inOrder(async () => {
      if (this.stored) await this.#save()
      const { stored } = this
      if (this.ended) throw this.#takeFailure()
      try {
        if (stored && !this.isReadOnly) return await this.#updateStored(change)
      } catch (error) {
        if (error !== CHANGES_USER) throw error
      }
      // No other request knows a new session. And a change of user needs all that a sign-in or sign-out does.
      const data = stored ? this.changes.session : decode(this.#encode(this.changes.fields(), undefined))
      const result = callSync(change, data)
      if (!stored) this.changes.replace(data)
      await this.#save()
      this.#assertKept()
      return result
    })
  }

  /** Moves the session to `newId`, with the changes that have not been saved. */
  rotate(newId: string): Promise<void> {
    return this.#inOrder(async () => {
      if (this.stored && !this.isReadOnly) await this.#save(undefined, newId)
      else this.id = newId
      this.#assertKept()
    })
  }

  reload(): Promise<void> {
    return this.#inOrder(async () => {
      const loaded = this.ended ? undefined : await this.store.load(this.id, !this.holder.passive)
      if (!loaded || loaded.header.marker) throw endedError()
      this.stored = this.#base = loaded
      this.#attempted = undefined
      this.overrides = loaded.data.cookie as Data | undefined
      this.#setData(loaded.data)
      this.changes.forgetAssignments()
    })
  }

  /** Gives up the changes that have not been saved. */
  revert(): void {
    this.#setData(decode(this.#base.text))
  }

  /** `logOut` ends what is stored. */
  end(logOut: (stored: Stored) => Promise<void>): Promise<void> {
    return this.#inOrder(async () => {
      if (this.stored && !this.isReadOnly) await logOut(this.stored)
      this.ended = true
      this.isDropped = false
    })
  }

  /** The user as the request last saw it. */
  get #user(): string | undefined {
    return userOf(this.#base.header)
  }

  /** Runs operations in the order in which the app called them, even if it does not wait for each. */
  #inOrder<Result>(operation: () => Promise<Result>): Promise<Result> {
    const result = this.#running ? this.#running.then(operation, operation) : operation()
    const finish = () => {
      if (this.#running === result) this.#running = undefined
    }
    this.#running = result
    result.then(finish, finish)
    return result
  }

  @traced('session.save')
  async #save(captured?: State, rotatesTo?: string): Promise<void> {
    const { store, holder, id, stored } = this
    const base = this.#base
    if (this.ended || this.isReadOnly) return
    this.#attempted = UNENCODABLE
    let mine = captured ?? this.#capture()
    this.#attempted = mine.text
    const assigned = this.changes.takeUnsaved()
    if (stored && mine.text === base.text && !rotatesTo) return this.#finish(base)
    if (mine.overrides) assertStorableCookie({ ...holder.appCookie, ...mine.overrides })

    const { origins, commit } = this.changes.findOrigins(mine.fields)
    const { user, own } = this.#identify(mine, origins)
    if (own) {
      this.#setData(own)
      mine = this.#capture()
      this.#attempted = mine.text
    }
    const signIn = user === this.#user ? undefined : { user, startsOver: Boolean(own && this.#user) }
    const signsIn = signIn?.user !== undefined
    const newStamps = stored && !own ? findStamps(base.text, mine.text, origins) : ''
    const change = this.#changeOf(base, mine, origins, newStamps)
    change.signIn = signIn
    change.assigned = assigned
    const newId = rotatesTo ?? ((signsIn && holder.idAfterSignIn?.(this)) || id)
    const ids = { id, newId, oldId: id === holder.oldId ? undefined : holder.oldId }

    let outcome: Outcome
    try {
      outcome = await this.#write(ids, (current) => toDraft(store.settings, change, current), signIn !== undefined)
    } catch (error) {
      this.isReadOnly = !stored && Boolean(holder.absorbs?.(error))
      if (this.isReadOnly) return
      throw error
    }
    const isNewSignIn = signIn !== undefined || newId !== id
    // Changes that were dropped stay in the object, and a sign-in can still take them to a new id.
    if (!this.#accept(outcome, isNewSignIn)) return
    commit()
    this.id = outcome.id ?? newId
    this.overrides = mine.overrides
    this.hasClaimedId ||= signsIn || newId !== id
    // The base leaves out what was merged in from other requests, since this request's object does not have it.
    const { header } = isNewSignIn || !stored ? outcome.stored : base
    this.#finish({ header, text: mine.text, stamps: addStamps(base.stamps, newStamps) })
  }

  async #updateStored<Result>(change: (data: Data) => Result): Promise<Result> {
    const { settings } = this.store
    let last!: { result: Result; fields: Data; draft: Draft }
    const apply = (current: Content) => {
      const { cookie, ...data } = decode(current.text)
      const [changes, user] = [new Changes(data, data), tryFindUser(settings.userId, data)]
      const result = callSync(change, data)
      const [fields, overrides] = [changes.fields(), cookie as Data | undefined]
      if (tryFindUser(settings.userId, fields) !== user) throw CHANGES_USER
      const mine = { text: this.#encode(fields, overrides), overrides }
      const { origins } = changes.findOrigins(fields)
      const newStamps = findStamps(current.text, mine.text, origins)
      last = { result, fields, draft: toDraft(settings, this.#changeOf(current, mine, origins, newStamps), current) }
      return last.draft
    }
    const outcome = await this.#write({ id: this.id, newId: this.id, oldId: undefined }, apply, false)
    if (!this.#accept(outcome, false)) throw this.#takeFailure()
    const text = this.#encode(last.fields, this.overrides)
    // The app may have changed the object while it did not wait for this.
    const now = this.#capture()
    const edit = editOf(this.#base.text, now.text, this.changes.findOrigins(now.fields).origins)
    this.changes.replace(edit.applyTo(decode(text)))
    this.#finish({ header: outcome.stored.header, text, stamps: last.draft.stamps })
    return last.result
  }

  #changeOf(base: Content, mine: Snapshot, origins: Map<Path, Origin>, newStamps: string): Change {
    const wasAssigned = (name: string) => this.#wasAssigned(name)
    return { writer: this.holder, base, baseOverrides: this.overrides, mine, origins, newStamps, wasAssigned }
  }

  #write(ids: Ids, apply: Write['apply'], changesUser: boolean): Promise<Outcome> {
    const { store, holder: writer, stored: lastKnown } = this
    if (!lastKnown) return createSession(store, ids, apply(this.#base))
    const write: Write = { writer, base: this.#base, lastKnown, isFresh: isCurrent(this.seenIn), apply }
    if (ids.newId !== ids.id) return enqueueWrite(store, ids.id, () => changeId(store, ids, write, changesUser))
    return enqueueWrite(store, ids.id, changesUser ? () => changeUser(store, ids, write) : write)
  }

  /** Notes what a write has found out. Returns whether it was stored. */
  #accept(outcome: Outcome, isLastTry: boolean): outcome is Outcome & { status: 'saved' } {
    const { seenIn, store } = this
    const mayBeReplaced = outcome.status === 'ended' && seenIn && store.oldIds.mayHaveMissedMarker(seenIn.startedAt)
    this.isDropped = outcome.status === 'replaced' || Boolean(mayBeReplaced)
    this.ended = outcome.status === 'ended' || (this.isDropped && isLastTry)
    if (outcome.status !== 'ended') this.stored = outcome.stored
    if (outcome.status !== 'saved') return false
    this.hasWritten = true
    this.seenIn = currentTurn()
    return true
  }

  #finish(base: Content): void {
    this.#base = base
    this.#attempted = undefined
    this.isDropped = false
  }

  #assertKept(): void {
    if (this.isDropped || this.ended) throw this.#takeFailure()
  }

  /** The app hears of a dropped change from this error, and then its own answer stands. */
  #takeFailure(): Error {
    const error = this.isDropped && this.stored?.header.marker ? replacedError() : endedError()
    this.isDropped = false
    return error
  }

  #capture(): State {
    const [fields, overrides] = [this.changes.fields(), this.#findOverrides()]
    return { fields, overrides, text: this.#encode(fields, overrides) }
  }

  #findOverrides(): Data | undefined {
    const { cookie } = this.changes.session
    return cookie ? findCookieOverrides(cookie, this.holder.appCookie, this.overrides?.originalMaxAge) : this.overrides
  }

  #encode(fields: Data, overrides: Data | undefined): string {
    const data = withCookie(fields, overrides)
    try {
      return this.holder.needsJson ? encodeForExpressSession(data) : encode(data)
    } catch (error) {
      const id = this.store.settings.userId(fields)
      if (isData(id) && userIdToString(id)) return encode(withIdAsText(data, id))
      // A session from another store may be nested deeper than a new one can be. It stays readable.
      if (this.#base.text[0] === '{' && isSame(data, decode(this.#base.text))) return this.#base.text
      throw error
    }
  }

  /** Who is signed in, and if that user takes the place of another, the data that stays. */
  #identify(state: State, origins: Map<Path, Origin>): { user: string | undefined; own?: Data } {
    const { header } = this.#base
    const user = this.#findUser(state.fields)
    if (user === undefined || user === this.#user || (!this.#user && !header.left)) return { user }
    const edit = editOf(this.#base.text, state.text, origins)
    return takeOver(header, edit, user, this.store.settings.userId, (name) => this.#wasAssigned(name))
  }

  #findUser(fields: Data): string | undefined {
    const { userId } = this.store.settings
    const id = userId(fields)
    // An id object that lost its toString when it was stored names the same user for as long as its fields are the same.
    const isStoredIdObject =
      this.#user && isData(id) && !userIdToString(id) && isSame(id, userId(decode(this.#base.text)))
    return isStoredIdObject ? this.#user : parseOptionalUserId(id)
  }

  #wasAssigned(name: string): boolean {
    return name === 'cookie' ? hasAssignedAge(this.changes.session.cookie) : this.changes.wasAssigned(name)
  }

  #setData(data: Data): void {
    const { session } = this.changes
    this.changes.replace(data)
    if (isData(session.cookie) && !isSame(this.#findOverrides(), data.cookie))
      assignCookie(session.cookie, { ...this.holder.appCookie, ...(data.cookie as Data | undefined) })
  }
}

function callSync<Result>(change: (data: Data) => Result, data: Data): Result {
  const result = change(data)
  if (!isData(result) || typeof result.then !== 'function') return result
  Promise.resolve(result).catch(() => {})
  throw badOption("update()'s argument", 'a function that is not async')
}
