import { installOutbox } from 'express-redis-kit/postgres'
import type { Pool, PoolClient } from 'pg'

const TITLES = [
  'Strings and expiry',
  'Lists as queues',
  'Sorted sets',
  'Counting with HyperLogLog',
  'Atomic scripts',
  'Cache-aside',
  'Stampedes',
  'Invalidation',
  'Token buckets',
  'Sessions',
  'Replication',
  'Cluster and hash slots',
]

/** Creates what is missing, in a schema of the school's own. */
export async function prepareDatabase(pool: Pool): Promise<void> {
  await pool.query(`
    CREATE SCHEMA IF NOT EXISTS school;
    CREATE TABLE IF NOT EXISTS school.students (id serial PRIMARY KEY, email text UNIQUE NOT NULL);
    CREATE TABLE IF NOT EXISTS school.links (digest bytea PRIMARY KEY, email text NOT NULL, expires timestamptz NOT NULL);
    CREATE TABLE IF NOT EXISTS school.lessons (id integer PRIMARY KEY, title text NOT NULL);
    CREATE TABLE IF NOT EXISTS school.study_time (lesson_id integer PRIMARY KEY, seconds bigint NOT NULL);
    CREATE TABLE IF NOT EXISTS school.study_batches (id text PRIMARY KEY)`)
  await pool.query(
    `INSERT INTO school.lessons SELECT id, title FROM unnest($1::text[]) WITH ORDINALITY AS seed (title, id)
     ON CONFLICT DO NOTHING`,
    [TITLES],
  )
  // From here on a change to a lesson invalidates these tags, whoever makes it.
  await installOutbox(pool, { 'school.lessons': ['lesson:{id}', 'lessons'] })
}

/**
 * Commits what `work` did, unless it rejects. A statement gets 3 seconds, so that one that waits for a lock is rolled
 * back, and does not commit after the client has given up.
 */
export async function transaction<Result>(pool: Pool, work: (client: PoolClient) => Promise<Result>): Promise<Result> {
  const client = await pool.connect()
  // Without a listener, a lost connection would end the process. The next query rejects anyway.
  const ignore = () => {}
  client.on('error', ignore)
  try {
    await client.query(`BEGIN; SET LOCAL statement_timeout = '3s'`)
    const result = await work(client)
    await client.query('COMMIT')
    return result
  } catch (error) {
    await client.query('ROLLBACK').catch(ignore)
    throw error
  } finally {
    client.off('error', ignore).release()
  }
}
