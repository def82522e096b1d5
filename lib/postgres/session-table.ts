import type { Pool } from 'pg'
import type { Data } from '../session/data'
import type { OldSession, Phase, Source, SourceWrites } from '../session/migration/source'
import type { KitError } from '../shared/errors'
import { assertRowsReachable, query, queryUnparsed } from './session-queries'

/** How a table's rows map to sessions. */
export interface TableLayout {
  /** Whether the cookies hold the session id without a signature. */
  unsigned: boolean
  /** The name of the id column. */
  id: string
  /** The name of the expiry column, or false if there is none. */
  expires: string | false
  /** SQL for the columns that `toSession` needs. */
  select: string
  /** Whether `toSession` gets the values from the app's type parsers, and not as Postgres sent them. */
  usesTypeParsers: boolean
  toSession(row: Data): unknown
  /** Returns nothing for a session that the table cannot hold. */
  toRow(data: Data): Data | null | undefined
}

const INVALID_TEXT_REPRESENTATION = '22P02'

const quote = (name: string) => `"${name.replaceAll('"', '""')}"`
/** SQL for the time that lies as many milliseconds ahead as the query parameter with this number says. */
const fromNow = (parameter: number) => `clock_timestamp() + $${parameter}::float8 * interval '1 millisecond'`

/** A row's revision. Postgres computes it, so it shows a change that the app's type parsers would hide. */
const REVISION = `encode(sha256(convert_to(erk_row::text, 'UTF8')), 'hex')`

/** A Postgres table of sessions to migrate from. */
export class SessionTable implements Source, SourceWrites {
  readonly unsigned: boolean
  readonly writes: SourceWrites | undefined
  readonly #table: string
  readonly #id: string
  readonly #expires: string | undefined
  readonly #columns: string
  #isReachable = false

  constructor(
    private readonly pool: Pool,
    phase: Phase,
    qualifiedName: string[],
    private readonly layout: TableLayout,
  ) {
    this.unsigned = layout.unsigned
    this.writes = phase === 'prepare' ? this : undefined
    this.#table = qualifiedName.map(quote).join('.')
    this.#id = quote(layout.id)
    this.#expires = layout.expires ? quote(layout.expires) : undefined
    // Postgres computes the time left, because only it knows the time zone of a timestamp that was stored without one.
    const seconds = this.#expires
      ? `extract(epoch FROM ${this.#expires}::timestamptz) - extract(epoch FROM clock_timestamp())`
      : 'NULL'
    const revision = this.writes ? REVISION : `''::text`
    this.#columns = `${layout.select}, ${this.#id}::text AS erk_id, (${seconds})::text AS erk_seconds, ${revision} AS erk_revision`
  }

  async get(ids: string[]): Promise<OldSession[]> {
    const rows = await this.#select(`WHERE ${this.#id} = ANY($1)`, [ids]).catch(ifIdIsMalformed([]))
    // A uuid column also matches the id in upper case or without hyphens. Each spelling would become a session in Redis.
    const wanted = new Set(ids)
    return rows.filter(({ id }) => wanted.has(id))
  }

  async delete(ids: string[]): Promise<void> {
    await this.#checkRowSecurity()
    await query(this.pool, `DELETE FROM ${this.#table} WHERE ${this.#id} = ANY($1)`, [ids]).catch(
      ifIdIsMalformed(undefined),
    )
  }

  async *scan(pageSize: number): AsyncIterable<OldSession[]> {
    const order = `ORDER BY erk_row.${this.#id} LIMIT ${pageSize}`
    let rows = await this.#select(order, [])
    while (rows.length) {
      yield rows
      rows = await this.#select(`WHERE ${this.#id} > $1 ${order}`, [rows.at(-1)?.id])
    }
  }

  async create(id: string, data: Data, ttlMs: number): Promise<string | undefined> {
    const fields = this.layout.toRow(data)
    if (!fields) return undefined
    const { names, expressions, values } = this.#buildAssignments(id, fields, ttlMs)
    const sql = `INSERT INTO ${this.#table} AS erk_row (${names}) VALUES (${expressions}) RETURNING ${this.#columns}`
    return (await this.#querySessions(sql, values))[0]?.revision
  }

  async replace(id: string, revision: string, data: Data, ttlMs?: number): Promise<string | undefined> {
    const fields = this.layout.toRow(data)
    const { names, expressions, values } = this.#buildAssignments(id, fields ?? {}, fields ? ttlMs : undefined)
    const isLive = this.#expires ? `AND coalesce(${this.#expires} > clock_timestamp(), true)` : ''
    // The table may be unable to hold the session any more, as after a sign-out.
    const change = fields
      ? `UPDATE ${this.#table} erk_row SET (${names}) = ROW(${expressions}) WHERE ${this.#id} = $${values.push(id)}`
      : `DELETE FROM ${this.#table} erk_row WHERE ${this.#id} = $1`
    const sql = `${change} AND ${REVISION} = $${values.push(revision)} ${isLive} RETURNING ${this.#columns}`
    return (await this.#querySessions(sql, values))[0]?.revision
  }

  async slide(id: string, ttlMs: number): Promise<void> {
    const sql = `UPDATE ${this.#table} SET ${this.#expires} = ${fromNow(2)} WHERE ${this.#id} = $1`
    if (this.#expires) await query(this.pool, sql, [id, ttlMs])
  }

  async #checkRowSecurity(): Promise<void> {
    if (!this.#isReachable) await assertRowsReachable(this.pool, this.#table)
    this.#isReachable = true
  }

  #buildAssignments(id: string, fields: Data, ttlMs: number | undefined) {
    const values = [id, ...Object.values(fields)]
    const names = [this.#id, ...Object.keys(fields).map(quote)]
    const expressions = values.map((_, index) => `$${index + 1}`)
    if (this.#expires && ttlMs !== undefined) {
      names.push(this.#expires)
      expressions.push(fromNow(values.push(ttlMs)))
    }
    return { names, expressions, values }
  }

  async #select(clauses: string, values: unknown[]): Promise<OldSession[]> {
    await this.#checkRowSecurity()
    return this.#querySessions(`SELECT ${this.#columns} FROM ${this.#table} erk_row ${clauses}`, values)
  }

  async #querySessions(sql: string, values: unknown[]): Promise<OldSession[]> {
    const { rows, parse } = await queryUnparsed(this.pool, sql, values)
    const { toSession, usesTypeParsers } = this.layout
    return rows.map(({ erk_id, erk_seconds, erk_revision, ...row }) => {
      const ttlMs = Number(String(erk_seconds ?? Number.POSITIVE_INFINITY)) * 1000
      return {
        id: String(erk_id),
        ttlMs: ttlMs === Number.POSITIVE_INFINITY ? null : ttlMs,
        revision: String(erk_revision),
        parseData: () => toSession(usesTypeParsers ? parse(row) : row),
      }
    })
  }
}

/** An id from a cookie may not fit the column's type, such as uuid. That means "not found", and is no failure. */
function ifIdIsMalformed<Result>(result: Result): (error: KitError) => Result {
  return (error) => {
    if ((error.cause as NodeJS.ErrnoException | undefined)?.code === INVALID_TEXT_REPRESENTATION) return result
    throw error
  }
}
