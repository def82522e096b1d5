import type { Cluster, ClusterOptions, Redis, RedisOptions } from 'ioredis'
import { type Client, isCluster } from '../topology'
import { explainDroppedHandshakes } from './handshake'
import { applyFixes } from './ioredis-fixes'
import { credentialsOf, openPrepared, prepare } from './prepare'

/** The first attempt to reconnect is made at once, since an idle connection that Redis closed is the usual cause. */
const retryDelay = (attempt: number) => Math.min((attempt - 1) * 50, 200)

/** With these, a command waits for one attempt to connect and is never sent twice, and a server that is back is found soon. */
export const SAFE_OPTIONS = {
  enableOfflineQueue: true,
  maxRetriesPerRequest: 0,
  autoResendUnfulfilledCommands: false,
  reconnectOnError: null,
  retryStrategy: retryDelay,
  sentinelRetryStrategy: retryDelay,
  sentinelCommandTimeout: 1000,
  failoverDetector: true,
  commandTimeout: undefined,
  socketTimeout: undefined,
  // ioredis keeps the process alive this long after closing a dead or frozen connection.
  disconnectTimeout: 100,
  stringNumbers: false,
  // CLIENT SETINFO would fill the ACL's log, and no rule can grant it on all versions without CLIENT KILL.
  disableClientInfo: true,
} satisfies RedisOptions

/** With these, ioredis sends a command again only after a redirect, which proves that the command has not run. */
export const SAFE_CLUSTER_OPTIONS = {
  enableOfflineQueue: true,
  retryDelayOnFailover: 0,
  retryDelayOnClusterDown: 0,
  retryDelayOnTryAgain: 20,
  maxRedirections: 64,
  clusterRetryStrategy: retryDelay,
  scaleReads: 'master',
} satisfies ClusterOptions

/** Enough for a MOVED and an ASK. After that the kit retries by itself, because it can split a batch and ioredis cannot. */
const MAX_REDIRECTIONS = 3

/** Opens a second client for the same servers, with safe settings. It logs in as its parent would. The caller closes it. */
export function duplicate(parent: Redis, options?: RedisOptions): Redis
export function duplicate(parent: Client): Client
export function duplicate(parent: Client, options?: RedisOptions): Client {
  const child = isCluster(parent) ? duplicateCluster(parent) : duplicateServer(parent, options)
  applyFixes(child)
  return child
}

function duplicateCluster(parent: Cluster): Cluster {
  const redisOptions = safeNodeOptions(parent.options.redisOptions)
  // The ready check would make every call wait for a connection to a random node, which may be the one that is frozen.
  const overrides = {
    ...SAFE_CLUSTER_OPTIONS,
    maxRedirections: MAX_REDIRECTIONS,
    enableReadyCheck: false,
    redisOptions,
  }
  const child = parent.duplicate([], overrides)
  prepare(child, credentialsOf(parent))
  return child
}

function duplicateServer(parent: Redis, options: RedisOptions = {}): Redis {
  const create = (lazy: object) => parent.duplicate({ ...SAFE_OPTIONS, ...options, ...lazy })
  const child = openPrepared(create, options.lazyConnect ?? parent.options.lazyConnect, credentialsOf(parent))
  explainDroppedHandshakes(child)
  return child
}

/**
 * A Cluster client replaces a lost node itself, so its nodes get no strategy to reconnect. They connect lazily, so that
 * `prepare` can give them their credentials first.
 */
export function safeNodeOptions(options: ClusterOptions['redisOptions']): ClusterOptions['redisOptions'] {
  const { retryStrategy: _, ...safe } = SAFE_OPTIONS
  return { ...options, ...safe, lazyConnect: true }
}
