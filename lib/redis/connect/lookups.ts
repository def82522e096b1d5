// A client asks a Cluster's nodes or the Sentinels where to connect, each on a new connection. ioredis gives such a
// lookup a fixed time, which a distant server cannot meet. Here that time only bounds silence.
import type { Cluster, Redis, RedisOptions } from 'ioredis'
import { MAX_EXTENSION_MS, withDeadline } from '../deadline'
import { type Client, isCluster, masterOf } from '../topology'

/** The connection of each client's latest lookup. After one has failed, the next ones no longer keep calls waiting. */
const lookups = new WeakMap<Client, Redis | 'failed'>()

/**
 * A value that changes with each step of connecting to the master of `key`. TCP, TLS, AUTH and the ready check each
 * take a round trip, so each gets a timeout of its own. A lookup has its own bound, so it counts as one long step.
 */
export function pulseWhileConnecting(client: Client, key: string): unknown {
  const lookup = lookups.get(client)
  if (typeof lookup === 'object' && lookup.status !== 'end' && client.status !== 'ready') return {}
  const master = masterOf(client, key)
  return master?.status === 'connecting' || master?.status === 'connect' ? describeState(master) : undefined
}

export function fixLookups(client: Client): void {
  client.on('ready', () => lookups.delete(client))
  if (isCluster(client)) fixSlotLookups(client)
  else if (client.options.sentinels) fixMasterLookups(client)
}

/** ioredis also hides why a lookup of the slots failed: a bad certificate, for example. */
function fixSlotLookups(cluster: Cluster): void {
  type Node = { duplicate(options: RedisOptions): Redis }
  const internals = cluster as unknown as { getInfoFromNode(node: Node, callback: (error?: Error) => void): void }
  const lookUp = internals.getInfoFromNode.bind(cluster)
  internals.getInfoFromNode = (node, callback) => {
    const { slotsRefreshTimeout = 1000 } = cluster.options
    let reason: Error | undefined
    const duplicate = (options: RedisOptions) =>
      watchLookup(cluster, node.duplicate(options), slotsRefreshTimeout).on('error', (error: Error) => {
        reason = error
      })
    cluster.options.slotsRefreshTimeout = slotsRefreshTimeout + MAX_EXTENSION_MS
    lookUp(node && { duplicate }, (error) => callback(error && (reason ?? error)))
    cluster.options.slotsRefreshTimeout = slotsRefreshTimeout
  }
}

function fixMasterLookups(client: Redis): void {
  const timeout = client.options.sentinelCommandTimeout
  if (!timeout) return
  const connector: { connectToSentinel(address: unknown, options?: object): Redis } = Reflect.get(client, 'connector')
  const connect = connector.connectToSentinel.bind(connector)
  // Only the subscriptions to failovers come with options, and those are silent most of the time.
  connector.connectToSentinel = (address, options) =>
    options ? connect(address, options) : watchLookup(client, connect(address, { commandTimeout: undefined }), timeout)
}

/** Fails the lookup once its server has been silent for `timeout`. */
function watchLookup(client: Client, connection: Redis, timeout: number): Redis {
  if (lookups.get(client) !== 'failed') lookups.set(client, connection)
  withDeadline(timeout, (deadline) => {
    // A connection without a socket is waiting for its credentials, which have a timeout of their own.
    deadline.restart(() => (connection.stream ? describeState(connection) : {}))
    return new Promise((resolve) => connection.once('end', resolve))
  }).catch((error: Error) => connection.stream?.destroy(error))
  return connection.on('error', () => client.status === 'ready' || lookups.set(client, 'failed'))
}

function describeState({ status, stream }: Redis): string {
  return `${status} ${stream?.connecting} ${stream?.bytesRead}`
}
