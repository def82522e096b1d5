import { type CommonOptions, commonOptions, ScopedClient } from '../redis/scoped-client'
import { defineScript } from '../redis/script'
import { badOption, type Duration, optional, parseOptions, period, storedName } from '../shared/validate'
import { defineWriteWithTtl, type Label, parseLabel } from './shared'

export interface UniqueCounterOptions extends CommonOptions {
  /** Counters with the same name share their keys, across all processes. */
  name: string
  /**
   * How long each key lasts after its first member. The next member then starts a new count.
   * @default for ever
   */
  ttl?: Duration | undefined
}

export interface UniqueCounter {
  /** Records that these members were seen under `key`. */
  add(key: Label, ...members: Label[]): Promise<void>
  /** Estimates how many distinct members were seen under any of the keys (1,000 at most). */
  count(...keys: Label[]): Promise<number>
}

/** The most members or keys in one command. Redis is blocked while a command runs, so each is kept short. */
const MAX_PER_COMMAND = 1000

const addScript = defineWriteWithTtl('PFADD')

/** KEYS: the HyperLogLogs. ARGV: none. Returns the estimated size of their union. */
const countScript = defineScript<number>(`return redis.call('PFCOUNT', unpack(KEYS))`, { idempotent: true })

/**
 * Counts distinct members with a HyperLogLog: about 12 kB a key however many there are, with a standard error of 0.81%.
 *
 * @example
 * const visitors = uniqueCounter({ redis, name: 'visitors', ttl: '30d' })
 * await visitors.add('monday', user.id)
 * await visitors.count('monday', 'tuesday') // a visitor who came on both days counts once
 */
export function uniqueCounter(options: UniqueCounterOptions): UniqueCounter {
  const settings = parseOptions('uniqueCounter()', options, {
    ...commonOptions,
    name: storedName,
    ttl: optional(period, 0),
  })
  const redis = new ScopedClient(settings)
  // The name is the hash tag, so on Cluster all the keys share a slot and PFCOUNT can combine any of them.
  const toRedisKey = (key: Label) => redis.key('uc1', settings.name, parseLabel(key, 'uniqueCounter key'))

  return {
    async add(key, ...members) {
      const redisKey = toRedisKey(key)
      const labels = members.map((member) => parseLabel(member, 'uniqueCounter add() member'))
      for (let start = 0; start < labels.length; start += MAX_PER_COMMAND) {
        await redis.evalScript(addScript, [redisKey], [settings.ttl, ...labels.slice(start, start + MAX_PER_COMMAND)])
      }
    },

    async count(...keys) {
      if (keys.length > MAX_PER_COMMAND) {
        throw badOption('The number of keys in uniqueCounter count()', `${MAX_PER_COMMAND} at most`, keys.length)
      }
      const [first, ...rest] = keys.map(toRedisKey)
      return first === undefined ? 0 : redis.evalScript(countScript, [first, ...rest])
    },
  }
}
