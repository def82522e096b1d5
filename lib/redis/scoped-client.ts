import type { Cluster, Redis } from 'ioredis'
import type { KitError } from '../shared/errors'
import { type OnError, report } from '../shared/report'
import { badOption, callable, type Duration, delay, oneOf, optional, type Settings } from '../shared/validate'
import { type Argument, type Keys, MGET } from './batch'
import { isClosed } from './client/ioredis-fixes'
import { fromNodeRedis, type NodeRedisClient } from './client/node-redis'
import { escapeKeyPart, parsePrefix } from './keys'
import { Pipeline } from './pipeline'
import { waitForReplicas } from './replicas'
import type { Script } from './script'
import { type Client, keyOnEachShard, keyOnSameShard, shardOf } from './shards/topology'
import type { TrackingListener } from './tracking/invalidation-subscriber'
import { Tracking } from './tracking/tracking'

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

function parseClient(value: unknown, name: string): Client {
  const client = value as Partial<Client> | null | undefined
  if (typeof client?.duplicate === 'function' && typeof client.status === 'string') return client as Client
  if (typeof client?.connect === 'function' && 'isOpen' in client) return fromNodeRedis(value as NodeRedisClient, name)
  const expected = 'an ioredis client, such as createRedis() returns, or a client from the redis package'
  throw badOption(name, typeof value === 'string' ? `${expected}. Give the URL to createRedis()` : expected)
}

/** A part's only way to Redis: the shared pipeline, with that part's prefix, timeout and error handler. */
export class ScopedClient {
  /** What every key of this part starts with, the client's `keyPrefix` included. */
  readonly prefix: string
  readonly timeout: number
  readonly #client: Client
  readonly #onError: OnError | undefined
  readonly #hashTag: 'first' | 'last'

  constructor({ redis, prefix, hashTag, timeout, onError }: Settings<typeof commonOptions>) {
    this.#client = redis
    this.prefix = this.foreignKey(prefix)
    this.#hashTag = hashTag
    this.timeout = timeout
    this.#onError = onError
    this.#pipeline.prepare(this)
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
    return this.#pipeline.call(this, script, keys, args) as Promise<Reply>
  }

  /** Reads keys of any slots, on the connection for large values. A key that holds no string gives null. */
  mget(keys: Keys): Promise<(Buffer | null)[]> {
    return this.#pipeline.call(this, MGET, keys, []) as Promise<(Buffer | null)[]>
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
    return waitForReplicas(this.#pipeline.main.client, { key, replicas, timeout: this.timeout, isShardedBehindAddress })
  }

  /** Whether the client's one address leads to several shards. The kit cannot list those, as it can a Cluster's. */
  isShardedBehindAddress(): Promise<boolean> {
    return this.#pipeline.isShardedBehindAddress(this)
  }

  /** A key under the prefix on each master that can hold one. A script that is called with each reaches them all. */
  keyOnEachShard(): string[] {
    return keyOnEachShard(this.#pipeline.main.client, this.prefix)
  }

  /** One of `candidates` that lies on the same shard as `key`, or else the first. */
  keyOnSameShard(candidates: Keys, key: string): string {
    return keyOnSameShard(this.#pipeline.main.client, candidates, key)
  }

  /** False until a Cluster has said where `key` lies. `keyOnSameShard` can only guess before that. */
  knowsShardOf(key: string): boolean {
    const { client } = this.#pipeline.main
    return !client.isCluster || shardOf(client, key) !== ''
  }

  /** Follows the changes to all keys of the given kinds, until the client is closed. */
  track(kinds: string[], listener: TrackingListener): Tracking {
    const prefixes = kinds.map((kind) => `${this.prefix}${kind}:`)
    return new Tracking(this.#pipeline.main.client, prefixes, listener, this)
  }

  /** Tells the app of a failure that the part absorbs. Never throws. */
  readonly report = (error: KitError): void => report(error, this.#onError, this.#pipeline.warnings)

  get #pipeline(): Pipeline {
    return Pipeline.of(this.#client)
  }
}
