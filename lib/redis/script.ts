import { createHash } from 'node:crypto'

export type Argument = string | number | Buffer

export interface Script<Reply = unknown> {
  readonly source: string
  readonly sha: string
  readonly binary: boolean
  /** Only carries the type. */
  readonly reply?: Reply
}

/**
 * Makes a script that serves many calls in one run. `body` is the Lua for one call: it sees only that call's KEYS and
 * ARGV (a few thousand at most), and an error in it fails only that call. `now()` is Redis's clock in milliseconds.
 * Calls with the same arguments may share the ARGV table, so what is worked out from it can be kept in its fields.
 *
 * `setup` is Lua that runs once before the calls. With `binary`, strings in the reply arrive as Buffers.
 */
export function defineScript<Reply>(body: string, { setup = '', binary = false } = {}): Script<Reply> {
  // KEYS: the keys of each call in turn. ARGV: for each series of calls with the same arguments, how many calls, keys
  // and arguments it has, and then the arguments. Returns one reply or error per call.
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
      local calls, keyCount, lastArg = tonumber(ARGV[arg + 1]), tonumber(ARGV[arg + 2]), arg + 3 + ARGV[arg + 3]
      local keys, args = {}, { unpack(ARGV, arg + 4, lastArg) }
      for index = done + 1, done + calls do
        for own = 1, keyCount do keys[own] = KEYS[key + own] end
        local ok, reply = pcall(call, keys, args)
        if not ok and type(reply) ~= 'table' then reply = { err = 'ERR ' .. tostring(reply) } end
        replies[index], key = reply or false, key + keyCount
      end
      done, arg = done + calls, lastArg
    end
    return replies`
  return { source, sha: createHash('sha1').update(source).digest('hex'), binary }
}

/**
 * Reads one key, and gives null if it holds no string. It goes out as a plain MGET, since Lua would hash and copy each
 * value on its way through.
 */
export const MGET: Script<Buffer | null> = { source: '', sha: '', binary: true }
