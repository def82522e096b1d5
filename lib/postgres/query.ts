// Queries for the outbox. Each has a time limit, and ignores the app's type parsers.
import type { CustomTypesConfig, PoolClient, QueryConfig } from 'pg'

/** A query that gets no answer for this long fails. */
const QUERY_TIMEOUT_MS = 10_000

/** Replaces the app's type parsers, which may return anything, even for text. */
const asText = { getTypeParser: () => String } as CustomTypesConfig

/** SQL for whether a row of pg_policy applies to the current role, and to the command in the column `command`. */
export const POLICY_APPLIES = `polcmd IN (command, '*') AND EXISTS (
  SELECT FROM unnest(polroles) AS role WHERE CASE role WHEN 0 THEN true ELSE pg_has_role(role, 'USAGE') END)`

/** Runs a statement whose result is not needed. */
export async function execute(client: PoolClient, text: string, values: unknown[] = []): Promise<void> {
  await client.query(toQuery(text, values))
}

/** Runs a SELECT. Its rows travel as JSON text, so they are the same whatever type parsers the app has set. */
export async function select<Row>(client: PoolClient, text: string, values: unknown[] = []): Promise<Row[]> {
  const sql = `SELECT to_json(result)::text AS json FROM (${text}) AS result`
  const { rows } = await client.query<{ json: string }>(toQuery(sql, values))
  return rows.map(({ json }) => JSON.parse(json) as Row)
}

/**
 * Whether a pooler or proxy stands between the client and Postgres. At login Postgres tells a client the id of its
 * process. A pooler makes one up, because the client has no process of its own.
 */
export async function isBehindPooler(client: PoolClient & { processID?: number | null }): Promise<boolean> {
  const [backend] = await select<{ pid: number }>(client, 'SELECT pg_backend_pid() AS pid')
  return client.processID !== undefined && client.processID !== backend?.pid
}

function toQuery(text: string, values: unknown[]): QueryConfig & { query_timeout: number } {
  return { text, values, types: asText, query_timeout: QUERY_TIMEOUT_MS }
}
