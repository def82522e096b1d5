import type { Algorithm } from './algorithm'

/**
 * Counts the units in a window that starts at the client's first request. A calendar window ends with its day, week or
 * month instead. Stores `<time of the first request> <count>`.
 */
export const fixedWindow: Algorithm = {
  code: 'fixed',
  tag: 'rf1',
  isEndMoving: false,
  windows: () => 1,
  lua: `
    local start, count

    local function read(value, at, size)
      if at then
        if size ~= 16 then return end
        start, count = unpackAt('<dd', value, at)
        if not isValidState(start, count, 0, 0, 0) then return end
        if start >= (endsAt or now + 1) - window then return count end
      end
      start, count = now, 0
      return 0
    end

    local function timeUntil()
      return (endsAt or start + window) - now
    end

    local function consume(cost)
      count = count + cost
      if count > MAX_COUNT then count = MAX_COUNT end
    end

    local function refund(cost, chargedAt)
      if chargedAt >= start then count = math.max(0, count - cost) end
    end

    local function encode()
      return endsAt or start + window, pack('<dd', start, count), 0
    end

    return read, timeUntil, consume, refund, encode`,
}
