import type { ScopedClient } from '../../../redis/scoped-client'
import type { CheckMode, QuotaState } from '../quota'
import { adjustCount, checkOneKey } from './calls'
import type { StoredQuota } from './key-layout'
import { blockScript } from './one-key-scripts'

/**
 * Checks quotas with one key in each call, which is all that Cluster accepts while it moves their slot. It peeks at all,
 * charges each, and takes the charges back if one fails. So no limit is exceeded, but a charge that is about to be taken
 * back can deny another request.
 */
export async function checkKeyByKey(
  redis: ScopedClient,
  stored: StoredQuota[],
  mode: CheckMode,
): Promise<QuotaState[]> {
  const found = await Promise.all(stored.map((each) => peekKeyByKey(redis, each)))
  let states = found.map(({ state }) => state)
  if (mode === 'consume' && states.every(isAllowed)) {
    const results = await Promise.allSettled(
      found.map(({ state, key }) => checkOneKey(redis, state.quota, key, 'consume')),
    )
    states = results.flatMap((result) => (result.status === 'fulfilled' ? result.value : []))
    const failure = results.find((result) => result.status === 'rejected')
    if (failure || !states.every(isAllowed)) states = await Promise.all(states.map((state) => takeBack(redis, state)))
    if (failure) throw failure.reason
  }

  const blocked = states.map(async (state, index) => {
    const { quota, retryAfterMs, blockedMs } = state
    const blockKey = stored[index]?.locations[0].blockKey
    if (!blockKey || mode === 'peek' || blockedMs > 0 || retryAfterMs === 0 || retryAfterMs === Infinity) return state
    return withBlock(state, await redis.evalScript(blockScript, [blockKey], [quota.policy.blockFor]))
  })
  return Promise.all(blocked)
}

/** Reads a quota from the first of its locations that is in use. `key` is that location's. */
export async function peekKeyByKey(
  redis: ScopedClient,
  { quota, locations }: StoredQuota,
): Promise<{ state: QuotaState; key: string }> {
  const reads = locations.map(async ({ key, blockKey }) => {
    const [[state], blockedMs] = await Promise.all([
      checkOneKey(redis, quota, key, 'peek'),
      blockKey ? redis.evalScript(blockScript, [blockKey], [0]) : 0,
    ])
    return { state, key, blockedMs }
  })
  const all = await Promise.all(reads)
  const { state, key } = all.reduce((first, next) => (first.state.used === 0 && next.state.used > 0 ? next : first))
  return { state: withBlock(state, Math.max(...all.map(({ blockedMs }) => blockedMs))), key }
}

function isAllowed({ retryAfterMs }: QuotaState): boolean {
  return retryAfterMs === 0
}

async function takeBack(redis: ScopedClient, state: QuotaState): Promise<QuotaState> {
  const { quota, receipt, used } = state
  if (!receipt) return state
  await adjustCount(redis, quota, -quota.cost, receipt)
  return { ...state, used: used - quota.cost, receipt: undefined }
}

function withBlock(state: QuotaState, blockedMs: number): QuotaState {
  if (blockedMs === 0) return state
  const isFull = state.used >= state.quota.plan.capacity
  const resetMs = Math.max(blockedMs, isFull ? state.resetMs : 0)
  return { ...state, blockedMs, resetMs, retryAfterMs: Math.max(blockedMs, state.retryAfterMs) }
}
