import type { Pool, PoolClient } from 'pg'
import { KitError } from '../../shared/errors'
import { execute, isBehindPooler, select } from '../query'
import type { Claim } from './claim'
import { GRANT_FIX, OUTBOX, POLICY_FIX, ROWS_ARE_HIDDEN } from './table'

export interface OutboxRow {
  id: string
  /** Null means that the whole cache must be cleared. */
  tags: string[] | null
}

const UNDEFINED_TABLE = '42P01'
const INSUFFICIENT_PRIVILEGE = '42501'

/** The id is read as text, because a number in JavaScript cannot hold every bigint. */
const READ_SQL = `SELECT ${ROWS_ARE_HIDDEN} AS hidden, ARRAY(
  SELECT json_build_object('id', id::text, 'tags', tags) FROM ${OUTBOX} WHERE id > $1 ORDER BY id LIMIT $2) AS rows`

/** Reads the outbox on one connection of the pool. It keeps that connection, and replaces it after a failure. */
export class OutboxReader {
  readonly #pool: Pool
  readonly #listen: boolean | undefined
  readonly #wake: () => void
  readonly #claim: Claim | undefined
  #client: PoolClient | undefined
  /** Whether the reader left LISTEN out because it found a pooler. */
  foundPooler = false

  /** `wake` is called when there may be new rows. */
  constructor(pool: Pool, listen: boolean | undefined, claim: Claim | undefined, wake: () => void) {
    this.#claim = claim
    this.#pool = pool
    this.#listen = listen
    this.#wake = wake
  }

  read(afterId: string, limit: number): Promise<OutboxRow[]> {
    return this.#withClient(async (client) => {
      // Rows may be read without the claim, so that the cache learns of them during an outage of Redis.
      await this.#claim?.hold(client)
      const [batch] = await select<{ hidden: boolean; rows: OutboxRow[] }>(client, READ_SQL, [afterId, limit])
      if (batch?.hidden === false) return batch.rows
      throw new Error(`row-level security on ${OUTBOX} can hide rows from the relay. ${POLICY_FIX}`)
    })
  }

  /** Deletes by id and not by range, because an unread row with an id in the range may have committed meanwhile. */
  delete(rows: OutboxRow[]): Promise<void> {
    const ids = rows.map(({ id }) => id)
    return this.#withClient(async (client) => {
      const mayDelete = ids.length === 0 || !this.#claim || (await this.#claim.hold(client))
      if (mayDelete) await execute(client, `DELETE FROM ${OUTBOX} WHERE id = ANY($1)`, [ids])
    })
  }

  async close(): Promise<void> {
    if (this.#client) await this.#claim?.release(this.#client)
    this.#disconnect()
  }

  /** Closes the connection. If it went back to the pool, it would still be listening. */
  #disconnect(): void {
    this.#client?.release(true)
    this.#client = undefined
    this.#claim?.drop()
  }

  async #withClient<Result>(work: (client: PoolClient) => Promise<Result>): Promise<Result> {
    try {
      return await work(this.#client ?? (await this.#connect()))
    } catch (cause) {
      this.#disconnect()
      throw cause instanceof KitError ? cause : toKitError(cause as NodeJS.ErrnoException)
    }
  }

  async #connect(): Promise<PoolClient> {
    const client = await this.#pool.connect()
    // A broken connection wakes the relay too, whose next query then fails and replaces it.
    this.#client = client.on('notification', this.#wake).on('error', this.#wake)
    // A pooler in transaction mode would hand the listening server connection to its other clients.
    this.foundPooler = this.#listen === undefined && (await isBehindPooler(client))
    if (this.#listen ?? !this.foundPooler) await execute(client, `LISTEN ${OUTBOX}`)
    return client
  }
}

function toKitError(cause: NodeJS.ErrnoException): KitError {
  if (cause.code === UNDEFINED_TABLE) {
    return new KitError('ERK_OUTBOX_MISSING', `There is no table ${OUTBOX}. Run installOutbox() first`, { cause })
  }
  const fix = cause.code === INSUFFICIENT_PRIVILEGE ? `. ${GRANT_FIX}` : ''
  const message = `The outbox cannot be read: ${cause.message || cause.code}${fix}`
  return new KitError('ERK_OUTBOX_UNAVAILABLE', message, { cause })
}
