// Workarounds for ioredis. Every use of its private fields is in this file.

import { Socket } from 'node:net'
import { type Cluster, Redis, type RedisOptions } from 'ioredis'
import { clearInterval, nextTick, setInterval, setTimeout } from '../../shared/timers'
import { MAX_EXTENSION_MS } from '../sending/deadline'
import { dropWhenSilent } from '../sending/progress'
import { type Client, destroySocket, isCluster } from '../shards/topology'
import type { CredentialsSource } from './credentials'

const CLOSED_CHECK_INTERVAL_MS = 250

/** The names of the options that ioredis has a default for. */
export const IOREDIS_OPTION_NAMES = Object.keys(Reflect.get(Redis, 'defaultOptions'))

/** True from `quit` or `disconnect` on. ioredis 5 never reaches `'end'` if it is closed between two attempts to connect. */
export function isClosed(client: Client): boolean {
  return client.status === 'end' || (client as unknown as { manuallyClosing?: boolean }).manuallyClosing === true
}

export function close(client: Client): void {
  if (client.status !== 'end') client.disconnect()
}

/** Puts a closed client back in the state of one that has not connected yet. */
export function reopenLazily(client: Client): void {
  if (isClosed(client)) Object.assign(client, { status: 'wait', manuallyClosing: false })
}

/** Calls `listener` once, when `isClosed` has become true. */
export function whenClosed(client: Client, listener: () => void): void {
  const timer = setInterval(() => isClosed(client) && finish(), CLOSED_CHECK_INTERVAL_MS).unref()
  const finish = () => {
    clearInterval(timer)
    client.off('end', finish)
    listener()
  }
  client.on('end', finish)
}

/** Changes the behaviours of a client that no option of ioredis controls. */
export function applyFixes(client: Client): void {
  // A failure reaches the calls that it fails. Without a listener, ioredis would also print it.
  client.on('error', (error: { command?: { name: string } }) => {
    // When Redis refuses the database's number, ioredis carries on in database 0, which may be another app's.
    if (error.command?.name === 'select' && !isCluster(client)) destroySocket(client)
  })
  if (isCluster(client)) fixSlotLookups(client)
  else if (client.options.sentinels) {
    fixMasterLookups(client)
    surviveFailovers(client)
  }
}

/**
 * ioredis asks for the slots on a new connection to a node. It allows `slotsRefreshTimeout` for all of that, which a
 * distant Cluster cannot meet, so here that option only bounds silence. ioredis also hides why a lookup failed: a bad
 * certificate, for example.
 */
function fixSlotLookups(cluster: Cluster): void {
  type Node = { duplicate(options: RedisOptions): Redis }
  const internals = cluster as unknown as { getInfoFromNode(node: Node, callback: (error?: Error) => void): void }
  const lookUp = internals.getInfoFromNode.bind(cluster)
  internals.getInfoFromNode = (node, callback) => {
    const { slotsRefreshTimeout = 1000 } = cluster.options
    let reason: Error | undefined
    const duplicate = (options: RedisOptions) =>
      dropWhenSilent(node.duplicate(options), slotsRefreshTimeout).on('error', (error: Error) => {
        reason = error
      })
    cluster.options.slotsRefreshTimeout = slotsRefreshTimeout + MAX_EXTENSION_MS
    lookUp(node && { duplicate }, (error) => callback(error && (reason ?? error)))
    cluster.options.slotsRefreshTimeout = slotsRefreshTimeout
  }
}

/** ioredis counts the time to connect to a Sentinel against `sentinelCommandTimeout`. Here that only bounds silence. */
function fixMasterLookups(client: Redis): void {
  const timeout = client.options.sentinelCommandTimeout
  if (!timeout) return
  const connector: { connectToSentinel(address: unknown, options?: object): Redis } = Reflect.get(client, 'connector')
  const connect = connector.connectToSentinel.bind(connector)
  // Only the subscriptions to failovers come with options, and those are silent most of the time.
  connector.connectToSentinel = (address, options) =>
    options ? connect(address, options) : dropWhenSilent(connect(address, { commandTimeout: undefined }), timeout)
}

/** ioredis 5 ends a client for good if it hears of a failover while it is asking the Sentinels for the master. */
function surviveFailovers(client: Redis): void {
  const connector: { connecting: boolean; disconnect(): void } = Reflect.get(client, 'connector')
  const disconnect = connector.disconnect.bind(connector)
  connector.disconnect = () => {
    disconnect()
    connector.connecting = !isClosed(client)
  }
}

/** Makes a client ask `source` before each attempt to connect. ioredis only knows the password in its options. */
export function authenticateWith(client: Redis, source: CredentialsSource): void {
  const connector: { firstError?: unknown; connect(emit: unknown): Promise<Socket> } = Reflect.get(client, 'connector')
  const connect = connector.connect.bind(connector)
  connector.connect = async (emit) => {
    connector.firstError = undefined
    try {
      const { username = client.options.username, password } = (await source.get()) ?? client.options
      Object.assign(client.condition ?? {}, { auth: username ? [username, password] : password })
      if (!isClosed(client)) return withRealNextTick(() => connect(emit))
    } catch (error) {
      connector.firstError = error
    }
    // A rejection would end the client for good. For a dead socket, ioredis reports `firstError` and tries again.
    return new Socket().destroy()
  }
}

/** Lets a client connect and reconnect while an app's test has fake timers on. ioredis would wait for those for ever. */
export function ignoreFakeTimers(client: Redis): void {
  for (const name of ['connect', 'setStatus']) {
    const method = Reflect.get(client, name).bind(client)
    Reflect.set(client, name, (...args: unknown[]) => withRealNextTick(() => method(...args)))
  }
  client.on('reconnecting', (delayMs: number) => {
    if (globalThis.setTimeout === setTimeout) return
    globalThis.clearTimeout(Reflect.get(client, 'reconnectTimeout'))
    setTimeout(() => isClosed(client) || client.connect().catch(() => {}), delayMs)
  })
}

/** ioredis opens sockets and emits events in `process.nextTick`, which never calls back under jest's fake timers. */
function withRealNextTick<Result>(work: () => Result): Result {
  const current = process.nextTick
  process.nextTick = nextTick
  try {
    return work()
  } finally {
    process.nextTick = current
  }
}

/** Calls `listener` with each connection that a Cluster client makes, before that connects. */
export function onEachNode(cluster: Cluster, listener: (node: Redis) => void): void {
  cluster.on('+node', listener)
  // No event tells of the connection for subscriptions.
  let subscriber: Redis | null = null
  Object.defineProperty(Reflect.get(cluster, 'subscriber'), 'subscriber', {
    get: () => subscriber,
    set(next: Redis | null) {
      subscriber = next
      if (next) listener(next)
    },
  })
}

/** The hosts that a Cluster client was given to find the other nodes. */
export function seedHostsOf(cluster: Cluster): string[] {
  const nodes: { host?: string }[] = Reflect.get(cluster, 'startupNodes')
  return nodes.flatMap(({ host }) => host ?? [])
}
