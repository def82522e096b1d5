// The checks of how a call reaches its server: topology, key routing and round-trip time.

import { NO_HANDSHAKE_ADVICE } from '../../redis/connect/handshake'
import { type CommonSettings, ScopedClient } from '../../redis/scoped-client'
import { countKeys, sampleKeys, writeMarker } from '../../redis/sharding'
import { isCluster, mastersOf } from '../../redis/topology'
import { performance } from '../../shared/timers'
import { describeError, type Finding, fail, pass, type Target, unknown, warn } from './check'
import type { Info } from './server-checks'

const ROUND_TRIPS = 5

export async function checkTopology({ client, refusesHandshake, common }: Target, servers: Info[]): Promise<Finding> {
  if (isCluster(client))
    return pass(`a Cluster of ${mastersOf(client).length} masters. Connect with createRedis({ cluster: [address] })`)
  if (servers[0]?.redis_mode === 'sentinel')
    return fail('this address is a Sentinel, which holds no keys', "Give doctor the master's URL")
  const shards = servers.length > 1 ? `${servers.length} shards` : 'its shards'
  if (refusesHandshake) {
    return warn(
      `a proxy such as twemproxy before ${shards}, which hangs up on ioredis's handshake`,
      NO_HANDSHAKE_ADVICE,
    )
  }
  if (servers.length > 1) return pass(`${shards} behind one address`)
  const keys = sampleKeys((random) => common.prefix + random)
  const refusesSlots = await client.exists(keys).then(
    () => false,
    (error: Error) => error.message.includes('CROSSSLOT'),
  )
  return pass(refusesSlots ? 'sharded behind one address: it refuses a command across slots' : 'one server')
}

export async function checkRouting(settings: CommonSettings): Promise<Finding> {
  try {
    if (await keysMeet(settings)) return pass('the keys that one script needs lie on one shard')
    if (settings.hashTag === 'first' && (await keysMeet({ ...settings, hashTag: 'last' })))
      return fail("the server hashes a key's last {...}", "Give every part hashTag: 'last', and doctor --hash-tag last")
    return fail(
      'the server ignores the {...} in a key',
      'Turn on hash tags. For twemproxy, set hash_tag: "{}" in the pool',
    )
  } catch (error) {
    return unknown(describeError(error))
  }
}

/** Writes pairs of keys one by one, and asks whether a script finds both of each pair. */
async function keysMeet(settings: CommonSettings): Promise<boolean> {
  const redis = new ScopedClient(settings)
  const pairsMeet = sampleKeys(String).map(async (tag) => {
    const pair: [string, string] = [redis.key('pair', tag, 'first'), redis.key('pair', tag, `second-${tag}`)]
    for (const key of pair) await redis.evalScript(writeMarker, [key])
    const found = await redis.evalScript(countKeys, pair).catch((error: Error) => {
      if (!error.message.includes('different shards')) throw error
    })
    if (found === pair.length) return true
    for (const key of pair)
      if (!(await redis.evalScript(countKeys, [key])))
        throw new Error('a key vanished at once, as on a Redis that is full')
    return false
  })
  return !(await Promise.all(pairsMeet)).includes(false)
}

/** The median time of a PING, to the master that is farthest away. */
export async function checkRoundTrip({ client, timeout }: Target): Promise<Finding> {
  const medians = mastersOf(client).map(async (master) => {
    const times: number[] = []
    while (times.length < ROUND_TRIPS) {
      const startedAt = performance.now()
      // A refusal takes a round trip as well.
      await master.ping().catch(() => {})
      times.push(performance.now() - startedAt)
    }
    return times.sort((a, b) => a - b)[ROUND_TRIPS >> 1] ?? 0
  })
  const roundTripMs = Math.max(...(await Promise.all(medians)))
  const detail = `${roundTripMs.toFixed(1)} ms, against a timeout of ${timeout} ms`
  const fix = `Run the app nearer to Redis, or raise timeout (and doctor's --timeout) to ${Math.ceil(roundTripMs * 5)} ms`
  if (roundTripMs >= timeout) return fail(detail, fix)
  return roundTripMs > timeout / 4 ? warn(detail, fix) : pass(detail)
}
