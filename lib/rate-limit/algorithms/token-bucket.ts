import type { Algorithm } from './algorithm'

/**
 * A bucket that refills at `limit` tokens per `window`. To avoid fractions, a token is divided into `window` parts. Each
 * millisecond then returns exactly `rate` parts, which is normally the limit. The bucket lacks `tokens` and `parts`.
 * Stores `<time> <parts> <rate> <when the bucket was last full> <tokens>`.
 */
export const tokenBucket: Algorithm = {
  code: 'bucket',
  tag: 'rt1',
  isEndMoving: true,
  windows: (limit, capacity) => Math.ceil(capacity / limit) || 1,
  lua: `
    local time, parts, rate, lastFull, tokens
    local newRate = limit > 0 and limit or 1

    local function read(value, at, size)
      if at then
        if size ~= 40 then return end
        time, parts, rate, lastFull, tokens = unpackAt('<ddddd', value, at)
        if not isValidState(time, parts, rate, lastFull, tokens) then return end
        -- After the limit is lowered, the old rate applies until the next write, because the expiry assumes it.
        if rate < newRate then rate = newRate end
        -- The bucket's time never goes back, even if Redis's clock does.
        if now > time then
          local refilledTokens, refilledParts = multiplyDivide(rate, now - time, window)
          time, tokens, parts = now, tokens - refilledTokens, parts - refilledParts
          if parts < 0 then tokens, parts = tokens - 1, parts + window end
        end
        local used = parts > 0 and tokens + 1 or tokens
        if used > 0 then return used end
      end
      time, parts, rate, lastFull, tokens = now, 0, newRate, now, 0
      return 0
    end

    local function timeUntil(target)
      local refillMs, remainder = multiplyDivide(tokens - target, window, rate)
      return time + refillMs + math.ceil((remainder + parts) / rate) - now
    end

    local function consume(cost)
      tokens, rate = tokens + cost, newRate
      if tokens > MAX_COUNT then tokens = MAX_COUNT end
    end

    local function refund(cost, chargedAt)
      -- If the bucket has filled up since the charge, the refill has already returned those tokens.
      if chargedAt < lastFull then return end
      tokens, rate = tokens - cost, newRate
      if tokens < 0 then tokens, parts = 0, 0 end
    end

    local function encode()
      return now + timeUntil(0), pack('<ddddd', time, parts, rate, lastFull, tokens), 0
    end

    return read, timeUntil, consume, refund, encode`,
}
