import { escapePattern } from '../../redis/keys'
import { type CommonOptions, commonOptions, ScopedClient } from '../../redis/scoped-client'
import { defineScript } from '../../redis/script'
import { KitError } from '../../shared/errors'
import { oneOf, optional, parseOptions, storedName } from '../../shared/validate'
import type { Data } from '../data'
import { toOldJson } from './convert'
import { createSessionSource } from './move-all'
import type { OldSession, Phase, SessionSource, Source, SourceWrites } from './source'

export interface ConnectRedisSessionsOptions extends Pick<CommonOptions, 'redis' | 'timeout'> {
  /** `'prepare'` while instances with connect-redis still serve, then `'move'`. */
  phase: Phase
  /**
   * The `prefix` that connect-redis was given.
   * @default 'sess:'
   */
  prefix?: string | undefined
}

const sourceOptions = {
  redis: commonOptions.redis,
  timeout: commonOptions.timeout,
  prefix: optional(storedName, 'sess:'),
  phase: oneOf('prepare', 'move'),
}

/**
 * The sessions that connect-redis stored, for the `migrateFrom` option.
 * @example
 * app.use(session({ redis, secret, migrateFrom: connectRedisSessions({ redis, phase: 'move' }) }))
 */
export function connectRedisSessions(options: ConnectRedisSessionsOptions): SessionSource {
  const { phase, ...settings } = parseOptions('connectRedisSessions()', options, sourceOptions)
  return createSessionSource(
    new ConnectRedisStore(new ScopedClient({ ...settings, hashTag: 'first', onError: undefined }), phase),
  )
}

const setup = `
  -- A move of version 0.1.0 that was cut short has left its lock before the JSON.
  local function readJson(key)
    local value = redis.call('TYPE', key).ok == 'string' and redis.call('GET', key)
    return value and (string.match(value, '^!%d+!(.*)') or value)
  end`

/** KEYS: the session. Returns its JSON and PTTL, or nil. */
const readScript = defineScript<[json: string, pttl: number] | null>(
  `local json = readJson(KEYS[1])
  return json and { json, redis.call('PTTL', KEYS[1]) }`,
  { setup, idempotent: true },
)

/**
 * KEYS: the session. ARGV: the expected JSON or '' for a new session, the new JSON, a TTL or '' to keep the present one.
 * Returns 1, or nil if the session is gone or has changed.
 */
const writeScript = defineScript<1 | null>(
  `local key, expected, json, ttl = KEYS[1], ARGV[1], ARGV[2], tonumber(ARGV[3])
  if expected ~= '' then
    if readJson(key) ~= expected then return false end
    ttl = ttl or redis.call('PTTL', key)
    -- After PEXPIRE, a full Redis accepts the write of a sign-out. The SET then gives the key its real expiry, or none.
    redis.call('PEXPIRE', key, '60000')
  end
  if ttl < 0 then redis.call('SET', key, json) else redis.call('SET', key, json, 'PX', int(math.max(1, ttl))) end
  return 1`,
  { setup },
)

/** KEYS: the session. ARGV: its TTL. Returns nothing. A Redis that refuses writes slides nothing. */
const slideScript = defineScript(`redis.pcall('PEXPIRE', KEYS[1], ARGV[1])`, { idempotent: true })

/**
 * KEYS: any key on the shard to scan. It only routes the call. ARGV: SCAN's cursor, pattern and count.
 * Returns the next cursor and the keys.
 */
const scanScript = defineScript<[string, string[]]>(
  `return redis.call('SCAN', ARGV[1], 'MATCH', ARGV[2], 'COUNT', ARGV[3])`,
  { idempotent: true },
)

/** The sessions that connect-redis wrote: one JSON string for each. That JSON is also the session's revision. */
class ConnectRedisStore implements Source, SourceWrites {
  readonly writes: SourceWrites | undefined
  readonly timeout: number

  constructor(
    private readonly redis: ScopedClient,
    phase: Phase,
  ) {
    this.writes = phase === 'prepare' ? this : undefined
    this.timeout = redis.timeout
  }

  async get(ids: string[]): Promise<OldSession[]> {
    const replies = await Promise.all(ids.map((id) => this.redis.evalScript(readScript, [this.#key(id)])))
    return ids.flatMap((id, index) => {
      const [json, pttl = 0] = replies[index] ?? []
      return json === undefined
        ? []
        : { id, parseData: () => JSON.parse(json), ttlMs: pttl < 0 ? null : pttl, revision: json }
    })
  }

  async delete(ids: string[], replicas?: number): Promise<void> {
    await Promise.all(ids.map((id) => this.redis.unlink(this.#key(id))))
    for (const id of replicas ? ids : []) await this.redis.waitForReplicas(this.#key(id), replicas ?? 0)
  }

  async *scan(pageSize: number): AsyncIterable<OldSession[]> {
    const { prefix } = this.redis
    const pattern = `${escapePattern(prefix)}*`
    // A Cluster client does not know its shards until it has connected, so one call is made first.
    await this.get([''])
    if (await this.redis.isShardedBehindAddress()) {
      const message =
        "connect-redis's sessions cannot be listed, because this Redis has several shards behind one address. " +
        'Give connectRedisSessions() a Cluster client, or remove migrateFrom once the old sessions have expired'
      throw new KitError('ERK_CANNOT_LIST', message)
    }
    for (const shardKey of this.redis.keyOnEachShard()) {
      let cursor = '0'
      do {
        const [nextCursor, keys] = await this.redis.evalScript(scanScript, [shardKey], [cursor, pattern, pageSize])
        if (keys.length) yield await this.get(keys.map((key) => key.slice(prefix.length)))
        cursor = nextCursor
      } while (cursor !== '0')
    }
  }

  create(id: string, data: Data, ttlMs: number): Promise<string | undefined> {
    return this.replace(id, '', data, ttlMs)
  }

  async replace(id: string, revision: string, data: Data, ttlMs?: number): Promise<string | undefined> {
    const json = toOldJson(data)
    return (await this.redis.evalScript(writeScript, [this.#key(id)], [revision, json, ttlMs ?? ''])) ? json : undefined
  }

  async slide(id: string, ttlMs: number): Promise<void> {
    await this.redis.evalScript(slideScript, [this.#key(id)], [ttlMs])
  }

  #key(id: string): string {
    return this.redis.prefix + id
  }
}
