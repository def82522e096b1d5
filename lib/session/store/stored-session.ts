import type { Data } from '../data'
import type { Timeouts } from './timeouts'

/** Names a signed-in session in its user's index. The session is valid only while the index has this entry. */
export interface IndexEntry {
  user: string
  /** Identifies the session among those of the user. Unlike the session id, it is no secret. */
  handle: string
}

/** Everything that is written for a session. */
export interface SessionContent {
  json: string
  /** Undefined while nobody is signed in. */
  indexEntry: IndexEntry | undefined
  timeouts: Timeouts
  /** Whether a cookie without a signature may open the session. True only for one from an app's own Postgres table. */
  unsigned: boolean
}

export interface StoredSession extends SessionContent {
  /** Identifies the stored state. A compare-and-set succeeds only if the revision is still the same. */
  revision: string
  /** Set while the session is still in the store that the app migrates from. */
  inLegacyStore?: true
  /** Set if this is no session, but the record that an old id keeps for a few seconds. */
  replacement?: Replacement | undefined
}

/** What became of a session whose id was replaced. */
export type Replacement =
  /** `regenerate()` has ended the session, and its request has not yet stored the next one. */
  | { status: 'pending' }
  /** The next session has no user. */
  | { status: 'anonymous' }
  /** The old data stays readable only if nobody was signed in to it. */
  | { status: 'signed-in'; successor: IndexEntry; isReadable: boolean }

export interface LoadedSession extends StoredSession {
  /** `json`, parsed. */
  data: Data
}

/** Why a session is written. A `'passive'` write is an `'update'` that does not extend the expiry. */
export type WriteKind = 'update' | 'passive' | 'sign-in' | 'sign-out'

/** Why a compare-and-set (CAS) did nothing: another request has changed the session, or the session is gone. */
type CasFailure = { status: 'changed'; current: StoredSession } | { status: 'ended' }
export type CasResult = { status: 'done'; stored: StoredSession } | CasFailure
export type CasDeleteResult = { status: 'done' } | CasFailure

/** `current` is what the compare-and-set found in place of the revision that it expected. */
export function casFailure(current: StoredSession | undefined): CasFailure {
  return current ? { status: 'changed', current } : { status: 'ended' }
}
