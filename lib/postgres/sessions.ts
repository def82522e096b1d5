import type { Pool } from 'pg'
import { type Data, isData } from '../session/data'
import { toOldJson } from '../session/migration/convert'
import { createSessionSource } from '../session/migration/move-all'
import type { Phase, SessionSource } from '../session/migration/source'
import type { SessionData } from '../session/types'
import { badOption, callable, oneOf, optional, parseOptions, text } from '../shared/validate'
import { parsePool } from './pool'
import { SessionTable, type TableLayout } from './session-table'

export interface PostgresSessionsOptions<Row = Record<string, unknown>> {
  /** A pool with the same TimeZone as the connections that wrote the sessions. */
  pool: Pool
  /** `'prepare'` while the old instances still serve, then `'move'`. */
  phase: Phase
  /** @default the connection's search path */
  schemaName?: string | undefined
  /** @default 'session' */
  tableName?: string | undefined
  /**
   * For a table of the app's own, whose cookie holds an unsigned id: gives the session data for a row, or nothing if
   * the row signs nobody in.
   * @default the table is connect-pg-simple's
   */
  toSession?: (row: Row) => Partial<SessionData> | null | undefined
  /**
   * The reverse of `toSession`, which the phase `'prepare'` needs: the values of the columns other than the id and the
   * expiry, or nothing for a session that the table cannot hold.
   * @default none
   */
  toRow?: (data: Partial<SessionData>) => Partial<Row> | null | undefined
  /**
   * The columns with the id and the expiry, a timestamp. `expires: false` says that there is none.
   * @default { id: 'sid', expires: 'expire' }, or with `toSession` { id: 'id', expires: 'expires_at' }
   */
  columns?: { id?: string; expires?: string | false }
}

const columnOptions = {
  id: optional(text),
  expires: optional((value, name) => (value === false ? value : text(value, name))),
}

const sourceOptions = {
  pool: parsePool,
  phase: oneOf('prepare', 'move'),
  schemaName: optional(text),
  tableName: optional(text, 'session'),
  toSession: optional(callable<TableLayout['toSession']>),
  toRow: optional(callable<TableLayout['toRow']>),
  columns: (value: unknown) => parseOptions('postgresSessions() columns', value, columnOptions),
}

const connectPgSimpleLayout: TableLayout = {
  unsigned: false,
  id: 'sid',
  expires: 'expire',
  // The JSON is parsed here and not in Postgres, which rejects \u0000 and would fail a whole batch for one bad row.
  select: 'sess::text',
  usesTypeParsers: false,
  toSession({ sess }) {
    const data: unknown = JSON.parse(String(sess))
    return typeof data === 'string' ? JSON.parse(data) : data
  },
  toRow: (data) => ({ sess: toOldJson(data) }),
}

/**
 * The sessions in a Postgres table, for the `migrateFrom` option.
 * @example
 * const old = postgresSessions({ pool, phase: 'move' })
 * const sessions = session({ redis, secret, migrateFrom: old })
 * await old.moveAll(sessions)
 */
export function postgresSessions<Row = Record<string, unknown>>(options: PostgresSessionsOptions<Row>): SessionSource {
  const { pool, phase, schemaName, tableName, toSession, toRow, columns } = parseOptions(
    'postgresSessions()',
    options,
    sourceOptions,
  )
  if (toRow && !toSession) throw badOption('postgresSessions() option toSession', 'given with toRow')
  if (toSession && !toRow && phase === 'prepare') {
    throw badOption('postgresSessions() option toRow', "given in the phase 'prepare', which writes to the table")
  }
  const defaults = toSession ? createCustomLayout(toSession, toRow) : connectPgSimpleLayout
  const layout = { ...defaults, id: columns.id ?? defaults.id, expires: columns.expires ?? defaults.expires }
  return createSessionSource(new SessionTable(pool, phase, schemaName ? [schemaName, tableName] : [tableName], layout))
}

/** The layout of a table that the app designed itself. */
function createCustomLayout(
  toSession: TableLayout['toSession'],
  toRow: TableLayout['toRow'] = () => undefined,
): TableLayout {
  const toSessionSync = (row: Data) => {
    const data = toSession(row)
    // A promise would be stored as an empty session.
    if (isData(data) && typeof data.then === 'function') throw badOption('toSession', 'a function that is not async')
    return data ?? undefined
  }
  return {
    unsigned: true,
    id: 'id',
    expires: 'expires_at',
    select: '*',
    usesTypeParsers: true,
    toSession: toSessionSync,
    toRow,
  }
}
