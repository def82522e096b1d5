import { type Algorithm, largestFactor } from './algorithm'

/**
 * The counts of this window and the one before. The earlier hits are taken to have come at even steps from their
 * window's start, and each stops counting one window later. Stores `<start> <current> <previous>`.
 */
export const slidingCounter: Algorithm = {
  kind: 'rc1',
  largestLimit: largestFactor,
  lua: `
    local function store(meter)
      save(meter.key, meter.start + 2 * meter.window, '<ddd', meter.start, meter.current, meter.previous)
    end

    -- How far into the next window only 'kept' of a window's 'count' hits still count.
    local function fadeTime(meter, count, kept)
      return ceil((count - 1 - kept) * meter.window / count)
    end

    return {
      read = function(meter)
        local start, current, previous = load(meter.key, '<ddd')
        if not start then start, current, previous = 0, 0, 0 end
        if start + meter.window <= now then start, current, previous = start + meter.window, 0, current end
        local faded = 1 + floor(max(0, now - start) * previous / meter.window)
        local used = current + max(0, previous - faded)
        -- With nothing left to count, the windows start again at the next hit.
        if used == 0 then start, previous = now, 0 end
        meter.start, meter.current, meter.previous = start, current, previous
        return used
      end,

      wait = function(meter, target)
        if meter.current > target then
          return meter.start + meter.window + fadeTime(meter, meter.current, target) - now
        end
        return meter.start + fadeTime(meter, meter.previous, target - meter.current) - now
      end,

      spend = function(meter, cost)
        meter.current = meter.current + cost
        store(meter)
      end,

      refund = function(meter, cost, spentAt)
        if spentAt < meter.start - meter.window then return end
        local count = spentAt < meter.start and 'previous' or 'current'
        meter[count] = max(0, meter[count] - cost)
        store(meter)
      end,
    }`,
}
