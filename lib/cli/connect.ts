import { once } from 'node:events'
import { NO_HANDSHAKE } from '../redis/connect/handshake'
import { close } from '../redis/connect/ioredis-fixes'
import { openClient } from '../redis/connect/open'
import type { ClientSettings } from '../redis/connect/options'
import { withDeadline } from '../redis/deadline'
import { isOutage, isReply } from '../redis/errors'
import { sampleKeys } from '../redis/sharding'
import type { Client } from '../redis/topology'

const CONNECT_TIMEOUT_MS = 4000

/** Connects in the way that the address needs: to one server, through a proxy such as twemproxy, or to a whole Cluster. */
export async function connect(server: ClientSettings['server'], prefix: string) {
  let refusesHandshake = false
  const client = await open({ server }).catch(async (error: Error) => {
    if (isReply(error) || error.name === 'Timeout') throw error
    refusesHandshake = true
    return open({ server: { ...server, ...NO_HANDSHAKE } })
  })
  const refusal = await findRefusal(client, prefix)
  if (/unknown command/.test(refusal)) return { client, refusesHandshake, sentinelMasters: await listMasters(client) }
  if (!refusal.startsWith('MOVED ')) return { client, refusesHandshake }
  close(client)
  const { host, port } = server
  return {
    client: await open({ server, cluster: { nodes: [{ host, port }], options: { enableReadyCheck: false } } }),
    refusesHandshake,
  }
}

async function open(settings: ClientSettings): Promise<Client> {
  const client = openClient(settings)
  // ioredis tells a command only "max retries", and gives the reason as an event.
  let reason: Error | undefined
  client.on('error', (error: Error & { lastNodeError?: Error }) => {
    reason = error.lastNodeError ?? error
  })
  try {
    // A Cluster would send a PING to any node, which may be the one that is out.
    await withDeadline<unknown>(CONNECT_TIMEOUT_MS, () => (client.isCluster ? once(client, 'ready') : client.ping()))
  } catch (error) {
    // A user who may not PING has still logged in.
    if (isReply(error as Error) && !isOutage(error as Error) && client.status === 'ready' && !reason) return client
    close(client)
    throw reason ?? error
  }
  return client
}

/**
 * Why the server refuses to read some keys, or ''. A Sentinel has no GET, and a Cluster's node redirects the keys of
 * other nodes. A managed Redis that only claims to be a Cluster serves them all.
 */
async function findRefusal(client: Client, prefix: string): Promise<string> {
  const reads = sampleKeys((random) => prefix + random).map((key) => client.get(key))
  const results = await withDeadline(CONNECT_TIMEOUT_MS, () => Promise.allSettled(reads))
  const messages = results.flatMap((result) => (result.status === 'rejected' ? String(result.reason.message) : []))
  return messages.find((message) => message.startsWith('MOVED ')) ?? messages[0] ?? ''
}

/** The masters that a Sentinel watches, or undefined for another kind of server. */
async function listMasters(client: Client): Promise<string[] | undefined> {
  const masters = await withDeadline(CONNECT_TIMEOUT_MS, () => client.call('SENTINEL', 'MASTERS')).catch(() => {})
  return (masters as string[][] | undefined)?.map((fields) => {
    const field = (name: string) => fields[fields.lastIndexOf(name) + 1]
    return `${field('ip')}:${field('port')} (${field('name')})`
  })
}
