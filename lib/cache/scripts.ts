// The Lua of leases and tags. entry.ts describes the string that these scripts work on.
import { LOG_FUNCTIONS } from '../redis/log'
import { defineScript } from '../redis/script'
import { CHECKSUM_LENGTH, HOLDER, LEASE_LENGTH, NO_LEASE, TOKEN_LENGTH } from './entry'

/** A lease runs out if it is not renewed for this long, as when its process has died. Another load may then take it. */
const LEASE_MS = 4000
/** Its key lasts longer, so that a holder that was only busy can still store, unless another has taken over. */
export const LEASED_KEY_TTL_MS = 60_000
/** How long a cold key keeps word of a failed load. */
const FAILURE_TTL_MS = 1000
/** A tag outlasts its entries by at least this. */
const TAG_MARGIN_MS = 10_000
/** The caches store nothing beyond this share of `maxmemory`, if sessions or limits need the rest. */
export const MEMORY_SHARE = 0.7
/** What Redis needs for a key beside its name and value. */
const KEY_OVERHEAD_BYTES = 100

/** The replies of the scripts that store. */
export const STORED = 1
export const INVALIDATED = 2
export const NO_ROOM = 3
export type Verdict = typeof STORED | typeof INVALIDATED | typeof NO_ROOM

const LEASE_FUNCTIONS = `
  -- The lease and the entry's token. A missing key gives '', and a key of another type an error table.
  local function readStart(key) return redis.pcall('GETRANGE', key, '0', '${LEASE_LENGTH + TOKEN_LENGTH - 1}') end
  local function holds(start, token) return type(start) == 'string' and string.sub(start, 1, ${TOKEN_LENGTH}) == token end

  local leaseEnd
  local function leaseOf(token)
    leaseEnd = leaseEnd or string.format('%013.0f', now() + ${LEASE_MS})
    return token .. leaseEnd
  end

  -- Leaves the entry behind the lease as it is.
  local function writeLease(key, token)
    redis.call('SETRANGE', key, '0', leaseOf(token))
    if redis.call('PTTL', key) < ${LEASED_KEY_TTL_MS} then redis.call('PEXPIRE', key, '${LEASED_KEY_TTL_MS}') end
  end`

const ROOM_FUNCTIONS = `
  local room
  -- It asks Redis in the same run that stores, so no burst from any number of processes can get past it.
  local function takeRoom(bytes)
    if not room then
      local info = redis.pcall('INFO', 'memory')
      local max = type(info) == 'string' and tonumber(string.match(info, '\\nmaxmemory:(%d+)')) or 0
      room = max == 0 and math.huge or max * ${MEMORY_SHARE} - tonumber(string.match(info, 'used_memory:(%d+)'))
    end
    if room < bytes + ${KEY_OVERHEAD_BYTES} then return false end
    room = room - bytes - ${KEY_OVERHEAD_BYTES}
    return true
  end`

// Once a run has made any write, a full Redis accepts all its later ones. So a script that stores must write with SET first.
const TAG_FUNCTIONS = `${ROOM_FUNCTIONS}
  local values, lastsMs, newTtls = readKeys(), {}, {}
  -- Returns a tag's version, after making sure that it has one and outlasts an entry with this TTL.
  -- A new TTL is longer than needed, because each write to a tag drops it from every local tier.
  local function pin(tag, ttlMs, newVersion, givesWay)
    local version = values[tag]
    if version and #version == ${TOKEN_LENGTH} then
      lastsMs[tag] = lastsMs[tag] or redis.call('PTTL', tag)
      if lastsMs[tag] >= ttlMs + ${TAG_MARGIN_MS} then return version end
    elseif givesWay and not takeRoom(#tag) then return false
    else version = newVersion end
    newTtls[ttlMs] = newTtls[ttlMs] or int(ttlMs * 1.25 + ${2 * TAG_MARGIN_MS})
    redis.call('SET', tag, version, 'PX', newTtls[ttlMs])
    values[tag], lastsMs[tag] = version, ttlMs + ${TAG_MARGIN_MS}
    return version
  end`

/**
 * Takes the lease if it is free and the key holds what the caller has seen there.
 * KEYS: the entry. ARGV: the caller's token, the entry's token as the caller saw it, and a mode: 'keep' leaves the entry
 * for others to serve meanwhile, 'replace' deletes it, and 'force' deletes it and takes the lease in any case.
 * Returns 1, the token of the lease's holder, or nil if the entry has changed.
 */
export const acquire = defineScript<1 | string | null>(
  `local key, token, seen, mode = KEYS[1], ARGV[1], ARGV[2], ARGV[3]
  local lease = leaseOf(token)
  if mode ~= 'force' then
    if seen == '' and redis.call('SET', key, lease, 'PX', '${LEASED_KEY_TTL_MS}', 'NX') then return 1 end
    local start = readStart(key)
    if type(start) ~= 'string' then
      -- A reader's MGET cannot see a key of another type. It sees this text, and reports a damaged entry.
      redis.call('SET', key, string.rep('?', ${LEASE_LENGTH + TOKEN_LENGTH}), 'PX', '${LEASE_MS}')
      return false
    end
    local holder, endsAt = string.match(start, '^([${HOLDER.load}${HOLDER.write}]${'[%w_-]'.repeat(TOKEN_LENGTH - 1)})(${'%d'.repeat(13)})')
    -- A lease that would end much too late is damaged, or from another clock.
    local leftMs = holder and tonumber(endsAt) - now() or 0
    if leftMs > 0 and leftMs <= ${2 * LEASE_MS} then return holder end
    if string.sub(start, ${LEASE_LENGTH + 1}) ~= seen then return false end
  end
  if mode == 'keep' then writeLease(key, token) else redis.call('SET', key, lease, 'PX', '${LEASED_KEY_TTL_MS}') end
  return 1`,
  { setup: LEASE_FUNCTIONS, distinct: 1 },
)

/**
 * KEYS: the entry.
 * Returns the lease's token, or nil if there is no lease or it has run out.
 */
export const readHolder = defineScript<string | null>(
  `local lease = redis.call('GETRANGE', KEYS[1], '0', '${LEASE_LENGTH - 1}')
  return (tonumber(string.sub(lease, ${TOKEN_LENGTH + 1})) or 0) > now() and string.sub(lease, 1, ${TOKEN_LENGTH})`,
  { idempotent: true },
)

/**
 * KEYS: the entry. ARGV: an entry's token.
 * Returns 1, or nil if the key holds anything else, or a load is running for it.
 */
export const hasEntry = defineScript<1 | null>(
  `return redis.pcall('GETRANGE', KEYS[1], '0', '${LEASE_LENGTH + TOKEN_LENGTH - 1}') == '${NO_LEASE}' .. ARGV[1]`,
  { distinct: 1, idempotent: true },
)

/**
 * KEYS: the entry. ARGV: the caller's token.
 * Returns 1, or nil if the caller has lost the lease.
 */
export const renew = defineScript<1 | null>(
  `local key, token = KEYS[1], ARGV[1]
  if not holds(readStart(key), token) then return false end
  writeLease(key, token)
  return 1`,
  { setup: LEASE_FUNCTIONS, distinct: 1, idempotent: true },
)

/**
 * Frees the lease if the caller holds it. That works on a full Redis.
 * KEYS: the entry. ARGV: the caller's token, and a mode: 'keep' leaves the entry, 'failed' leaves word of a failure too,
 * and 'delete' deletes the entry.
 * Returns 1, or nil if the caller has lost the lease.
 */
export const release = defineScript<1 | null>(
  `local key, token, mode = KEYS[1], ARGV[1], ARGV[2]
  local start = readStart(key)
  if not holds(start, token) then return false end
  local isCold = #start == ${LEASE_LENGTH}
  if mode == 'delete' or (isCold and mode == 'keep') then return redis.call('UNLINK', key) end
  redis.call('PEXPIRE', key, isCold and '${FAILURE_TTL_MS}' or int(redis.call('PTTL', key)))
  redis.call('SETRANGE', key, '0', mode == 'failed' and '${HOLDER.failed}' or '${NO_LEASE}')
  return 1`,
  { setup: LEASE_FUNCTIONS, distinct: 1, idempotent: true },
)

/**
 * Stores an entry in place of the caller's lease. If the log and the entry's tags are given, it first checks that none
 * of them was invalidated during the load, and fills in their versions. Otherwise the caller has done both.
 * KEYS: the entry, and optionally the log and the tags.
 * ARGV: the entry's bytes, its TTL, the log position at which the load began, a position at which the log existed,
 * 1 if the cache gives way, and the TTL without its jitter.
 * Returns a verdict.
 */
export const commit = defineScript<Verdict>(
  `local key, bytes, ttlMs, givesWay = KEYS[1], ARGV[1], ARGV[2], ARGV[5] == '1'
  local token = string.sub(bytes, ${LEASE_LENGTH + 1}, ${LEASE_LENGTH + TOKEN_LENGTH})
  if not holds(values[key], token) then return ${INVALIDATED} end
  if givesWay and not takeRoom(#key + #bytes) then return ${NO_ROOM} end
  local versions = ''
  if #KEYS > 1 then
    ARGV.existedAt, ARGV.longestTtlMs = ARGV.existedAt or tonumber(ARGV[4]), ARGV.longestTtlMs or tonumber(ARGV[6])
    local since = tonumber(ARGV[3])
    for index = 3, #KEYS do
      if mayInclude(KEYS[2], KEYS[index], since, ARGV.existedAt) then return ${INVALIDATED} end
      versions = versions .. pin(KEYS[index], ARGV.longestTtlMs, token, false)
    end
  end
  redis.call('SET', key, bytes, 'PX', ttlMs)
  -- Joining the two here would make Lua copy and hash the whole entry again.
  if #KEYS > 1 then redis.call('SETRANGE', key, tostring(#bytes - #versions), versions) end
  return ${STORED}`,
  { setup: LEASE_FUNCTIONS + TAG_FUNCTIONS + LOG_FUNCTIONS, distinct: 3 },
)

/**
 * KEYS: the key of a large body. ARGV: its checksum and the body, its TTL, and 1 if the cache gives way.
 * Returns a verdict.
 */
export const storeBody = defineScript<Verdict>(
  `local key, bytes, ttlMs, givesWay = KEYS[1], ARGV[1], ARGV[2], ARGV[3] == '1'
  if givesWay and not takeRoom(#bytes) then return ${NO_ROOM} end
  redis.call('SET', key, bytes, 'PX', ttlMs)
  return ${STORED}`,
  { setup: ROOM_FUNCTIONS, distinct: 2 },
)

/**
 * Gives a large body a new TTL, if it is still there.
 * KEYS: its key. ARGV: its checksum, the TTL.
 * Returns 1, or nil if the key holds something else.
 */
export const keepBody = defineScript<1 | null>(
  `local key, checksum, ttlMs = KEYS[1], ARGV[1], ARGV[2]
  return redis.pcall('GETRANGE', key, '0', '${CHECKSUM_LENGTH - 1}') == checksum and redis.call('PEXPIRE', key, ttlMs)`,
  { idempotent: true },
)

/**
 * KEYS: a tag. ARGV: the version to give it if it has none, the TTL of an entry, and 1 if the cache gives way.
 * Returns the tag's version, or nil if there is no room for it.
 * Sent twice, it could bring back a version that was invalidated in between, so it is not idempotent.
 */
export const pinTag = defineScript<string | null>(`return pin(KEYS[1], tonumber(ARGV[2]), ARGV[1], ARGV[3] == '1')`, {
  setup: TAG_FUNCTIONS,
})
