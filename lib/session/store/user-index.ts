import type { ScopedClient } from '../../redis/scoped-client'
import { defineBatchScript, defineScript } from '../../redis/script'
import type { SessionInfo } from '../types'
import type { IndexEntry } from './stored-session'
import { type Timeouts, TTL_AFTER_TOUCH_LUA } from './timeouts'

/** Describes the client that signed in, for `list()`. */
export interface ClientInfo {
  ip?: string | undefined
  userAgent?: string | undefined
}

const MAX_CLIENT_INFO_LENGTH = 256

// A user's index is a hash with one field for each handle. The value is `createdAt,seenAt,expiresAt,ip\nuserAgent`.
const setup = `${TTL_AFTER_TOUCH_LUA}
  -- A touch rewrites an entry at most once in this interval. To make up for it, the entry expires that much later.
  local function touchInterval(ttl) return math.min(1000, math.ceil(ttl / 20)) end
  local function formatEntry(createdAt, ttl, client)
    return string.format('%.0f,%.0f,%.0f,', createdAt, now(), now() + ttl + touchInterval(ttl)) .. client
  end
  -- A corrupt entry has no createdAt, and counts as expired.
  local function parseEntry(entry)
    local createdAt, seenAt, expiresAt, client = string.match(entry, '^(%d+),(%d+),(%d+),(.*)')
    return tonumber(createdAt), tonumber(seenAt), tonumber(expiresAt) or 0, client
  end
  -- Runs a hash command. A key of another type is deleted, and so reads as an empty index.
  local function callOnHash(command, key, ...)
    local reply = redis.pcall(command, key, ...)
    if type(reply) ~= 'table' or not reply.err then return reply end
    if not string.find(reply.err, 'WRONGTYPE') then error(reply) end
    redis.call('UNLINK', key)
    return redis.call(command, key, ...)
  end
  -- The index and its entries are kept this much longer than their sessions, which would otherwise end too early.
  local GRACE_MS = 5000
  local function extendIndexTtl(key, ttl)
    if redis.call('PTTL', key) < ttl + GRACE_MS then redis.call('PEXPIRE', key, int(ttl + GRACE_MS)) end
  end`

/**
 * KEYS: the user's index.
 * ARGV: the handle, the session's TTL, the client's IP address and user agent.
 * Returns nothing.
 */
const addScript = defineScript(
  `local key, handle, ttl, client = KEYS[1], ARGV[1], tonumber(ARGV[2]), ARGV[3]
  local sample = callOnHash('HRANDFIELD', key, '8', 'WITHVALUES')
  redis.call('HSET', key, handle, formatEntry(now(), ttl, client))
  extendIndexTtl(key, ttl)
  -- Each sign-in drops the expired entries of a small random sample, so that they cannot pile up.
  for i = 1, #sample, 2 do
    local _, _, expiresAt = parseEntry(sample[i + 1])
    if expiresAt + GRACE_MS < now() and sample[i] ~= handle then redis.call('HDEL', key, sample[i]) end
  end`,
  { setup },
)

/**
 * KEYS of a call: the user's index.
 * ARGV of a call: the handle.
 * Returns 1 if the entry is there, else 0. A key of another type counts as an empty index.
 */
const hasScript = defineBatchScript<0 | 1>(
  `local KEYS, ARGV, replies = KEYS, ARGV, {}
  -- The calls have no shared arguments, so they form one series, and the handles follow its three counts.
  for call = 1, #KEYS do
    local reply = redis.pcall('HGET', KEYS[call], ARGV[call + 3])
    if type(reply) ~= 'table' then
      replies[call] = reply and 1 or 0
    else
      replies[call] = string.find(reply.err, 'WRONGTYPE') and 0 or reply
    end
  end
  return replies`,
  { distinct: 1, idempotent: true },
)

/**
 * KEYS: the user's index.
 * ARGV: the handle, the session's idle timeout, its absolute timeout.
 * Returns nil if the entry is missing. Otherwise returns the milliseconds until it needs another touch, at least 1.
 */
const touchScript = defineScript<number | null>(
  `local key, handle, idle, absolute = KEYS[1], ARGV[1], ARGV[2], ARGV[3]
  local createdAt, seenAt, expiresAt, client = parseEntry(callOnHash('HGET', key, handle) or '')
  if not createdAt then return false end
  local ttl = ttlAfterTouch(createdAt, idle, absolute)
  local interval = touchInterval(ttl)
  -- No write is needed if the entry was touched recently and expires a little after the session.
  local untilNextTouch, margin = seenAt + interval - now(), expiresAt - now() - ttl
  if untilNextTouch > 0 and margin >= 0 and margin <= 2 * interval then
    return math.max(1, math.min(untilNextTouch, margin))
  end
  extendIndexTtl(key, ttl)
  -- This write fails when Redis is out of memory. The session is still valid, so the error is ignored.
  redis.pcall('HSET', key, handle, formatEntry(createdAt, ttl, client))
  return math.max(1, interval)`,
  { setup, distinct: 1, idempotent: true },
)

/**
 * KEYS: the user's index.
 * ARGV: the handle of a new sign-in, how many entries may stay.
 * Returns how many unexpired entries it removed.
 */
const trimScript = defineScript<number>(
  `local key, newHandle, maxEntries = KEYS[1], ARGV[1], tonumber(ARGV[2])
  if callOnHash('HLEN', key) <= maxEntries then return 0 end
  local signedInAt = parseEntry(redis.call('HGET', key, newHandle) or '') or 0
  local fields, liveCount, older = redis.call('HGETALL', key), 0, {}
  for i = 1, #fields, 2 do
    local handle = fields[i]
    local createdAt, _, expiresAt = parseEntry(fields[i + 1])
    if expiresAt < now() then redis.call('HDEL', key, handle)
    else
      liveCount = liveCount + 1
      -- A later sign-in stays, and trims the index itself. A time in the future only means that the clock was set back.
      local isLater = createdAt > signedInAt and createdAt <= now()
      if handle ~= newHandle and not isLater then older[#older + 1] = { handle = handle, createdAt = createdAt } end
    end
  end
  table.sort(older, function(one, other) return one.createdAt < other.createdAt end)
  local excess = math.max(0, math.min(#older, liveCount - maxEntries))
  for i = 1, excess do redis.call('HDEL', key, older[i].handle) end
  return excess`,
  { setup },
)

/**
 * KEYS: the user's index.
 * ARGV: the handle.
 * Returns 1 if the entry was there, else 0.
 */
const removeScript = defineScript<0 | 1>(
  `local key, handle = KEYS[1], ARGV[1]
  return callOnHash('HDEL', key, handle)`,
  { setup },
)

/**
 * KEYS: the user's index.
 * ARGV: a handle whose entry stays, or ''.
 * Returns 1 if there is more to remove, and else nil.
 */
const clearScript = defineScript<1 | null>(
  `local key, keptHandle = KEYS[1], ARGV[1]
  if not callOnHash('HGET', key, keptHandle) then
    redis.call('UNLINK', key)
    return false
  end
  -- The other entries go a page at a time, because a deleted key could not be written again in a moving slot.
  local others = {}
  for _, handle in ipairs(redis.call('HRANDFIELD', key, '1000')) do
    if handle ~= keptHandle then others[#others + 1] = handle end
  end
  if #others > 0 then redis.call('HDEL', key, unpack(others)) end
  return redis.call('HLEN', key) > 1`,
  { setup },
)

/**
 * KEYS: the user's index.
 * ARGV: an HSCAN cursor.
 * Returns the next cursor, and the unexpired entries of this page.
 */
const scanScript = defineScript<[string, [handle: string, createdAt: number, seenAt: number, client: string][]]>(
  `local key, cursor = KEYS[1], ARGV[1]
  local nextCursor, fields = unpack(callOnHash('HSCAN', key, cursor, 'COUNT', '500'))
  local live = {}
  for i = 1, #fields, 2 do
    local createdAt, seenAt, expiresAt, client = parseEntry(fields[i + 1])
    if expiresAt >= now() then live[#live + 1] = { fields[i], createdAt, seenAt, client } end
  end
  return { nextCursor, live }`,
  { setup, idempotent: true },
)

/**
 * Lists the signed-in sessions of each user. A session is valid only while it is listed, and saving it does not list it
 * again: only a sign-in or a migration adds an entry. So removing an entry ends its session for good.
 */
export class UserIndex {
  constructor(private readonly redis: ScopedClient) {}

  key(user: string): string {
    return this.redis.key('u1', user)
  }

  async add({ user, handle }: IndexEntry, ttlMs: number, { ip = '', userAgent = '' }: ClientInfo): Promise<void> {
    const client = `${ip.slice(0, MAX_CLIENT_INFO_LENGTH)}\n${userAgent.slice(0, MAX_CLIENT_INFO_LENGTH)}`
    await this.redis.evalScript(addScript, [this.key(user)], [handle, ttlMs, client])
  }

  /** Resolves with 1 if the entry is there, and else with 0. */
  has({ user, handle }: IndexEntry): Promise<0 | 1> {
    return this.redis.evalScript(hasScript, [this.key(user)], [handle])
  }

  /**
   * Extends an entry's expiry. Resolves with null if the entry is missing, and otherwise with the milliseconds until it
   * needs another touch, which are never 0.
   */
  touch({ user, handle }: IndexEntry, { idle, absolute }: Timeouts): Promise<number | null> {
    return this.redis.evalScript(touchScript, [this.key(user)], [handle, idle, absolute])
  }

  /** Removes the user's oldest entries, of those before `newEntry`. Resolves with how many sessions that ended. */
  trim(newEntry: IndexEntry, maxEntries: number): Promise<number> {
    return this.redis.evalScript(trimScript, [this.key(newEntry.user)], [newEntry.handle, maxEntries])
  }

  /** Resolves with whether the entry was there. */
  async remove({ user, handle }: IndexEntry): Promise<boolean> {
    return (await this.redis.evalScript(removeScript, [this.key(user)], [handle])) === 1
  }

  async clear(user: string, keptHandle = ''): Promise<void> {
    while (await this.redis.evalScript(clearScript, [this.key(user)], [keptHandle]));
  }

  /** May yield a session twice, as HSCAN may. */
  async *list(user: string): AsyncIterable<SessionInfo> {
    let cursor = '0'
    do {
      const [nextCursor, entries] = await this.redis.evalScript(scanScript, [this.key(user)], [cursor])
      for (const [handle, createdAt, seenAt, client] of entries) {
        const [ip, userAgent] = client.split('\n').map((line) => line || undefined)
        yield { handle, createdAt: new Date(createdAt), lastSeenAt: new Date(seenAt), ip, userAgent }
      }
      cursor = nextCursor
    } while (cursor !== '0')
  }
}
