import { createHash } from 'node:crypto'
import type { EvalScript } from './deletions'
import type { ScopedClient } from './scoped-client'
import { defineScript } from './script'

/** That is 80 seconds of 50 new subjects a second, and 400 kB at most. */
const MAX_SUBJECTS = 4096
const SUBJECTS_PER_CALL = 1000
const TTL_MS = 600_000
/** A short digest is enough: if two subjects share one, the worst result is a needless check. */
const DIGEST_LENGTH = 10

// The log is a sorted set. A member is a subject's digest, and its score is the number of its latest append. Numbers
// follow Redis's clock in microseconds and only grow. Nothing is known of the time before the lowest one.
const setup = `
  local function micros()
    local time = redis.call('TIME')
    return tonumber(time[1]) * 1000000 + tonumber(time[2])
  end
  -- The number at a rank, counted from the latest. A key of another type is deleted, and so reads as a missing log.
  local function numberAt(key, rank)
    local reply = redis.pcall('ZREVRANGE', key, rank, rank, 'WITHSCORES')
    if not reply.err then return tonumber(reply[2]) end
    if not string.find(reply.err, 'WRONGTYPE') then error(reply) end
    redis.call('UNLINK', key)
  end`

/**
 * KEYS: the log. ARGV: the digests.
 * Returns nothing. Only a reader creates the log, so nothing is stored while nobody reads.
 */
const appendScript = defineScript(
  `local key, digests = KEYS[1], ARGV
  local latest = numberAt(key, '0')
  if not latest then return end
  -- This write needs no memory, so a full Redis accepts it and the next.
  redis.call('ZREMRANGEBYSCORE', key, '-inf', '(' .. int(numberAt(key, '${MAX_SUBJECTS}') or 0))
  local number, members = int(math.max(latest + 1, micros())), {}
  for index, digest in ipairs(digests) do members[2 * index - 1], members[2 * index] = number, digest end
  redis.call('ZADD', key, unpack(members))`,
  { setup, idempotent: true },
)

/**
 * KEYS: the log. ARGV: a position.
 * Returns the latest number, and the digests after the position, or nil if some of those may be gone.
 */
const readScript = defineScript<[latest: string, digests: string[] | null]>(
  `local key, position = KEYS[1], ARGV[1]
  redis.call('PEXPIRE', key, '${TTL_MS}')
  local latest, oldest = numberAt(key, '0'), numberAt(key, '-1')
  if not latest then
    latest = int(micros())
    redis.call('ZADD', key, latest, '')
    redis.call('PEXPIRE', key, '${TTL_MS}')
    return { latest, false }
  end
  local isComplete = oldest <= tonumber(position) and tonumber(position) <= math.max(latest, micros())
  return { int(latest), isComplete and redis.call('ZRANGEBYSCORE', key, '(' .. position, '+inf') }`,
  { setup, idempotent: true },
)

export interface LogNews {
  /** Where the next read should start. */
  position: number
  /** False only if it is certain that `subject` was not appended. */
  mayInclude(subject: string): boolean
}

/**
 * What was ended lately, such as sessions or tags, as a numbered ring in one key. It holds digests, so no session id.
 * Unlike pub/sub, it needs no connection of its own, passes any proxy, and is still there after a reconnect.
 */
export class Log {
  constructor(
    private readonly redis: ScopedClient,
    readonly key: string,
  ) {}

  /** A deletion passes its own `evalScript`, so that a repeat of it is logged too. */
  async append(subjects: string[], evalScript: EvalScript = this.redis.evalScript.bind(this.redis)): Promise<void> {
    for (let start = 0; start < subjects.length; start += SUBJECTS_PER_CALL)
      await evalScript(appendScript, [this.key], subjects.slice(start, start + SUBJECTS_PER_CALL).map(digest))
  }

  /** `position` comes from an earlier read, or is a time on Redis's clock in microseconds. */
  async readSince(position = 0): Promise<LogNews> {
    const [latest, list] = await this.redis.evalScript(readScript, [this.key], [position])
    const digests = list && new Set(list)
    const mayInclude = (subject: string) => !digests || (digests.size > 0 && digests.has(digest(subject)))
    return { position: Number(latest), mayInclude }
  }
}

function digest(subject: string): string {
  return createHash('sha256').update(subject).digest('base64url').slice(0, DIGEST_LENGTH)
}
