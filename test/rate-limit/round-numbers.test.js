// Redis 7.2.4 writes a Lua number such as 1e8 as 1e+8, which no command takes as an integer.
const { ALGORITHMS, useLimiters } = require('../support')

const kit = useLimiters()

describe.each(ALGORITHMS)('%s', (algorithm) => {
  test.each([
    [1e8, undefined],
    [1e12, undefined],
    [1e8, 1e8],
    [1e12, 1e12],
  ])('charges, settles, denies and expires with a window of %d and a block of %s', async (window, blockFor) => {
    const unit = window
    const limiter = kit.limiter({ algorithm, limit: 10 * unit, window, blockFor, onOutage: 'deny' })
    const startedAt = Date.now()
    await (await limiter.reserve('ann', 3 * unit)).settle(unit)
    await (await limiter.reserve('ann', unit)).settle(4 * unit)
    const [{ used }] = await limiter.inspect('ann')
    const refilled = algorithm === 'token-bucket' ? Math.ceil(((Date.now() - startedAt + 1) * 10 * unit) / window) : 0
    expect(used).toBeLessThanOrEqual(5 * unit)
    expect(used).toBeGreaterThanOrEqual(5 * unit - refilled)

    const denial = await limiter.consume('ann', 10 * unit)
    expect(denial.retryAfterMs).toBeGreaterThan(blockFor ? blockFor - 60_000 : window / 3)
    const keys = await kit.redis.keys('*')
    expect(keys).toHaveLength(2)
    for (const key of keys) expect(await kit.redis.pttl(key)).toBeGreaterThan(window / 3)
    expect(kit.errors).toEqual([])
  })
})
