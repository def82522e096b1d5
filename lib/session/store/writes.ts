import { KitError } from '../../shared/errors'
import { getOrAdd } from '../../shared/maps'
import { completeHeader } from './groups'
import { type Content, type Header, type Stored, type Swap, userOf } from './records'
import type { Draft, SessionStore, Writer } from './store'

/** An attempt fails only when another process has written, so only a flood of writes to one session reaches this. */
const MAX_ATTEMPTS = 200

/** What a request wants to store. */
export interface Write {
  writer: Writer
  /** The session as the request last loaded or saved it. */
  base: Content
  /** What the request last saw in the store. */
  lastKnown: Stored
  /** Whether the request has only just seen that the session is valid, which spares checking it again. */
  isFresh: boolean
  /** Returns what to store in the place of `current`. It runs again after a conflict, and may throw. */
  apply(current: Content): Draft
}

export type Outcome =
  /** `id` is given if the session is under another id than the one that was asked for. */
  | { status: 'saved'; stored: Stored; id?: string }
  /** Nothing was written because the session has a new id. `stored` is what the old id holds. */
  | { status: 'replaced'; stored: Stored }
  | { status: 'ended' }

export const ENDED: Outcome = { status: 'ended' }

interface Job {
  /** A function is a change of user or id, which takes a turn of its own. */
  task: Write | (() => Promise<Outcome>)
  resolve(outcome: Outcome): void
  reject(error: unknown): void
}

/** The writes that wait in this process, by session id. */
const queuesByStore = new WeakMap<SessionStore, Map<string, Job[]>>()

/**
 * Runs this process's writes to one session in order, so that they do not fail each other's compare-and-set. Those that
 * wait share one, so the round trips do not grow with the rate of writes.
 */
export function enqueueWrite(store: SessionStore, id: string, task: Job['task']): Promise<Outcome> {
  const queues = getOrAdd(queuesByStore, store, () => new Map<string, Job[]>())
  return new Promise((resolve, reject) => {
    const queue = queues.get(id)
    if (queue) queue.push({ task, resolve, reject })
    else void drain(store, id, queues, [{ task, resolve, reject }])
  })
}

async function drain(store: SessionStore, id: string, queues: Map<string, Job[]>, queue: Job[]): Promise<void> {
  queues.set(id, queue)
  for (let first = queue.shift(); first; first = queue.shift()) {
    const batch = [first]
    try {
      if (typeof first.task === 'function') first.resolve(await first.task())
      else await saveBatch(store, id, first.task.lastKnown, batch, queue)
    } catch (error) {
      for (const { reject } of batch) reject(error)
    }
  }
  queues.delete(id)
}

/**
 * Each attempt first takes the waiting writes into `batch`. The first expects what the oldest request saw, and not what
 * the last batch wrote: with that head start, one busy process would win every race against the others.
 */
async function saveBatch(
  store: SessionStore,
  id: string,
  lastKnown: Stored,
  batch: Job[],
  queue: Job[],
): Promise<void> {
  let current: Stored | undefined = lastKnown
  for (let attempt = 1; current && !current.header.marker; attempt++) {
    assertAttemptsLeft(attempt)
    while (typeof queue[0]?.task === 'object') batch.push(queue.shift() as Job)
    const { draft, refusals, isFresh } = applyAll(store, batch, current)
    // The write need not wait for the check, since writing a revoked record does not make it valid again.
    const check = isFresh ? undefined : store.load(id, !draft.writer.passive)
    const swap = store.swap(id, current, draft)
    const [result, isValid]: [Swap, unknown] = check ? await Promise.all([swap, check]) : [await swap, true]
    if (result.stored && isValid) {
      // A refusal counts only now that it is known to be about the latest data.
      for (const refuse of refusals) refuse()
      for (const { resolve } of batch) resolve({ status: 'saved', stored: result.stored })
      return
    }
    current = result.stored ? undefined : result.current
  }
  const outcome = await outcomeOfMarker(store, id, current)
  for (const { resolve } of batch) resolve(outcome)
}

/** A write that cannot be applied, such as one that is too large, is refused alone. */
function applyAll(store: SessionStore, batch: Job[], current: Stored) {
  const { writer } = (batch[0] as Job).task as Write
  const refusals: (() => void)[] = []
  let draft: Draft | undefined
  let [isFresh, passive] = [true, true]
  for (const job of batch) {
    const write = job.task as Write
    isFresh &&= write.isFresh
    passive &&= write.writer.passive
    try {
      // After a change of user, a merge could sign the earlier user back in or mix the data of two users. It is safe only
      // for requests that are anonymous, like one that fills a cart during a sign-in.
      if (write.base.header.device?.user && !isSameSignIn(write.base.header, current.header)) {
        refusals.push(() => job.resolve(ENDED))
        continue
      }
      const next = write.apply(draft ?? current)
      // This throws if one of the app's indexes fails on the data.
      if (batch.length > 1) completeHeader(store.settings.indexes, next, next.user)
      draft = next
    } catch (error) {
      refusals.push(() => job.reject(error))
    }
  }
  draft ??= { ...current, user: userOf(current.header), writer }
  if (draft.writer.passive && !passive) draft.writer = { appCookie: draft.writer.appCookie, req: undefined, passive }
  return { draft, refusals, isFresh }
}

export function isSameSignIn({ device: one }: Header, { device: other }: Header): boolean {
  return one?.user ? one.handle === other?.handle : !other?.user
}

/** The outcome of a write that found a marker, or nothing, in the place of its session. */
export async function outcomeOfMarker(store: SessionStore, id: string, found: Stored | undefined): Promise<Outcome> {
  const stored = await store.oldIds.settle(id, found)
  return stored?.header.marker ? { status: 'replaced', stored } : ENDED
}

export function assertAttemptsLeft(attempt: number): void {
  if (attempt <= MAX_ATTEMPTS) return
  throw new KitError('ERK_SESSION_BUSY', 'Too many processes are writing to one session', { status: 503 })
}
