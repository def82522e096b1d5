import { AsyncResource } from 'node:async_hooks'
import type { KitError } from '../../shared/errors'
import { Batch, type Keys, MGET, type Operation, type PendingCall } from '../batch'
import { isClosed } from '../client/ioredis-fixes'
import { credentialsOf } from '../client/prepare'
import { closedError, isOutage, isReply, KEY_LEFT_SLOT, refusedError, SlotMoving, unavailableError } from '../errors'
import { detectSharding, type Sharding } from '../shards/routing'
import { type Client, describeAddress, isCluster, shardOf } from '../shards/topology'
import { type BreakerContext, CircuitBreaker } from './circuit-breaker'
import type { Connection } from './connection'

/** A batch or a probe serves many requests. Without a context of its own, a tracer would put it in the first one's trace. */
const outsideRequests = new AsyncResource('express-redis-kit')

/**
 * Sends the batches of all parts that have the same `timeout`, and gives each call its reply or its error. Each timeout
 * has its own circuit breaker, so a 50 ms limiter that times out does not fail a 2 s cache.
 */
export class Dispatcher {
  readonly breaker: CircuitBreaker
  /** Undefined until `detectSharding` has ended. */
  sharding: Sharding | undefined
  unansweredBatches = 0
  #detecting: Promise<void> | undefined

  constructor(
    readonly parent: Client,
    readonly context: BreakerContext,
    readonly timeout: number,
    /** A prefix that the kit may use keys under, whatever the ACL. */
    readonly prefix: string,
  ) {
    this.breaker = new CircuitBreaker(context, timeout)
    if (isCluster(parent)) this.sharding = 'first hash tag'
    else if (parent.options.sentinels) this.sharding = 'none'
  }

  /** Sets `sharding`. It rejects in an outage, and the next call tries again. */
  detectSharding(): Promise<void> {
    if (this.sharding) return Promise.resolve()
    this.#detecting ??= detectSharding(this.prefix, (script, keys) => this.#callAlone(this.context.main, script, keys))
      .catch((error: KitError): Sharding => {
        // A server that refuses this script will refuse the call as well, with an error that says why.
        if (error.code === 'ERK_REDIS_REFUSED') return 'none'
        throw error
      })
      .then((sharding) => {
        this.sharding = sharding
      })
      .finally(() => {
        this.#detecting = undefined
      })
    return this.#detecting
  }

  /** Never rejects: a failure goes to the batch's calls. */
  async send(connection: Connection, batch: Batch): Promise<void> {
    this.unansweredBatches++
    try {
      const replies = await outsideRequests.runInAsyncScope(connection.execute, connection, batch, this.timeout)
      batch.calls.forEach((call, index) => {
        const reply = replies[index]
        if (!(reply instanceof Error)) call.resolve(reply)
        else if (canRunAgainAlone(batch, call, reply)) this.#sendAlone(connection, batch.operation, call)
        else call.reject(this.#toKitError(connection, batch.key, reply))
      })
    } catch (error) {
      this.#onBatchFailed(connection, batch, error as Error)
    }
    this.unansweredBatches--
  }

  #onBatchFailed(connection: Connection, batch: Batch, cause: Error): void {
    const isCrossSlot = isReply(cause) && cause.message.includes('CROSSSLOT')
    // A managed Redis may shard behind one address, or start to while the app runs.
    if (isCrossSlot && this.sharding === 'none') this.sharding = 'first hash tag'
    // Both errors prove that nothing ran, and neither can happen to a command with one key.
    if ((isCrossSlot || cause instanceof SlotMoving) && batch.isDivisible) {
      for (const call of batch.calls) this.#sendAlone(connection, batch.operation, call)
      return
    }
    const error = this.#toKitError(connection, batch.key, cause)
    for (const call of batch.calls) call.reject(error)
  }

  #sendAlone(connection: Connection, operation: Operation, call: PendingCall): void {
    if (operation !== MGET) return void this.send(connection, new Batch(operation, call))
    const reads = call.keys.map((key) => this.#callAlone(connection, MGET, [key]))
    Promise.all(reads).then((values) => call.resolve(values.flat()), call.reject)
  }

  #callAlone(connection: Connection, operation: Operation, keys: Keys): Promise<unknown> {
    return new Promise((resolve, reject) => void this.send(connection, Batch.single(operation, keys, resolve, reject)))
  }

  /** Turns ioredis's error into the kit's, and opens the circuit breaker if it means an outage. */
  #toKitError(connection: Connection, key: string, cause: Error): KitError {
    if (isClosed(this.parent)) return closedError()
    const address = shardOf(connection.client, key) || describeAddress(connection.client)
    if (!isOutage(cause)) return isReply(cause) ? refusedError(cause) : unavailableError(address, cause)
    const reason = credentialsOf(this.parent).connectError?.(this.timeout) ?? connection.connectError ?? cause
    return outsideRequests.runInAsyncScope(() => this.breaker.open(connection, key, unavailableError(address, reason)))
  }
}

/** A call with one key fails at its first command, before it has changed anything. */
function canRunAgainAlone(batch: Batch, call: PendingCall, error: Error): boolean {
  return (
    batch.isDivisible && KEY_LEFT_SLOT.test(error.message) && (batch.operation.idempotent || call.keys.length === 1)
  )
}
