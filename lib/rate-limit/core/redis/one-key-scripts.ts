// The scripts whose calls have one key each. Cluster runs such a call even while its slot moves.
import { defineBatchScript, defineScript } from '../../../redis/script'
import { algorithms } from '../algorithms'
import type { Algorithm } from '../algorithms/algorithm'
import { STATUS, setup } from './protocol'

/**
 * Checks one quota without a block, which is what most requests need. In the mode 'consume', charges it if it has room.
 * KEYS of a call: the count's key. ARGV of a call: the mode, then the plan (see `appendPlan`). Returns `REPLY`.
 */
const checkLua = ({ helpers = '', read, timeUntil, consume }: Algorithm) => `${setup}
  ${helpers}
  local KEYS, ARGV = KEYS, ARGV
  local states = redis.call('MGET', unpack(KEYS))

  -- Calls with equal arguments form a series, whose plan is parsed once. A series has nine arguments: three counts
  -- (see packArguments), the mode and the plan.
  local replies, callsDone = {}, 0
  for first = 1, #ARGV, 9 do
    local lastCall, consuming = callsDone + tonumber(ARGV[first]), ARGV[first + 3] == 'consume'
    local cost, limit, capacity, window, endsAt, isWrongPeriod = parsePlan(ARGV, first + 4)
    for call = callsDone + 1, lastCall do
      local key = KEYS[call]
      local state, used, corrupt, failure, waitMs = written[key] or states[call]
      ${read}

      local retryAfterMs, resetMs = 0, 0
      if isWrongPeriod then
        failure = statusOnly(${STATUS['wrong period']})
      elseif cost > capacity then
        retryAfterMs = math.huge
      elseif cost > 0 and used + cost > capacity then
        local target = capacity - cost
        ${timeUntil}
        retryAfterMs = max(1, waitMs)
      elseif consuming and cost > 0 then
        ${consume}
        used = used + cost
      end

      if used > 0 then
        -- A lowered limit or a settlement can leave usage above the capacity. No unit is available until it falls below.
        local target = (capacity < used and capacity > 0 and capacity or used) - 1
        ${timeUntil}
        resetMs = waitMs
      end
      replies[call] = failure or pack(corrupt and '<ddddd' or '<dddd', used, resetMs, retryAfterMs, now, ${STATUS.corrupt})
    end
    callsDone = lastCall
  end
  return replies`

/**
 * Charges one quota whether or not it has room. With a negative cost, takes back that much of a charge that still counts.
 * KEYS: the count's key. ARGV: the time of the charge, then the plan (see `appendPlan`). Returns `REPLY`'s time and status.
 */
const adjustLua = ({ read, consume, refund }: Algorithm) => `
  local key, consumedAt = KEYS[1], tonumber(ARGV[1])
  local cost, limit, _, window, endsAt, isWrongPeriod = parsePlan(ARGV, 2)
  if isWrongPeriod then return statusOnly(${STATUS['wrong period']}) end
  local state, used, corrupt, failure = redis.call('MGET', key)[1]
  ${read}
  if cost > 0 then
    ${consume}
  elseif used > 0 then
    cost = -cost
    ${refund}
  end
  return failure or statusOnly(corrupt and ${STATUS.corrupt} or ${STATUS.ok})`

function defineScripts(algorithm: Algorithm) {
  return {
    consume: defineBatchScript<Buffer>(checkLua(algorithm), { binary: true }),
    peek: defineBatchScript<Buffer>(checkLua(algorithm), { binary: true, idempotent: true }),
    adjust: defineScript<Buffer>(adjustLua(algorithm), { binary: true, setup: `${setup}\n${algorithm.helpers ?? ''}` }),
  }
}

const scriptsByKind = new Map(Object.values(algorithms).map((one) => [one.kind, defineScripts(one)]))

export function getScripts(kind: string): ReturnType<typeof defineScripts> {
  return scriptsByKind.get(kind) as ReturnType<typeof defineScripts>
}

/** KEYS: one key. ARGV: none. Returns whether it existed. */
export const deleteScript = defineScript(`return redis.call('UNLINK', KEYS[1])`)

/**
 * KEYS: a block's key. ARGV: how long a new block lasts, or 0 to only read. A running block is not extended.
 * Returns the milliseconds until the block ends, or 0 if there is none.
 */
export const blockScript = defineScript<number>(
  `
  local key, blockFor = KEYS[1], ARGV[1]
  if blockFor ~= '0' then redis.pcall('SET', key, '1', 'PX', blockFor, 'NX') end
  return math.max(0, redis.call('PTTL', key))`,
  { idempotent: true },
)
