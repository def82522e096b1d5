import { getOrAdd } from '../shared/maps'
import { nextTick } from '../shared/timers'
import type { Argument, Keys, PendingCall } from './batch'
import { defineScript, type Script } from './script'

/** Longer than a master goes on taking writes after a failover has begun, with the usual settings. */
const RECENT_MS = 60_000
const RETRY_INTERVAL_MS = 1000
const MAX_PARALLEL_REPEATS = 1000
/** How many deletions are remembered for the parts that can clear everything instead, and for those that cannot. */
const MAX_WITH_FALLBACK = 10_000
const MAX_WITHOUT_FALLBACK = 100_000

export type EvalScript = <Reply>(script: Script<Reply>, keys: Keys, args?: Argument[]) => Promise<Reply>

/** Ends something in Redis. It may run any number of times, and must never end what began after the app asked. */
export type Deletion<Result = unknown> = (evalScript: EvalScript, keys: Keys) => Promise<Result>

/** A part that deletes. */
export interface Deleter {
  evalScript: EvalScript
  /** Keys whose deletion ends all that the part's other deletions would. */
  fallback?: Keys
  /** Told when the fallback has replaced deletions that were due. */
  onOverflow?: (() => void) | undefined
}

interface Entry {
  deleter: Deleter
  keys: Keys
  repeat: Deletion
  /** The era in which it was sent, unless it has failed. It is due in any other. */
  sentIn: number | undefined
  /** How much longer it is remembered. */
  leftMs: number
  running?: Promise<unknown> | undefined
}

/** KEYS: the key to delete. Returns nothing. */
const unlinkScript = defineScript(`redis.call('UNLINK', KEYS[1])`, { idempotent: true })

export const unlinkKey: Deletion = (evalScript, keys) => evalScript(unlinkScript, keys)

/**
 * Remembers the recent logouts and invalidations of this process, and those that failed. A failover can undo what Redis
 * has acknowledged, so a reconnect or an outage begins a new era, in which they are all due again. A due deletion is
 * repeated at once, and a call that names one of its keys waits for that.
 */
export class Deletions {
  #era = 0
  /** The time that the process has been awake. A paused one could not have noticed a failover. */
  #awakeMs = 0
  #nextSweepAtMs = Number.POSITIVE_INFINITY
  #isSweeping = false
  readonly #byKey = new Map<string, Entry[]>()
  /** The entries, oldest first, by the first key of their fallback. So no cache can crowd out a logout. */
  readonly #groups = new Map<string | undefined, Set<Entry>>()

  /** Runs a deletion. From then on `repeat` stands for it, in place of any earlier one with this function and first key. */
  run<Result>(deleter: Deleter, keys: Keys, deletion: Deletion<Result>, repeat: Deletion): Promise<Result> {
    return this.#run(this.#remember(deleter, keys, repeat), deletion)
  }

  /** Whether one of the calls has to wait for a repeat. */
  holdsUp(calls: PendingCall[]): boolean {
    return this.#byKey.size > 0 && calls.some((call) => this.#dueFor(call))
  }

  /** Repeats what `call` has to wait for. Returns undefined if there is nothing. */
  repeatBefore(call: PendingCall): Promise<unknown> | undefined {
    const due = this.#byKey.size > 0 && this.#dueFor(call)
    return due ? Promise.all(due.map((entry) => this.#repeat(entry))) : undefined
  }

  /** Redis may have lost what it acknowledged. */
  doubt(): void {
    this.#era++
    void this.sweep()
  }

  /** Repeats all that is due, since the other processes read these keys too. Never rejects. */
  async sweep(): Promise<void> {
    this.#nextSweepAtMs = this.#isSweeping ? this.#awakeMs : Number.POSITIVE_INFINITY
    if (this.#isSweeping) return
    this.#isSweeping = true
    const due = [...this.#groups.values()].flatMap((group) => [...group].filter((entry) => this.#isDue(entry)))
    while (due.length > 0) {
      const next = due.splice(0, MAX_PARALLEL_REPEATS).filter((entry) => this.#isDue(entry))
      await Promise.allSettled(next.map((entry) => this.#repeat(entry)))
    }
    this.#isSweeping = false
    if (this.#nextSweepAtMs <= this.#awakeMs) await this.sweep()
  }

  /** Lets time pass: forgets what is no longer recent, and tries again what has failed. */
  tick(elapsedMs: number): void {
    this.#awakeMs += elapsedMs
    for (const group of this.#groups.values()) {
      for (const entry of group) {
        // The server that ends an outage may be an old master that is about to be demoted, so the outage does not count.
        if (!this.#isDue(entry)) entry.leftMs -= elapsedMs
        if (entry.leftMs <= 0) this.#forget(entry)
      }
    }
    if (this.#nextSweepAtMs <= this.#awakeMs) void this.sweep()
  }

  forgetAll(): void {
    this.#byKey.clear()
    this.#groups.clear()
  }

  #isDue({ sentIn }: Entry): boolean {
    return sentIn !== this.#era
  }

  #dueFor({ keys, awaitsDeletions }: PendingCall): Entry[] | undefined {
    let due: Entry[] | undefined
    for (const key of awaitsDeletions ? keys : [])
      for (const entry of this.#byKey.get(key) ?? []) if (this.#isDue(entry)) due = [...(due ?? []), entry]
    return due
  }

  #repeat(entry: Entry): Promise<unknown> {
    return entry.running ?? this.#run(entry, entry.repeat)
  }

  #run<Result>(entry: Entry, deletion: Deletion<Result>): Promise<Result> {
    const era = this.#era
    const running = deletion(entry.deleter.evalScript, entry.keys).then(
      (result) => {
        Object.assign(entry, { sentIn: era, running: undefined })
        if (this.#isDue(entry)) this.#sweepWithin(0)
        return result
      },
      (error) => {
        Object.assign(entry, { sentIn: undefined, running: undefined })
        // An overflow may have taken it for confirmed.
        if (!this.#groupOf(entry.deleter).has(entry)) this.#remember(entry.deleter, entry.keys, entry.repeat, true)
        this.#sweepWithin(RETRY_INTERVAL_MS)
        throw error
      },
    )
    entry.running = running
    return running
  }

  #sweepWithin(delayMs: number): void {
    this.#nextSweepAtMs = Math.min(this.#nextSweepAtMs, this.#awakeMs + delayMs)
  }

  #remember(deleter: Deleter, keys: Keys, repeat: Deletion, isDue = false): Entry {
    const replaced = this.#byKey.get(keys[0])?.find((other) => other.repeat === repeat && other.keys[0] === keys[0])
    if (replaced) this.#forget(replaced)
    const sentIn = isDue || (replaced && this.#isDue(replaced)) ? undefined : this.#era
    const entry: Entry = { deleter, keys, repeat, sentIn, leftMs: RECENT_MS, running: undefined }
    const group = this.#groupOf(deleter)
    if (group.size >= (deleter.fallback ? MAX_WITH_FALLBACK : MAX_WITHOUT_FALLBACK)) this.#makeRoom(deleter, group)
    group.add(entry)
    for (const key of keys) getOrAdd(this.#byKey, key, () => []).push(entry)
    return entry
  }

  /** Puts the fallback in place of the whole group. Without a fallback, the oldest tenth is forgotten. */
  #makeRoom(deleter: Deleter, group: Set<Entry>): void {
    const dropped = deleter.fallback ? [...group] : [...group].slice(0, group.size / 10)
    for (const entry of dropped) this.#forget(entry)
    const isDue = dropped.some((entry) => this.#isDue(entry))
    for (const key of deleter.fallback ?? []) this.#remember(deleter, [key], unlinkKey, isDue)
    if (isDue && deleter.onOverflow) nextTick(deleter.onOverflow)
    this.#sweepWithin(0)
  }

  #forget(entry: Entry): void {
    this.#groupOf(entry.deleter).delete(entry)
    for (const key of entry.keys) {
      const others = this.#byKey.get(key)?.filter((other) => other !== entry)
      if (others?.length) this.#byKey.set(key, others)
      else this.#byKey.delete(key)
    }
  }

  #groupOf({ fallback }: Deleter): Set<Entry> {
    return getOrAdd(this.#groups, fallback?.[0], () => new Set())
  }
}
