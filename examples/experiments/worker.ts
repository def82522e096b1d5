// Another instance of the app. It does the tasks that `withWorkers` sends it.
import { randomUUID } from 'node:crypto'
import { createLimiter } from 'express-redis-kit'
import { common, pool, redis, sum } from './lab'
import { loadPrice, patterns, raisePrice } from './patterns'

const WINDOW_MS = 60_000

async function admitNaively(key: string, limit: number): Promise<boolean> {
  await redis.zremrangebyscore(key, 0, Date.now() - WINDOW_MS)
  if ((await redis.zcard(key)) >= limit) return false
  await redis.zadd(key, Date.now(), randomUUID())
  return true
}

const atOnce = <Result>(length: number, work: () => Promise<Result>) => Promise.all(Array.from({ length }, work))

const tasks = {
  /** Resolves with the number of loads. */
  async read(pattern: keyof typeof patterns, id: number, readers: number, loadMs: number) {
    let loads = 0
    const load = async () => {
      loads++
      await pool.query('SELECT pg_sleep($1)', [loadMs / 1000])
      return loadPrice(id)
    }
    const prices = await atOnce(readers, () => patterns[pattern].read(id, load))
    const stored = await loadPrice(id)
    if (prices.some((price) => price !== stored)) throw new Error(`A reader of product ${id} got a wrong price`)
    return loads
  },

  /** Resolves with the number admitted. */
  async request(pattern: 'naive' | 'kit', key: string, requests: number, limit: number) {
    const limiter = createLimiter({ ...common, name: 'log', algorithm: 'sliding-log', limit, window: WINDOW_MS })
    const admit = async () => (pattern === 'kit' ? (await limiter.consume(key)).allowed : admitNaively(key, limit))
    return sum((await atOnce(requests, admit)).map(Number))
  },

  async updateAndCrash(id: number) {
    await raisePrice(id)
    process.kill(process.pid, 'SIGKILL')
  },
}

export type Tasks = typeof tasks

process.on('message', async ([name, args]: [keyof Tasks, unknown[]]) => {
  process.send?.(await Reflect.apply(tasks[name], undefined, args))
})
process.on('disconnect', () => process.exit())
void Promise.all([redis.ping(), pool.query('SELECT')]).then(() => process.send?.('ready'))
