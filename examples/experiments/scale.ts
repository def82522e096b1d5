import { writeBehind } from 'express-redis-kit'
import { createTables, postgresSink } from '../recipes/write-behind-postgres'
import {
  common,
  type Experiment,
  median,
  outboxIsEmpty,
  pool,
  redis,
  repeat,
  timeUntil,
  withOutbox,
  withRelay,
} from './lab'

/** The milliseconds that a relay takes over an UPDATE of so many rows. */
function timeDrain(rows: number): Promise<number> {
  return withOutbox(async () => {
    await pool.query('UPDATE products SET price = price + 1 WHERE id <= $1', [rows])
    const start = performance.now()
    return withRelay(async () => {
      const drained = (await timeUntil(outboxIsEmpty, 120_000, 5)) < Infinity
      return drained ? performance.now() - start : Infinity
    })
  })
}

export const largeUpdate: Experiment = {
  name: 'outbox, 10,000 and 100,000 rows',
  async run() {
    const rounds = await repeat(5, async () => ({ small: await timeDrain(10_000), large: await timeDrain(100_000) }))
    const [small, large] = [median(rounds.map(({ small }) => small)), median(rounds.map(({ large }) => large))]
    const kit = `${small.toFixed(0)} and ${large.toFixed(0)} ms, ${(large / small).toFixed(1)} times`
    // Twice the ideal leaves room for a noisy machine. Quadratic work would take a hundred times as long.
    return { naive: '', kit, holds: large / small < 20 }
  },
}

const KEYS = 1_000_000
const MOST_GROWTH_MB = 10

interface Heap {
  before: number
  peak: number
}

function liveHeapMb(): number {
  globalThis.gc?.()
  return process.memoryUsage().heapUsed / 1e6
}

function forEachKey(add: (key: string) => Promise<unknown>): Promise<unknown> {
  return repeat(KEYS / 1000, async (thousand) => {
    await Promise.all(Array.from({ length: 1000 }, (_, n) => add(`page:${thousand}:${n}`)))
  })
}

const describeHeap = ({ before, peak }: Heap) => `heap from ${before.toFixed(1)} to ${peak.toFixed(1)} MB`

async function heapToReadAtOnce(): Promise<Heap> {
  const before = liveHeapMb()
  await forEachKey((key) => redis.hincrby('views', key, 1))
  const counts = await redis.hgetall('views')
  const peak = liveHeapMb()
  if (Object.keys(counts).length !== KEYS) throw new Error('HGETALL missed keys')
  return { before, peak }
}

async function heapToWriteBehind(): Promise<Heap> {
  const sink = postgresSink(pool)
  const heap = { before: liveHeapMb(), peak: 0 }
  let batches = 0
  const views = writeBehind({
    ...common,
    name: 'views',
    every: '1h',
    flush(batch) {
      if (batches++ % 50 === 0) heap.peak = Math.max(heap.peak, liveHeapMb())
      return sink(batch)
    },
  })
  await forEachKey(views.add)
  await views.stop()
  return heap
}

export const millionKeys: Experiment = {
  name: 'write-behind, a million keys',
  async run() {
    await createTables(pool)
    const [ours, usual] = [await heapToWriteBehind(), await heapToReadAtOnce()]
    const exact = (await pool.query('SELECT count(*)::int FROM view_totals WHERE total = 1')).rows[0].count === KEYS
    return {
      naive: describeHeap(usual),
      kit: `${describeHeap(ours)}, totals ${exact ? 'exact' : 'wrong'}`,
      holds: exact && ours.peak - ours.before < MOST_GROWTH_MB,
    }
  },
}
