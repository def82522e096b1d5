import { randomUUID } from 'node:crypto'
import type { ScopedClient } from '../redis/scoped-client'
import { defineScript } from '../redis/script'
import { KitError } from '../shared/errors'

export interface WriteBehindBatch {
  /** A UUID. A batch that is offered again has the same id and counts. No other batch has this id. */
  id: string
  /** What was added to each key since it was last in a batch. At most 1,000 keys. */
  counts: Map<string, number>
}

const ROLES = ['open', 'sealed', 'batch', 'lease', 'singles', 'rejected', 'held'] as const
export type CountKeys = Record<(typeof ROLES)[number], string>

export function countKeys(redis: ScopedClient, name: string): CountKeys {
  return Object.fromEntries(ROLES.map((role) => [role, redis.key('wb1', name, role)])) as CountKeys
}

const MAX_BATCH_KEYS = 1000
export const LEASE_MS = 4000

/**
 * Lua that lets a flush free a full Redis, which accepts a script's later writes if the first needs no memory. The key
 * must be missing, or be the lease.
 */
const allowWritesWhenFull = (key: string) => `redis.call('PEXPIRE', ${key}, '${LEASE_MS}')`

/** KEYS: open. ARGV: the counter's key, the amount. Returns nothing. */
const addScript = defineScript(`
  local open, field, amount = KEYS[1], ARGV[1], ARGV[2]
  redis.call('HINCRBYFLOAT', open, field, amount)`)

/** KEYS: open, sealed. ARGV: none. Returns nothing. */
const sealScript = defineScript(`
  local open, sealed = KEYS[1], KEYS[2]
  if redis.call('EXISTS', open) == 1 then redis.call('RENAMENX', open, sealed) end`)

/**
 * KEYS: sealed, batch, rejected, held. ARGV: the id to use if a new batch is made.
 * Returns id, key, count, key, count…, or an empty array if nothing is left. It is only the id if all the counts that it
 * took belong to rejected keys.
 */
const nextBatchScript = defineScript<string[]>(`
  local sealed, batch, rejected, held, newId = KEYS[1], KEYS[2], KEYS[3], KEYS[4], ARGV[1]
  if redis.call('EXISTS', batch) == 0 then
    local taken, fields, counts = redis.call('HRANDFIELD', sealed, '${MAX_BATCH_KEYS}', 'WITHVALUES'), {}, {}
    if #taken == 0 then return {} end
    local anyRejected = redis.call('EXISTS', rejected) == 1
    ${allowWritesWhenFull('batch')}
    for index = 1, #taken, 2 do
      local field, count = taken[index], taken[index + 1]
      fields[#fields + 1] = field
      if anyRejected and redis.call('HGET', rejected, field) then redis.pcall('HINCRBYFLOAT', held, field, count)
      else counts[#counts + 1], counts[#counts + 2] = field, count end
    end
    redis.call('RPUSH', batch, newId, unpack(counts))
    redis.call('HDEL', sealed, unpack(fields))
  end
  return redis.call('LRANGE', batch, '0', '-1')`)

/** KEYS: batch. ARGV: the id that the batch must have. Returns nothing. */
const deleteBatchScript = defineScript(
  `
  local batch, id = KEYS[1], ARGV[1]
  if redis.call('LINDEX', batch, '0') == id then redis.call('UNLINK', batch) end`,
  { idempotent: true },
)

/** KEYS: lease. ARGV: this process's token. Returns 1 if the token now holds the lease, or 0 if another does. */
const acquireLeaseScript = defineScript<0 | 1>(
  `
  local lease, token = KEYS[1], ARGV[1]
  local holder = redis.call('GET', lease)
  if holder and holder ~= token then return 0 end
  ${allowWritesWhenFull('lease')}
  redis.call('SET', lease, token, 'PX', '${LEASE_MS}')
  return 1`,
  { idempotent: true },
)

/** KEYS: lease. ARGV: this process's token. Returns nothing. */
const releaseLeaseScript = defineScript(
  `
  local lease, token = KEYS[1], ARGV[1]
  if redis.call('GET', lease) == token then redis.call('DEL', lease) end`,
  { idempotent: true },
)

/**
 * The counts that wait in Redis to be flushed. A count moves atomically through three keys:
 *
 * 1. `open` is a hash that receives new counts.
 * 2. `sealed` is that hash, renamed when a flush starts. It gets no new counts, so the flush ends even under load.
 * 3. `batch` is a list with an id and some counts from `sealed`. It stays until the user's `flush` has stored it.
 *
 * A fourth key, `lease`, lets only one process flush at a time. It expires if that process dies.
 */
export class PendingCounts {
  readonly #redis: ScopedClient
  readonly #keys: CountKeys
  readonly #token = randomUUID()

  constructor(redis: ScopedClient, keys: CountKeys) {
    this.#redis = redis
    this.#keys = keys
  }

  add(key: string, amount: number): Promise<unknown> {
    return this.#redis.evalScript(addScript, [this.#keys.open], [key, amount])
  }

  /** Renames `open` to `sealed`, unless `sealed` still has counts. */
  seal(): Promise<unknown> {
    return this.#redis.evalScript(sealScript, [this.#keys.open, this.#keys.sealed])
  }

  /** Returns the batch that has not been stored yet, or else a new one. Undefined means that `sealed` is empty. */
  async nextBatch(): Promise<WriteBehindBatch | undefined> {
    const { sealed, batch, rejected, held } = this.#keys
    const [id, ...pairs] = await this.#redis.evalScript(
      nextBatchScript,
      [sealed, batch, rejected, held],
      [randomUUID()],
    )
    if (id === undefined) return undefined
    const counts = new Map<string, number>()
    for (let index = 0; index < pairs.length; index += 2) {
      const count = Number(pairs[index + 1])
      if (Number.isFinite(count)) counts.set(String(pairs[index]), count)
      else
        this.#redis.report(new KitError('ERK_CORRUPT_COUNT', `A count in batch ${id} is no number, and was left out`))
    }
    if (counts.size > 0) return { id, counts }
    await this.deleteBatch(id)
    return this.nextBatch()
  }

  deleteBatch(id: string): Promise<unknown> {
    return this.#redis.evalScript(deleteBatchScript, [this.#keys.batch], [id])
  }

  /** Takes the lease, or renews it. Resolves with false if another process holds it. */
  async acquireLease(): Promise<boolean> {
    return (await this.#redis.evalScript(acquireLeaseScript, [this.#keys.lease], [this.#token])) === 1
  }

  releaseLease(): Promise<unknown> {
    return this.#redis.evalScript(releaseLeaseScript, [this.#keys.lease], [this.#token])
  }
}
