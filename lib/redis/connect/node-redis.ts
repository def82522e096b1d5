// Clients of the `redis` package. The kit sends nothing on one: it reads its settings, and follows its life.
import { type EventEmitter, errorMonitor } from 'node:events'
import type { ClusterOptions, RedisOptions } from 'ioredis'
import { getOrAdd } from '../../shared/maps'
import { badOption } from '../../shared/validate'
import type { Client } from '../topology'
import type { Credentials, CredentialsFunction } from './credentials'
import { NO_HANDSHAKE } from './handshake'
import { close, reopenLazily } from './ioredis-fixes'
import { openClient } from './open'
import type { ClientSettings } from './options'
import { parseUrl } from './url'

/** A client from `createClient` or `createCluster` of the `redis` package. */
export interface NodeRedisClient {
  readonly isOpen: boolean
  connect(): Promise<unknown>
}

type Provider =
  | { type: 'async-credentials-provider'; credentials(): Promise<Partial<Credentials>> }
  | {
      type: 'streaming-credentials-provider'
      subscribe(listener: { onNext(): void; onError(): void }): Promise<[Partial<Credentials>, { dispose(): void }]>
    }

interface ServerOptions extends Partial<Credentials> {
  url?: string
  socket?: { host?: string; port?: number; path?: string; family?: number; connectTimeout?: number; tls?: boolean }
  credentialsProvider?: Provider
  database?: number
  name?: string
  keyPrefix?: string | Buffer
  disableClientInfo?: boolean
}

interface Internals extends NodeRedisClient, EventEmitter {
  /** The client itself, where this object is a view of it such as `withTypeMapping` returns. */
  _self?: Internals
  options?: ServerOptions
  _options?: {
    rootNodes?: ServerOptions[]
    defaults?: ServerOptions
    nodeAddressMap?: ClusterOptions['natMap']
    keyPrefix?: string | Buffer
  }
}

const parents = new WeakMap<Internals, Client>()

/**
 * Returns an ioredis client with the same settings, which is closed whenever `given` is. It never connects: like any
 * client that a part is given, it is only the parent of the kit's own connections.
 */
export function fromNodeRedis(given: NodeRedisClient, name: string): Client {
  const original = (given as Internals)._self ?? (given as Internals)
  return getOrAdd(parents, original, () => {
    const parent = openClient(readSettings(original, name))
    const follow = () => (original.isOpen ? reopenLazily(parent) : close(parent))
    // A client that gives up reconnecting only emits an error. A plain 'error' listener would hide that from the app.
    for (const event of ['connect', 'end', 'disconnect', errorMonitor]) original.on(event, follow)
    return parent
  })
}

function readSettings(client: Internals, name: string): ClientSettings {
  const { rootNodes, defaults, nodeAddressMap, keyPrefix } = client._options ?? {}
  if (rootNodes) {
    const each = rootNodes.map((node) =>
      readServer({ keyPrefix, ...defaults, ...node, socket: { ...defaults?.socket, ...node.socket } }, name),
    )
    const nodes = each.map(({ server: { host, port } }) => ({ host, port }))
    const options = { lazyConnect: true, natMap: nodeAddressMap }
    if (each[0]) return { ...each[0], cluster: { nodes, options } }
  }
  // Version 4 has no options for a client that was given none.
  if ('options' in client) return readServer(client.options ?? {}, name)
  throw badOption(
    name,
    "from the redis package's createClient() or createCluster() (version 5 or later). A client from createSentinel() or " +
      'createClientPool() hides its settings: give them to createRedis(), as in createRedis({ sentinels, name })',
  )
}

function readServer(options: ServerOptions, name: string): ClientSettings {
  const { url, socket = {}, credentialsProvider, disableClientInfo } = options
  // A client has parsed its URL into its other options. A Cluster's nodes have not.
  const fromUrl = url && !socket.host && !socket.path ? parseUrl(url, `${name}'s URL`) : {}
  const { host = fromUrl.host, port = fromUrl.port, path, family, connectTimeout = 5000, tls, ...tlsOptions } = socket
  const server: RedisOptions = {
    host: host ?? 'localhost',
    port,
    path,
    family,
    connectTimeout,
    tls: tls || fromUrl.tls ? tlsOptions : undefined,
    db: options.database,
    username: fromUrl.username ?? options.username,
    password: fromUrl.password ?? options.password,
    connectionName: options.name,
    keyPrefix: options.keyPrefix?.toString(),
    lazyConnect: true,
    // Behind a proxy that refuses HELLO, CLIENT and INFO, the app has had to set disableClientInfo.
    ...(disableClientInfo && NO_HANDSHAKE),
  }
  return { server, credentials: credentialsProvider && toFunction(credentialsProvider) }
}

function toFunction(provider: Provider): CredentialsFunction {
  return async () => {
    const { username, password = '' } = await currentCredentials(provider)
    return { username, password }
  }
}

async function currentCredentials(provider: Provider): Promise<Partial<Credentials>> {
  if (provider.type === 'async-credentials-provider') return provider.credentials()
  const [credentials, subscription] = await provider.subscribe({ onNext() {}, onError() {} })
  subscription.dispose()
  return credentials
}
