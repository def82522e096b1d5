import { performance, setImmediate, setTimeout } from '../shared/timers'

/** How much longer than its timeout a call may take while there are signs of life. */
export const MAX_EXTENSION_MS = 10_000
const MAX_CHECK_INTERVAL_MS = 25
/**
 * One stall of the event loop uses up this part of a timeout at most. During a stall the process could not have read a
 * reply, so that time says little about Redis.
 */
const MAX_STALL_SHARE = 0.2

/** Redis was silent for a whole timeout. */
export class Timeout extends Error {
  override readonly name = 'Timeout'
}

/** Redis kept sending, but the call reached its longest allowed time. */
export class TransferTimeout extends Error {
  override readonly name = 'Timeout'
}

/** Returns a value that changes with each sign of life, such as the count of the bytes that a socket has read. */
type Pulse = () => unknown

/** The clock of one call. It runs out after `timeout` milliseconds of silence. */
export class Deadline {
  /** The time since the call began, without the event loop's stalls. */
  elapsedMs = 0
  #reject: ((error: Error) => void) | undefined
  #pulse: Pulse | undefined
  #lastPulse: unknown
  #silentMs = 0
  #checkedAt = performance.now()
  #restartedAt = 0

  constructor(
    readonly timeout: number,
    reject: (error: Error) => void,
  ) {
    this.#reject = reject
  }

  /** Whether the call has ended, or its time has run out. */
  get isOver(): boolean {
    return !this.#reject
  }

  /** Starts the timeout again, now and whenever `pulse` changes. */
  restart(pulse?: Pulse): void {
    this.#pulse = pulse
    this.#lastPulse = pulse?.()
    this.#silentMs = 0
    this.#restartedAt = performance.now()
  }

  end(): void {
    this.#reject = this.#pulse = undefined
  }

  check(now: number): void {
    if (this.isOver || now <= this.#checkedAt) return
    const since = (time: number) => Math.max(0, Math.min(now - time, this.timeout * MAX_STALL_SHARE))
    this.elapsedMs += since(this.#checkedAt)
    this.#silentMs += since(Math.max(this.#checkedAt, this.#restartedAt))
    this.#checkedAt = now
    if (this.#pulse?.() !== this.#lastPulse) this.restart(this.#pulse)

    const limit = this.timeout + MAX_EXTENSION_MS
    if (this.#silentMs >= this.timeout) this.#fail(new Timeout(`no answer within ${this.timeout} ms`))
    else if (this.elapsedMs >= limit) this.#fail(new TransferTimeout(`data was still in transit after ${limit} ms`))
  }

  #fail(error: Error): void {
    this.#reject?.(error)
    this.end()
  }
}

/** The running deadlines by their timeout. Each list shares one timer. */
const running = new Map<number, Deadline[]>()

/** Runs `work`, and rejects with a `Timeout` or a `TransferTimeout` if its deadline passes first. */
export function withDeadline<Result>(timeout: number, work: (deadline: Deadline) => Promise<Result>): Promise<Result> {
  return new Promise((resolve, reject) => {
    const deadline = new Deadline(timeout, reject)
    const others = running.get(timeout)
    if (others) others.push(deadline)
    else scheduleCheck(timeout, [deadline])
    work(deadline).then(
      (result) => {
        deadline.end()
        resolve(result)
      },
      (error) => {
        deadline.end()
        reject(error)
      },
    )
  })
}

function scheduleCheck(timeout: number, deadlines: Deadline[]): void {
  running.set(timeout, deadlines)
  const check = (now: number) => {
    for (const deadline of deadlines) deadline.check(now)
    const left = deadlines.filter((deadline) => !deadline.isOver)
    if (left.length > 0) scheduleCheck(timeout, left)
    else running.delete(timeout)
  }
  // Node runs timers before it reads sockets. The immediate lets it first read every reply that arrived in time.
  setTimeout(() => setImmediate(check, performance.now()), Math.min(timeout / 20, MAX_CHECK_INTERVAL_MS))
}
