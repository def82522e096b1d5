import type { Redis } from 'ioredis'
import { getOrAdd } from '../shared/maps'
import { Warnings } from '../shared/report'
import { nextTick, setImmediate, sleep } from '../shared/timers'
import {
  type Argument,
  Batch,
  type Keys,
  MAX_BATCH_CALLS,
  MGET,
  type Operation,
  type PendingCall,
  sizeOf,
} from './batch'
import { isClosed, whenClosed } from './client/ioredis-fixes'
import { closedError, crossShardError } from './errors'
import { firstHashTag } from './keys'
import type { BreakerContext } from './sending/circuit-breaker'
import { Connection, LARGE_BYTES } from './sending/connection'
import { Dispatcher } from './sending/dispatcher'
import { routingKey } from './shards/routing'
import { type Client, mastersOf } from './shards/topology'

/** A turn of the event loop that makes this many calls sends them early, so that Redis works while the turn goes on. */
const EARLY_FLUSH_CALLS = 48
const MIN_DEAD_SOCKET_SILENCE_MS = 1000

/** The settings of the part that makes a call. */
export interface Scope {
  prefix: string
  timeout: number
}

const pipelines = new WeakMap<Client, Pipeline>()
const openPipelines = new Set<Pipeline>()

/** Collects the calls of one turn of the event loop into batches, for all the parts that were given the same client. */
export class Pipeline implements BreakerContext {
  readonly main: Connection
  readonly connections: Connection[]
  readonly warnings = new Warnings()
  maxSilenceMs = MIN_DEAD_SOCKET_SILENCE_MS
  readonly #dispatchers = new Map<string, Dispatcher>()
  readonly #dispatcherOfScope = new WeakMap<Scope, Dispatcher>()
  /** The batches that later calls of this turn may join, by their routing key. */
  #joinable = new Map<Dispatcher, Map<Operation, Map<string, Batch>>>()
  #unsent: [Dispatcher, Connection, Batch][] = []
  #unsentCalls = 0
  readonly #beforeFlush: (() => void)[] = []

  static of(parent: Client): Pipeline {
    const known = pipelines.get(parent)
    // The app may connect a closed client again, after the kit's connections have closed with it.
    return known && (isClosed(parent) || !isClosed(known.main.client)) ? known : new Pipeline(parent)
  }

  /** The pipelines of all the clients that the app has not closed. */
  static all(): Pipeline[] {
    return [...openPipelines].filter(({ parent }) => !isClosed(parent))
  }

  /** Resolves when no call is waiting to be sent or answered. */
  static async drain(parent: Client): Promise<void> {
    const pipeline = pipelines.get(parent)
    if (pipeline) while (pipeline.#isBusy()) await sleep(1)
  }

  private constructor(readonly parent: Client) {
    this.main = new Connection(parent)
    this.connections = [this.main]
    this.main.client.on('ready', () => this.#detectSharding())
    pipelines.set(parent, this)
    openPipelines.add(this)
    whenClosed(this.main.client, () => openPipelines.delete(this))
  }

  /** Does ahead of time what the first call of a part would otherwise wait for. */
  prepare(scope: Scope): void {
    this.#dispatcherFor(scope)
    if (this.main.client.status === 'ready') this.#detectSharding()
  }

  /** The connection for values that may be large, so that sessions and limits never queue behind one. */
  openBulk(): Connection {
    this.connections[1] ??= new Connection(this.parent, this.main)
    return this.connections[1]
  }

  call(scope: Scope, operation: Operation, keys: Keys, args: Argument[]): Promise<unknown> {
    if (isClosed(this.parent)) return Promise.reject(closedError())
    const dispatcher = this.#dispatcherFor(scope)
    const bytes = sizeOf(args)
    const isLarge = bytes >= LARGE_BYTES
    const connection = isLarge || operation.bulk ? this.openBulk() : this.main
    const outage = dispatcher.breaker.errorFor(connection, keys[0])
    if (outage) return Promise.reject(outage)

    const { sharding } = dispatcher
    if (!sharding) return dispatcher.detectSharding().then(() => this.call(scope, operation, keys, args))
    const route = routingKey(sharding, keys[0])
    const spansShards = sharding !== 'none' && keys.some((key) => routingKey(sharding, key) !== route)
    if (operation === MGET && (spansShards || keys.length > MAX_BATCH_CALLS))
      return this.#mgetInParts(scope, keys, spansShards ? 1 : MAX_BATCH_CALLS)
    if (spansShards) return Promise.reject(crossShardError())

    return new Promise((resolve, reject) => {
      const call: PendingCall = { keys, args, bytes, resolve, reject }
      const batches = isLarge ? undefined : this.#joinableBatches(dispatcher, operation)
      if (!batches?.get(route)?.add(call)) {
        const batch = new Batch(operation, call)
        batches?.set(route, batch)
        if (this.#unsent.push([dispatcher, connection, batch]) === 1) this.#scheduleFlush()
      }
      if (++this.#unsentCalls === EARLY_FLUSH_CALLS) nextTick(() => this.#flush())
    })
  }

  /** How many outages the circuit breakers know of now. */
  get outageCount(): number {
    return [...this.#dispatchers.values()].reduce((sum, { breaker }) => sum + breaker.outageCount, 0)
  }

  beforeFlush(listener: () => void): void {
    if (this.#beforeFlush.push(listener) === 1) this.#scheduleFlush()
  }

  /** Whether the one address in the client's settings has turned out to lead to several shards. */
  async isShardedBehindAddress(scope: Scope): Promise<boolean> {
    const dispatcher = this.#dispatcherFor(scope)
    await dispatcher.detectSharding()
    return !this.parent.isCluster && dispatcher.sharding !== 'none'
  }

  onRecovery(): void {
    for (const connection of this.connections) connection.connectError = undefined
    this.warnings.reset('ERK_REDIS_UNAVAILABLE')
  }

  async #mgetInParts(scope: Scope, keys: Keys, keysPerPart: number): Promise<unknown[]> {
    const parts: Promise<unknown>[] = []
    for (let start = 0; start < keys.length; start += keysPerPart)
      parts.push(this.call(scope, MGET, keys.slice(start, start + keysPerPart) as Keys, []))
    return (await Promise.all(parts)).flat()
  }

  /** A `{tag}` in a prefix puts all its keys on one shard, so such a prefix cannot share what is known about sharding. */
  #dispatcherFor(scope: Scope): Dispatcher {
    let dispatcher = this.#dispatcherOfScope.get(scope)
    if (!dispatcher) {
      const name = `${scope.timeout} ${firstHashTag(scope.prefix) ?? ''}`
      dispatcher = getOrAdd(
        this.#dispatchers,
        name,
        () => new Dispatcher(this.parent, this, scope.timeout, scope.prefix),
      )
      this.#dispatcherOfScope.set(scope, dispatcher)
      // Destroying a socket fails all its calls, so the most patient part decides when that happens.
      this.maxSilenceMs = Math.max(this.maxSilenceMs, scope.timeout)
    }
    return dispatcher
  }

  /** A failure here reaches nobody, because the first call tries again. */
  #detectSharding(): void {
    for (const dispatcher of this.#dispatchers.values()) dispatcher.detectSharding().catch(() => {})
  }

  #joinableBatches(dispatcher: Dispatcher, operation: Operation): Map<string, Batch> {
    return getOrAdd(
      getOrAdd(this.#joinable, dispatcher, newMap<Operation, Map<string, Batch>>),
      operation,
      newMap<string, Batch>,
    )
  }

  #isBusy(): boolean {
    return this.#unsent.length > 0 || [...this.#dispatchers.values()].some((one) => one.unansweredBatches > 0)
  }

  #scheduleFlush(): void {
    if (this.#unsent.length + this.#beforeFlush.length === 1) setImmediate(() => this.#flush())
  }

  /** Sends all batches, with one write to each socket. */
  #flush(): void {
    for (const listener of this.#beforeFlush.splice(0)) listener()
    const unsent = this.#unsent
    this.#unsent = []
    this.#unsentCalls = 0
    // V8 links a cleared Map's old table to its new one, so `clear` would keep every later turn's calls in memory.
    this.#joinable = new Map()
    const sockets: (Redis['stream'] | undefined)[] = []
    for (const { client } of this.connections) for (const master of mastersOf(client)) sockets.push(master.stream)
    for (const socket of sockets) socket?.cork()
    for (const [dispatcher, connection, batch] of unsent) void dispatcher.send(connection, batch)
    for (const socket of sockets) socket?.uncork()
  }
}

function newMap<Key, Value>(): Map<Key, Value> {
  return new Map()
}
