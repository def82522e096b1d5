// Scripts for asking about the deployment. Behind a proxy, a script is the only way to reach the shard of a given key.
import { defineScript } from '../script'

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
