import type { Algorithm } from './algorithm'

/**
 * Approximates a sliding window with two counts: the current fixed window's and the previous one's. It assumes that the
 * previous window's units were evenly spaced from its start, and lets each expire one window after that assumed time.
 * Stores `<start> <current> <previous>`.
 */
export const slidingCounter: Algorithm = {
  code: 'counter',
  tag: 'rc1',
  isEndMoving: false,
  windows: () => 2,
  lua: `
    local start, current, previous

    local function read(value, at, size)
      if at then
        if size ~= 24 then return end
        start, current, previous = unpackAt('<ddd', value, at)
        if not isValidState(start, current, previous, 0, 0) then return end
        if start + window <= now then start, current, previous = start + window, 0, current end
        local used = current
        if previous > 0 and now < start + window then
          used = used + previous - 1 - multiplyDivide(previous, now > start and now - start or 0, window)
        end
        if used > 0 then return used end
      end
      start, current, previous = now, 0, 0
      return 0
    end

    local function timeUntil(target)
      -- Of the count of the window that ends at windowEnd, only 'left' may still count.
      local windowEnd, count, left = start + window, current, target
      if current <= target then windowEnd, count, left = start, previous, target - current end
      if count - 1 <= left then return windowEnd - now end
      local time, remainder = multiplyDivide(count - 1 - left, window, count)
      return windowEnd - now + (remainder > 0 and time + 1 or time)
    end

    local function consume(cost)
      current = current + cost
      if current > MAX_COUNT then current = MAX_COUNT end
    end

    local function refund(cost, chargedAt)
      if chargedAt >= start then
        current = math.max(0, current - cost)
      elseif chargedAt >= start - window then
        previous = math.max(0, previous - cost)
      end
    end

    local function encode()
      return start + 2 * window, pack('<ddd', start, current, previous), 0
    end

    return read, timeUntil, consume, refund, encode`,
}
