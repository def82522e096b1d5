import { type Algorithm, largestFactor } from './algorithm'

/**
 * A bucket that refills at `limit` per `window`. Its debt is the missing tokens times the window, so that a millisecond
 * repays `limit` and nothing is rounded. Stores `<time> <debt> <limit> <when it was last full>`.
 */
export const tokenBucket: Algorithm = {
  kind: 'rt1',
  largestLimit: largestFactor,
  lua: `
    local function add(meter, tokens)
      meter.debt, meter.rate = max(0, meter.debt + tokens * meter.window), meter.limit
      local fullAt = meter.time + ceil(meter.debt / meter.rate)
      save(meter.key, fullAt, '<dddd', meter.time, meter.debt, meter.rate, meter.lastFull)
    end

    return {
      read = function(meter)
        local time, debt, rate, lastFull = load(meter.key, '<dddd')
        -- A lowered limit slows the refill only from the next spend, since the key's expiry was set by the old one.
        meter.rate = max(meter.limit, rate or 0)
        meter.time = max(now, time or 0)
        meter.debt = time and max(0, debt - (meter.time - time) * meter.rate) or 0
        meter.lastFull = meter.debt > 0 and lastFull or now
        return ceil(meter.debt / meter.window)
      end,

      wait = function(meter, target)
        return meter.time + ceil((meter.debt - target * meter.window) / meter.rate) - now
      end,

      spend = add,

      refund = function(meter, cost, spentAt)
        if spentAt >= meter.lastFull then add(meter, -cost) end
      end,
    }`,
}
