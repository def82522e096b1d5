// The ways in which an app reaches Redis. Each app has servers of its own, so their work is that app's alone.
import { once } from 'node:events'
import { type AddressInfo, connect, createServer } from 'node:net'
import path from 'node:path'
import { setTimeout as sleep } from 'node:timers/promises'
import { Redis } from 'ioredis'

const SLOTS = 16_384

interface Server {
  url: string
  port: number
  child: { pid: number }
}

const servers: {
  freePort(): Promise<number>
  startRedis(options?: { port?: number; args?: string[] }): Promise<Server>
  startPostgres(): Promise<Server>
  stopServers(): Promise<void>
} = require(path.resolve('scripts/servers.js'))

export const { startPostgres, stopServers } = servers

export interface Deployment {
  /** Where the app connects. */
  url: string
  isCluster: boolean
  /** A direct connection to each server. */
  clients: Redis[]
  pids: number[]
}

export const DEPLOYMENTS = {
  local: async () => deployment([await servers.startRedis()]),
  distant: async () => {
    const server = await servers.startRedis()
    return { ...deployment([server]), url: await startDelayingProxy(server) }
  },
  cluster: async () => formCluster([await startClusterNode(), await startClusterNode(), await startClusterNode()]),
}

function deployment(nodes: Server[]): Deployment {
  return {
    url: nodes[0]?.url as string,
    isCluster: nodes.length > 1,
    clients: nodes.map(({ url }) => new Redis(url, { retryStrategy: null })),
    pids: nodes.map(({ child }) => child.pid),
  }
}

/** Holds each reply for a timer of 1 ms. Resolves with the proxy's URL. */
async function startDelayingProxy({ port }: Server): Promise<string> {
  const proxy = createServer({ noDelay: true }, (app) => {
    const redis = connect({ host: '127.0.0.1', port, noDelay: true })
    app.on('error', () => redis.destroy()).pipe(redis)
    redis.on('error', () => app.destroy()).on('data', (chunk) => setTimeout(() => app.write(chunk), 1))
  })
  await once(proxy.listen(0, '127.0.0.1').unref(), 'listening')
  return `redis://127.0.0.1:${(proxy.address() as AddressInfo).port}`
}

async function startClusterNode(): Promise<Server> {
  // The nodes talk to each other on a port 10,000 above their own.
  const port = await servers.freePort()
  return port > 55_535 ? startClusterNode() : servers.startRedis({ port, args: ['--cluster-enabled', 'yes'] })
}

async function formCluster(nodes: Server[]): Promise<Deployment> {
  const cluster = deployment(nodes)
  const slots = Array.from({ length: SLOTS }, (_, slot) => slot)
  const share = Math.ceil(SLOTS / nodes.length)
  for (const [index, client] of cluster.clients.entries()) {
    await client.cluster('ADDSLOTS', slots.slice(index * share, (index + 1) * share))
    for (const { port } of nodes) await client.cluster('MEET', '127.0.0.1', port)
  }
  for (const client of cluster.clients) {
    while (!(await client.cluster('INFO')).includes('cluster_state:ok')) await sleep(100)
  }
  return cluster
}

export async function redisVersion(): Promise<string | undefined> {
  const { clients } = await DEPLOYMENTS.local()
  const info = await clients[0]?.info('server')
  await stopServers()
  return info?.match(/redis_version:(\S+)/)?.[1]
}

/** What the servers have done since they started. Commands include those that scripts call. */
export async function redisCounts({ clients }: Deployment) {
  const info = (await Promise.all(clients.map((client) => client.info()))).join()
  const total = (field: string) =>
    [...info.matchAll(new RegExp(`^${field}:([\\d.]+)`, 'gm'))].reduce((sum, [, value]) => sum + Number(value), 0)
  return {
    seconds: total('used_cpu_(?:sys|user)'),
    commands: total('total_commands_processed'),
    changes: total('rdb_changes_since_last_save'),
  }
}

/** The sizes of a sample of keys, by their kind. */
export async function keyBytes({ clients: [client] }: Deployment): Promise<Map<string, number[]>> {
  const sizes = new Map<string, number[]>()
  for (const key of (await client?.scan(0, 'COUNT', 1000))?.[1] ?? []) {
    const kind = key.match(/^(erk:)?[a-z\d]*/i)?.[0] || 'url'
    sizes.set(kind, [...(sizes.get(kind) ?? []), Number(await client?.memory('USAGE', key))])
  }
  return sizes
}
