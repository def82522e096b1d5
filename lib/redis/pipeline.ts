// The one path of a call: it checks the breaker, joins a batch, is sent at the end of the turn, and gets its reply.
import { AsyncResource } from 'node:async_hooks'
import type { Redis } from 'ioredis'
import type { KitError } from '../shared/errors'
import { Bag, getOrAdd } from '../shared/maps'
import { Warnings } from '../shared/report'
import { clearInterval, nextTick, performance, setImmediate, setInterval, sleep } from '../shared/timers'
import { type Argument, Batch, type Keys, MAX_BATCH_CALLS, type Operation, PendingCall, sizeOf } from './batch'
import { type BreakerContext, CircuitBreaker } from './breaker'
import { duplicate } from './connect/duplicate'
import { close, isClosed } from './connect/ioredis-fixes'
import { credentialsOf } from './connect/prepare'
import { Connection, LARGE_BYTES } from './connection'
import { Deletions } from './deletions'
import {
  closedError,
  crossShardError,
  DeletionDue,
  isOutage,
  isReply,
  KEY_LEFT_SLOT,
  refusedError,
  refusesWrites,
  SlotMoving,
  unavailableError,
} from './errors'
import { firstHashTag } from './keys'
import { detectSharding, routingKey, type Sharding } from './sharding'
import { type Client, describeAddress, isCluster, shardOf } from './topology'

/** A turn of the event loop that makes this many calls sends them early, so that Redis works while the turn goes on. */
const EARLY_FLUSH_CALLS = 48
const MIN_DEAD_SOCKET_SILENCE_MS = 1000
const TICK_MS = 250
/** Redis closes no connection that has been idle for less than a second. */
const MIN_PAUSE_MS = 1000
const MAX_FINISH_MS = 900

/**
 * The calls of the parts that have the same `timeout`. Each lane has its own circuit breaker, so a 50 ms limiter that
 * times out does not fail a 2 s cache.
 */
export interface Lane {
  readonly timeout: number
  /** A prefix that the kit may use keys under, whatever the ACL. */
  readonly prefix: string
  readonly breaker: CircuitBreaker
  sharding: Sharding | undefined
  detecting?: Promise<Sharding> | undefined
  /** The batches that later calls of this turn may join, by their routing key. */
  joinable?: Map<Operation, Map<string, Batch>> | undefined
}

const pipelines = new WeakMap<Client, Pipeline>()
const openPipelines = new Set<Pipeline>()

/** A batch or a probe serves many requests. Without a context of its own, a tracer would put it in the first one's trace. */
const outsideRequests = new AsyncResource('express-redis-kit')

/** Serves all the parts that were given the same client, which is called the parent. */
export class Pipeline implements BreakerContext {
  readonly main: Connection
  readonly connections: Connection[]
  readonly deletions = new Deletions()
  readonly warnings = new Warnings()
  /** These give up the slots, queue places and leases that the process holds. */
  readonly closeListeners = new Bag<() => unknown>()
  maxSilenceMs = MIN_DEAD_SOCKET_SILENCE_MS
  /** Whether the connections have closed with the parent. */
  hasEnded = false
  readonly #lanes = new Map<string, Lane>()
  readonly #blockingConnections = new Map<Redis, Redis>()
  #unsent: [Lane, Connection, Batch][] = []
  #unsentCalls = 0
  #unansweredBatches = 0
  readonly #beforeFlush: (() => void)[] = []
  #isGivingUp = false
  /** By the wall clock, because the monotonic one stops while a virtual machine is suspended. */
  #awakeAt = Date.now()
  readonly #timer = outsideRequests.runInAsyncScope(() => setInterval(() => this.#tick(), TICK_MS).unref())

  /** The app may connect a closed client again, which then gets new connections. */
  static of(parent: Client): Pipeline {
    const known = pipelines.get(parent)
    return known && (!known.hasEnded || isClosed(parent)) ? known : new Pipeline(parent)
  }

  /** The pipelines of all the clients that the app has not closed. */
  static all(): Pipeline[] {
    return [...openPipelines].filter(({ parent }) => !isClosed(parent))
  }

  private constructor(readonly parent: Client) {
    this.main = this.#connect()
    this.connections = [this.main]
    this.main.client.on('ready', () => {
      for (const lane of this.#lanes.values()) this.shardingOf(lane).catch(() => {})
    })
    parent.on('end', this.#endIfClosed)
    pipelines.set(parent, this)
    openPipelines.add(this)
  }

  /** How many outages the circuit breakers know of now. */
  get outageCount(): number {
    return [...this.#lanes.values()].reduce((sum, { breaker }) => sum + breaker.outageCount, 0)
  }

  get firstPrefix(): string | undefined {
    return this.#lanes.values().next().value?.prefix
  }

  /** A `{tag}` in a prefix puts all its keys on one shard, so such a prefix cannot share what is known about sharding. */
  laneFor(timeout: number, prefix: string): Lane {
    return getOrAdd(this.#lanes, `${timeout} ${firstHashTag(prefix) ?? ''}`, () => {
      const { parent } = this
      const sharding = isCluster(parent) ? 'first hash tag' : parent.options.sentinels ? 'none' : undefined
      const lane: Lane = { timeout, prefix, breaker: new CircuitBreaker(this, timeout), sharding }
      // Destroying a socket fails all its calls, so the most patient part decides when that happens.
      this.maxSilenceMs = Math.max(this.maxSilenceMs, timeout)
      // The first call would otherwise wait for this. If it fails, that call tries again.
      if (this.main.client.status === 'ready') this.shardingOf(lane).catch(() => {})
      return lane
    })
  }

  /** The connection for values that may be large, so that sessions and limits never queue behind one. */
  openBulk(): Connection {
    this.connections[1] ??= this.#connect(this.main)
    return this.connections[1]
  }

  /** WAIT blocks its connection, so each master gets one just for that. */
  blockingConnectionTo(master: Redis): Redis {
    return getOrAdd(this.#blockingConnections, master, () => {
      const connection = duplicate(master)
      master.once('end', () => this.#blockingConnections.delete(master) && close(connection))
      return connection
    })
  }

  call(lane: Lane, operation: Operation, keys: Keys, args: Argument[], awaitsDeletions = true): Promise<unknown> {
    return new Promise((resolve, reject) =>
      this.#enqueue(lane, operation, new PendingCall(keys, args, awaitsDeletions, resolve, reject)),
    )
  }

  /** Sends a call with no arguments now, in a command of its own, even if the breaker is open. */
  callAlone(lane: Lane, operation: Operation, keys: Keys): Promise<unknown> {
    return new Promise((resolve, reject) =>
      this.#sendAlone(lane, this.main, operation, new PendingCall(keys, [], false, resolve, reject)),
    )
  }

  /** Rejects in an outage. */
  async shardingOf(lane: Lane): Promise<Sharding> {
    if (lane.sharding) return lane.sharding
    const callAlone = (script: Operation, keys: Keys) => this.callAlone(lane, script, keys)
    lane.detecting ??= detectSharding(lane.prefix, callAlone).finally(() => {
      lane.detecting = undefined
    })
    lane.sharding ??= await lane.detecting
    return lane.sharding
  }

  beforeFlush(listener: () => void): void {
    if (this.#beforeFlush.push(listener) === 1) this.#scheduleFlush()
  }

  onRecovery(): void {
    for (const connection of this.connections) connection.connectError = undefined
    this.warnings.reset('ERK_REDIS_UNAVAILABLE')
    this.warnings.reset('ERK_REDIS_REFUSED')
    void this.deletions.sweep()
  }

  /** Gives up what the process holds, and resolves when no call is left, or after most of a second. */
  async finish(): Promise<void> {
    const endsAt = performance.now() + MAX_FINISH_MS
    void this.deletions.sweep()
    for (;;) {
      this.#isGivingUp = true
      for (const listener of this.closeListeners.takeAll()) listener()
      this.#isGivingUp = false
      if (this.#unsent.length + this.#unansweredBatches === 0 || performance.now() > endsAt) return
      await sleep(1)
    }
  }

  /** `finish`, for a client that may never have been given to a part. */
  static async finish(parent: Client): Promise<void> {
    await pipelines.get(parent)?.finish()
  }

  #enqueue(lane: Lane, operation: Operation, call: PendingCall): void {
    const { keys } = call
    // A closed client still gives up what it holds, and finishes its deletions.
    const isRefused = isClosed(this.parent) && !this.#isGivingUp && call.awaitsDeletions
    if (this.hasEnded || isRefused) return void call.reject(closedError())
    const bytes = sizeOf(call.args)
    const isLarge = bytes >= LARGE_BYTES
    const connection = isLarge || operation.bulk ? this.openBulk() : this.main
    const outage = lane.breaker.errorFor(connection, keys[0])
    if (outage) return void call.reject(outage)

    const { sharding } = lane
    const waiting = sharding ? this.deletions.repeatBefore(call) : this.shardingOf(lane)
    if (waiting || !sharding) return void waiting?.then(() => this.#enqueue(lane, operation, call), call.reject)

    const route = routingKey(sharding, keys[0])
    const spansShards = sharding !== 'none' && keys.some((key) => routingKey(sharding, key) !== route)
    if (operation.readsEachKey && (spansShards || keys.length > MAX_BATCH_CALLS))
      return void inParts(call, spansShards ? 1 : MAX_BATCH_CALLS, (part) => this.#enqueue(lane, operation, part))
    if (spansShards) return void call.reject(crossShardError())

    lane.joinable ??= new Map()
    const joinable = isLarge ? undefined : getOrAdd(lane.joinable, operation, newBatches)
    if (!joinable?.get(route)?.add(call, bytes)) {
      const batch = new Batch(operation, keys[0])
      batch.add(call, bytes)
      joinable?.set(route, batch)
      if (this.#unsent.push([lane, connection, batch]) === 1) this.#scheduleFlush()
    }
    if (++this.#unsentCalls === EARLY_FLUSH_CALLS) nextTick(this.#flush)
  }

  #scheduleFlush(): void {
    if (this.#unsent.length + this.#beforeFlush.length === 1) setImmediate(this.#flush)
  }

  /** Sends all batches, with one write to each socket. */
  readonly #flush = outsideRequests.bind((): void => {
    for (const listener of this.#beforeFlush.splice(0)) listener()
    const unsent = this.#unsent
    this.#unsent = []
    this.#unsentCalls = 0
    this.#noticePause()
    const sockets = this.connections.flatMap(({ masters }) => masters.map(({ stream }) => stream))
    for (const socket of sockets) socket?.cork()
    for (const [lane, connection, batch] of unsent) {
      // V8 links a cleared Map's old table to its new one, so `clear` would keep every later turn's calls in memory.
      lane.joinable = undefined
      void this.#send(lane, connection, batch)
    }
    for (const socket of sockets) socket?.uncork()
  })

  /** Never rejects: a failure goes to the batch's calls. */
  async #send(lane: Lane, connection: Connection, batch: Batch): Promise<void> {
    const { operation, calls } = batch
    this.#unansweredBatches++
    try {
      const replies = await connection.execute(batch, lane.timeout)
      for (let index = 0; index < calls.length; index++) {
        const call = calls[index] as PendingCall
        const reply = replies[index]
        if (!(reply instanceof Error)) call.resolve(reply)
        else if (canRunAgainAlone(batch, call, reply)) this.#sendAlone(lane, connection, operation, call)
        else call.reject(this.#toKitError(lane, connection, batch.key, reply))
      }
    } catch (error) {
      this.#onBatchFailed(lane, connection, batch, error as Error)
    }
    this.#unansweredBatches--
  }

  #onBatchFailed(lane: Lane, connection: Connection, batch: Batch, cause: Error): void {
    const { operation, calls } = batch
    const isCrossSlot = isReply(cause) && cause.message.includes('CROSSSLOT')
    // A managed Redis may shard behind one address, or start to while the app runs.
    if (isCrossSlot && lane.sharding === 'none') lane.sharding = 'first hash tag'
    // These three errors prove that nothing ran. The last two cannot happen to a command with one key.
    if (cause instanceof DeletionDue) for (const call of calls) this.#enqueue(lane, operation, call)
    else if ((isCrossSlot || cause instanceof SlotMoving) && batch.isDivisible) {
      const sendAlone = (call: PendingCall) => this.#sendAlone(lane, connection, operation, call)
      for (const call of calls) operation.readsEachKey ? inParts(call, 1, sendAlone) : sendAlone(call)
    } else {
      const error = this.#toKitError(lane, connection, batch.key, cause)
      for (const call of calls) call.reject(error)
    }
  }

  #sendAlone(lane: Lane, connection: Connection, operation: Operation, call: PendingCall): void {
    const batch = new Batch(operation, call.keys[0])
    batch.add(call, sizeOf(call.args))
    outsideRequests.runInAsyncScope(() => void this.#send(lane, connection, batch))
  }

  /** Turns ioredis's error into the kit's, and opens the circuit breaker if it means an outage. */
  #toKitError({ breaker, timeout }: Lane, connection: Connection, key: string, cause: Error): KitError {
    if (isClosed(this.parent)) return closedError()
    const address = shardOf(connection.client, key) || describeAddress(connection.client)
    if (!isOutage(cause)) {
      const error = isReply(cause) ? refusedError(cause) : unavailableError(address, cause)
      if (refusesWrites(cause)) breaker.open(connection, key, error)
      return error
    }
    const known = breaker.errorFor(connection, key)
    if (known) return known
    const reason = credentialsOf(this.parent).connectError?.(timeout) ?? connection.connectError ?? cause
    const error = unavailableError(address, reason)
    breaker.open(connection, key, error)
    // Behind a proxy, an outage is the only sign of a failover.
    this.deletions.doubt()
    return error
  }

  #connect(main?: Connection): Connection {
    return outsideRequests.runInAsyncScope(() => new Connection(this.parent, this.deletions, main))
  }

  #tick(): void {
    this.#noticePause()
    this.deletions.tick(TICK_MS)
    // ioredis 5 emits no 'end' if it is closed between two attempts to connect.
    this.#endIfClosed()
  }

  #noticePause(): void {
    const now = Date.now()
    if (now - this.#awakeAt > MIN_PAUSE_MS) for (const connection of this.connections) connection.notePause()
    this.#awakeAt = now
  }

  readonly #endIfClosed = (): void => {
    if (isClosed(this.parent)) void this.finish().then(() => isClosed(this.parent) && this.#end())
  }

  #end(): void {
    this.hasEnded = true
    // Each socket that closes would have them all repeated, only to fail.
    this.deletions.forgetAll()
    clearInterval(this.#timer)
    this.parent.off('end', this.#endIfClosed)
    openPipelines.delete(this)
    for (const { client } of this.connections) close(client)
    for (const connection of this.#blockingConnections.values()) close(connection)
  }
}

const newBatches = () => new Map<string, Batch>()

/** Serves a read by reads of `size` keys each. */
function inParts(call: PendingCall, size: number, send: (part: PendingCall) => void): void {
  const parts: Promise<unknown>[] = []
  for (let start = 0; start < call.keys.length; start += size) {
    const keys = call.keys.slice(start, start + size) as Keys
    parts.push(
      new Promise((resolve, reject) => send(new PendingCall(keys, call.args, call.awaitsDeletions, resolve, reject))),
    )
  }
  Promise.all(parts).then((values) => call.resolve(values.flat()), call.reject)
}

/** A call with one key fails at its first command, before it has changed anything. */
function canRunAgainAlone(batch: Batch, call: PendingCall, error: Error): boolean {
  return (
    batch.isDivisible && KEY_LEFT_SLOT.test(error.message) && (batch.operation.idempotent || call.keys.length === 1)
  )
}
