import type { KitError } from '../shared/errors'
import { publisher } from '../shared/events'
import { performance, sleep } from '../shared/timers'
import { isClosed } from './connect/ioredis-fixes'
import type { Connection } from './connection'
import { Timeout, withDeadline } from './deadline'
import { isOutage, isReply, refusesWrites } from './errors'
import { destroySocket, masterOf, refreshSlots, shardOf } from './topology'

const PROBE_INTERVAL_MS = 100

const publishOutage = publisher('express-redis-kit:redis:outage')
const publishRecovery = publisher('express-redis-kit:redis:recovery')

/** What a circuit breaker needs from its pipeline. */
export interface BreakerContext {
  /** The main connection, and the one for large values if it is open. */
  readonly connections: Connection[]
  /** A socket that is silent for this long is taken for dead. */
  readonly maxSilenceMs: number
  onRecovery(): void
}

interface Outage {
  /** The first error, which all calls share until the outage ends. Undefined while Redis refuses only writes. */
  error: KitError | undefined
  /** The connection that failed. If it is the main one, the other counts as failed too. */
  connection: Connection
  /** Whether Redis answered the latest try, if only with an error. */
  isAnswering: boolean
}

/** Makes the calls to a shard that is in an outage fail at once. It probes that shard itself, so no request has to. */
export class CircuitBreaker {
  readonly #outages = new Map<string, Outage>()

  constructor(
    readonly context: BreakerContext,
    readonly timeout: number,
  ) {}

  get outageCount(): number {
    return this.#outages.size
  }

  /** The error for a call that must not be sent now. */
  errorFor(connection: Connection, key: string): KitError | undefined {
    if (this.#outages.size === 0) return undefined
    const outage = this.#outages.get(shardOf(connection.client, key))
    return outage && this.#affectedBy(outage).includes(connection) ? outage.error : undefined
  }

  isAnswering(connection: Connection, key: string): boolean {
    return this.#outages.get(shardOf(connection.client, key))?.isAnswering ?? true
  }

  /** Notes an outage of the shard of `key`. If Redis refuses only writes, calls are still sent, so that reads work. */
  open(connection: Connection, key: string, error: KitError): void {
    const shard = shardOf(connection.client, key)
    const known = this.#outages.get(shard)
    const outage = known ?? { error: undefined, connection, isAnswering: isReply(error.cause as Error) }
    if (!refusesWrites(error)) {
      if (!outage.error || connection === this.context.connections[0]) outage.connection = connection
      outage.error ??= error
    }
    if (known) return
    this.#outages.set(shard, outage)
    publishOutage({ error })
    void this.#closeOnRecovery(shard, key, outage)
  }

  #affectedBy({ connection }: Outage): Connection[] {
    const { connections } = this.context
    return connection === connections[0] ? connections : [connection]
  }

  async #closeOnRecovery(shard: string, key: string, outage: Outage): Promise<void> {
    const openedAt = performance.now()
    while (!(await this.#hasRecovered(key, outage))) {
      if (isClosed(outage.connection.client)) return
      await sleep(PROBE_INTERVAL_MS, undefined, { ref: false })
    }
    this.#outages.delete(shard)
    this.context.onRecovery()
    publishRecovery({ durationMs: performance.now() - openedAt })
  }

  async #hasRecovered(key: string, outage: Outage): Promise<boolean> {
    const { connection } = outage
    // Only an answer within `timeout` ends the outage. The probe waits longer, to tell a slow socket from a dead one.
    const probe = connection.probe(key, this.context.maxSilenceMs).then(
      () => undefined,
      (error: Error) => error,
    )
    const isInTime = await withDeadline(this.timeout, () => probe.then(() => true)).catch(() => false)
    const failure = await probe
    outage.isAnswering = isInTime && (!failure || isReply(failure))
    if (failure && isOutage(failure)) {
      // A socket may be dead without having closed, lead to a master that a failover has made a replica, or need a new login.
      const isUseless = failure instanceof Timeout || /READONLY|^NOAUTH/.test(failure.message)
      for (const { client } of this.#affectedBy(outage)) {
        if (isUseless) destroySocket(masterOf(client, key))
        refreshSlots(client)
      }
      return false
    }
    // If the main connection has failed as well in the meantime, it needs a probe of its own.
    if (!isInTime || connection !== outage.connection) return false
    outage.error = undefined
    return !failure || !refusesWrites(failure)
  }
}
