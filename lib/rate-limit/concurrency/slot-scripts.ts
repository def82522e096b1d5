import { defineScript } from '../../redis/script'

export const SLOTS_KIND = 'rs1'

/** A slot or a place in the queue lasts this long unless it is renewed, so a process that dies soon gives them up. */
export const LEASE_MS = 5000

/**
 * One sorted set holds a key's slots and its queue, so that every call has one key. Each kind of member has its own range
 * of scores, by which Redis counts and expires it:
 * - `h<id>` holds a slot. Its score is when its lease ends.
 * - `w<id>` waits. Its score is WAITING plus when its lease ends.
 * - `q<id>` is that waiter's place. Its score is QUEUED plus its number in the queue.
 */
const setup = `local WAITING, QUEUED, leaseMs = 2 ^ 48, 2 ^ 49, ${LEASE_MS}`

/**
 * Takes a slot if one is free for the caller after those ahead of it. Otherwise joins the queue, or stays in it.
 * KEYS: the set. ARGV: the caller's id, the limit, the most callers that may wait.
 * Returns the caller's place: the number of callers ahead, or -1 - the number of slots that are still free if it got one.
 * Returns nothing if the queue is full.
 */
export const acquireScript = defineScript<number | null>(
  `
  local key, id, limit, maxQueue = KEYS[1], ARGV[1], tonumber(ARGV[2]), tonumber(ARGV[3])
  local holder, waiter, place = 'h' .. id, 'w' .. id, 'q' .. id
  local function count(from, below) return redis.call('ZCOUNT', key, int(from), '(' .. int(below)) end
  -- A call that is sent again after a lost reply finds its slot.
  if tonumber(redis.call('ZSCORE', key, holder) or '0') > now() then return -1 end

  -- The caller is added before the dead are removed, so that the set is never empty, which would delete its key.
  redis.call('ZADD', key, int(WAITING + now() + leaseMs), waiter)
  redis.call('PEXPIRE', key, int(leaseMs))
  redis.call('ZREMRANGEBYSCORE', key, '0', int(now()))
  for _, dead in ipairs(redis.call('ZRANGEBYSCORE', key, int(WAITING), int(WAITING + now()))) do
    redis.call('ZREM', key, dead, 'q' .. string.sub(dead, 2))
  end

  local number = tonumber(redis.call('ZSCORE', key, place) or '')
  local isNew = not number
  if isNew then number = math.max(QUEUED, tonumber(redis.call('ZREVRANGE', key, '0', '0', 'WITHSCORES')[2])) + 1 end
  local free = math.max(0, limit - count(0, WAITING))
  local ahead = count(QUEUED, number) - free

  if ahead < 0 then
    redis.call('ZADD', key, int(now() + leaseMs), holder)
  elseif not isNew or ahead < maxQueue then
    redis.call('ZADD', key, int(number), place)
    return ahead
  end
  redis.call('ZREM', key, waiter, place)
  return ahead < 0 and ahead`,
  { setup, idempotent: true },
)

/**
 * Extends a slot's lease. A slot that was lost is added again, because its work still runs.
 * KEYS: the set. ARGV: the holder's id. Returns 1 if the slot had been lost, else 0.
 */
export const renewScript = defineScript<number>(
  `
  local key, holder = KEYS[1], 'h' .. ARGV[1]
  -- A write that needs no memory comes first, so that a full Redis accepts the next.
  redis.call('PEXPIRE', key, int(leaseMs))
  local added = redis.call('ZADD', key, int(now() + leaseMs), holder)
  if added == 1 then redis.call('PEXPIRE', key, int(leaseMs)) end
  return added`,
  { setup, idempotent: true },
)

/** Gives up a slot or a place in the queue. KEYS: the set. ARGV: the caller's id. Returns nothing. */
export const releaseScript = defineScript(
  `
  local key, id = KEYS[1], ARGV[1]
  redis.call('ZREM', key, 'h' .. id, 'w' .. id, 'q' .. id)`,
  { idempotent: true },
)
