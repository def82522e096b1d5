import { Log } from '../redis/log'
import { ScopedClient } from '../redis/scoped-client'
import { Clock } from './clock'
import { CacheKeys } from './keys'

export type KeyspaceSettings = ConstructorParameters<typeof ScopedClient>[0]

/** The caches' keys under one prefix of one Redis, with the log of their invalidations and the clock that they go by. */
export class Keyspace {
  readonly client: object
  readonly redis: ScopedClient
  readonly keys: CacheKeys
  readonly log: Log
  readonly clock: Clock

  constructor(settings: KeyspaceSettings) {
    const redis = new ScopedClient(settings, { isCache: true })
    redis.connectForReads()
    this.client = settings.redis
    this.redis = redis
    this.keys = new CacheKeys(redis)
    this.log = new Log(redis, this.keys.log, { isAlwaysKept: true })
    this.clock = new Clock(redis, this.keys.log)
  }

  /** Whether the cache has to leave memory for other parts. */
  get givesWay(): boolean {
    return this.redis.servesOtherParts
  }

  /** The log's position at a `performance.now()` time, or an earlier one. */
  positionAt(time: number): number {
    return Math.floor(this.clock.earliest(time) * 1000)
  }
}
