import { KitError } from '../../shared/errors'
import { badOption, callable, integer, optional, parseOptions } from '../../shared/validate'
import { stores } from '../store/store'
import type { UserSessions } from '../types'
import { Mover, type OnBadRow } from './mover'
import { type MoveOptions, type MoveProgress, type SessionSource, type Source, sources } from './source'

const moveOptions = {
  batchSize: optional(integer(1, 10_000), 500),
  signal: optional((value, name) => {
    if (typeof (value as AbortSignal).aborted === 'boolean') return value as AbortSignal
    throw badOption(name, 'an AbortSignal', value)
  }),
  onProgress: optional(callable<MoveOptions['onProgress']>),
  onBadRow: optional(callable<MoveOptions['onBadRow']>),
}

/** Wraps a source in the object that users get, whose only method is `moveAll`. */
export function createSessionSource(source: Source): SessionSource {
  const sessionSource: SessionSource = { moveAll: (sessions, options) => moveAll(source, sessions, options) }
  sources.set(sessionSource, source)
  return sessionSource
}

async function moveAll(source: Source, sessions: UserSessions, options?: MoveOptions): Promise<MoveProgress> {
  const { batchSize, signal, onProgress, onBadRow } = parseOptions('moveAll()', options, moveOptions)
  const store = stores.get(sessions)
  if (!store) throw badOption("moveAll()'s first argument", 'what session() returned, or a RedisStore')
  if (source.writes) {
    const message = "moveAll() needs the phase 'move', since the old instances cannot see a moved session"
    throw new KitError('ERK_WRONG_PHASE', message)
  }
  const mover = new Mover(store, source)
  const progress = { moved: 0, expired: 0, failed: 0 }
  const badIds = new Set<string>()
  const noteBadRow: OnBadRow = (error, id) => {
    progress.failed = badIds.add(id).size
    if (onBadRow) onBadRow(error, id)
    else store.redis.report(error)
  }
  for await (const page of source.scan(batchSize)) {
    if (signal?.aborted) return progress
    const { moved, expired } = await mover.move(
      page.map(({ id }) => id),
      noteBadRow,
    )
    progress.moved += moved
    progress.expired += expired
    onProgress?.({ ...progress })
  }
  // Some stores answer a failure of their database as they do a missing session, so only a second look proves the move.
  for await (const page of source.isOpaque ? source.scan(batchSize) : []) {
    if (page.every(({ id }) => badIds.has(id))) continue
    const message =
      'The old store still lists sessions that it did not hand over or delete. Check it, and run moveAll() again'
    throw new KitError('ERK_SESSION_STORE', message)
  }
  return progress
}
