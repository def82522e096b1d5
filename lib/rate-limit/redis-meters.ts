import { KitError } from '../errors'
import type { Link } from '../redis/link'
import { type Argument, defineScript } from '../redis/script'
import { algorithms } from './algorithms'
import { helpers } from './algorithms/algorithm'
import { type Decision, decide, type Meter } from './decision'

// KEYS: for each meter its key and, if it blocks, its block key.
// ARGV: two for the script itself, then for each meter its algorithm's kind, limit, capacity, window and blockFor.
const setup = `
  ${helpers}

  -- Each is built on first use, since most runs need only one.
  local algorithms, builders = {}, {}
  ${Object.values(algorithms)
    .map(({ kind, lua }) => `function builders.${kind}() ${lua} end`)
    .join('\n')}

  local function parseMeters(ARGV)
    local meters = {}
    for arg = 3, #ARGV, 5 do
      local kind = ARGV[arg]
      algorithms[kind] = algorithms[kind] or builders[kind]()
      meters[#meters + 1] = {
        algorithm = algorithms[kind], limit = tonumber(ARGV[arg + 1]), capacity = tonumber(ARGV[arg + 2]),
        window = tonumber(ARGV[arg + 3]), blockFor = tonumber(ARGV[arg + 4]),
      }
    end
    return meters
  end

  -- Calls with the same limits use the same tables, one after another.
  local function readMeters(KEYS, ARGV)
    ARGV.meters = ARGV.meters or parseMeters(ARGV)
    local meters, key, replaced = ARGV.meters, 1, 0
    for index = 1, #meters do
      local meter = meters[index]
      meter.key, meter.blockKey = KEYS[key], meter.blockFor > 0 and KEYS[key + 1]
      key = key + (meter.blockKey and 2 or 1)

      local sound, used = pcall(meter.algorithm.read, meter)
      if not sound then
        replaced = replaced + redis.call('UNLINK', meter.key)
        used = meter.algorithm.read(meter)
      end
      meter.used = used
    end
    return meters, replaced
  end`

// ARGV: the cost, and 'spend' or 'peek'.
// Returns the time, the number of corrupt keys, and for each meter used, resetMs and retryAfterMs (-1 for never).
export const checkScript = defineScript<[number, number, ...number[]]>(
  `
  local cost, spending = tonumber(ARGV[1]), ARGV[2] == 'spend'
  local meters, replaced = readMeters(KEYS, ARGV)

  local allowed = true
  for index = 1, #meters do
    local meter = meters[index]
    local wait = waitFor(meter, cost)
    meter.blocked = meter.blockKey and math.max(0, redis.call('PTTL', meter.blockKey)) or 0
    if spending and wait > 0 and meter.blockKey and meter.blocked == 0 then
      redis.call('SET', meter.blockKey, '1', 'PX', whole(meter.blockFor))
      meter.blocked = meter.blockFor
    end
    meter.retryAfter = wait < 0 and wait or math.max(wait, meter.blocked)
    allowed = allowed and meter.retryAfter == 0
  end

  local reply = { now(), replaced, 0, 0, 0 }
  for index = 1, #meters do
    local meter = meters[index]
    if allowed and spending and cost > 0 then
      meter.algorithm.spend(meter, cost)
      meter.used = meter.used + cost
    end
    local used, reset = meter.used, 0
    if meter.blocked > 0 then
      used, reset = math.max(used, meter.capacity), math.max(meter.blocked, waitFor(meter, 1))
    elseif used > 0 then
      reset = meter.algorithm.wait(meter, (meter.capacity > 0 and math.min(used, meter.capacity) or used) - 1)
    end
    reply[3 * index], reply[3 * index + 1], reply[3 * index + 2] = used, reset, meter.retryAfter
  end
  return reply`,
  {
    setup: `${setup}
      local function waitFor(meter, cost)
        if cost > meter.capacity then return -1 end
        if cost <= math.max(0, meter.capacity - meter.used) then return 0 end
        return math.max(1, meter.algorithm.wait(meter, meter.capacity - cost))
      end`,
  },
)

// ARGV: the cost, and the time at which it was spent.
export const refundScript = defineScript(
  `
  for _, meter in ipairs((readMeters(KEYS, ARGV))) do
    if meter.used > 0 then meter.algorithm.refund(meter, tonumber(ARGV[1]), tonumber(ARGV[2])) end
  end`,
  { setup },
)

const resetScript = defineScript(`return redis.call('UNLINK', unpack(KEYS))`)

/** The counts that all processes share. */
export class RedisMeters {
  constructor(readonly link: Link) {}

  /** Checks every meter and, to spend, charges all of them or none. */
  async check(meters: Meter[], cost: number, mode: 'spend' | 'peek'): Promise<Decision> {
    const reply = await this.link.run(checkScript, keysOf(meters), argumentsOf(meters, [cost, mode]))
    if (reply[1]) this.link.report(new KitError('ERK_CORRUPT_LIMIT', 'A rate limit count was corrupt and starts again'))
    const readings = meters.map((meter, index) => {
      const [used = 0, resetMs = 0, wait = 0] = reply.slice(2 + 3 * index)
      return { meter, used, resetMs, retryAfterMs: wait < 0 ? Infinity : wait }
    })
    return decide(readings, reply[0])
  }

  async refund(meters: Meter[], cost: number, spentAt: number): Promise<void> {
    await this.link.run(refundScript, keysOf(meters), argumentsOf(meters, [cost, spentAt]))
  }

  async reset(meters: Meter[]): Promise<void> {
    await this.link.run(resetScript, keysOf(meters))
  }
}

function keysOf(meters: Meter[]): [string, ...string[]] {
  const keys: string[] = []
  for (const { key, blockKey } of meters) {
    keys.push(key)
    if (blockKey) keys.push(blockKey)
  }
  return keys as [string, ...string[]]
}

function argumentsOf(meters: Meter[], args: Argument[]): Argument[] {
  for (const { rule, limit, capacity } of meters) args.push(rule.kind, limit, capacity, rule.window, rule.blockFor)
  return args
}
