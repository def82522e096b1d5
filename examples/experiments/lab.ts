// What every experiment, and every process of one, works with.
import { setTimeout as sleep } from 'node:timers/promises'
import { createCache, createRedis } from 'express-redis-kit'
import { installOutbox, invalidateFromPostgres, removeOutbox } from 'express-redis-kit/postgres'
import { Pool } from 'pg'

export interface Experiment {
  name: string
  /** `holds` says whether what was measured bears out the claim. */
  run(): Promise<{ naive: string; kit: string; holds: boolean }>
}

const { THROWAWAY_REDIS_URL, THROWAWAY_POSTGRES_URL } = process.env
if (!THROWAWAY_REDIS_URL || !THROWAWAY_POSTGRES_URL) throw new Error('Start the experiments with `npm run experiments`')

export const pool = new Pool({ connectionString: THROWAWAY_POSTGRES_URL })
export const redis = createRedis(THROWAWAY_REDIS_URL)
/** A busy machine must not pass for an outage. */
export const common = { redis, timeout: '10s' }
export const cache = createCache(common)

export const count = (n: number) => n.toLocaleString('en')
export const sum = (numbers: number[]) => numbers.reduce((total, n) => total + n, 0)
export const median = (numbers: number[]) => numbers.toSorted((a, b) => a - b)[numbers.length >> 1] ?? Number.NaN

/** Calls `work` with 1 to `times`, one after another. */
export async function repeat<Result>(times: number, work: (n: number) => Promise<Result>): Promise<Result[]> {
  const results: Result[] = []
  for (let n = 1; n <= times; n++) results.push(await work(n))
  return results
}

/** Works through `items` with 32 in flight, as a busy server would. */
export async function concurrently<Item>(items: Item[], work: (item: Item) => Promise<unknown>): Promise<void> {
  const queue = items.values()
  const lane = async () => {
    for (const item of queue) await work(item)
  }
  await Promise.all(Array.from({ length: 32 }, lane))
}

/** The milliseconds until `condition` held, or Infinity if it did not within `limit`. */
export async function timeUntil(condition: () => Promise<boolean>, limit: number, pause = 1): Promise<number> {
  const start = performance.now()
  while (!(await condition())) {
    if (performance.now() - start > limit) return Infinity
    await sleep(pause)
  }
  return performance.now() - start
}

export async function withOutbox<Result>(work: () => Promise<Result>): Promise<Result> {
  await installOutbox(pool, { products: ['product:{id}'] })
  return work().finally(() => removeOutbox(pool))
}

export async function withRelay<Result>(work: () => Promise<Result>): Promise<Result> {
  const relay = await invalidateFromPostgres({ pool, cache })
  return work().finally(() => relay.stop())
}

export async function outboxIsEmpty(): Promise<boolean> {
  return (await pool.query('SELECT FROM erk_outbox ORDER BY id DESC LIMIT 1')).rowCount === 0
}
