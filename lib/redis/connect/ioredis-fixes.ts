// Workarounds for ioredis. Every use of its private fields is in this file or in lookups.ts.

import { Socket } from 'node:net'
import { type Cluster, Redis } from 'ioredis'
import { type Client, destroySocket, isCluster } from '../topology'
import type { CredentialsSource } from './credentials'
import { fixLookups } from './lookups'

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

/** Changes the behaviours of a client that no option of ioredis controls. */
export function applyFixes(client: Client): void {
  // A failure reaches the calls that it fails. Without a listener, ioredis would also print it.
  client.on('error', (error: { command?: { name: string } }) => {
    // When Redis refuses the database's number, ioredis carries on in database 0, which may be another app's.
    if (error.command?.name === 'select' && !isCluster(client)) destroySocket(client)
  })
  fixLookups(client)
  if (!isCluster(client) && client.options.sentinels) surviveFailovers(client)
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
  type Connector = { firstError?: unknown; connect(emit: unknown): Promise<Socket> }

  async function openSocket(this: Connector, emit: unknown): Promise<Socket> {
    this.firstError = undefined
    try {
      const { username = client.options.username, password } = (await source.get()) ?? client.options
      Object.assign(client.condition ?? {}, { auth: username ? [username, password] : password })
      if (!isClosed(client)) return Object.getPrototypeOf(this).connect.call(this, emit)
    } catch (error) {
      this.firstError = error
    }
    // A rejection would end the client for good. For a dead socket, ioredis reports `firstError` and tries again.
    return new Socket().destroy()
  }

  const connect = client.connect.bind(client)
  client.connect = (callback) => {
    // In a maintenance handoff a client takes over the connector of a duplicate, so it is claimed for each attempt.
    Reflect.get(client, 'connector').connect = openSocket
    return connect(callback)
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
