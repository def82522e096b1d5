import { createHash } from 'node:crypto'
import type { EvalScript } from './deletions'
import type { ScopedClient } from './scoped-client'
import { defineScript } from './script'

/** That is 80 seconds of 50 new subjects a second, and 400 kB at most. */
const MAX_SUBJECTS = 4096
const SUBJECTS_PER_CALL = 1000
const TTL_MS = 600_000
/** A short digest is enough: if two subjects share one, the worst result is a needless check. */
const DIGEST_LENGTH = 12

// The log is a sorted set. A member is a subject's digest, and its score is the number of its latest append. Numbers
// follow Redis's clock in microseconds and only grow. Nothing is known of the time before the lowest one. The empty
// member marks the log's creation, and is the first to be trimmed.
export const LOG_FUNCTIONS = `
  local function micros()
    local time = redis.call('TIME')
    return tonumber(time[1]) * 1000000 + tonumber(time[2])
  end
  -- The number and the member at a rank, counted from the latest. A key of another type is deleted, and so reads as missing.
  local function numberAt(key, rank)
    local reply = redis.pcall('ZREVRANGE', key, rank, rank, 'WITHSCORES')
    if not reply.err then return tonumber(reply[2]), reply[1] end
    if not string.find(reply.err, 'WRONGTYPE') then error(reply) end
    redis.call('UNLINK', key)
  end
  -- Creates the log or extends its life. The first write needs no memory, so a full Redis accepts it and the next.
  local function keep(key)
    if redis.call('PEXPIRE', key, '${TTL_MS}') == 1 and numberAt(key, '0') then return end
    redis.call('ZADD', key, int(micros()), '')
    redis.call('PEXPIRE', key, '${TTL_MS}')
  end
  local logs = {}
  -- False only if the subject was not appended after the position. See mayIncludeAny for existedAt.
  local function mayInclude(key, subject, position, existedAt)
    local log = logs[key]
    if not log then
      local oldest, member = numberAt(key, '-1')
      log = { oldest = oldest or math.huge, isWhole = member == '', latest = numberAt(key, '0') }
      logs[key] = log
    end
    if log.oldest > position and not (log.isWhole and log.oldest <= existedAt) then return true end
    if log.latest <= position then return false end
    return (tonumber(redis.call('ZSCORE', key, string.sub(redis.sha1hex(subject), 1, ${DIGEST_LENGTH}))) or 0) > position
  end`
const options = { setup: LOG_FUNCTIONS, idempotent: true }

/**
 * KEYS: the log. ARGV: 1 to create a missing log, and then the digests.
 * Returns nothing.
 */
const appendScript = defineScript(
  `local key = KEYS[1]
  if ARGV[1] == '1' then keep(key) end
  local latest = numberAt(key, '0')
  if not latest then return end
  -- This write needs no memory, so a full Redis accepts it and the next.
  redis.call('ZREMRANGEBYSCORE', key, '-inf', '(' .. int(numberAt(key, '${MAX_SUBJECTS}') or 0))
  local number, members = int(math.max(latest + 1, micros())), {}
  for index = 2, #ARGV do members[2 * index - 3], members[2 * index - 2] = number, ARGV[index] end
  redis.call('ZADD', key, unpack(members))`,
  options,
)

/**
 * KEYS: the log. ARGV: a position.
 * Returns the latest number, and the digests after the position, or nil if some of those may be gone.
 */
const readScript = defineScript<[latest: string, digests: string[] | null]>(
  `local key, position = KEYS[1], ARGV[1]
  keep(key)
  local latest, oldest = numberAt(key, '0'), numberAt(key, '-1')
  local isComplete = oldest <= tonumber(position) and tonumber(position) <= math.max(latest, micros())
  return { int(latest), isComplete and redis.call('ZRANGEBYSCORE', key, '(' .. position, '+inf') }`,
  options,
)

/**
 * KEYS: the log.
 * Returns the present position. Numbers from a clock that was ahead would count as news for as long, so they go.
 */
const markScript = defineScript<string>(
  `local key = KEYS[1]
  keep(key)
  if numberAt(key, '0') > micros() + 1000000 then
    redis.call('ZADD', key, int(micros()), 'reset')
    redis.call('ZREMRANGEBYSCORE', key, '(' .. int(micros()), '+inf')
    redis.call('ZREMRANGEBYSCORE', key, '-inf', '(' .. redis.call('ZSCORE', key, 'reset'))
  end
  return int(micros())`,
  options,
)

/**
 * KEYS: the log. ARGV: a position at which it existed, and then pairs of a subject and a position.
 * Returns 1 if one of the subjects may have been appended after its position, and else nil.
 */
const checkScript = defineScript<1 | null>(
  `local key, existedAt = KEYS[1], tonumber(ARGV[1])
  keep(key)
  for index = 2, #ARGV, 2 do
    if mayInclude(key, ARGV[index], tonumber(ARGV[index + 1]), existedAt) then return 1 end
  end`,
  options,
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
  readonly #isAlwaysKept: boolean

  /** Unless it `isAlwaysKept`, only a reader creates the log, so nothing is stored while nobody reads. */
  constructor(
    private readonly redis: ScopedClient,
    readonly key: string,
    { isAlwaysKept = false } = {},
  ) {
    this.#isAlwaysKept = isAlwaysKept
  }

  /** A deletion passes its own `evalScript`, so that a repeat of it is logged too. */
  async append(subjects: string[], evalScript: EvalScript = this.redis.evalScript.bind(this.redis)): Promise<void> {
    for (let start = 0; start < subjects.length; start += SUBJECTS_PER_CALL) {
      const digests = subjects.slice(start, start + SUBJECTS_PER_CALL).map(digest)
      await evalScript(appendScript, [this.key], [Number(this.#isAlwaysKept), ...digests])
    }
  }

  /** Makes sure that the log exists, and resolves with the present position. */
  mark(): Promise<string> {
    return this.redis.evalScript(markScript, [this.key])
  }

  /**
   * Resolves with false only if no subject was appended after its position. `existedAt` comes from `mark`. A log that is
   * always kept, and was created by then, had nothing to record before its creation.
   */
  async mayIncludeAny(positions: Map<string, number>, existedAt: number): Promise<boolean> {
    const pairs = [...positions]
    for (let start = 0; start < pairs.length; start += SUBJECTS_PER_CALL) {
      const args = [existedAt, ...pairs.slice(start, start + SUBJECTS_PER_CALL).flat()]
      if (await this.redis.evalScript(checkScript, [this.key], args)) return true
    }
    return false
  }

  /** `position` comes from an earlier read, or is a time on Redis's clock in microseconds. */
  async readSince(position = 0): Promise<LogNews> {
    const [latest, list] = await this.redis.evalScript(readScript, [this.key], [position])
    const digests = list && new Set(list)
    const mayInclude = (subject: string) => !digests || (digests.size > 0 && digests.has(digest(subject)))
    return { position: Number(latest), mayInclude }
  }
}

/** SHA-1 is the one hash that a script can compute too. */
function digest(subject: string): string {
  return createHash('sha1').update(subject).digest('hex').slice(0, DIGEST_LENGTH)
}
