// Moves the counts, blocks and plans that 0.1 stored into the one key that a client has now. A check that finds no count
// looks in the old places first, until a window has passed since the limiter first ran on this version.
import type { Memory } from '../rate-limit/memory'
import type { Plan, Policy } from '../rate-limit/policy'
import type { Quota } from '../rate-limit/quota'
import { setup } from '../rate-limit/script'
import { addClient, parseLabel } from '../rate-limit/sections'
import type { CalendarUnit } from '../rate-limit/window'
import type { ScopedClient } from '../redis/scoped-client'
import { defineScript } from '../redis/script'
import { performance } from '../shared/timers'

const OLD_KINDS = { 'fixed-window': 'rf1', 'sliding-counter': 'rc1', 'sliding-log': 'rl1', 'token-bucket': 'rt1' }
/** A settlement can overdraw a token bucket, which then takes longer than one refill to forget it. */
const MAX_REFILLS_OF_DEBT = 100
const OLD_PLAN = /^(?:(calendar-day|calendar-month)@\S+|([1-9]\d*)) (\d+|Infinity) (\d+|Infinity)$/

/**
 * KEYS: an old count or block. ARGV: its kind; the code of the algorithm that counts now; the window; the milliseconds
 * since this version first ran. Returns nothing if the key is missing, or else its lifetime and its state as it is stored now.
 */
const exportScript = defineScript<[number, Buffer] | null>(
  `
  local key, kind, code, window, ageMs = KEYS[1], ARGV[1], ARGV[2], ARGV[3] + 0, ARGV[4] + 0
  local ttl, value = redis.call('PTTL', key), get(key)
  if ttl <= 0 then return false end
  if kind == 'rt1' and #value == 32 then
    local time, allParts, rate, lastFull = unpackAt('<dddd', value)
    local tokens, parts = multiplyDivide(allParts < MAX_EXACT and allParts or 0, 1, window)
    value = pack('<ddddd', time, parts, rate, lastFull, tokens)
  end
  if code ~= 'log' or kind == 'rb1' then return { ttl, value } end

  local runs = {}
  if kind == 'rc1' then
    -- The counter does not know when its units were spent, so each gets the latest time that it can have.
    local used = createCounter('counter', 0, window)(value, 1, #value)
    if not used then return false end
    local start, current = unpackAt('<dd', value)
    if start + window <= now then start, current = start + window, 0 end
    runs = { { start, used - current }, { math.max(start, now - ageMs), current } }
  else
    -- A list with one time for each unit. Bisection finds the end of each run without reading them all.
    local length = redis.pcall('LLEN', key)
    local function timeAt(index) return tonumber(redis.call('LINDEX', key, int(index))) or 0 end
    local first = 0
    while type(length) == 'number' and first < length and #runs < 200 do
      local time, last, beyond = timeAt(first), first, length
      local before = time + window <= now and now - window + 1 or (math.floor(time * 60 / window) + 1) * window / 60
      while beyond - last > 1 do
        local middle = math.floor((last + beyond) / 2)
        if timeAt(middle) < before then last = middle else beyond = middle end
      end
      runs[#runs + 1], first = { timeAt(last), last + 1 - first }, last + 1
    end
  end

  -- The log is built by charging each run at its own time.
  local present, endsAt, log = now, now + 1, ''
  for _, run in ipairs(runs) do
    if run[2] > 0 and run[1] + window > present then
      now = math.min(run[1], present)
      local read, _, consume, _, encode = createCounter('log', 0, window)
      read(log, log ~= '' and 1, #log)
      consume(run[2])
      endsAt, log = encode(true)
    end
  end
  now = present
  return { endsAt - now, log }`,
  { setup, binary: true, idempotent: true },
)

/**
 * Adds a count unless the client has one, and a block. Several processes may do so at once: the first count wins.
 * KEYS: the client's key. ARGV: the count's label, id, counter, lifetime and state; the block's lifetime. Returns nothing.
 */
const importScript = defineScript(
  `
  local key, ttl, blockedMs = KEYS[1], ARGV[4] + 0, ARGV[6] + 0
  local count = { label = ARGV[1], id = ARGV[2], counter = ARGV[3], expiresAt = now + ttl, state = ARGV[5] }
  local sections = listSections(get(key))
  for _, section in ipairs(sections) do
    if section.id == count.id and section.counter == count.counter then ttl = 0 end
  end
  table.insert(sections, 1, count)
  writeEvenIfFull(key)
  if ttl > 0 then putSections(key, sections) end
  if blockedMs > 0 then block(count, key, blockedMs) end`,
  { setup, idempotent: true },
)

/** KEYS: an old record of a client's plans. ARGV: none. Returns its lifetime, its last plan, and then all its plans. */
const plansScript = defineScript<[number, string | null, string[]]>(
  `
  local key, plans = KEYS[1], {}
  for index, text in ipairs(redis.call('HGETALL', key)) do
    if index % 2 == 0 then plans[index / 2] = text end
  end
  return { redis.call('PTTL', key), redis.call('HGET', key, 'last'), plans }`,
  { idempotent: true },
)

/** What version 0.1 stored for one limiter. */
export class EarlierCounts {
  #soleId: string | undefined

  constructor(
    readonly redis: ScopedClient,
    readonly name: string,
    readonly policies: Policy[],
    /** `firstRunAt` is when any process first ran the limiter on this version, by `performance.now()`, once that is known. */
    readonly local: { record: { firstRunAt: number }; memory: Memory },
    readonly isCluster: boolean,
  ) {}

  /** Once Redis has told this process of a client's count, the old one has been looked for. */
  readonly mayHold = (quota: Quota): boolean => {
    const { policy, plan } = quota
    if (policy.limit === Infinity) return false
    const lifetimes = plan.algorithm === 'token-bucket' ? MAX_REFILLS_OF_DEBT : 1
    // A stand-in does not tell how long the client's own window is.
    if (!plan.isKnown) return true
    const { record, memory } = this.local
    return performance.now() < record.firstRunAt + lifetimes * plan.lifetimeMs && !memory.hasLearned(quota)
  }

  /**
   * The old keys of a client that may have no count. A check that names them needs no second call if there are none. Cluster
   * would refuse such a check while its slot moves.
   */
  listKeysToTry(quotas: Quota[]): string[] | undefined {
    if (this.isCluster) return undefined
    return quotas.flatMap((quota) => listKinds(quota).flatMap((kind) => this.#listKeys(kind, quota, true)))
  }

  async carryOver(quotas: Quota[]): Promise<void> {
    const carries = quotas.filter(this.mayHold)
    await Promise.all(carries.map((quota) => (quota.plan.isKnown ? this.#carry(quota, 0) : this.#carryPlans(quota))))
  }

  /** Without a request, a client's limit and windows are those that were recorded. */
  async #carryPlans(quota: Quota): Promise<void> {
    const { policy, clientKey, label } = quota
    const keys = [policy.name, policy.describe()].flatMap((id) =>
      id ? this.redis.key('rp1', clientKey, this.name, id) : [],
    )
    for (const key of keys) {
      const [ttlMs, last, all] = await this.redis.evalScript(plansScript, [key])
      for (const plan of [...new Set([last, ...all])].flatMap((text) => parsePlan(policy, text))) {
        const planLabel = parseLabel(label).client ? addClient(plan.label, clientKey) : plan.label
        await this.#carry({ ...quota, plan, label: planLabel }, ttlMs)
      }
      if (last) await this.redis.unlink(key)
    }
    await this.#carry(quota, 0)
  }

  /** The old keys are deleted only once the new one has their content. `keepMs` is how long the plan must last. */
  async #carry(quota: Quota, keepMs: number): Promise<void> {
    const { policy, plan, key, label } = quota
    const ownsSoleKey = await this.#ownsSoleKey(policy)
    const ageMs = Math.max(0, Math.floor(performance.now() - this.local.record.firstRunAt))
    const args = [plan.counter.split(' ')[0] as string, plan.window.ms, ageMs]
    const reads = listKinds(quota).flatMap((kind) =>
      this.#listKeys(kind, quota, ownsSoleKey).map(async (oldKey) => {
        const stored = await this.redis.evalScript(exportScript, [oldKey], [kind, ...args])
        return stored ? [{ oldKey, isBlock: kind === 'rb1', ttlMs: stored[0], state: stored[1] }] : []
      }),
    )
    const found = (await Promise.all(reads)).flat()
    if (found.length === 0 && keepMs <= 0) return

    const count = found.find(({ isBlock, state }) => !isBlock && state.length > 0)
    const blockedMs = Math.max(0, ...found.map(({ isBlock, ttlMs }) => (isBlock ? ttlMs : 0)))
    const section = [label, policy.id, plan.counter, Math.max(keepMs, count?.ttlMs ?? 0), count?.state ?? '']
    await this.redis.evalScript(importScript, [key], [...section, blockedMs])
    await Promise.all(found.map(({ oldKey }) => this.redis.unlink(oldKey)))
  }

  /** A count's place depended on the limiter's other limits and on the topology. The place that would win comes first. */
  #listKeys(kind: string, { policy, plan: { window }, clientKey }: Quota, ownsSoleKey: boolean): string[] {
    const { redis, name } = this
    const sole = ownsSoleKey ? [redis.key(kind, clientKey, `${window.id}/${name}`)] : []
    if (!policy.isListed) return sole
    const byClient = redis.key(kind, clientKey, window.id, oldId(policy), name)
    const byLimiter = redis.key(kind, name, window.id + oldId(policy), clientKey)
    return this.policies.length === 1 ? [...sole, byClient, byLimiter] : [byClient, byLimiter, ...sole]
  }

  /** An only limit's keys did not name it. Among limits that are alike, they are those of the recorded one, or the first. */
  async #ownsSoleKey(policy: Policy): Promise<boolean> {
    const { counter } = policy.plan()
    const alike = this.policies.filter((other) => !other.window || !policy.window || other.plan().counter === counter)
    if (alike.length === 1) return true
    this.#soleId ??= (await this.redis.mgetText([this.redis.key('ro1', this.name)]))[0] ?? ''
    return policy === (alike.find((other) => oldId(other) === this.#soleId) ?? alike[0])
  }
}

function listKinds({ policy, plan }: Quota): string[] {
  // The default was the sliding counter.
  const isDefault = plan.algorithm === 'sliding-log' && !policy.settings.algorithm
  return [...(isDefault ? ['rc1'] : []), OLD_KINDS[plan.algorithm], ...(policy.blockFor ? ['rb1'] : [])]
}

function oldId({ name, limit, window }: Policy): string {
  return name ? `/${name}` : `=${limit ?? 'any'}${window ? '' : '*'}`
}

function parsePlan(policy: Policy, text: string | null): Plan[] {
  const [, unit, ms, limit, capacity] = OLD_PLAN.exec(text ?? '') ?? []
  if (!limit) return []
  const window = policy.window ?? (unit as CalendarUnit | undefined) ?? Number(ms)
  return [policy.plan({ limit: policy.limit ?? Number(limit), window, burst: policy.burst ?? Number(capacity) })]
}
