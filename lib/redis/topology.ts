import slotOfKey from 'cluster-key-slot'
import type { Cluster, Redis } from 'ioredis'

export type Client = Redis | Cluster

export function isCluster(client: Client): client is Cluster {
  return client.isCluster
}

/** Keys with the same slot may meet in one script. */
export function slotOf(client: Client, key: string): number {
  return isCluster(client) ? slotOfKey(key) : 0
}

/** The address of the Cluster master that serves a slot. Empty where there is one master, or none is known yet. */
export function shardOf(client: Client, slot: number): string {
  return (isCluster(client) && client.slots[slot]?.[0]) || ''
}

export function mastersOf(client: Client): Redis[] {
  return isCluster(client) ? client.nodes('master') : [client]
}

export function masterOf(client: Client, key: string): Redis | undefined {
  if (!isCluster(client)) return client
  const shard = shardOf(client, slotOfKey(key))
  return mastersOf(client).find(({ options }) => `${options.host}:${options.port}` === shard)
}

export function nearest(client: Client, candidates: [string, ...string[]], key: string): string {
  const shard = shardOf(client, slotOf(client, key))
  return candidates.find((candidate) => shardOf(client, slotOf(client, candidate)) === shard) ?? candidates[0]
}

/** Enough numbered keys to hit a shard that has a single slot. */
const MOST_TRIES = 200_000

export function keyOnEachShard(client: Client, prefix: string): string[] {
  const spreads = isCluster(client) && !/\{.+\}/.test(prefix)
  const shards = spreads ? new Set(client.slots.flatMap((nodes) => nodes.slice(0, 1))).size : 1
  const keys = new Map<string, string>()
  for (let n = 0; keys.size < shards && n < MOST_TRIES; n++) {
    keys.set(shardOf(client, slotOf(client, prefix + n)), prefix + n)
  }
  return [...keys.values()]
}

/** Drops a connection that is dead or leads to a former master. ioredis then makes a new one. */
export function hangUp(master: Redis | undefined): void {
  if (master?.stream && !master.stream.connecting) master.stream.destroy()
}

/** A Cluster client hears of a failover only by asking. */
export function refreshSlots(client: Client): void {
  if (isCluster(client) && client.status === 'ready') client.refreshSlotsCache()
}

export function addressOf(client: Client): string {
  if (isCluster(client)) return "the Cluster's addresses"
  const { sentinels, name, path, host, port } = client.options
  return sentinels ? `the Sentinel master ${name}` : (path ?? `${host}:${port}`)
}
