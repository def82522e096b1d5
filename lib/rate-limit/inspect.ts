// Reading and changing a client's standing without a request. All of it rejects if Redis fails.
import { KitError } from '../shared/errors'
import { badOption, period } from '../shared/validate'
import { isKeysByName, listAddressKeys, parseKey } from './client-key'
import { identify, readDefinition } from './definitions'
import { RateLimiter } from './limiter'
import { describePlan, type Plan, type Policy, unknownLimit } from './policy'
import { type Quota, type QuotaState, remainingUnits, timeUntilReset } from './quota'
import type { Label } from './sections'
import type { LimitStatus } from './types'
import type { CalendarUnit } from './window'

export async function inspect(limiter: RateLimiter, keys: unknown): Promise<LimitStatus[]> {
  return (await readStates(limiter, keys)).map(toStatus)
}

export async function reset(given: RateLimiter, keys: unknown): Promise<void> {
  const limiter = await matchRecord(given)
  await limiter.reset(listQuotas(limiter, keys).flat())
}

export async function block(given: RateLimiter, keys: unknown, duration: unknown): Promise<void> {
  const blockedMs = period(duration, `${given.apiName} block() duration`)
  const limiter = await matchRecord(given)
  await limiter.block(listQuotas(limiter, keys).flat(), blockedMs)
}

/** Reads each limit under the first form of the key that is in use, or else the first whose plan is known. */
export async function readStates(given: RateLimiter, keys: unknown): Promise<QuotaState[]> {
  const limiter = await matchRecord(given)
  const candidates = listQuotas(limiter, keys)
  const quotas = await Promise.all(candidates.flat().map((quota) => withLastPlan(limiter, quota)))
  const states = await limiter.store.peekEach(quotas)
  return candidates.map(({ length }) => {
    const own = states.splice(0, length)
    const best = own.find((state) => timeUntilReset(state) > 0) ?? own.find(({ quota }) => quota.plan.isKnown)
    return best ?? (own[0] as QuotaState)
  })
}

export function toStatus(state: QuotaState): LimitStatus {
  const { quota, used, blockedMs } = state
  const { policy, plan } = quota
  return {
    name: policy.name ?? describePlan(plan),
    limit: plan.isKnown ? plan.capacity : undefined,
    used,
    remaining: plan.isKnown ? remainingUnits(state) : undefined,
    resetMs: timeUntilReset(state),
    blockedMs,
  }
}

/** The plan under which a client was last checked, by the labels of its key. */
export function findLastPlan(policy: Policy, labels: Label[]): Plan {
  if (policy.fixedPlan) return policy.fixedPlan
  const standIn = policy.plan()
  const isOwn = ({ id, counter }: Label) =>
    id === policy.id && (policy.window ? counter === standIn.counter : counter !== 'block')
  const label = labels.findLast(isOwn)
  if (!label) return standIn
  const [, ms, unit] = / (?:(\d+)|([\w-]+)@.*)$/.exec(label.counter) ?? []
  const window = (unit as CalendarUnit | undefined) ?? Number(ms)
  if (!label.terms) return policy.plan({ window })
  const [limit, capacity, resetDay] = label.terms.split(' ').map(Number)
  return policy.plan({ limit: policy.limit ?? limit, window, burst: policy.burst ?? capacity, resetDay })
}

async function withLastPlan({ store }: RateLimiter, quota: Quota): Promise<Quota> {
  const { policy, clientKey, key } = quota
  if (policy.fixedPlan) return quota
  await store.earlier.carryOver([quota])
  return store.quota(policy, findLastPlan(policy, await store.readLabels(key)), clientKey, 0)
}

/** Takes one key for all limits, or keys for some by name. Gives each such limit a quota for every form of its key. */
function listQuotas({ policies, apiName, store }: RateLimiter, keys: unknown): Quota[][] {
  const label = `${apiName} key`
  const quotasOf = (policy: Policy, key: string) => {
    const { subnet } = policy.settings
    const forms = subnet === undefined ? [key] : listAddressKeys(key, subnet)
    return forms.map((form) => store.quota(policy, policy.fixedPlan ?? policy.plan(), form, 0))
  }
  if (!isKeysByName(keys)) return policies.map((policy) => quotasOf(policy, parseKey(keys, label)))

  const named = policies.filter(({ name }) => name && name in keys)
  // An unknown name may be a misspelling, so it is refused. If every limit has its key, it is only an extra property.
  const unknownName = Object.keys(keys).find((name) => !policies.some((policy) => policy.name === name))
  if (unknownName !== undefined && named.length < policies.length) throw unknownLimit(apiName, policies, unknownName)
  if (named.length === 0) throw badOption(label, 'an id, or ids by the names of limits', keys)
  return named.map((policy) => quotasOf(policy, parseKey(keys[policy.name as string], `${label} ${policy.name}`)))
}

/**
 * A script may create a limiter only to look at the app's. With other settings it would find no counts. So a limiter that
 * has made no checks takes the options that it leaves out from the record, and says so if the rest contradicts it.
 */
async function matchRecord(limiter: RateLimiter): Promise<RateLimiter> {
  const { apiName, settings, policies, redis, storedName } = limiter
  if (!settings.name || limiter.hasRun) return limiter
  const hasOwnLimit = !settings.hasDefaultLimit
  if (hasOwnLimit && policies.every((policy) => limiter.local.record.has(policy))) return limiter
  const recorded = (await readDefinition(redis, storedName))?.policies ?? []
  const isRecorded = (own: Policy) => recorded.some((other) => identify(other) === identify(own))
  if (recorded.length === 0 || (hasOwnLimit && policies.some(isRecorded))) return limiter

  const [own] = policies as [Policy]
  const { window, algorithm, timeZone } = own.settings
  const agreeing = recorded.filter(
    (other) =>
      (algorithm === undefined || algorithm === other.algorithm) &&
      (window === undefined || own.window === other.window) &&
      (timeZone === undefined || own.plan().window.id === other.plan().window.id),
  )
  if (!own.isListed && agreeing.length > 0) return new RateLimiter(apiName, settings, agreeing)
  if (!recorded.some((other) => policies.some((policy) => mayShareCounts(policy, other)))) {
    const message = `${apiName} has another window or algorithm than the limiter that last ran as '${storedName}', so it does not see that one's counts. To use that one's, give only the name`
    redis.report(new KitError('ERK_LIMITER_DIFFERS', message))
  }
  return limiter
}

function mayShareCounts(a: Policy, b: Policy): boolean {
  const terms = { window: a.window ?? b.window }
  const haveOtherNames = a.isListed && b.isListed && a.name && b.name && a.name !== b.name
  return (
    !haveOtherNames && (a.window ? a.plan() : a.plan(terms)).counter === (b.window ? b.plan() : b.plan(terms)).counter
  )
}
