// Queries for a table of sessions. Their errors hold no session data.
import type { CustomTypesConfig, Pool, PoolClient, QueryResult } from 'pg'
import type { Data } from '../session/data'
import { KitError } from '../shared/errors'
import { POLICY_APPLIES } from './query'

interface UnparsedResult {
  /** The values as Postgres sent them. */
  rows: Data[]
  /** Puts a row through the app's type parsers. */
  parse(row: Data): Data
}

export function query(db: Pool, sql: string, values?: unknown[]): Promise<QueryResult> {
  return db.query(sql, values).catch(throwRedacted)
}

/** Runs a query without the app's type parsers, which may turn an id, a number or a change to a row into anything. */
export function queryUnparsed(pool: Pool, text: string, values: unknown[]): Promise<UnparsedResult> {
  // Only a client knows all the parsers: its own, its pool's and those of the process.
  return withClient(pool, (client) => queryOnClient(client, text, values))
}

async function queryOnClient(db: PoolClient, text: string, values: unknown[]): Promise<UnparsedResult> {
  const parsers = new Map<number, (value: unknown) => unknown>()
  const types: CustomTypesConfig = {
    getTypeParser(type: number, format?: 'text' | 'binary') {
      parsers.set(type, db.getTypeParser(type, format))
      return (value: unknown) => value
    },
  }
  const { rows, fields } = await db.query<Data>({ text, values, types }).catch(throwRedacted)
  const parserByColumn = new Map(fields.map(({ name, dataTypeID }) => [name, parsers.get(dataTypeID)]))
  const parseColumn = ([name, value]: [string, unknown]) => {
    const parser = parserByColumn.get(name)
    return [name, parser && value !== null ? parser(value) : value]
  }
  return { rows, parse: (row) => Object.fromEntries(Object.entries(row).map(parseColumn)) }
}

/**
 * Rejects if row security leaves the role no way to read (r), update (w) or delete (d) the table's rows. Postgres would
 * give no error: every session would look ended, or a logout would do nothing.
 */
export async function assertRowsReachable(pool: Pool, table: string): Promise<void> {
  const sql = `SELECT FROM to_regclass($1) AS relation, unnest('{r,w,d}'::"char"[]) AS command
    WHERE row_security_active(relation) AND NOT EXISTS (
      SELECT FROM pg_policy WHERE polrelid = relation AND polpermissive AND ${POLICY_APPLIES})`
  if (!(await query(pool, sql, [table])).rowCount) return
  const fix = "Give the pool's role a policy for SELECT, UPDATE and DELETE, or connect as the table's owner"
  throw new KitError('ERK_SESSION_TABLE', `Row-level security on ${table} hides the sessions. ${fix}`)
}

/** Lends `work` a connection. After a failure the connection is closed. */
async function withClient<Result>(pool: Pool, work: (client: PoolClient) => Promise<Result>): Promise<Result> {
  const client = await pool.connect().catch(throwRedacted)
  // Without a listener, a lost connection would end the process. The error is not lost: the next query fails too.
  const ignore = () => {}
  client.on('error', ignore)
  try {
    const result = await work(client)
    client.off('error', ignore).release()
    return result
  } catch (error) {
    client.release(true)
    throw error
  }
}

/** Drops the session data that pg's errors quote: in `detail`, and in the message of a data exception (class 22). */
function throwRedacted({ message, code = '' }: NodeJS.ErrnoException): never {
  const safe = code.startsWith('22') ? message.replace(/: ".*/s, '') : message || code
  const cause = Object.assign(new Error(safe), { code })
  throw new KitError('ERK_SESSION_TABLE', `Postgres failed on the table of sessions: ${safe}`, { cause })
}
