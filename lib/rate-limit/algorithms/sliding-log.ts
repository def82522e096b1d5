import type { Algorithm } from './algorithm'

/**
 * Records when the units of the last window were consumed. Time is cut into sixtieths of the window, and the units of
 * one form a run, which has the time of its last unit. So no unit comes back early, and 61 runs count at most.
 *
 * Stores `<when the log began>`, the older runs, and `<units in all> <the newest run's time> <its units> <bytes to skip>`.
 * An older run is its time modulo the window and its units, both in LEB128. A check writes only the end, and skips the
 * runs that have expired until the state is next written whole.
 */
export const slidingLog: Algorithm = {
  code: 'log',
  tag: 'rl1',
  isEndMoving: true,
  windows: () => 1,
  lua: `
    local byte, char, thisSixtieth = string.byte, string.char, now * 60 - now * 60 % window
    local used, newest, units, oldest, closedAt
    -- The state is in this value from start on. Its older runs go from first to last, and then on in added, which has the time closedAt.
    local value, start, first, last, added

    local function readNumber(at)
      local low = byte(value, at) or 0
      if low < 128 then return low, at + 1 end
      local high, after = readNumber(at + 1)
      return low - 128 + 128 * high, after
    end

    local function encodeNumber(number)
      if number < 128 then return char(number) end
      local low = number % 128
      return char(128 + low) .. encodeNumber((number - low) / 128)
    end

    -- Returns a run's time, its units, and the position after it. A run that counts is less than a window older than the
    -- newest. Most runs have three bytes, which are read and written at once.
    local function readRun(at)
      local low, high, count = byte(value, at, at + 2)
      local remainder, after = low - 128 + 128 * high, at + 3
      if low < 128 or high >= 128 or count >= 128 then
        remainder, after = readNumber(at)
        count, after = readNumber(after)
      end
      return newest - (newest - remainder) % window, count, after
    end

    local function encodeRun(time, count)
      local remainder = time % window
      if count == 0 then return '' end
      if remainder < 128 or remainder >= 16384 or count >= 128 then return encodeNumber(remainder) .. encodeNumber(count) end
      local low = remainder % 128
      return char(128 + low, (remainder - low) / 128, count)
    end

    local function read(stored, at, size)
      value, start, oldest, added = stored, at, nil, ''
      if at then
        if size < 34 then return end
        last = at + size - 27
        used, newest, units, first = unpackAt('<dddH', stored, last + 1)
        if not isValidState(newest, used, units, 0, 0) then return end
        first = at + 8 + first
        while first <= last do
          local time, count, after = readRun(first)
          if time + window > now then
            oldest = time
            break
          end
          used, first = used - count, after
        end
        if used > 0 and newest + window > now then return used end
      end
      value, start, first, last, used, newest, units, oldest = pack('<d', now), nil, 9, 8, 0, now, 0, nil
      return 0
    end

    local function timeUntil(target)
      if oldest and target == used - 1 then return oldest + window - now end
      local left, at = used, first
      while at <= last do
        local time, count, after = readRun(at)
        left, at = left - count, after
        if left <= target then return time + window - now end
      end
      return (added ~= '' and units <= target and closedAt or newest) + window - now
    end

    local function consume(cost)
      if cost > MAX_COUNT - used then cost = MAX_COUNT - used end
      if newest * 60 < thisSixtieth then added, closedAt, units = encodeRun(newest, units), newest, 0 end
      if now > newest then newest = now end
      used, units = used + cost, units + cost
    end

    local function refund(cost, chargedAt)
      if chargedAt < unpackAt('<d', value, start or 1) or chargedAt + window <= now then return end
      local at = first
      while at <= last do
        local time, count, after = readRun(at)
        if time >= chargedAt then
          cost = math.min(cost, count)
          local runs = sub(value, first, at - 1) .. encodeRun(time, count - cost) .. sub(value, after, last)
          value, start, first, last, used = sub(value, start, start + 7) .. runs, nil, 9, 8 + #runs, used - cost
          return
        end
        at = after
      end
      cost = math.min(cost, units)
      used, units = used - cost, units - cost
    end

    local function encode(whole)
      if start and not whole then
        local ending = pack('<dddH', used, newest, units, first - start - 8)
        return newest + window, added == '' and ending or added .. ending, last + 1 - start
      end
      local began = sub(value, start or 1, (start or 1) + 7)
      return newest + window, began .. sub(value, first, last) .. added .. pack('<dddH', used, newest, units, 0), 0
    end

    return read, timeUntil, consume, refund, encode`,
}
