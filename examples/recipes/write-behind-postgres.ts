// A writeBehind sink whose totals in Postgres are exact, however often a batch is offered.
//
//   await createTables(pool)
//   const views = writeBehind({ redis, name: 'views', every: '5m', flush: postgresSink(pool) })
import type { WriteBehindBatch } from 'express-redis-kit'
import type { Pool } from 'pg'

export async function createTables(pool: Pool): Promise<void> {
  await pool.query(`
    CREATE TABLE IF NOT EXISTS view_totals (key text PRIMARY KEY, total numeric NOT NULL);
    CREATE TABLE IF NOT EXISTS view_batches (id uuid PRIMARY KEY, stored_at timestamptz NOT NULL DEFAULT now())`)
}

// One statement, so the id and the counts commit together. A known id leaves `new_batch` empty, and nothing is added.
const STORE_BATCH = `
  WITH new_batch AS (INSERT INTO view_batches (id) VALUES ($1) ON CONFLICT DO NOTHING RETURNING id)
  INSERT INTO view_totals (key, total)
  SELECT key, sum(count) FROM new_batch, unnest($2::text[], $3::numeric[]) AS counts (key, count) GROUP BY key
  ON CONFLICT (key) DO UPDATE SET total = view_totals.total + excluded.total`

export function postgresSink(pool: Pool): (batch: WriteBehindBatch) => Promise<void> {
  return async ({ id, counts }) => {
    // Postgres text cannot hold NUL, so such a key would be rejected.
    const keys = [...counts.keys()].map((key) => key.replaceAll('\0', '\uFFFD'))
    await pool.query(STORE_BATCH, [id, keys, [...counts.values()]])
  }
}
