import { randomBytes } from 'node:crypto'
import { ScopedClient } from '../../redis/scoped-client'
import { KitError } from '../../shared/errors'
import { getOrAdd } from '../../shared/maps'
import { clearInterval, clearTimeout, performance, setInterval, setTimeout } from '../../shared/timers'
import { traced } from '../../shared/tracing'
import { generateName } from '../core/names'
import { Origin } from '../core/origin'
import type { SlotSettings } from './options'
import { ACQUIRED, acquireScript, LEASE_MS, REFUSED, releaseScript, renewScript, SLOTS_KIND } from './slot-scripts'

const RENEW_INTERVAL_MS = LEASE_MS / 5
/** A waiter asks again after this long for each caller ahead of it, so a long queue does not flood Redis. */
const POLL_STEP_MS = 20
const MAX_POLL_INTERVAL_MS = 250

type Acquisition =
  /** `release` may be called more than once, and never rejects. */
  | { status: 'acquired'; release(): Promise<void> }
  /** No slot came free in time, the queue is full, or the caller gave up. */
  | { status: 'refused' }
  /** Redis failed and `onOutage` is `'deny'`. */
  | { status: 'outage'; error: KitError }

/** The result of asking once. `ahead` is the number of callers before this one in the queue. */
type Attempt =
  { status: 'acquired' } | { status: 'queued'; ahead: number } | Exclude<Acquisition, { status: 'acquired' }>

/** One caller of `acquire`. */
interface Ticket {
  key: string
  id: string
  /** Whether Redis may have it as a holder or a waiter. */
  isInRedis: boolean
  /** Whether Redis knows that it holds a slot. */
  hasLease: boolean
  /** Ends its pause between two attempts. */
  wake?: () => void
  /** Takes back what `Origin.admit` counted for it. */
  onLeave?: () => void
}

/** This process's holders and waiters for one key, each in their order of arrival. */
interface LocalSlots {
  holders: Set<Ticket>
  waiters: Set<Ticket>
}

/** For each Redis client, by Redis key. So limits with one name share these, as they share the slots in Redis. */
const localSlotsByClient = new WeakMap<object, Map<string, LocalSlots>>()

/** The semaphore behind both `concurrencyLimit()` and `createSemaphore()`. */
export class Slots {
  readonly redis: ScopedClient
  readonly origin: Origin
  readonly #name: string
  readonly #local: Map<string, LocalSlots>

  constructor(
    readonly apiName: string,
    readonly settings: SlotSettings,
  ) {
    const { redis, name, limit } = settings
    this.redis = new ScopedClient(settings)
    const description = `${SLOTS_KIND}/${typeof limit === 'function' ? 'any' : limit}`
    this.#name = name ?? generateName(this.redis.prefix, description)
    this.origin = new Origin(apiName, redis, name ? undefined : this.redis.prefix + description)
    this.#local = getOrAdd(localSlotsByClient, redis, () => new Map())
  }

  /** Waits up to `wait` for a slot, and stops early once `hasGivenUp` says so. Rejects only if `Origin.admit` throws. */
  @traced('concurrency.acquire', ({ status }: Acquisition) => status)
  async acquire(clientKey: string, limit: number, hasGivenUp = () => false): Promise<Acquisition> {
    if (limit === Infinity) return { status: 'acquired', release: async () => {} }
    if (limit === 0) return { status: 'refused' }
    const key = this.redis.key(SLOTS_KIND, clientKey, this.#name)
    const ticket: Ticket = { key, id: randomBytes(12).toString('base64url'), isInRedis: false, hasLease: false }
    if (this.origin.isInDoubt)
      ticket.onLeave = this.origin.admit([{ key: clientKey, cost: 1, limit, windowMs: Infinity }])
    const local = getOrAdd(this.#local, key, () => ({ holders: new Set<Ticket>(), waiters: new Set<Ticket>() }))
    local.waiters.add(ticket)

    const deadline = performance.now() + this.settings.wait
    for (;;) {
      const attempt = await this.#attempt(ticket, limit, local)
      if (attempt.status === 'acquired') return { status: 'acquired', release: this.#hold(ticket, local) }
      const leftMs = deadline - performance.now()
      if (attempt.status === 'queued' && leftMs > 0) {
        await pause(ticket, Math.min(leftMs, POLL_STEP_MS * (attempt.ahead + 1), MAX_POLL_INTERVAL_MS))
        if (!hasGivenUp()) continue
      }
      await this.#leave(ticket, local)
      return attempt.status === 'outage' ? attempt : { status: 'refused' }
    }
  }

  async #attempt(ticket: Ticket, limit: number, local: LocalSlots): Promise<Attempt> {
    const { wait, onOutage } = this.settings
    const maxQueue = wait > 0 ? this.settings.maxQueue : 0
    let attempt: Attempt
    try {
      attempt = parseReply(await this.redis.evalScript(acquireScript, [ticket.key], [ticket.id, limit, maxQueue]))
      ticket.isInRedis = attempt.status !== 'refused'
      ticket.hasLease = attempt.status === 'acquired'
    } catch (error) {
      this.redis.report(error as KitError)
      // The call may have run. Cleaning up after it is not awaited, because Redis is unlikely to answer.
      ticket.isInRedis = false
      this.redis.evalScript(releaseScript, [ticket.key], [ticket.id]).catch(() => {})
      if (onOutage === 'deny') return { status: 'outage', error: error as KitError }
      attempt = onOutage === 'allow' ? { status: 'acquired' } : decideLocally(ticket, limit, maxQueue, local)
    }
    if (attempt.status === 'acquired') {
      local.waiters.delete(ticket)
      local.holders.add(ticket)
      if (local.holders.size < limit) wakeFirst(local)
    }
    return attempt
  }

  /** Keeps the slot's lease until the returned function is called, or `maxHold` has passed. */
  #hold(ticket: Ticket, local: LocalSlots): () => Promise<void> {
    let renewing: Promise<void> | undefined
    let releasing: Promise<void> | undefined
    const renewals = setInterval(() => {
      renewing ??= this.#renew(ticket).finally(() => {
        renewing = undefined
      })
    }, RENEW_INTERVAL_MS).unref()
    const expiry = setTimeout(() => {
      this.#reportLost('was freed because its work outlasted maxHold. End the work sooner, or raise maxHold')
      void release()
    }, this.settings.maxHold).unref()

    const release = () => {
      clearInterval(renewals)
      clearTimeout(expiry)
      // A renewal that ran after the release would add the slot again.
      releasing ??= Promise.resolve(renewing).then(() => this.#leave(ticket, local))
      return releasing
    }
    return release
  }

  async #renew(ticket: Ticket): Promise<void> {
    if (this.redis.closed) return
    try {
      const wasMissing = await this.redis.evalScript(renewScript, [ticket.key], [ticket.id])
      if (wasMissing && ticket.hasLease) this.#reportLost('was lost for a while, since Redis or this process stalled')
      ticket.isInRedis = true
      ticket.hasLease = true
    } catch (error) {
      this.redis.report(error as KitError)
    }
  }

  /** If Redis fails here, the lease frees the slot. */
  async #leave(ticket: Ticket, local: LocalSlots): Promise<void> {
    if (ticket.isInRedis) await this.redis.evalScript(releaseScript, [ticket.key], [ticket.id]).catch(this.redis.report)
    ticket.onLeave?.()
    local.holders.delete(ticket)
    local.waiters.delete(ticket)
    if (local.holders.size + local.waiters.size === 0) this.#local.delete(ticket.key)
    wakeFirst(local)
  }

  #reportLost(what: string): void {
    this.redis.report(new KitError('ERK_SLOT_LOST', `${this.apiName}: A slot ${what}`))
  }
}

function parseReply(reply: number): Attempt {
  if (reply === ACQUIRED) return { status: 'acquired' }
  return reply === REFUSED ? { status: 'refused' } : { status: 'queued', ahead: reply }
}

/** Applies the limit to this process alone. Slots that Redis gave it before the outage count too. */
function decideLocally(ticket: Ticket, limit: number, maxQueue: number, { holders, waiters }: LocalSlots): Attempt {
  const ahead = [...waiters].indexOf(ticket) - Math.max(0, limit - holders.size)
  if (ahead < 0) return { status: 'acquired' }
  return ahead < maxQueue ? { status: 'queued', ahead } : { status: 'refused' }
}

/** Lets this process's first waiter ask at once. Waiters elsewhere find out when they next ask. */
function wakeFirst({ waiters: [first] }: LocalSlots): void {
  first?.wake?.()
}

function pause(ticket: Ticket, delayMs: number): Promise<void> {
  return new Promise((resolve) => {
    const timer = setTimeout(resolve, delayMs)
    ticket.wake = () => resolve(clearTimeout(timer))
  })
}
