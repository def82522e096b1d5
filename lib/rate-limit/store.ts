import type { Argument, Keys } from '../redis/batch'
import { escapeKeyPart } from '../redis/keys'
import type { ScopedClient } from '../redis/scoped-client'
import type { Script } from '../redis/script'
import { KitError } from '../shared/errors'
import { getOrAdd } from '../shared/maps'
import type { EarlierCounts } from '../upgrade/rate-limits'
import type { Plan, Policy } from './policy'
import {
  type CheckMode,
  isAllowed,
  isLimited,
  type Quota,
  type QuotaState,
  type Receipt,
  remainingUnits,
} from './quota'
import {
  adjustScript,
  appendQuota,
  blockScript,
  checkScript,
  labelsScript,
  peekScript,
  QUOTA_REPLY,
  REPLY,
  resetScript,
  STATUS,
} from './script'
import { addClient, type Label, parseLabel } from './sections'

const CLIENT_KIND = 'rq1'

/** A limiter's counts in Redis. Each client has one key, `<prefix>rq1:{<client>}{<limiter>}`. Every call rejects if Redis fails. */
export class Store {
  /** What comes before and after the client in a key's name. */
  readonly keyStart: string
  readonly keyEnd: string
  readonly #limitIds: string

  constructor(
    readonly redis: ScopedClient,
    name: string,
    policies: Policy[],
    readonly earlier: EarlierCounts,
  ) {
    this.keyStart = `${redis.prefix}${CLIENT_KIND}:{`
    this.keyEnd = redis.key(CLIENT_KIND, '-', name).slice(this.keyStart.length + 1)
    this.#limitIds = `\t${policies.map(({ id }) => id).join('\t')}\t`
  }

  /** Applies a policy to one client. */
  quota(policy: Policy, plan: Plan, clientKey: string, cost: number): Quota {
    const escaped = escapeKeyPart(clientKey)
    const label = escaped === clientKey ? plan.label : addClient(plan.label, clientKey)
    return { policy, plan, clientKey, cost, key: this.keyStart + escaped + this.keyEnd, label }
  }

  /** In the mode 'consume', charges each quota its cost, or none if any of them denies it. */
  check(quotas: Quota[], mode: CheckMode): Promise<QuotaState[]> {
    const { key } = quotas[0] as Quota
    const hasOneKey = quotas.length === 1 || quotas.every((quota) => quota.key === key)
    const mayCarry = quotas.some(this.earlier.mayHold)
    const oldKeys = mayCarry ? this.earlier.listKeysToTry(quotas) : undefined
    if (hasOneKey && !oldKeys) return this.#checkAtOnce([key], quotas, mode, mayCarry)
    return this.#checkKeys(quotas, mode, oldKeys)
  }

  /** Reads the quotas, key by key. Without `mayCarry`, it does not look for what an earlier version stored. */
  async peekEach(quotas: Quota[], mayCarry = true): Promise<QuotaState[]> {
    const reads = [...groupByKey(quotas)].map(([key, own]) => this.#checkAtOnce([key], own, 'peek', mayCarry))
    return inOrderOf(quotas, (await Promise.all(reads)).flat())
  }

  /** Charges more units, or refunds some of the charge made at `chargedAt` if `units` is negative. */
  async adjust(quota: Quota, units: number, chargedAt: number): Promise<QuotaState> {
    const reply = await this.#call(adjustScript, [quota.key], chargedAt, [{ ...quota, cost: units }])
    if (!this.#isAnswered(reply, [quota])) return this.adjust(quota, units, chargedAt)
    return readStates(reply, [quota], true)[0] as QuotaState
  }

  async block(quotas: Quota[], blockedMs: number): Promise<void> {
    await Promise.all([...groupByKey(quotas)].map(([key, own]) => this.#call(blockScript, [key], blockedMs, own)))
  }

  async reset(quotas: Quota[]): Promise<void> {
    await this.earlier.carryOver(quotas)
    await Promise.all([...groupByKey(quotas)].map(([key, own]) => this.#call(resetScript, [key], '', own)))
  }

  /** What a client's key holds, oldest write first. */
  async readLabels(key: string): Promise<Label[]> {
    return (await this.redis.evalScript(labelsScript, [key])).map(parseLabel)
  }

  /** One script call, and so atomic. */
  #checkAtOnce(keys: Keys, quotas: Quota[], mode: CheckMode | 'probe', mayCarry = true): Promise<QuotaState[]> {
    const script = mode === 'peek' ? peekScript : checkScript
    return this.#call(script, keys, mode, quotas, mayCarry).then((reply) => {
      if (readStatus(reply) === STATUS.noCount)
        return this.earlier.carryOver(quotas).then(() => this.#checkAtOnce(keys, quotas, mode, false))
      if (!this.#isAnswered(reply, quotas)) return this.#checkAtOnce(keys, quotas, mode, mayCarry)
      return readStates(reply, quotas, mode === 'consume')
    })
  }

  /**
   * Keys in different slots cannot share a script. So it checks them all, charges them one by one, and takes the charges
   * back if a race denies one. No limit is ever passed. The tightest key goes first, since a race most likely ends there.
   */
  async #checkKeys(quotas: Quota[], mode: CheckMode, oldKeys: string[] = []): Promise<QuotaState[]> {
    const byKey = groupByKey(quotas)
    const keys = [...byKey.keys(), ...oldKeys] as Keys
    try {
      if (await this.redis.sharesSlot(keys)) return await this.#checkAtOnce(keys, quotas, mode)
    } catch (error) {
      // Nothing ran if the slot is moving, or if this call has shown that there are shards behind the one address.
      const { code, cause } = error as KitError
      const isMoving = (cause as Error | undefined)?.name === 'SlotMoving'
      if (!isMoving && (code !== 'ERK_REDIS_REFUSED' || (await this.redis.sharesSlot(keys)))) throw error
    }
    if (byKey.size === 1) return this.#checkAtOnce([keys[0]], quotas, mode)
    if (mode === 'peek') return this.peekEach(quotas)

    const checks = await Promise.all([...byKey].map(([key, own]) => this.#checkAtOnce([key], own, 'probe')))
    const checked = checks.flat()
    if (!checked.every(isAllowed)) return inOrderOf(quotas, checked)

    const charged: QuotaState[] = []
    let isComplete = false
    try {
      for (const key of new Set(checked.toSorted(byRequestsLeft).map(({ quota }) => quota.key))) {
        const states = await this.#checkAtOnce([key], byKey.get(key) as Quota[], 'consume', false)
        if (!states.every(isAllowed)) return inOrderOf(quotas, [...checked, ...states])
        charged.push(...states)
      }
      isComplete = true
      return inOrderOf(quotas, charged)
    } finally {
      if (!isComplete) await Promise.all(charged.map((state) => this.#takeBack(state)))
    }
  }

  async #takeBack({ quota, receipt }: QuotaState): Promise<void> {
    if (receipt) await this.adjust(quota, -quota.cost, receipt.time).catch(this.redis.report)
  }

  #call<Reply>(script: Script<Reply>, keys: Keys, first: Argument, quotas: Quota[], mayCarry = false): Promise<Reply> {
    const args = [first, this.#limitIds]
    for (const quota of quotas) {
      const keyNumber = keys.length === 1 ? 1 : keys.indexOf(quota.key) + 1
      appendQuota(args, quota, keyNumber, mayCarry && this.earlier.mayHold(quota))
    }
    return this.redis.evalScript(script, keys, args)
  }

  /** Acts on a reply's status. Returns false if the call has to be made again, for the calendar's present period. */
  #isAnswered(reply: Buffer, quotas: Quota[]): boolean {
    const status = readStatus(reply)
    if (status === STATUS.corrupt)
      this.redis.report(new KitError('ERK_CORRUPT_LIMIT', 'A rate limit count was corrupt and starts again'))
    if (status !== STATUS.wrongPeriod) return true
    for (const { plan } of quotas) plan.window.moveTo?.(reply.readDoubleLE(REPLY.time))
    return false
  }
}

function groupByKey(quotas: Quota[]): Map<string, Quota[]> {
  const byKey = new Map<string, Quota[]>()
  for (const quota of quotas) getOrAdd(byKey, quota.key, (): Quota[] => []).push(quota)
  return byKey
}

/** Picks the last state of each quota. */
function inOrderOf(quotas: Quota[], states: QuotaState[]): QuotaState[] {
  return quotas.map((quota) => states.findLast((state) => state.quota === quota) as QuotaState)
}

function byRequestsLeft(a: QuotaState, b: QuotaState): number {
  const requestsLeft = (state: QuotaState) => remainingUnits(state) / Math.max(1, state.quota.cost)
  return requestsLeft(a) - requestsLeft(b) || 0
}

function readStatus(reply: Buffer): number {
  return reply.length % 8 ? reply.readUInt8(reply.length - 1) : STATUS.ok
}

function readNumber(reply: Buffer, offset: number): number {
  return offset < reply.length ? reply.readDoubleLE(offset) : 0
}

/** The quotas were charged if that was asked for and none has to wait. */
function readStates(reply: Buffer, quotas: Quota[], wasToCharge: boolean): QuotaState[] {
  let isCharged = wasToCharge
  for (let at = REPLY.quotas + QUOTA_REPLY.retryAfterMs; at < reply.length; at += QUOTA_REPLY.size)
    if (reply.readDoubleLE(at) > 0) isCharged = false
  const receipt: Receipt | undefined = isCharged ? { store: 'redis', time: reply.readDoubleLE(REPLY.time) } : undefined

  return quotas.map((quota, index) => {
    const at = REPLY.quotas + index * QUOTA_REPLY.size
    const counts = isLimited(quota)
    return {
      quota,
      used: counts ? reply.readDoubleLE(at + QUOTA_REPLY.used) : 0,
      refillMs: counts ? reply.readDoubleLE(at + QUOTA_REPLY.refillMs) : 0,
      retryAfterMs: readNumber(reply, at + QUOTA_REPLY.retryAfterMs),
      blockedMs: readNumber(reply, at + QUOTA_REPLY.blockedMs),
      receipt: counts ? receipt : undefined,
    }
  })
}
