import type { KitError } from '../errors'

/** How long a code must stay away before it is news again. */
const QUIET = 60_000

/** The default `onError`: one process warning for each spell of one kind of failure. */
export class Warnings {
  readonly #lastSeen = new Map<string, number>()

  warn({ code, message }: KitError): void {
    const last = this.#lastSeen.get(code)
    const now = performance.now()
    this.#lastSeen.set(code, now)
    // An outage says when it is over.
    const over = last === undefined || (now - last > QUIET && code !== 'ERK_REDIS_UNAVAILABLE')
    if (over) process.emitWarning(message, { code, type: 'ExpressRedisKitWarning' })
  }

  forget(code: KitError['code']): void {
    this.#lastSeen.delete(code)
  }
}
