import { withDeadline } from '../redis/deadline'
import { withoutData } from '../redis/errors'
import { type CommonSettings, ScopedClient } from '../redis/scoped-client'
import { describeAddress, keyOnEachShard, masterOf, shardOf } from '../redis/topology'
import { performance } from '../shared/timers'
import { formatNumber } from './output'

/** How many keys Redis looks at in one step. */
const KEYS_PER_STEP = 500
const PROGRESS_INTERVAL_MS = process.stderr.isTTY ? 100 : 1000

export type Master = NonNullable<ReturnType<typeof masterOf>>

/** Every shard that has slots. ioredis forgets the client of a master that it cannot reach. */
export function listShards({ redis }: CommonSettings): { address: string; master: Master | undefined }[] {
  return keyOnEachShard(redis, '').map((key) => ({
    address: shardOf(redis, key) || describeAddress(redis),
    master: masterOf(redis, key),
  }))
}

/**
 * Passes the keys that match `pattern` to `visit`, one step of one shard at a time, and keeps none of them. A key may
 * come twice. Resolves with a sentence for each shard that it could not cover.
 */
export async function scan(
  connection: CommonSettings,
  pattern: string,
  visit: (keys: string[], master: Master) => Promise<unknown>,
): Promise<string[]> {
  if (await new ScopedClient(connection).isShardedBehindAddress())
    return ["The address leads to several shards, which a scan cannot cover. Give each shard's own address in turn"]

  const shards = listShards(connection)
  const ask = <Reply>(command: Promise<Reply>) => withDeadline(connection.timeout, () => command)
  const gaps: string[] = []
  let shownAt = performance.now()
  for (const [index, { address, master }] of shards.entries()) {
    try {
      if (!master) throw new Error('it cannot be reached')
      const size = await ask(master.dbsize())
      let [cursor, seen] = ['0', 0]
      do {
        const [next, keys] = await ask(master.scan(cursor, 'MATCH', pattern, 'COUNT', KEYS_PER_STEP))
        if (keys.length > 0) await ask(visit(keys, master))
        cursor = next
        seen = Math.min(size, seen + KEYS_PER_STEP)
        if (performance.now() - shownAt < PROGRESS_INTERVAL_MS) continue
        shownAt = performance.now()
        const shard = shards.length > 1 ? ` of shard ${index + 1} of ${shards.length}` : ''
        showProgress(`Scanned ${formatNumber(seen)} of ${formatNumber(size)} keys${shard}`)
      } while (cursor !== '0')
    } catch (error) {
      gaps.push(`Could not scan all of ${address}: ${withoutData(error as Error).message}`)
    }
  }
  showProgress('')
  return gaps
}

/** A terminal shows one line that changes. A log gets a line each time. */
function showProgress(text: string): void {
  if (process.stderr.isTTY) process.stderr.write(`\r\x1b[K${text}`)
  else if (text) process.stderr.write(`${text}\n`)
}

/** Sends one command for each key, in one write. A key that fails gives undefined. */
export async function forEachKey(
  master: Master,
  keys: string[],
  command: (key: string) => string[],
): Promise<unknown[]> {
  const replies = await master.pipeline(keys.map((key) => ['call', ...command(key)])).exec()
  return (replies ?? []).map(([error, reply]) => (error ? undefined : reply))
}

const PART_OF_KIND = [
  ['sessions', /^(s[a-z]?|u)\d+:\{/],
  ['limits', /^r[a-z]\d+:\{/],
  ['caches', /^c[a-z]?\d+:\{/],
  ['counters', /^(wb|lb|uc)\d+:\{/],
] as const

export const PARTS = PART_OF_KIND.map(([part]) => part)

/** The part that a key under `prefix` belongs to, by its kind. The kinds of earlier releases count too. */
export function partOf(key: string, prefix: string): (typeof PARTS)[number] | undefined {
  const name = key.slice(prefix.length)
  return PART_OF_KIND.find(([, kind]) => kind.test(name))?.[0]
}
