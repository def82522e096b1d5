import slotOf from 'cluster-key-slot'
import type { Cluster, Redis, RedisOptions } from 'ioredis'
import { firstHashTag } from './keys'

export type Client = Redis | Cluster

/** Enough numbered keys to hit a shard that has a single slot. */
const MAX_KEY_TRIES = 200_000

export function isCluster(client: Client): client is Cluster {
  return client.isCluster
}

/** The address of the Cluster master that serves a key. Empty where there is one master, or none is known yet. */
export function shardOf(client: Client, key: string): string {
  return (isCluster(client) && client.slots[slotOf(key)]?.[0]) || ''
}

export function mastersOf(client: Client): Redis[] {
  return isCluster(client) ? client.nodes('master') : [client]
}

export function masterOf(client: Client, key: string): Redis | undefined {
  if (!isCluster(client)) return client
  const shard = shardOf(client, key)
  return mastersOf(client).find(({ options }) => `${options.host}:${options.port}` === shard)
}

/** One of `candidates` that lies on the same shard as `key`, or else the first. */
export function keyOnSameShard(client: Client, candidates: [string, ...string[]], key: string): string {
  const shard = shardOf(client, key)
  return candidates.find((candidate) => shardOf(client, candidate) === shard) ?? candidates[0]
}

/** One key under `prefix` for each shard that can hold such a key. */
export function keyOnEachShard(client: Client, prefix: string): string[] {
  const isSpread = isCluster(client) && !firstHashTag(prefix)
  const shardCount = isSpread ? new Set(client.slots.flatMap((nodes) => nodes.slice(0, 1))).size : 1
  const keys = new Map<string, string>()
  for (let n = 0; keys.size < shardCount && n < MAX_KEY_TRIES; n++) keys.set(shardOf(client, prefix + n), prefix + n)
  return [...keys.values()]
}

/** Drops a socket that is dead or leads to a former master. ioredis then opens a new one. */
export function destroySocket(master: Redis | undefined): void {
  if (master?.stream && !master.stream.connecting) master.stream.destroy()
}

/** Makes a Cluster client ask for the slots' masters, which is its only way to learn of a failover. */
export function refreshSlots(client: Client): void {
  if (isCluster(client) && client.status === 'ready') client.refreshSlotsCache()
}

/** The client's address, for an error message. */
export function describeAddress(client: Client): string {
  return isCluster(client) ? "the Cluster's addresses" : describeServer(client.options)
}

export function describeServer({ sentinels, name, path, host, port }: RedisOptions): string {
  return sentinels ? `the Sentinel master ${name}` : (path ?? `${host}:${port}`)
}
