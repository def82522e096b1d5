import { createHash } from 'node:crypto'
import type { Argument, Call, Operation, Send } from './batch'
import { unwrapRedirects } from './errors'

/** A Lua script. `Reply` is what one call of it returns. */
export interface Script<Reply = unknown> extends Operation {
  /** Never set. It only carries the type. */
  readonly reply?: Reply
}

interface ScriptOptions {
  /** Whether strings in the reply arrive as Buffers. */
  binary?: boolean
  /**
   * How many of the first arguments differ from call to call. Consecutive calls that agree in the other arguments send
   * those once and share one ARGV table, so the script can keep what it computes from them in that table's fields.
   */
  distinct?: number
  /** Whether running a call twice does no harm. Such a call is sent again if its connection drops. */
  idempotent?: boolean
  /** Whether calls use the connection for large values. Calls with large arguments always do. */
  bulk?: boolean
  /** Lua that runs once for a batch, before its calls. It sees the keys of them all as KEYS. */
  setup?: string
}

/** What every script can use. */
const PRELUDE = `
  local redis, math, string, tonumber, type = redis, math, string, tonumber, type
  local clock
  -- Redis's time in milliseconds. It stays the same for a whole batch.
  local function now()
    if not clock then
      local time = redis.call('TIME')
      clock = tonumber(time[1]) * 1000 + math.floor(tonumber(time[2]) / 1000)
    end
    return clock
  end
  -- A whole number as an argument of a command. Some servers would write 100000000 as 1e+8, which commands refuse.
  local function int(number) return string.format('%.0f', number) end
  -- For a setup: the values of the whole batch's keys by their names, from one MGET. A missing key gives false.
  local function readKeys()
    local KEYS, byKey = KEYS, {}
    local values = redis.call('MGET', unpack(KEYS))
    for index = 1, #KEYS do byKey[KEYS[index]] = values[index] end
    return byKey
  end`

/**
 * Defines a script that serves a batch of calls in one run. `body` is the Lua for one call. It sees only that call's
 * KEYS and ARGV, and an error in it fails only that call.
 *
 * A call must not touch a key after deleting it, because Cluster refuses that while the key's slot is moving.
 */
export function defineScript<Reply>(body: string, options: ScriptOptions = {}): Script<Reply> {
  const { setup = '', distinct = 0, binary = false, idempotent = false, bulk = false } = options
  const source = `${PRELUDE}
    ${setup}
    local function call(KEYS, ARGV)
      ${body}
    end
    local KEYS, ARGV, pcall, distinct = KEYS, ARGV, pcall, ${distinct}
    local replies, callsDone, keysDone, argsDone = {}, 0, 0, 0
    while argsDone < #ARGV do
      local callCount, keyCount = tonumber(ARGV[argsDone + 1]), tonumber(ARGV[argsDone + 2])
      local lastShared = argsDone + 3 + tonumber(ARGV[argsDone + 3]) - distinct
      -- The first places of args are filled with the values before the shared ones, and each call overwrites them.
      local keys, args = {}, { unpack(ARGV, argsDone + 4 - distinct, lastShared) }
      argsDone = lastShared
      for index = callsDone + 1, callsDone + callCount do
        for own = 1, keyCount do keys[own] = KEYS[keysDone + own] end
        for own = 1, distinct do args[own] = ARGV[argsDone + own] end
        local ok, reply = pcall(call, keys, args)
        if not ok and type(reply) ~= 'table' then reply = { err = 'ERR ' .. tostring(reply) } end
        replies[index], keysDone, argsDone = reply or false, keysDone + keyCount, argsDone + distinct
      end
      callsDone = callsDone + callCount
    end
    return replies`
  const sha = createHash('sha1').update(source).digest('hex')

  function execute(calls: Call[], send: Send): Promise<unknown[]> {
    const args: Argument[] = [sha, 0]
    for (const { keys } of calls) for (const key of keys) args.push(key)
    args[1] = args.length - 2
    packArguments(args, calls, distinct)
    return send('evalsha', args, binary).catch((error: Error) => {
      // NOSCRIPT proves that nothing ran, so sending the calls again is safe.
      if (!unwrapRedirects(error).message.startsWith('NOSCRIPT')) throw error
      return send('eval', args.with(0, source), binary)
    }) as Promise<unknown[]>
  }
  return { idempotent, bulk, execute }
}

/**
 * Appends a batch's ARGV to `packed`. For each series of calls that agree in their shared arguments it holds: the number of calls,
 * one call's numbers of keys and of arguments, the shared arguments, and then each call's distinct arguments.
 */
function packArguments(packed: Argument[], calls: Call[], distinct: number): void {
  let previous: Call | undefined
  let countAt = 0
  for (const call of calls) {
    const { keys, args } = call
    if (!previous || !shareArguments(previous, call, distinct)) {
      countAt = packed.length
      packed.push(0, keys.length, args.length, ...args.slice(distinct))
    }
    packed[countAt] = Number(packed[countAt]) + 1
    for (let index = 0; index < distinct; index++) packed.push(args[index] as Argument)
    previous = call
  }
}

function shareArguments(first: Call, second: Call, distinct: number): boolean {
  if (first.keys.length !== second.keys.length || first.args.length !== second.args.length) return false
  for (let index = distinct; index < first.args.length; index++) {
    if (first.args[index] !== second.args[index]) return false
  }
  return true
}
