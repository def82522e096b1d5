const { algorithms } = require('../../dist/rate-limit/algorithms')
const { checkScript, refundScript } = require('../../dist/rate-limit/redis-meters')

/** Runs the kit's own scripts on one key in real Redis, at times that the test chooses. */
function meterAt(redis, key, { algorithm, limit, window, burst = limit }) {
  const run = async (script, time, ...args) => {
    const source = script.source.replace('local clock', 'local clock = tonumber(table.remove(ARGV))')
    const meter = [algorithms[algorithm].kind, limit, burst, window, 0]
    // Expiry runs on the real clock, so it is taken off before it can strike.
    const results = await redis
      .multi()
      .evalBuffer(source, 1, key, 1, 1, 7, ...args, ...meter, time)
      .pttl(key)
      .persist(key)
      .exec()
    const [[error, replies], [, expiresIn]] = results
    if (error || replies[0] instanceof Error) throw error ?? replies[0]
    return { reply: replies[0], expiresIn }
  }
  const check = async (time, cost, mode) => {
    const { reply, expiresIn } = await run(checkScript, time, cost, mode)
    const [used, resetMs, retryAfterMs, , corrupt] = new Float64Array(new Uint8Array(reply).buffer)
    return { allowed: retryAfterMs === 0, used, resetMs, retryAfterMs, corrupt, expiresIn }
  }
  return {
    consume: (time, cost = 1) => check(time, cost, 'spend'),
    peek: (time, cost = 1) => check(time, cost, 'peek'),
    refund: (time, cost, spentAt) => run(refundScript, time, cost, spentAt),
  }
}

module.exports = { meterAt }
