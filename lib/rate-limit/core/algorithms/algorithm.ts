/**
 * A way to count usage, as four blocks of Lua that the scripts in `../redis/` include. They are blocks and not
 * functions, because calls and table fields would cost Redis more than the commands do.
 *
 * The blocks see one client's `key`, its string value `state` (false if it has none), `limit`, `window`, `endsAt` (false
 * unless it is a calendar window) and `now`. All times are in milliseconds. They must not raise an error, which would fail
 * a whole batch: they set `corrupt` to true for a state that they cannot read, and `failure` to a refused write's reply.
 */
export interface Algorithm {
  /** The start of its key names, such as `'rf1'`. The digit is the version of the stored format. */
  kind: string
  /** Functions that the blocks use. */
  helpers?: string
  /** Sets `used` to the units in use now, and writes nothing. It runs first, and the other blocks see its locals. */
  read: string
  /** Sets `waitMs` to the time until usage falls to `target`, which is less than `used`. */
  timeUntil: string
  /** Adds `cost` units to the stored usage, even past the limit, and gives the key an expiry. The script updates `used`. */
  consume: string
  /** Removes `cost` units that were consumed at the time `consumedAt`, if they still count. */
  refund: string
  /** The highest cost that one call may have. */
  maxCost?: number
}

/** A state is a timestamp and some counts, packed as doubles, which Redis handles faster than text. */
const structFormat = (fields: string[]) => `'<${'d'.repeat(fields.length)}'`

/** Lua that unpacks `state` into these variables. If it is missing or corrupt, the first stays nil. */
export function loadState(time: string, ...counts: string[]): string {
  const fields = [time, ...counts]
  return `
    if state then
      if #state == ${8 * fields.length} then ${fields} = unpackState(${structFormat(fields)}, state) end
      local isValid = ${time} and ${fields.map((field) => `${field} % 1`).join(' + ')} == 0
        and ${fields.map((field) => `${field} >= 0`).join(' and ')}
        and ${time} < MAX_TIME and ${counts.join(' + ')} < 2 ^ 55
      if not isValid then ${time}, corrupt = nil, true end
    end`
}

/**
 * Lua that stores these variables until the time in `expiresAt`. If that is false, it overwrites the state in place and
 * keeps its expiry, which costs Redis much less.
 */
export function saveState(...fields: string[]): string {
  return `
    local newState = pack(${structFormat(fields)}, ${fields})
    if expiresAt then
      failure, corrupt = replaceState(key, state, newState, expiresAt, corrupt)
    else
      local length = tryCall('SETRANGE', key, '0', newState)
      if length == ${8 * fields.length} then written[key] = newState else failure = length end
    end`
}

/** Lua that every algorithm may use. */
export const luaHelpers = `
  -- From here on, now is a number: Redis's clock is read once for the whole run.
  local now = now()
  local tryCall, pack, unpackState, max, min = redis.pcall, struct.pack, struct.unpack, math.max, math.min

  -- Lua's numbers are exact only below 2^53. Settlements can pass any limit, so a count stops growing at half of that.
  local MAX_EXACT, MAX_COUNT, MAX_TIME = 2 ^ 53, 2 ^ 52, 2 ^ 48

  -- Returns the quotient and the remainder of a * b / divisor, exactly, even if the product is too large for a number.
  local function multiplyDivide(a, b, divisor)
    local product = a * b
    if product + divisor < MAX_EXACT then
      local remainder = product % divisor
      return (product - remainder) / divisor, remainder
    end
    -- Long multiplication by the bits of b, with both numbers kept as a quotient and a remainder.
    local quotient, remainder, aRemainder = 0, 0, math.fmod(a, divisor)
    local aQuotient = (a - aRemainder) / divisor
    while b > 0 do
      if b % 2 == 1 then
        quotient, remainder, b = quotient + aQuotient, remainder + aRemainder, b - 1
        if remainder >= divisor then quotient, remainder = quotient + 1, remainder - divisor end
      end
      aQuotient, aRemainder, b = 2 * aQuotient, 2 * aRemainder, b / 2
      if aRemainder >= divisor then aQuotient, aRemainder = aQuotient + 1, aRemainder - divisor end
    end
    return quotient, remainder
  end

  -- The states that this run has written, by key. They replace those that the run's one MGET read.
  local written = {}

  -- Returns the error if Redis refused the write, as a full one does, and whether the key was corrupt.
  local function replaceState(key, oldState, newState, expiresAt, corrupt)
    local ttl = expiresAt - now
    ttl = int(ttl < 1 and 1 or ttl < MAX_TIME and ttl or MAX_TIME)
    -- MGET shows a key of another type as missing. NX tells the two apart.
    local reply = not oldState and tryCall('SET', key, newState, 'PX', ttl, 'NX')
    if not reply then reply, corrupt = tryCall('SET', key, newState, 'PX', ttl), corrupt or not oldState end
    if reply.err then return reply, corrupt end
    written[key] = newState
    return nil, corrupt
  end`
