import type { Algorithm } from './algorithm'

/** The time of every unit spent in the last window. Stores a list of those times, oldest first. */
export const slidingLog: Algorithm = {
  kind: 'rl1',
  // Each unit is an entry, and Redis serves nobody else while it writes them.
  largestCost: 10_000,
  lua: `
    -- Nothing if it is missing or damaged.
    local function entry(meter, index)
      local time = tonumber(redis.call('LINDEX', meter.key, whole(index)))
      return time and isTime(time) and time or nil
    end

    -- Doubles its step and then halves it, so that a long run of old entries takes few reads.
    local function countExpired(meter, length)
      local function expired(index)
        return index < length and entry(meter, index) + meter.window <= now
      end
      local last, step = 0, 1
      while expired(last + step) do last, step = last + step, step * 2 end
      while step > 1 do
        step = step / 2
        if expired(last + step) then last = last + step end
      end
      return last + 1
    end

    return {
      read = function(meter)
        local length = redis.call('LLEN', meter.key)
        meter.oldest = length > 0 and entry(meter, 0)
        if length == 0 or meter.oldest + meter.window > now then return length end
        local expired = countExpired(meter, length)
        redis.call('LTRIM', meter.key, whole(expired), '-1')
        meter.oldest = nil
        return length - expired
      end,

      wait = function(meter, target)
        local index = meter.used - target - 1
        return (index == 0 and meter.oldest or entry(meter, index) or now) + meter.window - now
      end,

      spend = function(meter, cost)
        -- Lua can pass only a few thousand arguments.
        local time, times = whole(now), {}
        for index = 1, min(cost, 1000) do times[index] = time end
        for left = cost, 1, -1000 do redis.call('RPUSH', meter.key, unpack(times, 1, min(left, 1000))) end
        redis.call('PEXPIRE', meter.key, whole(meter.window))
      end,

      refund = function(meter, cost, spentAt)
        if spentAt + meter.window > now then redis.call('LREM', meter.key, whole(-cost), whole(spentAt)) end
      end,
    }`,
}
