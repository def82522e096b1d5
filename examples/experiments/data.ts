import { createHash } from 'node:crypto'
import { pool } from './lab'

export const PRODUCTS = 200_000
const VIEWS = 100_000
const VISITORS = 50_000
const ZIPF_EXPONENT = 1.2

/** Numbers from 0 to 1, the same on every run. */
export function seededRandom(seed: string): () => number {
  let draws = 0
  return () => createHash('sha256').update(`${seed}:${draws++}`).digest().readUInt32BE() / 2 ** 32
}

/** Draws product `n` in proportion to n^-ZIPF_EXPONENT, by a binary search of the running sum of those weights. */
function zipf(random: () => number): () => number {
  let total = 0
  const bounds = Array.from({ length: PRODUCTS }, (_, index) => {
    total += (index + 1) ** -ZIPF_EXPONENT
    return total
  })
  return () => {
    const point = random() * total
    let [low, high] = [0, PRODUCTS - 1]
    while (low < high) {
      const middle = (low + high) >> 1
      if ((bounds[middle] ?? total) < point) low = middle + 1
      else high = middle
    }
    return low + 1
  }
}

const random = seededRandom('views')
const drawProduct = zipf(random)

export const views = Array.from({ length: VIEWS }, () => ({
  product: drawProduct(),
  visitor: `visitor-${Math.floor(random() * VISITORS)}`,
}))

export async function createData(): Promise<void> {
  await pool.query(`
    CREATE TABLE products (id int PRIMARY KEY, price int NOT NULL);
    INSERT INTO products SELECT id, id FROM generate_series(1, ${PRODUCTS}) AS id;
    CREATE TABLE views (product int NOT NULL)`)
  await pool.query('INSERT INTO views SELECT unnest($1::int[])', [views.map(({ product }) => product)])
  await pool.query('ANALYZE')
}
