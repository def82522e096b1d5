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
 *
 * `setup` is Lua that runs once before the calls. With `binary`, strings in the reply arrive as Buffers.
 */
export function defineScript<Reply>(body: string, { setup = '', binary = false } = {}): Script<Reply> {
  // KEYS: the keys of each call in turn. ARGV: for each call, its two counts and then its arguments.
  // Returns one reply or error per call.
  const source = `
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
    local replies, key, arg = {}, 0, 0
    while arg < #ARGV do
      local lastKey, lastArg = key + ARGV[arg + 1], arg + 2 + ARGV[arg + 2]
      local ok, reply = pcall(call, { unpack(KEYS, key + 1, lastKey) }, { unpack(ARGV, arg + 3, lastArg) })
      if not ok and type(reply) ~= 'table' then reply = { err = 'ERR ' .. tostring(reply) } end
      replies[#replies + 1] = reply or false
      key, arg = lastKey, lastArg
    end
    return replies`
  return { source, sha: createHash('sha1').update(source).digest('hex'), binary }
}
