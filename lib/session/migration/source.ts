import type { Data } from '../data'
import type { UserSessions } from '../types'

/**
 * In the phase `'prepare'`, sessions stay in the old store, so instances without the kit can serve at the same time. In
 * the phase `'move'`, sessions move to Redis, where instances in either phase find them.
 */
export type Phase = 'prepare' | 'move'

/** A session as the old store holds it. */
export interface OldSession {
  id: string
  /** Returns the data, or undefined for a row that signs nobody in. Throws if the data is corrupt. */
  parseData(): unknown
  /** 0 or less if the session has expired, and null if it never expires. */
  ttlMs: number | null
  /** Changes when the data changes. */
  revision: string
}

/** The store that an app migrates from: connect-redis's keys, a Postgres table, or any express-session store. */
export interface Source {
  /** Whether its cookies hold the session id without a signature. */
  unsigned?: boolean
  /** Whether it may be unable to list its sessions, or keep a failure to itself. Logouts then leave marks in Redis. */
  isOpaque?: boolean
  /** How long one of its calls may take, if it has a limit. */
  timeout?: number
  /** Only in the phase `'prepare'`. */
  writes?: SourceWrites | undefined
  get(ids: string[]): Promise<OldSession[]>
  delete(ids: string[], replicas?: number): Promise<void>
  /** Yields every session that exists for the whole scan, about `pageSize` at a time, or throws ERK_CANNOT_LIST. */
  scan(pageSize: number): AsyncIterable<OldSession[]>
}

/** Each write resolves with the new revision. */
export interface SourceWrites {
  /** Resolves with undefined if this store cannot hold such a session. */
  create(id: string, data: Data, ttlMs: number): Promise<string | undefined>
  /** Resolves with undefined if `revision` is outdated. Without `ttlMs`, the expiry stays. */
  replace(id: string, revision: string, data: Data, ttlMs?: number): Promise<string | undefined>
  /** Makes the session live for `ttlMs` from now. */
  slide(id: string, ttlMs: number): Promise<void>
}

export interface MoveProgress {
  moved: number
  /** Rows that were deleted because their session had expired. */
  expired: number
  /** Rows that could not be read. They stay where they are. */
  failed: number
}

export interface MoveOptions {
  /**
   * How many rows are locked and moved at a time.
   * @default 500
   */
  batchSize?: number
  /**
   * Stops the run after the current batch. A later run moves the rest.
   * @default none
   */
  signal?: AbortSignal
  /**
   * Called with the totals after each batch.
   * @default none
   */
  onProgress?: (progress: MoveProgress) => void
  /**
   * Called for each row that cannot be read.
   * @default the `onError` of the sessions, which does not get the id
   */
  onBadRow?: (error: Error, id: string) => void
}

/** A value for the `migrateFrom` option. */
export interface SessionSource {
  /** Moves the sessions that no request has moved yet. It needs the phase `'move'`. */
  moveAll(sessions: UserSessions, options?: MoveOptions): Promise<MoveProgress>
}

/** Finds the Source behind a SessionSource, without making it part of the public API. */
export const sources = new WeakMap<object, Source>()
