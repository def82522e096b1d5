// For the command line, which knows only Redis's address, the prefix and a limiter's name.
import { escapePattern } from '../redis/keys'
import { type CommonSettings, ScopedClient } from '../redis/scoped-client'
import { type Definition, listDefinitions, readDefinition } from './definitions'
import { block, findLastPlan, inspect, reset, toStatus } from './inspect'
import { RateLimiter } from './limiter'
import type { Keys, LimitStatus } from './types'

export interface RecordedLimiter extends Definition {
  inspect(keys: Keys): Promise<LimitStatus[]>
  reset(keys: Keys): Promise<void>
  block(keys: Keys, duration: unknown): Promise<void>
  /** For SCAN's MATCH. It finds one key for each of the limiter's clients, with the client's `keyPrefix` in its name. */
  keyPattern: string
  /**
   * Takes a key that the scan found. Gives its client, and its standing under the limits that count it or block it.
   * A client's text is cut after 256 characters. Gives undefined if the key has expired.
   */
  inspectScanned(key: string): Promise<{ client: string; limits: LimitStatus[] } | undefined>
}

export function listLimiters(connection: CommonSettings): Promise<Definition[]> {
  return listDefinitions(new ScopedClient(connection))
}

/** Rebuilds a limiter from its record, or gives undefined if there is none. */
export async function openLimiter(connection: CommonSettings, name: string): Promise<RecordedLimiter | undefined> {
  const definition = await readDefinition(new ScopedClient(connection), name)
  if (!definition) return undefined
  const { hashTag, policies } = definition
  const limiter = new RateLimiter(`The limiter ${name}`, { ...connection, hashTag, name }, policies)
  const { store } = limiter
  return {
    ...definition,
    inspect: (keys) => inspect(limiter, keys),
    reset: (keys) => reset(limiter, keys),
    block: (keys, duration) => block(limiter, keys, duration),
    keyPattern: [store.keyStart, store.keyEnd].map(escapePattern).join('*'),
    async inspectScanned(key) {
      const labels = await store.readLabels(key)
      if (labels.length === 0) return undefined
      const client =
        labels.find(({ client }) => client)?.client ?? key.slice(store.keyStart.length, -store.keyEnd.length)
      const quotas = policies.map((policy) => ({
        ...store.quota(policy, findLastPlan(policy, labels), client, 0),
        key,
      }))
      const states = await store.peekEach(quotas, false)
      return { client, limits: states.filter(({ used, blockedMs }) => used > 0 || blockedMs > 0).map(toStatus) }
    },
  }
}
