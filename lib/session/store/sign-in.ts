// The saves that create a session, or change its user or its id. If a logout gets in before any of their steps, the
// session stays ended. No client knows a new id until the save has finished, so what is stored there can be taken back.
import { isOutage } from '../errors'
import { withoutEntries } from './groups'
import type { Move } from './old-ids'
import type { Device, Header, Stored } from './records'
import type { Draft, SessionStore } from './store'
import { assertAttemptsLeft, ENDED, isSameSignIn, type Outcome, outcomeOfMarker, type Write } from './writes'

export interface Ids {
  /** The id that the session has before this save. */
  id: string
  /** Differs from `id` if the session moves. */
  newId: string
  /** The id that the client sent, if that is not `id`, as after `regenerate()`. */
  oldId: string | undefined
}

/** Stores a session for the first time. */
export async function createSession(store: SessionStore, ids: Ids, draft: Draft): Promise<Outcome> {
  return finishSignIn(store, ids, draft, await store.create(ids.newId, draft))
}

/** Signs in, signs out or switches users, and keeps the id. */
export async function changeUser(store: SessionStore, ids: Ids, write: Write): Promise<Outcome> {
  let current: Stored | undefined = write.lastKnown
  /** The `createdAt` of the record whose user this has signed out. A retry must not take that for another's logout. */
  let signedOut: number | undefined
  for (let attempt = 1; current && !current.header.marker; attempt++) {
    assertAttemptsLeft(attempt)
    if (!isSameSignIn(write.base.header, current.header)) return ENDED
    const draft = write.apply(current)
    const { device, createdAt } = current.header
    // If the entry is gone already, a logout came first, and the data must not live on without it.
    const isValid = device?.user ? signedOut === createdAt || store.signOut(ids.id, current) : store.isListed(current)
    if (!(await isValid)) return ENDED
    if (device?.user) signedOut = createdAt
    const result = await store.swap(ids.id, current, draft)
    if (result.stored) return finishSignIn(store, ids, draft, result.stored)
    current = result.current
  }
  return signedOut === undefined ? outcomeOfMarker(store, ids.id, current) : ENDED
}

/** Moves a session to a new id, for a sign-in or for `rotate()`. */
export async function changeId(store: SessionStore, ids: Ids, write: Write, changesUser: boolean): Promise<Outcome> {
  try {
    return await moveSession(store, ids, write, changesUser)
  } catch (error) {
    // The previous user was to be signed out, so this logout is repeated once Redis is back.
    if (isOutage(error) && changesUser && write.base.header.device?.user)
      store.signOut(ids.id, write.lastKnown).catch(() => {})
    throw error
  }
}

async function moveSession(store: SessionStore, ids: Ids, write: Write, changesUser: boolean): Promise<Outcome> {
  const { id, newId } = ids
  let current: Stored | undefined = write.lastKnown
  for (let attempt = 1; current && !current.header.marker; attempt++) {
    assertAttemptsLeft(attempt)
    if (!isSameSignIn(write.base.header, current.header)) return ENDED
    const draft = write.apply(current)
    if (!(await store.isListed(current, draft.header.device ? 'share' : 'read'))) {
      // That was a logout, or else the first click of a double click, which leaves its marker before it signs out.
      const found = await store.read(id, false)
      current = found?.line === current.line ? undefined : found
      continue
    }
    const stored = await store.create(newId, { ...draft, header: { ...draft.header, unsigned: false } })
    const result = await store.replaceId(id, current, store.oldIds.markerFor(current, stored.header, newId))
    if (result.stored && (await leave(store, id, current, stored.header)))
      return finishSignIn(store, ids, draft, stored)
    await store.discard(newId, stored, current.header)
    current = result.stored ? undefined : result.current
  }
  return current ? clickAgain(store, ids, write, current, changesUser) : ENDED
}

/** Removes the entries that a session has left behind. Resolves with false if a logout has ended its sign-in meanwhile. */
async function leave(store: SessionStore, id: string, old: Stored, next: Header): Promise<boolean> {
  const { device } = old.header
  const wasListed = !device?.user || device.handle === next.device?.handle || (await store.signOut(id, old))
  await store.indexes.discard(store.indexes.entriesOf(old.header, next))
  return wasListed
}

/**
 * Another request has replaced the id, and the browser may have dropped its answer, as it does on a double click. So if
 * this request makes the same change, it gets a session too. That of a sign-in is made from the one that it saw.
 */
async function clickAgain(
  store: SessionStore,
  ids: Ids,
  write: Write,
  found: Stored,
  changesUser: boolean,
): Promise<Outcome> {
  const old = await store.oldIds.reread(ids.id, found)
  if (!old?.header.marker) return ENDED
  const { status, successor } = old.header.marker
  const replaced: Outcome = { status: 'replaced', stored: old }
  const previous = write.base.header.device
  const draft = write.apply(status === 'readable' && !previous?.user ? old : write.base)
  const isSameUser = draft.user === successor?.user
  if (status === 'readable') {
    if (previous?.user || draft.user === undefined) return replaced
    if (isSameUser) return (await join(store, ids, successor, draft)) ?? ENDED
    // A sign-in of another user counts only if its request came after the first.
    return found === write.lastKnown ? createSession(store, ids, draft) : replaced
  }
  const move: Move = JSON.parse(old.text)
  if (!isSameUser || move.previous !== (previous?.handle ?? '')) return replaced
  if (changesUser) return (await join(store, ids, successor ?? previous, draft)) ?? ENDED
  if (!move.newId) return replaced
  // A copy would miss the other's later writes, so two rotations share an id. Whoever else has the old id must gain
  // nothing by that, and so has to have made the very change that the new id holds.
  const rotated = await store.load(move.newId, false)
  if (!rotated) return ENDED
  const isSameChange = !rotated.header.marker && draft.text === rotated.text && draft.text !== write.base.text
  return isSameChange ? { status: 'saved', stored: rotated, id: move.newId } : replaced
}

/**
 * Stores the session under the device of an earlier click, so that the two count as one and a logout of either ends both.
 * Resolves with undefined if that device has been logged out.
 */
async function join(
  store: SessionStore,
  ids: Ids,
  device: Device | undefined,
  draft: Draft,
): Promise<Outcome | undefined> {
  const header = { ...withoutEntries(draft.header), device, unsigned: false }
  if (!(await store.indexes.check(header, 'share'))) return undefined
  return { status: 'saved', stored: await store.create(ids.newId, { ...draft, header }) }
}

async function finishSignIn(store: SessionStore, ids: Ids, draft: Draft, stored: Stored): Promise<Outcome> {
  const { device } = stored.header
  if (!device?.user || draft.header.device) return { status: 'saved', stored }
  const earlier = ids.oldId === undefined ? undefined : await store.oldIds.leaveMarker(ids.oldId, device)
  const joined = earlier?.user === device.user && (await join(store, ids, earlier, draft))
  if (joined) await store.indexes.discard(store.indexes.entriesOf(stored.header))
  else if (store.settings.maxPerUser) await store.logouts.trim(device, store.settings.maxPerUser)
  return joined || { status: 'saved', stored }
}
