import { createLru, getOrAdd } from '../../shared/maps'
import { performance } from '../../shared/timers'
import type { MemoryQuotas } from './memory-quotas'

const MAX_NAMES = 10_000

/** What the limiters of one name share in this process. */
export interface LocalUsage {
  /** When a count was last reset or settled. */
  loweredAt: number
  /** The counts in memory, for each Redis client. */
  memory: WeakMap<object, MemoryQuotas>
  /** The algorithms and windows of the limiters that have no `limits`. `KeyLayout` leaves their counts to them. */
  plainLimits: Set<string>
}

const usageByName = createLru<LocalUsage>(MAX_NAMES)

export function getLocalUsage(prefixedName: string): LocalUsage {
  const create = (): LocalUsage => ({ loweredAt: 0, memory: new WeakMap(), plainLimits: new Set() })
  return getOrAdd<string, LocalUsage>(usageByName, prefixedName, create)
}

/** Drops the cached denials, and the counts that were kept in memory for one Redis client. */
export function forgetLocalUsage(client: object): void {
  for (const usage of usageByName.values()) {
    usage.loweredAt = performance.now()
    usage.memory.get(client)?.clear()
  }
}
