// The checks of what the servers say about themselves.

import type { ScopedClient } from '../../redis/scoped-client'
import { readInfo, sampleKeys } from '../../redis/sharding'
import { mastersOf } from '../../redis/topology'
import { type Finding, fail, pass, type Target, unknown, warn } from './check'

/** The fields of INFO, and the setting `save`. What the server does not tell is missing. */
export type Info = Partial<Record<string, string>>

const WORST_FIRST = ['fail', 'warn', 'unknown', 'pass']
const FORBIDDEN = unknown('the server forbids INFO, or leaves this out')

/** Resolves with the facts of each master. */
export async function readServers({ client, refusesHandshake }: Target, redis: ScopedClient): Promise<Info[]> {
  if (refusesHandshake || (await redis.isShardedBehindAddress().catch(() => false))) {
    const keys = sampleKeys((random) => redis.key('info', random))
    const texts = await Promise.all(keys.map((key) => redis.evalScript(readInfo, [key], ['default']).catch(() => '')))
    const shards = new Map(texts.map(parseInfo).map((info) => [info.run_id, info]))
    if (refusesHandshake || !shards.has(undefined)) return [...shards.values()]
  }
  return Promise.all(
    mastersOf(client).map(async (master) => {
      const [text, setting] = await Promise.all([
        master.info().catch(() => ''),
        master.config('GET', 'save').catch(() => []),
      ])
      return { ...parseInfo(text), save: (setting as string[])[1] }
    }),
  )
}

export function parseInfo(text: string): Info {
  return Object.fromEntries([...text.matchAll(/^(\w+):(.*)$/gm)].map(([, name, value]) => [name, value]))
}

/** The finding for the server on which a check comes out worst. */
export function worstOf(servers: Info[], check: (info: Info) => Finding): Finding {
  const rank = ({ status }: Finding) => WORST_FIRST.indexOf(status)
  return servers.map(check).sort((a, b) => rank(a) - rank(b))[0] ?? FORBIDDEN
}

export function checkVersion({ redis_version: version, valkey_version: valkey }: Info): Finding {
  if (!version) return FORBIDDEN
  if (version.localeCompare('6.2', 'en', { numeric: true }) < 0)
    return fail(`Redis ${version} is too old`, 'Upgrade to Redis 6.2 or later')
  return pass(valkey ? `Valkey ${valkey}` : `Redis ${version}`)
}

export function checkEviction({ maxmemory_policy: policy }: Info): Finding {
  if (!policy) return FORBIDDEN
  if (policy === 'noeviction') return pass(policy)
  return warn(
    `${policy}: a full Redis would sign users out and reset their limits`,
    'Set maxmemory-policy to noeviction, unless this Redis holds only caches',
  )
}

export function checkPersistence({ aof_enabled: appendOnly, save }: Info): Finding {
  if (appendOnly === '1') return pass('an append-only file')
  if (appendOnly === undefined) return FORBIDDEN
  if (save === undefined)
    return unknown('no append-only file, and the server forbids CONFIG GET, which tells of snapshots')
  if (save === '') return pass('none: a restart signs everybody out, and brings no session back')
  return warn(
    'snapshots only: a crash brings back the sessions and entries that ended since the last one',
    'Set appendonly to yes, or save to ""',
  )
}

export function checkReplicas({ role, connected_slaves: replicas }: Info): Finding {
  if (role === 'slave') return fail('this address is a replica, which refuses writes', "Use the primary's address")
  if (!replicas) return FORBIDDEN
  if (replicas === '0') return pass('none, so no failover can undo a logout')
  return pass(`${replicas} connected. With waitForReplicas: ${replicas}, no failover can undo a logout`)
}
