// Caching a product's price, the usual way and with the kit.
import { setTimeout as sleep } from 'node:timers/promises'
import { cache, pool, redis } from './lab'

type Load = (id: number) => Promise<number>

export interface Pattern {
  read(id: number, load?: Load, ttl?: number): Promise<number>
  invalidate(id: number): Promise<unknown>
  writeThrough(id: number, write: Load): Promise<unknown>
}

const HOUR = 3_600_000
export const NAIVE_LOCK_MS = 5000

export async function loadPrice(id: number): Promise<number> {
  return (await pool.query('SELECT price FROM products WHERE id = $1', [id])).rows[0].price
}

export async function raisePrice(id: number): Promise<number> {
  return (await pool.query('UPDATE products SET price = price + 1 WHERE id = $1 RETURNING price', [id])).rows[0].price
}

export const naive: Pattern = {
  async read(id, load = loadPrice, ttl = HOUR) {
    const cached = await redis.get(`price:${id}`)
    if (cached !== null) return Number(cached)
    const price = await load(id)
    await redis.set(`price:${id}`, price, 'PX', ttl)
    return price
  },
  invalidate: (id) => redis.del(`price:${id}`),
  writeThrough: async (id, write) => redis.set(`price:${id}`, await write(id), 'PX', HOUR),
}

/** The usual cure for a stampede: whoever sets a lock loads, and the rest poll. */
export const naiveWithLock: Pattern = {
  ...naive,
  async read(id, load) {
    for (; ; await sleep(20)) {
      const cached = await redis.get(`price:${id}`)
      if (cached !== null) return Number(cached)
      if (await redis.set(`lock:${id}`, 1, 'PX', NAIVE_LOCK_MS, 'NX')) {
        return naive.read(id, load).finally(() => redis.del(`lock:${id}`))
      }
    }
  },
}

export const kit: Pattern = {
  read: (id, load = loadPrice, ttl = HOUR) =>
    cache.getOrLoad(`price:${id}`, () => load(id), { ttl, tags: [`product:${id}`] }),
  invalidate: (id) => cache.invalidate(`price:${id}`),
  writeThrough: (id, write) =>
    cache.writeThrough(`price:${id}`, () => write(id), { ttl: HOUR, tags: [`product:${id}`] }),
}

export const patterns = { naive, naiveWithLock, kit }

export async function isStale(pattern: Pattern, id: number): Promise<boolean> {
  return (await pattern.read(id)) !== (await loadPrice(id))
}
