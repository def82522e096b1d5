import { randomBytes } from 'node:crypto'
import { closedError } from '../../redis/errors'
import { ScopedClient } from '../../redis/scoped-client'
import { KitError } from '../../shared/errors'
import { getOrAdd } from '../../shared/maps'
import { clearInterval, clearTimeout, performance, setInterval, setTimeout } from '../../shared/timers'
import { traced } from '../../shared/tracing'
import { outageError } from '../answer'
import { Name } from '../names'
import type { SlotSettings } from '../options'
import { acquireScript, LEASE_MS, releaseScript, renewScript, SLOTS_KIND } from './slot-scripts'

const RENEW_INTERVAL_MS = LEASE_MS / 5
/** The longest that a waiter pauses for each caller ahead of it, and in all. */
const MAX_PAUSE_PER_CALLER_MS = 20
const MAX_PAUSE_MS = 250

type Acquisition =
  /** `release` may be called more than once, and never rejects. `lost` is aborted if another may have got the slot. */
  | { status: 'acquired'; release(): Promise<void>; lost: AbortController }
  /** No slot came free in time, the queue is full, or the caller gave up. */
  | { status: 'refused' }
  /** Redis failed and `onOutage` is `'deny'`, or the app has closed the client. */
  | { status: 'outage'; error: KitError }

/** One caller of `acquire`. */
interface Ticket {
  key: string
  id: string
  /** This process's holders and waiters for the key, each in their order of arrival. */
  local: { holders: Set<Ticket>; waiters: Set<Ticket> }
  lost: AbortController
  /** Whether Redis may have it as a holder or a waiter. */
  isInRedis: boolean
  /** When it sent the call that last gave it a lease. Undefined if Redis does not know that it holds a slot. */
  leasedAt?: number
  /** Ends its pause between two attempts. */
  wake?: () => void
  stopListening?: () => void
}

/** For each Redis client, by Redis key. So limits with one name share these, as they share the slots in Redis. */
const localSlotsByClient = new WeakMap<object, Map<string, Ticket['local']>>()

/** The semaphore behind both `concurrencyLimit()` and `createSemaphore()`. */
export class Slots {
  readonly redis: ScopedClient
  readonly name: Name
  readonly #local: Map<string, Ticket['local']>

  constructor(
    readonly apiName: string,
    readonly settings: SlotSettings,
  ) {
    const { redis, name, limit } = settings
    this.redis = new ScopedClient(settings)
    this.#local = getOrAdd(localSlotsByClient, redis, () => new Map())
    this.name = new Name(this.redis.prefix, name, `${SLOTS_KIND}/${typeof limit === 'function' ? 'any' : limit}`)
  }

  /** Waits up to `wait` for a slot, and stops early once `hasGivenUp` says so. Never rejects. */
  @traced('concurrency.acquire', ({ status }: Acquisition) => status)
  async acquire(clientKey: string, limit: number, hasGivenUp = () => false): Promise<Acquisition> {
    this.name.noteUse()
    if (this.redis.closed) return { status: 'outage', error: outageError(closedError()) }
    if (limit === Infinity) return { status: 'acquired', release: async () => {}, lost: new AbortController() }
    if (limit === 0) return { status: 'refused' }

    const ticket = this.#enter(this.redis.key(SLOTS_KIND, clientKey, this.name.text))
    const deadline = performance.now() + this.settings.wait
    let [lastPlace, movedAt] = [Infinity, 0]
    try {
      for (;;) {
        const place = await this.#ask(ticket, limit)
        if (place !== null && place < 0) return this.#hold(ticket, -place - 1)
        const now = performance.now()
        if (place === null || now >= deadline) break
        if (place !== lastPlace) [lastPlace, movedAt] = [place, now]
        await pause(ticket, Math.min(deadline - now, choosePause(ticket, place, limit, now - movedAt)))
        if (hasGivenUp()) break
      }
    } catch (error) {
      await this.#leave(ticket)
      return { status: 'outage', error: outageError(error as KitError) }
    }
    await this.#leave(ticket)
    return { status: 'refused' }
  }

  #enter(key: string): Ticket {
    const local = getOrAdd(this.#local, key, () => ({ holders: new Set<Ticket>(), waiters: new Set<Ticket>() }))
    const id = randomBytes(12).toString('base64url')
    const ticket: Ticket = { key, id, local, lost: new AbortController(), isInRedis: false }
    local.waiters.add(ticket)
    ticket.stopListening = this.redis.onClose(() => {
      this.#withdraw(ticket)
      ticket.lost.abort(this.#lostError('was given up, since the Redis client was closed'))
      ticket.wake?.()
    })
    return ticket
  }

  /** Asks once. Resolves as `acquireScript` does, by the outage policy if Redis fails. */
  async #ask(ticket: Ticket, limit: number): Promise<number | null> {
    const { wait, onOutage } = this.settings
    const maxQueue = wait > 0 ? this.settings.maxQueue : 0
    const sentAt = performance.now()
    // Only the closing of the client aborts a waiter.
    const { signal } = ticket.lost
    if (signal.aborted) throw closedError()
    try {
      const place = await this.redis.evalScript(acquireScript, [ticket.key], [ticket.id, limit, maxQueue])
      signal.throwIfAborted()
      ticket.isInRedis = place !== null
      if (place !== null && place < 0) ticket.leasedAt = sentAt
      return place
    } catch (error) {
      // The call may have run.
      this.#withdraw(ticket)
      if (this.redis.closed || signal.aborted) throw closedError()
      this.redis.report(error as KitError)
      if (onOutage === 'deny') throw error
      return onOutage === 'allow' ? -1 : askLocally(ticket, limit, maxQueue)
    }
  }

  /** Keeps the slot's lease until it is released, or `maxHold` has passed. `spare` more slots are free. */
  #hold(ticket: Ticket, spare: number): Acquisition {
    const { holders, waiters } = ticket.local
    waiters.delete(ticket)
    holders.add(ticket)
    wake(waiters, Math.max(1, spare))

    let renewing: Promise<void> | undefined
    let releasing: Promise<void> | undefined
    const renewals = setInterval(() => {
      if (this.redis.closed) return void release()
      // This is the last turn before the lease ends, or the first after a stall.
      if (performance.now() - (ticket.leasedAt ?? Infinity) > LEASE_MS - RENEW_INTERVAL_MS / 2) this.#loseLease(ticket)
      renewing ??= this.#renew(ticket).finally(() => {
        renewing = undefined
      })
    }, RENEW_INTERVAL_MS).unref()
    const expiry = setTimeout(() => {
      this.#lose(ticket, 'was freed because its work outlasted maxHold. End the work sooner, or raise maxHold')
      void release()
    }, this.settings.maxHold).unref()

    const release = (): Promise<void> => {
      clearInterval(renewals)
      clearTimeout(expiry)
      // A renewal that ran after the release would add the slot again.
      releasing ??= renewing?.then(() => this.#leave(ticket)) ?? this.#leave(ticket)
      return releasing
    }
    return { status: 'acquired', release, lost: ticket.lost }
  }

  async #renew(ticket: Ticket): Promise<void> {
    const sentAt = performance.now()
    try {
      if (await this.redis.evalScript(renewScript, [ticket.key], [ticket.id])) this.#loseLease(ticket)
      ticket.isInRedis = true
      ticket.leasedAt = sentAt
    } catch (error) {
      if (!this.redis.closed) this.redis.report(error as KitError)
    }
  }

  /** If Redis fails here, the lease frees the slot. */
  async #leave(ticket: Ticket): Promise<void> {
    const { key, id, local } = ticket
    ticket.stopListening?.()
    const isInRedis = ticket.isInRedis && !this.redis.closed
    const releasing = isInRedis && this.redis.evalScript(releaseScript, [key], [id]).catch(this.redis.report)
    local.holders.delete(ticket)
    local.waiters.delete(ticket)
    if (local.holders.size + local.waiters.size === 0) this.#local.delete(key)
    // The waiter's call goes out with the release.
    wake(local.waiters, 1)
    await releasing
  }

  /** Takes the ticket out of Redis without waiting for an answer, which is unlikely to come. */
  #withdraw(ticket: Ticket): void {
    ticket.isInRedis = false
    ticket.leasedAt = undefined
    this.redis.evalScript(releaseScript, [ticket.key], [ticket.id]).catch(() => {})
  }

  #loseLease(ticket: Ticket): void {
    if (ticket.leasedAt !== undefined) this.#lose(ticket, 'was lost for a while, since Redis or this process stalled')
    ticket.leasedAt = undefined
  }

  #lose(ticket: Ticket, what: string): void {
    const error = this.#lostError(what)
    this.redis.report(error)
    ticket.lost.abort(error)
  }

  #lostError(what: string): KitError {
    return new KitError('ERK_SLOT_LOST', `${this.apiName}: A slot ${what}`)
  }
}

/** Applies the limit to this process alone. Slots that Redis gave it before the outage count too. */
function askLocally(ticket: Ticket, limit: number, maxQueue: number): number | null {
  const { holders, waiters } = ticket.local
  const place = [...waiters].indexOf(ticket) - Math.max(0, limit - holders.size)
  return place < maxQueue ? place : null
}

/**
 * Nothing tells a waiter that another process has freed a slot, so it asks. Only a process's first waiter asks often: the
 * more so the nearer its turn is, and the more recently the queue has moved. It wakes the next when it leaves the queue.
 */
function choosePause(ticket: Ticket, place: number, limit: number, stillForMs: number): number {
  const [first] = ticket.local.waiters
  if (ticket !== first) return MAX_PAUSE_MS
  return Math.min(1 + place / limit + stillForMs / 16, MAX_PAUSE_PER_CALLER_MS * (place + 1), MAX_PAUSE_MS)
}

function wake(waiters: Set<Ticket>, count: number): void {
  let left = count
  for (const waiter of waiters) {
    if (left-- === 0) return
    waiter.wake?.()
  }
}

function pause(ticket: Ticket, delayMs: number): Promise<void> {
  return new Promise((resolve) => {
    const timer = setTimeout(resolve, delayMs)
    ticket.wake = () => resolve(clearTimeout(timer))
  })
}
