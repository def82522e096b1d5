import { randomUUID } from 'node:crypto'
import type { KitError } from '../shared/errors'
import type { Keys } from './batch'
import { firstHashTag, lastHashTag } from './keys'
import { defineScript, type Script } from './script'

/** How a deployment picks the shard for a key. `'none'` is one server, which holds every key. */
export type Sharding = 'none' | 'first hash tag' | 'last hash tag' | 'whole key'

/** With two shards, this many random keys all lie on the same one once in eight million tries. */
export const SAMPLE_KEYS = 24

// Behind a proxy, a script is the only way to reach the shard of a given key.

/** KEYS: any key. ARGV: a section. Returns that section of INFO on the key's shard, or '' if the server does not tell. */
export const readInfo = defineScript<string>(
  `local section = ARGV[1]
  local info = redis.pcall('INFO', section)
  return type(info) == 'string' and info or ''`,
  { idempotent: true },
)

/** KEYS: a scratch key, which lasts five seconds. Returns OK. The PEXPIRE comes first so that a full Redis accepts the SET. */
export const writeMarker = defineScript<string>(
  `local marker = KEYS[1]
  redis.call('PEXPIRE', marker, 5000)
  return redis.call('SET', marker, '', 'PX', 5000)`,
  { idempotent: true },
)

/** KEYS: any keys. Returns how many of them exist on the shard that runs the script. */
export const countKeys = defineScript<number>(`return redis.call('EXISTS', unpack(KEYS))`, { idempotent: true })

/** KEYS: any key. Returns the id of the server that ran the script, or '' if that server does not tell. */
const serverId = defineScript<string>(
  `local info = redis.pcall('INFO', 'server')
  return type(info) == 'string' and string.match(info, 'run_id:(%x+)') or ''`,
  { idempotent: true },
)

/** Enough random keys that some lie on different shards, if there are several. */
export function sampleKeys(name: (random: string) => string): Keys {
  return Array.from({ length: SAMPLE_KEYS }, () => name(randomUUID())) as Keys
}

/** Keys that give the same text here are sure to lie on the same shard, so one command may hold them all. */
export function routingKey(sharding: Sharding, key: string): string {
  if (sharding === 'none') return ''
  if (sharding === 'whole key') return key
  return (sharding === 'first hash tag' ? firstHashTag(key) : lastHashTag(key)) ?? key
}

/**
 * Finds out whether one address leads to several servers. A proxy such as twemproxy runs a whole script on the shard of
 * its first key and reports no error, so the kit has to ask before it puts different keys in one script run.
 * `runAlone` sends a script in a command of its own.
 */
export async function detectSharding(
  prefix: string,
  runAlone: (script: Script, keys: Keys) => Promise<unknown>,
): Promise<Sharding> {
  const shareServer = async (name: (random: string) => string) => {
    const keys = sampleKeys((random) => prefix + name(random))
    const ids = new Set(await Promise.all(keys.map((key) => runAlone(serverId, [key]))))
    if (!ids.has('')) return ids.size === 1
    // Without INFO, the test is whether one script sees keys that were written one by one.
    await Promise.all(keys.map((key) => runAlone(writeMarker, [key])))
    return (await runAlone(countKeys, keys)) === keys.length
  }
  try {
    if (await shareServer((random) => `{${random}}`)) return 'none'
    if (await shareServer((random) => `{tag}{${random}}`)) return 'first hash tag'
    return (await shareServer((random) => `{${random}}{tag}`)) ? 'last hash tag' : 'whole key'
  } catch (error) {
    // A server that refuses these scripts will refuse the call as well, with an error that says why.
    if ((error as KitError).code === 'ERK_REDIS_REFUSED') return 'none'
    throw error
  }
}
