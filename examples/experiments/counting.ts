import { isDeepStrictEqual } from 'node:util'
import { leaderboard, uniqueCounter } from 'express-redis-kit'
import { views } from './data'
import { common, concurrently, type Experiment, median, pool, redis, repeat } from './lab'

async function medianMs(work: () => Promise<unknown>): Promise<string> {
  const times = await repeat(21, async () => {
    const start = performance.now()
    await work()
    return performance.now() - start
  })
  return `${median(times).toFixed(2)} ms`
}

export const topTen: Experiment = {
  name: 'top ten',
  async run() {
    const board = leaderboard({ ...common, name: 'products' })
    await concurrently(views, ({ product }) => board.add(product))
    const query = () =>
      pool.query(`
        SELECT product::text COLLATE "C" AS member, count(*)::int AS score FROM views
        GROUP BY product ORDER BY score DESC, member DESC LIMIT 10`)
    const holds = isDeepStrictEqual(await board.top(10), (await query()).rows)
    return {
      naive: `GROUP BY in ${await medianMs(query)}`,
      kit: `${holds ? 'the same' : 'other'} order and counts in ${await medianMs(() => board.top(10))}`,
      holds,
    }
  },
}

/** Three times a HyperLogLog's standard error. */
const MOST_ERROR = 3 * 0.0081

export const uniqueVisitors: Experiment = {
  name: 'unique visitors of the top five',
  async run() {
    const visitors = uniqueCounter({ ...common, name: 'visitors' })
    const bytesOf = async (key: string) => Number(await redis.memory('USAGE', key, 'SAMPLES', 0))
    const products = await repeat(5, async (id) => {
      const seen = views.filter(({ product }) => product === id).map(({ visitor }) => visitor)
      const exact = await redis.sadd(`visitors:${id}`, seen)
      await visitors.add(id, ...seen)
      return {
        error: Math.abs((await visitors.count(id)) / exact - 1),
        set: await bytesOf(`visitors:${id}`),
        sketch: await bytesOf(`erk:uc1:{visitors}{${id}}`),
      }
    })
    const span = (numbers: number[], digits: number) =>
      `${Math.min(...numbers).toFixed(digits)} to ${Math.max(...numbers).toFixed(digits)}`
    const worst = Math.max(...products.map(({ error }) => error))
    const sizes = products.map(({ set }) => set / 1000)
    const savings = products.map(({ set, sketch }) => set / sketch)
    return {
      naive: `exact, sets of ${span(sizes, 0)} kB`,
      kit: `error up to ${(worst * 100).toFixed(2)}%, ${span(savings, 1)} times smaller`,
      holds: worst < MOST_ERROR && products.every(({ set, sketch }) => sketch > 0 && sketch < set),
    }
  },
}
