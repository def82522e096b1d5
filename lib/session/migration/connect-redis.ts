import type { Argument } from '../../redis/batch'
import { type CommonOptions, commonOptions, ScopedClient } from '../../redis/scoped-client'
import { defineScript, type Script } from '../../redis/script'
import { KitError } from '../../shared/errors'
import { sleep } from '../../shared/timers'
import { oneOf, optional, parseOptions, storedName } from '../../shared/validate'
import type { Data } from '../data'
import type { LegacySession, LegacyStore, MoveCallbacks, Phase, SessionSource } from './legacy-store'
import { createSessionSource } from './move-all'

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

const LOCKED = 'locked'
const LOCK_RETRY_MS = 10

// A move locks a session by putting `!<time at which the lock expires>!` before its JSON. The lock cannot be a key of
// its own: connect-redis's keys have no hash tag, so in a Cluster that key would be in another slot.
const setup = `
  -- Returns the session's JSON (false if there is none), and whether the session is locked.
  local function readSession(key)
    local value = redis.call('TYPE', key).ok == 'string' and redis.call('GET', key)
    local lockedUntil, json = string.match(value or '', '^!(%d+)!(.*)')
    return json or value, lockedUntil and tonumber(lockedUntil) > now()
  end`

type SessionReply = [json: string, pttl: number]

/**
 * KEYS: the session.
 * ARGV: none.
 * Returns its JSON and PTTL, or nil.
 */
const readScript = defineScript<SessionReply | null>(
  `local key = KEYS[1]
  local json = readSession(key)
  return json and { json, redis.call('PTTL', key) }`,
  { setup, idempotent: true },
)

/**
 * KEYS: the session.
 * ARGV: how long the lock lasts.
 * Returns the session's JSON and PTTL, nil if there is none, or LOCKED if another move has the lock.
 */
const lockScript = defineScript<SessionReply | null | typeof LOCKED>(
  `local key, lockMs = KEYS[1], ARGV[1]
  local json, locked = readSession(key)
  if locked then return '${LOCKED}' end
  if not json then return false end
  redis.call('SET', key, '!' .. int(now() + tonumber(lockMs)) .. '!' .. json, 'KEEPTTL')
  return { json, redis.call('PTTL', key) }`,
  { setup },
)

/**
 * KEYS: the session.
 * ARGV: 1 to delete the session or 0 to keep it, the JSON that it had when it was locked.
 * Returns 1, or nil if the session has been changed or deleted since, which means that the lock had expired.
 */
const unlockScript = defineScript<1 | null>(
  `local key, shouldDelete, expectedJson = KEYS[1], ARGV[1] == '1', ARGV[2]
  local json = readSession(key)
  if json ~= expectedJson then return false end
  if shouldDelete then redis.call('UNLINK', key) else redis.call('SET', key, json, 'KEEPTTL') end
  return 1`,
  { setup },
)

/**
 * KEYS: the session.
 * ARGV: the expected JSON or '' for any, the new JSON or '' to delete the session, a TTL or '' to keep the present one.
 * Returns 1, nil if the session is gone or has changed, or LOCKED.
 */
const replaceOrDeleteScript = defineScript<1 | null | typeof LOCKED>(
  `local key, expectedJson, newJson, ttlMs = KEYS[1], ARGV[1], ARGV[2], tonumber(ARGV[3])
  local json, locked = readSession(key)
  if locked then return '${LOCKED}' end
  if not json or (expectedJson ~= '' and json ~= expectedJson) then return false end
  if newJson == '' or ttlMs == 0 then return redis.call('UNLINK', key) end
  ttlMs = ttlMs or redis.call('PTTL', key)
  -- After PEXPIRE, a full Redis accepts the write. The SET then gives the key its real expiry, or none.
  redis.call('PEXPIRE', key, '60000')
  if ttlMs < 0 then redis.call('SET', key, newJson) else redis.call('SET', key, newJson, 'PX', int(math.max(1, ttlMs))) end
  return 1`,
  { setup },
)

/**
 * KEYS: the session.
 * ARGV: its JSON, its TTL.
 * Returns nothing.
 */
const createScript = defineScript(
  `local key, json, ttlMs = KEYS[1], ARGV[1], ARGV[2]
  redis.call('SET', key, json, 'PX', int(math.max(1, tonumber(ttlMs))))`,
)

/**
 * KEYS: the session.
 * ARGV: the least TTL that it should have.
 * Returns nothing.
 */
const touchScript = defineScript(
  `local key, ttlMs = KEYS[1], ARGV[1]
  if redis.call('PTTL', key) < tonumber(ttlMs) then redis.call('PEXPIRE', key, ttlMs) end`,
  { idempotent: true },
)

/**
 * KEYS: any key on the shard to scan. It only routes the call.
 * ARGV: SCAN's cursor, pattern and count.
 * Returns the next cursor and the keys.
 */
const scanScript = defineScript<[string, string[]]>(
  `local cursor, pattern, count = ARGV[1], ARGV[2], ARGV[3]
  return redis.call('SCAN', cursor, 'MATCH', pattern, 'COUNT', count)`,
  { idempotent: true },
)

/** The sessions that connect-redis wrote: one JSON string for each. That JSON is also the session's revision. */
class ConnectRedisStore implements LegacyStore {
  readonly unsigned = false

  constructor(
    private readonly redis: ScopedClient,
    readonly phase: Phase,
  ) {}

  async find(id: string): Promise<LegacySession | undefined> {
    const reply = await this.#evalWhenUnlocked(readScript, id)
    return reply ? toLegacySession(id, reply) : undefined
  }

  async touch(id: string, ttlMs: number): Promise<void> {
    await this.#evalWhenUnlocked(touchScript, id, ttlMs)
  }

  async create(id: string, data: Data, ttlMs: number): Promise<string> {
    const json = JSON.stringify(data)
    await this.#evalWhenUnlocked(createScript, id, json, ttlMs)
    return json
  }

  async replaceIfUnchanged(id: string, revision: string, data: Data, ttlMs?: number): Promise<string | undefined> {
    const json = JSON.stringify(data)
    const replaced = await this.#evalWhenUnlocked(replaceOrDeleteScript, id, revision, json, ttlMs ?? '')
    return replaced ? json : undefined
  }

  async delete(id: string, { revision = '', replicas = 0 }): Promise<boolean> {
    const deleted = await this.#evalWhenUnlocked(replaceOrDeleteScript, id, revision, '', '')
    if (replicas) await this.redis.waitForReplicas(this.redis.prefix + id, replicas)
    return deleted === 1
  }

  /** Each session is locked and moved by itself, so that two batches cannot deadlock. They still share round trips. */
  async move(ids: string[], callbacks: MoveCallbacks): Promise<void> {
    await Promise.all(ids.map((id) => this.#moveOne(id, callbacks)))
  }

  async *scan(pageSize: number): AsyncIterable<LegacySession[]> {
    const { prefix } = this.redis
    const pattern = `${prefix.replace(/[\\*?[\]]/g, '\\$&')}*`
    // A Cluster client does not know its shards until it has connected, so one call is made first.
    await this.find('')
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
        const sessions = await Promise.all(keys.map((key) => this.find(key.slice(prefix.length))))
        if (sessions.length) yield sessions.filter((session) => session !== undefined)
        cursor = nextCursor
      } while (cursor !== '0')
    }
  }

  async #moveOne(id: string, { copy, onLockLost }: MoveCallbacks): Promise<void> {
    // The lock must outlast the copy, which is three Redis calls that may each take the whole timeout.
    const reply = await this.#evalWhenUnlocked(lockScript, id, 4 * this.redis.timeout)
    if (!reply) return
    const session = toLegacySession(id, reply)
    let idsToDelete: string[] = []
    try {
      idsToDelete = await copy([session])
    } finally {
      const lockHeld = await this.#evalWhenUnlocked(unlockScript, id, idsToDelete.length ? 1 : 0, session.revision)
      if (!lockHeld) await onLockLost(idsToDelete)
    }
  }

  /** Runs a script on a session, and tries again for as long as the script answers LOCKED. */
  async #evalWhenUnlocked<Reply>(
    script: Script<Reply>,
    id: string,
    ...args: Argument[]
  ): Promise<Exclude<Reply, typeof LOCKED>> {
    for (;;) {
      const reply = await this.redis.evalScript(script, [this.redis.prefix + id], args)
      if (reply !== LOCKED) return reply as Exclude<Reply, typeof LOCKED>
      await sleep(LOCK_RETRY_MS)
    }
  }
}

function toLegacySession(id: string, [json, pttl]: SessionReply): LegacySession {
  return { id, parseData: () => JSON.parse(json), ttlMs: pttl < 0 ? null : pttl, revision: json }
}
