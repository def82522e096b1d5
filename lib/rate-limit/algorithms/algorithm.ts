/** A way to count usage. All times are in milliseconds. */
export interface Algorithm {
  /** Names the algorithm and the format of its state in a section's label. */
  code: string
  /** Stands for it in the name of a limiter that has none. */
  tag: string
  /** Whether each charge moves the end of its count. */
  isEndMoving: boolean
  /** The most windows that a count lasts after its last charge. */
  windows(limit: number, capacity: number): number
  /**
   * The body of a Lua function of `limit`, `window` and `endsAt` (false unless it is a calendar window). It returns five
   * functions, which keep one client's count in their shared locals:
   * - `read(value, at, size)` loads the `size` bytes of state at that position, or an empty count if `at` is nil. It
   *   returns the units in use, or nothing if the state is corrupt.
   * - `timeUntil(target)` returns the time until usage falls to `target`, which is less than the usage.
   * - `consume(cost)` adds units, even past the limit.
   * - `refund(cost, chargedAt)` removes units that were consumed at that time, if they still count.
   * - `encode(whole)` returns when the count ends, its state, and an offset. Unless `whole` is asked for, the state may be
   *   only what has changed, to be written over the stored one at that offset. The stored one may grow, but not shrink.
   */
  lua: string
}

/** Lua that every algorithm may use. */
export const arithmeticLua = `
  -- Lua's numbers are exact only below 2^53. Settlements can pass any limit, so a count stops growing at half of that.
  local MAX_EXACT, MAX_COUNT, MAX_TIME = 2 ^ 53, 2 ^ 52, 2 ^ 48

  local function isValidState(time, a, b, c, d)
    local sum = a + b + c + d
    return time >= 0 and a >= 0 and b >= 0 and c >= 0 and d >= 0 and time < MAX_TIME and sum < 2 ^ 55 and (time + sum) % 1 == 0
  end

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
  end`
