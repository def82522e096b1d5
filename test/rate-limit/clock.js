const { Policy } = require('../../dist/rate-limit/policy')
const { timeUntilReset } = require('../../dist/rate-limit/quota')
const { Store } = require('../../dist/rate-limit/store')

/** Lua to put before a script. It takes a time off the end of ARGV, and makes the TIME command answer with it. */
const CLOCK_PRELUDE = `
  local realRedis, chosenTime = redis, tonumber(table.remove(ARGV))
  local redis = setmetatable({}, { __index = realRedis })
  function redis.call(command, ...)
    if command:upper() ~= 'TIME' then return realRedis.call(command, ...) end
    return { math.floor(chosenTime / 1000), chosenTime % 1000 * 1000 }
  end
`

/** Runs one script call on real Redis, where it sees `time` on the clock. Also returns the expiry that it gave `key`, or -1. */
async function evalAt(redis, key, time, script, call) {
  let expiresIn
  const [reply] = await script.execute([call], async (command, [source, ...args]) => {
    // The prelude needs the script's source, which the kit sends when Redis does not know the hash.
    if (command === 'evalsha') throw new Error('NOSCRIPT')
    // Keys expire by the real clock, so the same transaction removes the expiry.
    const transaction = redis.multi().evalBuffer(CLOCK_PRELUDE + source, ...args, time)
    const [[error, replies], [, ttl]] = await transaction.pttl(key).persist(key).exec()
    if (error) throw error
    expiresIn = ttl
    return replies
  })
  if (reply instanceof Error) throw reply
  return { reply, expiresIn }
}

/**
 * One quota in real Redis, stored under `key`, which the limiter's own code checks at times that the test chooses.
 * With `hasNeighbour`, each check also charges another limit, whose count is stored in front of it.
 */
function quotaAt(redis, key, { hasNeighbour, ...settings }) {
  const neighbours = hasNeighbour ? [new Policy({ name: 'neighbour', limit: 1e9, window: 7 }, true)] : []
  const policies = [...neighbours, new Policy(settings, false)]
  const errors = []
  let [time, expiresIn] = []
  const evalScript = async (script, keys, args) => {
    const result = await evalAt(redis, key, time, script, { keys, args })
    expiresIn = result.expiresIn
    return result.reply
  }
  const client = { prefix: '', key: () => '', evalScript, report: (error) => errors.push(error) }
  const store = new Store(client, '', policies, { mayHold: () => false, listKeysToTry() {} })
  const quotasAt = (chosenTime, cost) => {
    time = chosenTime
    return policies.map((policy) => ({ ...store.quota(policy, policy.fixedPlan, 'client', cost), key }))
  }

  const check = async (time, cost, mode) => {
    const state = (await store.check(quotasAt(time, cost), mode)).at(-1)
    const { used, retryAfterMs, receipt } = state
    const allowed = retryAfterMs === 0
    expect(receipt).toEqual(allowed && mode === 'consume' ? { store: 'redis', time } : undefined)
    const corrupt = errors.splice(0).filter(({ code }) => code === 'ERK_CORRUPT_LIMIT').length
    return { allowed, used, resetMs: timeUntilReset(state), retryAfterMs, corrupt, expiresIn }
  }
  const adjust = (time, units, chargedAt) => store.adjust(quotasAt(time, 0).at(-1), units, chargedAt)
  return {
    consume: (time, cost = 1) => check(time, cost, 'consume'),
    peek: (time, cost = 1) => check(time, cost, 'peek'),
    refund: (time, cost, chargedAt) => adjust(time, -cost, chargedAt),
    /** Charges the excess of a settlement, whether or not it has room. */
    overcharge: (time, cost) => adjust(time, cost, time),
  }
}

module.exports = { evalAt, quotaAt }
