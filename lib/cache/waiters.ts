import { clearTimeout, setTimeout } from '../shared/timers'
import type { Entry } from './entry'
import type { Source } from './trace'

/** What a load has made, whether or not it was stored. */
export interface Outcome {
  entry: Entry & { body: Buffer }
  /** What the entry was made from, its own tags included. */
  sources: Source[]
  /** Only a caller that came by this time may take it. For a later one, an invalidation may have come between. */
  validAt: number
}

interface Waiter {
  cameAt: number
  timer: NodeJS.Timeout
  resolve(outcome: Outcome | undefined): void
  reject(error: unknown): void
}

/** The callers in this process that wait for one load. */
export class Waiters {
  readonly #waiters = new Set<Waiter>()

  /** Resolves with undefined if the load has no result to share, or after `maxMs`. Rejects if it fails. */
  wait(cameAt: number, maxMs: number): Promise<Outcome | undefined> {
    return new Promise((resolve, reject) => {
      const timer = setTimeout(() => this.#waiters.delete(waiter) && resolve(undefined), maxMs).unref()
      const waiter = { cameAt, timer, resolve, reject }
      this.#waiters.add(waiter)
    })
  }

  wake(outcome?: Outcome): void {
    for (const { resolve } of this.#take()) resolve(outcome)
  }

  fail(error: unknown): void {
    for (const { reject } of this.#take()) reject(error)
  }

  /** The last to come goes first. If it has to load, all the others came before it, and may take its result. */
  #take(): Waiter[] {
    const waiters = [...this.#waiters].sort((first, second) => second.cameAt - first.cameAt)
    this.#waiters.clear()
    for (const { timer } of waiters) clearTimeout(timer)
    return waiters
  }
}
