/**
 * A way to count. Its Lua returns a table of four functions. Each takes a meter, which holds the `key`, `limit` and
 * `window` of one client's limit, whatever `read` has put on it, and after that the units now `used`. The
 * table may have served another client, so `read` sets all the fields that it owns.
 *
 * - `read(meter)` returns the units in use now. It raises an error if the stored state is corrupt.
 * - `wait(meter, target)` returns the milliseconds until only `target` units are in use, which is fewer than now.
 * - `spend(meter, cost)` stores `cost` more units, with an expiry.
 * - `refund(meter, cost, spentAt)` takes back what was spent at that time, if it still counts.
 */
export interface Algorithm {
  /** Opens the names of its keys. The digit is the version of the stored format. */
  kind: string
  lua: string
  /** The largest limit that it counts exactly in such a window. */
  largestLimit?(window: number): number
  largestCost?: number
}

/** For algorithms that multiply a count by the window: Lua's numbers are doubles, as JavaScript's are. */
export const largestFactor = (window: number): number => Math.floor(Number.MAX_SAFE_INTEGER / window)

/**
 * Lua that every algorithm may use. `now` is the time of the whole run. `load` and `save` keep a time and up to three
 * counts in one string, as doubles in a format of Lua's `struct`, which costs Redis less than text.
 */
export const helpers = `
  local now, pack, max, min, floor, ceil = now(), struct.pack, math.max, math.min, math.floor, math.ceil

  local function whole(number)
    return string.format('%.0f', number)
  end

  local function isTime(time)
    return time % 1 == 0 and time >= 0 and time < 2 ^ 48
  end

  local function load(key, format)
    local state = redis.call('GET', key)
    if not state then return end
    local time, first, second, third = struct.unpack(format, state)
    third = third or 0
    local sound = #state == 8 * (#format - 1) and isTime(time) and first % 1 + second % 1 + third % 1 == 0
      and first >= 0 and second >= 0 and third >= 0 and first + second + third < 2 ^ 55
    if not sound then error('corrupt') end
    return time, first, second, third
  end

  local function save(key, expiresAt, format, ...)
    redis.call('SET', key, pack(format, ...), 'PX', whole(max(1, expiresAt - now)))
  end`
