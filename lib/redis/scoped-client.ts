import type { Cluster, Redis } from 'ioredis'
import type { KitError } from '../shared/errors'
import { type OnError, report } from '../shared/report'
import { badOption, callable, type Duration, delay, oneOf, optional, type Settings } from '../shared/validate'
import { type Argument, type Keys, MGET_BUFFERS, MGET_TEXT, type Operation } from './batch'
import { isClosed } from './connect/ioredis-fixes'
import { fromNodeRedis, type NodeRedisClient } from './connect/node-redis'
import { type Deleter, type Deletion, unlinkKey } from './deletions'
import { closedError } from './errors'
import { escapeKeyPart, parsePrefix } from './keys'
import { type Lane, Pipeline } from './pipeline'
import { waitForReplicas } from './replicas'
import type { Script } from './script'
import { routingKey } from './sharding'
import { type Client, keyOnEachShard, keyOnSameShard } from './topology'
import { Tracking, type TrackingListener } from './tracking'

/** The options that every part takes. */
export interface CommonOptions {
  /** A client from `createRedis`, or your own from ioredis or the `redis` package. */
  redis: Redis | Cluster | NodeRedisClient
  /**
   * The namespace for keys. It follows the client's `keyPrefix`.
   * @default 'erk:'
   */
  prefix?: string | undefined
  /**
   * Which `{...}` of a key the server hashes to pick its shard. `'last'` changes the names of some keys, so that they
   * have only one.
   * @default 'first'
   */
  hashTag?: 'first' | 'last' | undefined
  /**
   * How long Redis may be silent before a call fails.
   * @default '500ms'
   */
  timeout?: Duration | undefined
  /**
   * Told of every failure that the part absorbs.
   * @default one process warning per outage
   */
  onError?: (error: KitError) => void
}

export const commonOptions = {
  redis: parseClient,
  prefix: optional(parsePrefix, 'erk:'),
  hashTag: optional(oneOf('first', 'last'), 'first'),
  timeout: optional(delay, 500),
  onError: optional(callable<OnError>),
}

export type CommonSettings = Settings<typeof commonOptions>

function parseClient(value: unknown, name: string): Client {
  const client = value as Partial<Client> | null | undefined
  if (typeof client?.duplicate === 'function' && typeof client.status === 'string') return client as Client
  if (typeof client?.connect === 'function' && 'isOpen' in client) return fromNodeRedis(value as NodeRedisClient, name)
  const expected = 'an ioredis client, such as createRedis() returns, or a client from the redis package'
  throw badOption(name, typeof value === 'string' ? `${expected}. Give the URL to createRedis()` : expected)
}

const NO_ARGUMENTS: Argument[] = []

/** The clients that serve a part whose data is no copy, such as sessions or limits. */
const clientsOfOtherParts = new WeakSet<Client>()

/** A part's only way to Redis: the shared pipeline, with that part's prefix, timeout and error handler. */
export class ScopedClient {
  /** What every key of this part starts with, the client's `keyPrefix` included. */
  readonly prefix: string
  readonly timeout: number
  readonly #client: Client
  readonly #onError: OnError | undefined
  readonly #hashTag: 'first' | 'last'
  #current: { pipeline: Pipeline; lane: Lane }
  readonly #deleter: Deleter = {
    evalScript: (script, keys, args = []) => this.#call(script, keys, args, false),
  }

  constructor({ redis, prefix, hashTag, timeout, onError }: CommonSettings, { isCache = false } = {}) {
    if (!isCache) clientsOfOtherParts.add(redis)
    this.#client = redis
    this.prefix = this.foreignKey(prefix)
    this.#hashTag = hashTag
    this.timeout = timeout
    this.#onError = onError
    this.#current = this.#attach()
  }

  /** Whether a part other than the caches has been given the same client. */
  get servesOtherParts(): boolean {
    return clientsOfOtherParts.has(this.#client)
  }

  /** Whether the app has closed the client. Background work ends then. */
  get closed(): boolean {
    return isClosed(this.#client)
  }

  /**
   * Names a key. `kind` is the kit's own short word with a format version, such as `'s1'`. The rest may be any text.
   * Keys with the same `hashTag` share a Cluster slot, and only they may be passed to one script call.
   */
  key(kind: string, hashTag: string, ...details: string[]): string {
    let key = `${this.prefix}${kind}:{${escapeKeyPart(hashTag)}}`
    for (const part of details) key += this.#hashTag === 'last' ? `#${escapeKeyPart(part)}` : `{${escapeKeyPart(part)}}`
    return key
  }

  /** Names a key that another package wrote through the same client. */
  foreignKey(name: string): string {
    return `${this.#client.options.keyPrefix ?? ''}${name}`
  }

  /**
   * Calls a script. The call is sent by the end of this turn of the event loop, in no set order with other calls that
   * are unanswered. Rejects with ERK_REDIS_UNAVAILABLE (it may have run), ERK_REDIS_REFUSED or ERK_REDIS_CLOSED.
   */
  evalScript<Reply>(script: Script<Reply>, keys: Keys, args: Argument[] = []): Promise<Reply> {
    return this.#call(script, keys, args)
  }

  /** Reads keys of any slots, on the connection for large values. A key that holds no string gives null. */
  mget(keys: Keys): Promise<(Buffer | null)[]> {
    return this.#call(MGET_BUFFERS, keys, NO_ARGUMENTS)
  }

  /** Like `mget`, for small values that must not queue behind large ones. */
  mgetText(keys: Keys): Promise<(string | null)[]> {
    return this.#call(MGET_TEXT, keys, NO_ARGUMENTS)
  }

  /** Deletes a key for good: see `runDeletion`. That works on a full Redis, and in a slot that Cluster is moving. */
  async unlink(key: string): Promise<void> {
    await this.runDeletion([key], unlinkKey)
  }

  /**
   * Runs a logout or an invalidation, so that it outlasts an outage or a failover. After either, and after its own
   * failure, `repeat` runs before any call that names one of `keys`.
   */
  runDeletion<Result>(keys: Keys, deletion: Deletion<Result>, repeat: Deletion = deletion): Promise<Result> {
    if (this.closed) return Promise.reject(closedError())
    return this.#pipeline.deletions.run(this.#deleter, keys, deletion, repeat)
  }

  /** Names the keys whose deletion stands for all of this part's others, once those are too many to remember. */
  unlinkOnOverflow(keys: Keys, onOverflow?: () => void): void {
    Object.assign(this.#deleter, { fallback: keys, onOverflow })
  }

  /** Calls `listener` when the app closes the client. The calls that it makes at once are still sent. Returns a way to stop. */
  onClose(listener: () => unknown): () => void {
    return this.#pipeline.closeListeners.add(listener)
  }

  /** Whether one call of a script may name all of `keys`. */
  async sharesSlot(keys: Keys): Promise<boolean> {
    const sharding = await this.#findSharding(keys[0])
    return new Set(keys.map((key) => routingKey(sharding, key))).size === 1
  }

  /** Whether Redis is known to have no slots, so that one call of a script may name any keys. */
  get isOneServer(): boolean {
    return this.#current.lane.sharding === 'none'
  }

  #findSharding(key: string) {
    const { lane } = this.#current
    // Finding out takes calls, which must not wait for a Redis that is known to be down.
    const outage = !lane.sharding && lane.breaker.errorFor(this.#pipeline.main, key)
    if (outage) throw outage
    return this.#pipeline.shardingOf(lane)
  }

  /** Opens the connection that `mget` uses, so that the first read does not wait for it. */
  connectForReads(): void {
    if (!this.closed) this.#pipeline.openBulk()
  }

  /** Calls `listener` once, just before this turn's calls are sent. */
  beforeFlush(listener: () => void): void {
    this.#pipeline.beforeFlush(listener)
  }

  /** Resolves once `replicas` replicas hold the finished writes to `key`. Rejects with ERK_NOT_REPLICATED. */
  waitForReplicas(key: string, replicas: number): Promise<void> {
    const isShardedBehindAddress = () => this.isShardedBehindAddress()
    return waitForReplicas(this.#pipeline, { key, replicas, timeout: this.timeout, isShardedBehindAddress })
  }

  /** Whether the client's one address leads to several shards. The kit cannot list those, as it can a Cluster's. */
  async isShardedBehindAddress(): Promise<boolean> {
    return !this.#client.isCluster && (await this.#findSharding(this.prefix)) !== 'none'
  }

  /** A key under the prefix on each master that can hold one. A script that is called with each reaches them all. */
  keyOnEachShard(): string[] {
    return keyOnEachShard(this.#pipeline.main.client, this.prefix)
  }

  /** One of `candidates` that lies on the same shard as `key`, or else the first. */
  keyOnSameShard(candidates: Keys, key: string): string {
    return keyOnSameShard(this.#pipeline.main.client, candidates, key)
  }

  /** Follows the changes to all keys of the given kinds, until the client is closed. */
  track(kinds: string[], listener: TrackingListener): Tracking {
    const prefixes = kinds.map((kind) => `${this.prefix}${kind}:`)
    return Tracking.follow(this.#pipeline.main.client, prefixes, listener, this)
  }

  /** Tells the app of a failure that the part absorbs. Never throws. */
  readonly report = (error: KitError): void => report(error, this.#onError, this.#pipeline.warnings)

  #call<Reply>(operation: Operation, keys: Keys, args: Argument[], awaitsDeletions?: boolean): Promise<Reply> {
    return this.#pipeline.call(this.#current.lane, operation, keys, args, awaitsDeletions) as Promise<Reply>
  }

  get #pipeline(): Pipeline {
    if (this.#current.pipeline.hasEnded) this.#current = this.#attach()
    return this.#current.pipeline
  }

  #attach(): { pipeline: Pipeline; lane: Lane } {
    const pipeline = Pipeline.of(this.#client)
    return { pipeline, lane: pipeline.laneFor(this.timeout, this.prefix) }
  }
}
