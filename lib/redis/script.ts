import { createHash } from 'node:crypto'

export type Argument = string | number | Buffer

export interface Script<Reply = unknown> {
  readonly source: string
  readonly sha: string
  readonly binary: boolean
  readonly distinct: number
  /** Only carries the type. */
  readonly reply?: Reply
}

/**
 * Makes a script that serves many calls in one run. `body` is the Lua for one call: it sees only that call's KEYS and
 * ARGV (a few thousand at most), and an error in it fails only that call. `now()` is Redis's clock in milliseconds.
 *
 * The first `distinct` arguments differ from call to call. Calls that agree in the others send those once and share
 * the ARGV table, so what is worked out from them can be kept in its fields.
 *
 * `setup` is Lua that runs once before the calls. With `binary`, strings in the reply arrive as Buffers.
 */
export function defineScript<Reply>(body: string, { setup = '', binary = false, distinct = 0 } = {}): Script<Reply> {
  // KEYS: the keys of each call in turn. ARGV: for each series of calls that agree, how many calls, keys and arguments
  // it has, the arguments that they agree in, and the distinct ones of each call. Returns one reply or error per call.
  const source = `
    local redis, math, string, tonumber, type = redis, math, string, tonumber, type
    local clock
    local function now()
      if not clock then
        local time = redis.call('TIME')
        clock = time[1] * 1000 + math.floor(time[2] / 1000)
      end
      return clock
    end
    ${setup}
    local function call(KEYS, ARGV)
      ${body}
    end
    local KEYS, ARGV, pcall = KEYS, ARGV, pcall
    local replies, done, key, arg = {}, 0, 0, 0
    while arg < #ARGV do
      local calls, keyCount, lastArg = tonumber(ARGV[arg + 1]), tonumber(ARGV[arg + 2]), arg + 3 + ARGV[arg + 3] - ${distinct}
      local keys, args = {}, { unpack(ARGV, arg + 4 - ${distinct}, lastArg) }
      arg = lastArg
      for index = done + 1, done + calls do
        for own = 1, keyCount do keys[own] = KEYS[key + own] end
        for own = 1, ${distinct} do args[own] = ARGV[arg + own] end
        local ok, reply = pcall(call, keys, args)
        if not ok and type(reply) ~= 'table' then reply = { err = 'ERR ' .. tostring(reply) } end
        replies[index], key, arg = reply or false, key + keyCount, arg + ${distinct}
      end
      done = done + calls
    end
    return replies`
  return { source, sha: createHash('sha1').update(source).digest('hex'), binary, distinct }
}
