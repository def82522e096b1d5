import { isDeepStrictEqual } from 'node:util'
import type { Callback, Cluster, Redis, RedisOptions } from 'ioredis'
import { withDeadline } from '../deadline'
import { Pipeline } from '../pipeline'
import type { Client } from '../topology'
import { close, isClosed } from './ioredis-fixes'
import { openClient } from './open'
import { type ClientSettings, type CreateRedisOptions, parseClientSettings } from './options'

const QUIT_TIMEOUT_MS = 1000

const openClients = new Map<Client, ClientSettings>()

/** A client for one server or for Sentinel. */
export type RedisClient = Redis

type ClusterSettings = CreateRedisOptions & Required<Pick<CreateRedisOptions, 'cluster'>>

/**
 * Returns an ioredis client that can be used at once: the same one for the same settings, until it is closed.
 * With no address it uses `REDIS_URL`, else 127.0.0.1:6379.
 *
 * @example
 * createRedis('rediss://user:password@host:6380/2', { tls: { ca } })
 * createRedis(url, { credentials: async () => ({ username, password: await getToken() }) })
 * createRedis({ cluster: [{ host, port }] })
 * createRedis({ sentinels: [{ host, port }], name: 'main' })
 */
export function createRedis(options: ClusterSettings): Cluster
export function createRedis(options?: CreateRedisOptions): Redis
export function createRedis(url: string | undefined, options?: CreateRedisOptions): Redis
export function createRedis(first?: string | CreateRedisOptions, second?: CreateRedisOptions): Client {
  const optionsOnly = typeof first === 'object' && second === undefined && !(first instanceof URL)
  const settings = optionsOnly ? parseClientSettings(undefined, first) : parseClientSettings(first ?? undefined, second)
  for (const [client, known] of openClients) {
    if (isClosed(client)) openClients.delete(client)
    else if (isDeepStrictEqual(known, settings)) return client
  }

  const client = openClient(settings)
  client.quit = boundedQuit(client, settings.server)
  openClients.set(client, settings)
  return client
}

/**
 * A `quit` that gives up what the process holds, lets the kit's calls end, and takes a second at most. ioredis's own waits for ever on a frozen server,
 * and may go on reconnecting to a dead one.
 */
function boundedQuit(client: Client, { sentinels }: RedisOptions): Client['quit'] {
  const quit = client.quit.bind(client)
  return async (callback?: Callback<'OK'>) => {
    openClients.delete(client)
    await withDeadline(QUIT_TIMEOUT_MS, async () => {
      await Pipeline.finish(client)
      await (client.status === 'wait' ? close(client) : quit())
    }).catch(() => close(client))
    // ioredis 5 leaves its subscriptions to the Sentinels open.
    if (sentinels) client.disconnect()
    callback?.(null, 'OK')
    return 'OK' as const
  }
}
