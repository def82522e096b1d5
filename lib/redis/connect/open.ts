import { Cluster, Redis } from 'ioredis'
import type { Client } from '../topology'
import { CredentialsProvider } from './credentials'
import { SAFE_CLUSTER_OPTIONS, SAFE_OPTIONS, safeNodeOptions } from './duplicate'
import { applyFixes } from './ioredis-fixes'
import type { ClientSettings } from './options'
import { openPrepared, prepare } from './prepare'
import { withServerName } from './tls'

/** A failover has made the client's server a replica. The next connection finds the new master. */
const isOnReplica = ({ message }: Error) => /\bREADONLY\b/.test(message)

/** Makes an ioredis client with the kit's defaults. */
export function openClient({ server, cluster, credentials }: ClientSettings): Client {
  const options = { connectTimeout: 2000, reconnectOnError: isOnReplica, ...server }
  const provider = credentials && new CredentialsProvider(credentials, options.connectTimeout)
  let client: Client
  if (cluster) {
    const redisOptions = { ...safeNodeOptions({}), ...options, lazyConnect: true }
    client = new Cluster(structuredClone(cluster.nodes), { ...SAFE_CLUSTER_OPTIONS, ...cluster.options, redisOptions })
    prepare(client, provider)
  } else {
    // ioredis adds the Sentinels that it discovers to the list it was given.
    const place = server.sentinels ? { sentinels: [...server.sentinels] } : { tls: withServerName(server) }
    const create = (lazy: object) => new Redis({ ...SAFE_OPTIONS, ...options, ...place, ...lazy })
    client = openPrepared(create, server.lazyConnect, provider)
  }
  applyFixes(client)
  return client
}
