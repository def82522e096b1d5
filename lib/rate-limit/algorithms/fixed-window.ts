import type { Algorithm } from './algorithm'

/** One count for a window that starts at the key's first hit. Stores `<start> <count>`. */
export const fixedWindow: Algorithm = {
  kind: 'rf1',
  lua: `
    local function add(meter, units)
      meter.count = max(0, meter.count + units)
      save(meter.key, meter.start + meter.window, '<dd', meter.start, meter.count)
    end

    return {
      read = function(meter)
        local start, count = load(meter.key, '<dd')
        if not start or start + meter.window <= now then start, count = now, 0 end
        meter.start, meter.count = start, count
        return count
      end,

      wait = function(meter)
        return meter.start + meter.window - now
      end,

      spend = add,

      refund = function(meter, cost, spentAt)
        if spentAt >= meter.start then add(meter, -cost) end
      end,
    }`,
}
