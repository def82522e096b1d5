import type { Cluster, Redis, RedisOptions } from 'ioredis'
import { getOrAdd } from '../../shared/maps'
import { type Client, isCluster } from '../topology'
import { type CredentialsSource, followOptions } from './credentials'
import { authenticateWith, onEachNode, seedHostsOf } from './ioredis-fixes'
import { withServerName } from './tls'

/** The source that a client itself logs in with. The app's clients have none, unless it gave `credentials`. */
const ownSources = new WeakMap<Client, CredentialsSource>()
const followers = new WeakMap<Client, CredentialsSource>()
const preparedClusters = new WeakSet<Cluster>()

/** Where the connections that are opened beside `client` get their credentials. */
export function credentialsOf(client: Client): CredentialsSource {
  return ownSources.get(client) ?? getOrAdd(followers, client, () => followOptions(client))
}

/**
 * Gives the credentials, and on Cluster the TLS server name, to every connection that comes from `client`: its own,
 * its nodes' and its duplicates'. ioredis finds a Cluster's slots on duplicates of the nodes.
 */
export function prepare(client: Client, source: CredentialsSource | undefined): void {
  if (ownSources.has(client)) return
  if (source) ownSources.set(client, source)
  if (isCluster(client)) prepareCluster(client)
  else if (source) prepareServer(client, source)
}

/** Opens a client that is prepared before it first connects, which ioredis would do in its constructor. */
export function openPrepared(
  create: (lazy: { lazyConnect: true }) => Redis,
  lazyConnect: boolean | undefined,
  source: CredentialsSource | undefined,
): Redis {
  const client = create({ lazyConnect: true })
  client.options.lazyConnect = lazyConnect ?? false
  prepare(client, source)
  // A failure reaches the client's commands and its 'error' listeners.
  if (!lazyConnect) client.connect().catch(() => {})
  return client
}

function prepareServer(client: Redis, source: CredentialsSource): void {
  authenticateWith(client, source)
  const duplicate = client.duplicate.bind(client) as (options: RedisOptions) => Redis
  client.duplicate = ((options: RedisOptions = {}) =>
    openPrepared(
      (lazy) => duplicate({ ...options, ...lazy }),
      options.lazyConnect ?? client.options.lazyConnect,
      options.password ? undefined : source,
    )) as Redis['duplicate']
}

function prepareCluster(cluster: Cluster): void {
  if (preparedClusters.has(cluster)) return
  preparedClusters.add(cluster)
  onEachNode(cluster, (node) => {
    node.options.tls = withServerName(node.options, seedHostsOf(cluster))
    prepare(node, ownSources.get(cluster))
  })
  const duplicate = cluster.duplicate.bind(cluster)
  cluster.duplicate = ((...args: Parameters<typeof duplicate>) => {
    const copy = duplicate(...args)
    prepare(copy, ownSources.get(cluster))
    return copy
  }) as Cluster['duplicate']
}
