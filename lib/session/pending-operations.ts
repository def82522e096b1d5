import { setImmediate } from '../shared/timers'
import { passToCallback } from './errors'
import type { Callback } from './types'

/** Knows whether the app has asked for its result. `await` calls `then` too, as it does on any subclass of Promise. */
class ObservablePromise<Result> extends Promise<Result> {
  static override readonly [Symbol.species] = Promise
  isObserved = false

  // biome-ignore lint/suspicious/noThenProperty: the class is a promise.
  override then<Value = Result, Fallback = never>(
    onFulfilled?: ((value: Result) => Value | PromiseLike<Value>) | null,
    onRejected?: ((error: unknown) => Fallback | PromiseLike<Fallback>) | null,
  ): Promise<Value | Fallback> {
    this.isObserved = true
    return super.then(onFulfilled, onRejected)
  }

  /** Handles a rejection without counting as the app's interest. */
  catchUnobserved(onRejected: (error: unknown) => void): void {
    super.then(undefined, onRejected)
  }
}

/** The calls of the session's methods in one request. The app need not wait for them. */
export class PendingOperations {
  /** What the response has to wait for. A failure stays here for as long as the app has not asked for it. */
  readonly #pending = new Map<Promise<unknown>, { failedWith?: ObservablePromise<unknown> }>()

  constructor(private readonly report: (error: unknown) => void) {}

  /** Passes the outcome to `callback`, or else returns a promise of it. Only a failed write fails the response. */
  add<Result>(
    operation: Promise<Result>,
    kind: 'read' | 'write',
    callback?: Callback<Result>,
  ): Promise<Result> | undefined {
    const result = new ObservablePromise<Result>((resolve, reject) => void operation.then(resolve, reject))
    const awaited = kind === 'write' ? operation : operation.catch(() => {})
    const state: { failedWith?: ObservablePromise<unknown> } = {}
    this.#pending.set(awaited, state)
    awaited.then(
      () => this.#pending.delete(awaited),
      () => Object.assign(state, { failedWith: result }),
    )
    // Code written for express-session ignores the promise, and an unhandled rejection would end the process.
    result.catchUnobserved((error) => setImmediate(() => result.isObserved || this.report(error)))
    if (!callback) return result
    passToCallback(result, callback)
    return undefined
  }

  /**
   * Waits for the running operations. Rejects if one of those writes fails, or if an earlier write failed and the app
   * never asked for its result. Returns no promise if there is nothing to wait for.
   */
  settle(): Promise<unknown> | undefined {
    const awaited = [...this.#pending].flatMap(([promise, { failedWith }]) => (failedWith?.isObserved ? [] : [promise]))
    this.#pending.clear()
    return awaited.length ? Promise.all(awaited) : undefined
  }
}
