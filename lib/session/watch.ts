import { KitError } from '../shared/errors'
import { getOrAdd } from '../shared/maps'
import { performance, sleep } from '../shared/timers'
import { subjectsOf } from './store/logouts'
import type { Device, Stored } from './store/records'
import type { SessionStore } from './store/store'
import type { TrackedSession } from './tracked-session'

/** How often the log of logouts is read. */
const POLL_INTERVAL_MS = 200
/** The log says nothing of an expiry or an eviction, so each session is also checked this often. */
const CHECK_INTERVAL_MS = 4000
/** Bounds the cost of those checks. With more sessions than this rate covers, the interval grows. */
const MAX_CHECKS_PER_SECOND = 500
const MAX_PARALLEL_CHECKS = 500

interface Watcher {
  tracked: TrackedSession
  /** Whether the request may still store its new session. */
  mayBeSaved(): boolean
  onEnd(): unknown
  /** The sign-in that is watched, if it has a user. */
  device: Device | undefined
  /** What the log calls the session and its user. */
  subjects: string[]
  /** Whether the next poll must check it. That holds for a new watcher, and for one that the log has named. */
  isUrgent: boolean
  checkedAt: number
}

/** Calls back when sessions end. All watchers share one loop, which runs only while there are any. */
export class Watchers {
  /** In the order of their last checks. */
  readonly #watchers = new Set<Watcher>()
  #isRunning = false
  #lastPollFailed = false
  #logPosition: number | undefined

  constructor(private readonly store: SessionStore) {}

  /** Returns the function that stops watching. */
  add(tracked: TrackedSession, mayBeSaved: () => boolean, onEnd: () => unknown): () => void {
    const device = tracked.stored?.header.device
    const watcher = { tracked, mayBeSaved, onEnd, device, subjects: [], isUrgent: true, checkedAt: 0 }
    this.#watchers.add(watcher)
    if (!this.#isRunning) void this.#run()
    return () => void this.#watchers.delete(watcher)
  }

  async #run(): Promise<void> {
    this.#isRunning = true
    let lastPollAt = performance.now()
    while (this.#watchers.size && !this.store.redis.closed) {
      const now = performance.now()
      const secondsSinceLastPoll = Math.min(1, (now - lastPollAt) / 1000)
      const [error] = await this.#poll(Math.ceil(secondsSinceLastPoll * MAX_CHECKS_PER_SECOND))
      // An outage is reported once, and not at every poll.
      if (error && !this.#lastPollFailed && !this.store.redis.closed) this.store.redis.report(error)
      this.#lastPollFailed = error !== undefined
      lastPollAt = now
      await sleep(POLL_INTERVAL_MS, undefined, { ref: false })
    }
    this.#isRunning = false
  }

  /** Resolves with the errors that it met. An error ends no watcher. */
  async #poll(maxPeriodicChecks: number): Promise<KitError[]> {
    const errors: KitError[] = []
    const keepError = (error: KitError) => void errors.push(error)
    // The log is read before the checks, so that a logout which a check misses is in the next read.
    const news = await this.store.logouts.log.readSince(this.#logPosition).catch(keepError)
    this.#logPosition = news?.position ?? this.#logPosition
    const checkedBefore = performance.now() - CHECK_INTERVAL_MS
    const due: Watcher[] = []
    for (const watcher of this.#watchers) {
      watcher.isUrgent ||= news !== undefined && watcher.subjects.some(news.mayInclude)
      if (watcher.isUrgent || (watcher.checkedAt < checkedBefore && maxPeriodicChecks-- > 0)) due.push(watcher)
    }
    const lookups = new Map<string, Promise<Stored | undefined>>()
    const lookUp = (id: string) => getOrAdd(lookups, id, () => this.#lookUp(id))
    while (due.length) {
      const checks = due.splice(0, MAX_PARALLEL_CHECKS).map((watcher) => this.#check(watcher, lookUp).catch(keepError))
      await Promise.all(checks)
    }
    return errors
  }

  async #check(watcher: Watcher, lookUp: (id: string) => Promise<Stored | undefined>): Promise<void> {
    const { tracked } = watcher
    const { id, stored, ended } = tracked
    // The watcher moves to the end of the set, unless the app has stopped it.
    if (!this.#watchers.delete(watcher)) return
    this.#watchers.add(watcher)
    watcher.checkedAt = performance.now()
    const session = stored && !ended ? await lookUp(id) : undefined
    const isSameSignIn = !watcher.device?.user || watcher.device.handle === session?.header.device?.handle
    if (session && isSameSignIn) {
      watcher.device = session.header.device
      watcher.subjects = subjectsOf(id, [watcher.device])
      watcher.isUrgent = false
      return
    }
    // The watching request itself may be storing the session, or moving it to a new id. The next poll will tell.
    watcher.isUrgent = tracked.isBusy || tracked.stored !== stored || (!stored && !ended && watcher.mayBeSaved())
    if (!watcher.isUrgent && this.#watchers.delete(watcher)) this.#callBack(watcher)
  }

  /** Resolves with the session if it is valid, and extends nothing. */
  async #lookUp(id: string): Promise<Stored | undefined> {
    const session = await this.store.read(id, false)
    if (!session || session.header.marker) return undefined
    if (await this.store.isListed(session)) return session
    // Another request may have moved the session to other entries since it was read.
    return (await this.store.read(id, false))?.line === session.line ? undefined : this.#lookUp(id)
  }

  #callBack({ onEnd }: Watcher): void {
    new Promise((resolve) => resolve(onEnd())).catch((cause) => {
      this.store.redis.report(new KitError('ERK_SESSION_FAILED', 'The callback of watch() failed', { cause }))
    })
  }
}
