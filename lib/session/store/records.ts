import type { ScopedClient } from '../../redis/scoped-client'
import { defineBatchScript, defineScript } from '../../redis/script'
import { KitError } from '../../shared/errors'
import { isData } from '../data'
import { parseReplacement } from './replacement'
import {
  type CasDeleteResult,
  type CasResult,
  casFailure,
  type IndexEntry,
  type LoadedSession,
  type SessionContent,
  type StoredSession,
  type WriteKind,
} from './stored-session'
import { sameTimeouts, type Timeouts, TTL_AFTER_TOUCH_LUA } from './timeouts'

/**
 * A record is the Redis string that holds one session: a header line, and then the data as JSON.
 *
 *     createdAt,idle,absolute,b["handle","user"]
 *     {"userId":42}
 *
 * The two timeouts are blank if they are the app's. The `b` is there only if the cookie may be unsigned, and the index
 * entry only if a user is signed in. The record of a replaced id has its state in that place: see replacement.ts. The
 * scripts take `createdAt` from Redis's clock, and call all that follows it the "tail".
 */
const HEADER = /^\d+,(\d*),(\d*),(b?)(\[".+",".+"\])?$/s

export const RECORDS_LUA = `${TTL_AFTER_TOUCH_LUA}
  -- The TTL of the record if it is touched now, or nil if its header is corrupt.
  local function recordTtl(record, appIdle, appAbsolute)
    local createdAt, idle, absolute = string.match(record, '^(%d+),(%d*),(%d*),')
    if not createdAt then return end
    return ttlAfterTouch(createdAt, idle == '' and appIdle or idle, absolute == '' and appAbsolute or absolute)
  end
  -- A key of another type gives '', which the caller treats as a corrupt record.
  local function getRecord(key)
    local reply = redis.pcall('GET', key)
    if type(reply) ~= 'table' then return reply end
    return string.find(reply.err, 'WRONGTYPE') and '' or error(reply)
  end`
const setup = RECORDS_LUA

/**
 * KEYS of a call: the session.
 * ARGV of a call: the app's idle timeout, its absolute timeout, 1 to touch the session or else 0.
 * Returns the record, or nil if there is none or it has expired. A key of another type gives ''.
 */
const readScript = defineBatchScript<string | null>(
  `${RECORDS_LUA}
  local KEYS, ARGV, replies, callsDone = KEYS, ARGV, {}, 0
  -- Each series of calls takes six places in ARGV: its three counts, and the three arguments.
  for first = 1, #ARGV, 6 do
    local lastCall = callsDone + tonumber(ARGV[first])
    local appIdle, appAbsolute, touch = ARGV[first + 3], ARGV[first + 4], ARGV[first + 5] == '1'
    local appIdleMs = tonumber(appIdle)
    for call = callsDone + 1, lastCall do
      -- Most sessions get the app's idle timeout as their TTL, so GETEX is usually the only command.
      local key, record = KEYS[call], nil
      if touch then record = redis.pcall('GETEX', key, 'PX', appIdle) else record = redis.pcall('GET', key) end
      if type(record) == 'table' then
        if string.find(record.err, 'WRONGTYPE') then record = '' end
      elseif record and not (appAbsolute == '0' and string.find(record, '^%d+,,,')) then
        -- The session has timeouts of its own or an absolute one, so its TTL may need correcting, or may have run out.
        local ttl = recordTtl(record, appIdleMs, appAbsolute)
        if ttl and (ttl <= 0 or (touch and ttl ~= appIdleMs)) then
          local reply = redis.pcall('PEXPIRE', key, int(ttl))
          record = type(reply) == 'table' and reply or ttl > 0 and record
        end
      end
      replies[call] = record
    end
    callsDone = lastCall
  end
  return replies`,
  { idempotent: true },
)

/**
 * KEYS: the session.
 * ARGV: the app's idle timeout, its absolute timeout, the record's tail, the TTL of a migrated session or else ''.
 * Returns the creation time.
 */
const createScript = defineScript<number>(
  `local key, appIdle, appAbsolute, tail, migratedTtl = KEYS[1], ARGV[1], ARGV[2], ARGV[3], tonumber(ARGV[4])
  local record = int(now()) .. tail
  local ttl = migratedTtl or recordTtl(record, appIdle, appAbsolute)
  local alreadyMigrated = migratedTtl and redis.call('EXISTS', key) == 1
  if ttl > 0 and not alreadyMigrated then redis.call('SET', key, record, 'PX', int(ttl)) end
  return now()`,
  { setup },
)

/**
 * KEYS: the session.
 * ARGV: the expected record, the new record, a WriteKind, the new record's idle timeout, its absolute timeout.
 * Returns the new creation time for a sign-in, and 0 for another write. If it did not write, returns the record that it
 * found, or nil.
 */
const replaceScript = defineScript<number | string | null>(
  `local key, expected, record, kind, idle, absolute = KEYS[1], ARGV[1], ARGV[2], ARGV[3], ARGV[4], ARGV[5]
  local current = getRecord(key)
  if current ~= expected then return current end
  -- The usual write needs no arithmetic.
  if kind == 'update' and absolute == '0' and idle ~= '0' then
    redis.call('SET', key, record, 'PX', idle)
    return 0
  end
  if kind == 'sign-in' then record = int(now()) .. string.match(record, ',.*') end
  local ttl = recordTtl(record, idle, absolute)
  if kind == 'passive' then ttl = math.min(ttl, redis.call('PTTL', key)) end
  -- PEXPIRE deletes a session that has no time left. After it, a full Redis accepts the write of a sign-out.
  if ttl <= 0 or kind == 'sign-out' then redis.call('PEXPIRE', key, int(ttl)) end
  if ttl > 0 then redis.call('SET', key, record, 'PX', ttl == tonumber(idle) and idle or int(ttl)) end
  return kind == 'sign-in' and now() or 0`,
  { setup, distinct: 2 },
)

/**
 * KEYS: the session.
 * ARGV: the expected record, the TTL to give it.
 * Returns 1 if it set the TTL. Otherwise returns the record that it found, or nil.
 */
const expireScript = defineScript<1 | string | null>(
  `local key, expected, ttl = KEYS[1], ARGV[1], ARGV[2]
  local current = getRecord(key)
  if current ~= expected then return current end
  return redis.call('PEXPIRE', key, ttl)`,
  { setup },
)

/**
 * KEYS: the session.
 * ARGV: none.
 * Returns the record that it deleted, or nil.
 */
const deleteScript = defineScript<string | null>(
  `local key = KEYS[1]
  local record = getRecord(key)
  redis.call('UNLINK', key)
  return record`,
  { setup },
)

/** Reads and writes the session records in Redis. A record's revision is its whole text. */
export class Records {
  constructor(
    private readonly redis: ScopedClient,
    readonly appTimeouts: Timeouts,
  ) {}

  key(id: string): string {
    return this.redis.key('s1', id)
  }

  async read(id: string, touch: boolean): Promise<LoadedSession | undefined> {
    const { idle, absolute } = this.appTimeouts
    const record = await this.redis.evalScript(readScript, [this.key(id)], [idle, absolute, touch ? 1 : 0])
    return this.#parseOrDelete(id, record)
  }

  /** A session from the legacy store brings its remaining `migratedTtlMs`, and never overwrites an existing record. */
  async create(id: string, content: SessionContent, migratedTtlMs?: number): Promise<StoredSession> {
    const { idle, absolute } = this.appTimeouts
    const tail = this.formatTail(content)
    const createdAt = await this.redis.evalScript(
      createScript,
      [this.key(id)],
      [idle, absolute, tail, migratedTtlMs ?? ''],
    )
    return { ...content, revision: createdAt + tail }
  }

  async replaceIfUnchanged(
    id: string,
    expected: StoredSession,
    content: SessionContent,
    kind: WriteKind,
  ): Promise<CasResult> {
    const { idle, absolute } = content.timeouts
    const tail = this.formatTail(content)
    const record = expected.revision.slice(0, expected.revision.indexOf(',')) + tail
    const args = [expected.revision, record, kind, idle, absolute]
    const reply = await this.redis.evalScript(replaceScript, [this.key(id)], args)
    if (typeof reply !== 'number') return casFailure(this.#parseOrDelete(id, reply))
    return { status: 'done', stored: { ...content, revision: reply ? reply + tail : record } }
  }

  /** A `ttlMs` of 0 deletes the record at once. */
  async expireIfUnchanged(id: string, expected: StoredSession, ttlMs: number): Promise<CasDeleteResult> {
    const reply = await this.redis.evalScript(expireScript, [this.key(id)], [expected.revision, ttlMs])
    return reply === 1 ? { status: 'done' } : casFailure(this.#parseOrDelete(id, reply))
  }

  /** Resolves with the index entry that the deleted record named, if any. */
  async delete(id: string): Promise<IndexEntry | undefined> {
    const record = await this.redis.evalScript(deleteScript, [this.key(id)])
    return record ? this.parse(record)?.indexEntry : undefined
  }

  formatTail({ json, indexEntry, timeouts, unsigned }: SessionContent): string {
    const timeoutFields = sameTimeouts(timeouts, this.appTimeouts) ? ',' : `${timeouts.idle},${timeouts.absolute}`
    const entryField = indexEntry ? JSON.stringify([indexEntry.handle, indexEntry.user]) : ''
    return `,${timeoutFields},${unsigned ? 'b' : ''}${entryField}\n${json}`
  }

  /** A corrupt record is reported and deleted, so that its visitor can start a new session. */
  #parseOrDelete(id: string, record: string | null): LoadedSession | undefined {
    if (record === null) return undefined
    const session = this.parse(record)
    if (session) return session
    this.redis.report(new KitError('ERK_CORRUPT_SESSION', 'A stored session could not be read, so it was ended'))
    this.delete(id).catch(this.redis.report)
    return undefined
  }

  /** Returns undefined if the record is corrupt. */
  parse(record: string): LoadedSession | undefined {
    const newline = record.indexOf('\n')
    const header = HEADER.exec(record.slice(0, newline))
    if (!header) return undefined
    const { 1: idle, 2: absolute, 3: flag, 4: entryField } = header
    const json = record.slice(newline + 1)
    const timeouts = idle ? { idle: Number(idle), absolute: Number(absolute) } : this.appTimeouts
    try {
      const data: unknown = JSON.parse(json)
      const pair: [string, string] | undefined = entryField ? JSON.parse(entryField) : undefined
      const entry = pair && { handle: pair[0], user: pair[1] }
      const replacement = entry && parseReplacement(entry, timeouts)
      const indexEntry = replacement ? undefined : entry
      if (!isData(data)) return undefined
      return { json, data, indexEntry, timeouts, unsigned: flag === 'b', revision: record, replacement }
    } catch {
      // The error is dropped because JSON.parse quotes its input, and session data must not reach a log.
      return undefined
    }
  }
}
