import { once } from 'node:events'
import type { KitError } from '../shared/errors'
import { optional, parseOptions } from '../shared/validate'
import { isClosed } from './connect/ioredis-fixes'
import { withDeadline } from './deadline'
import { closedError, withoutData } from './errors'
import { parsePrefix } from './keys'
import { type Lane, Pipeline } from './pipeline'
import { type CommonOptions, commonOptions } from './scoped-client'
import { defineScript } from './script'
import { SAMPLE_KEYS, writeMarker } from './sharding'
import { type Client, isCluster, keyOnEachShard } from './topology'

export interface HealthOptions extends Pick<CommonOptions, 'timeout'> {
  /**
   * Where the check may write a scratch key.
   * @default the prefix of the first part that was given this client, else 'erk:'
   */
  prefix?: string | undefined
}

export interface Health {
  /** `'degraded'` if Redis answers but refuses writes, or if some of its shards do not answer. */
  status: 'up' | 'degraded' | 'down'
  /** What is wrong, for people. It may name Redis's address. */
  reason?: string
}

/** KEYS: a scratch key. Returns '' if Redis takes a write that needs memory, and otherwise its refusal. */
const tryWrite = defineScript<string>(`return redis.pcall('SET', KEYS[1], '', 'PX', '5000').err or ''`, {
  idempotent: true,
})

/**
 * Tries one small write on each shard, on the connection that sessions and limits use. It answers within `timeout`,
 * whatever state Redis is in.
 * @example
 * app.get('/health', async (req, res) => res.json({ redis: (await health(redis)).status }))
 */
export async function health(redis: CommonOptions['redis'], options?: HealthOptions): Promise<Health> {
  const client = commonOptions.redis(redis, "health()'s first argument")
  const settings = parseOptions('health()', options, { timeout: commonOptions.timeout, prefix: optional(parsePrefix) })
  const { timeout } = settings
  if (isClosed(client)) return { status: 'down', reason: closedError().message }
  const pipeline = Pipeline.of(client)
  const withKeyPrefix = (prefix: string) => `${client.options.keyPrefix ?? ''}${prefix}`
  const prefix =
    settings.prefix === undefined ? (pipeline.firstPrefix ?? withKeyPrefix('erk:')) : withKeyPrefix(settings.prefix)
  const lane = pipeline.laneFor(timeout, prefix)

  const results = new Map<string, Health>()
  const check = async (key: string) => {
    results.set(key, { status: 'down', reason: `Redis gave no answer within ${timeout} ms` })
    results.set(key, await checkShard(pipeline, lane, key))
  }
  const { client: main } = pipeline.main
  await withDeadline(timeout, async () => {
    // The shards are known only once the client has connected, and this first check makes it connect.
    if (!lane.sharding || (isCluster(main) && main.status !== 'ready')) {
      const first = check(`${prefix}health:0`)
      await (isCluster(main) ? Promise.race([first, once(main, 'ready').catch(() => first)]) : first)
      if (!isCluster(main) && results.get(`${prefix}health:0`)?.status === 'down') return
    }
    const isSharded = (await pipeline.shardingOf(lane)) !== 'none'
    await Promise.all(scratchKeys(main, `${prefix}health:`, isSharded).map(check))
  }).catch(() => {})

  const shards = [...results.values()]
  const worst = shards.find(({ status }) => status === 'down') ?? shards.find(({ status }) => status !== 'up')
  if (!worst) return { status: 'up' }
  return shards.every(({ status }) => status === 'down') ? worst : { ...worst, status: 'degraded' }
}

async function checkShard(pipeline: Pipeline, lane: Lane, key: string): Promise<Health> {
  try {
    // The breaker is open for a read-only server too, which only a call can tell from a dead one.
    const outage = lane.breaker.errorFor(pipeline.main, key)
    if (outage && !lane.breaker.isAnswering(pipeline.main, key)) throw outage
    const refusal = (await pipeline.callAlone(lane, tryWrite, [key])) as string
    if (!refusal) return { status: 'up' }
    // An ordinary write lets the breaker see the refusal, so that an idle process leaves a demoted master too.
    pipeline.call(lane, writeMarker, [key], []).catch(() => {})
    return degraded(`Redis refuses writes: ${withoutData(new Error(refusal)).message}`)
  } catch (error) {
    const { code, message } = error as KitError
    return code === 'ERK_REDIS_REFUSED' ? degraded(message) : { status: 'down', reason: message }
  }
}

const degraded = (reason: string): Health => ({ status: 'degraded', reason })

/** The shards behind one address cannot be listed, so there the keys are a sample. */
function scratchKeys(client: Client, prefix: string, isSharded: boolean): string[] {
  if (isCluster(client)) return keyOnEachShard(client, prefix)
  return Array.from({ length: isSharded ? SAMPLE_KEYS : 1 }, (_, index) => `${prefix}${index}`)
}
