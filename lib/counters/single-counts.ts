import { randomUUID } from 'node:crypto'
import type { ScopedClient } from '../redis/scoped-client'
import { defineScript } from '../redis/script'
import type { CountKeys, WriteBehindBatch } from './pending-counts'

/** A count that is a batch by itself. It keeps its id for good, so it can be offered any number of times. */
export interface Single {
  id: string
  key: string
  count: number
}

const MAX_LISTED = 1000

// Each script deletes before it adds, which a full Redis allows.

/** KEYS: singles, sealed, open. ARGV: the new single's id. Returns the single, or nothing if no count waits. */
const takeScript = defineScript<string | null>(`
  local singles, id = KEYS[1], ARGV[1]
  for index = 2, 3 do
    local key, count = unpack(redis.call('HRANDFIELD', KEYS[index], '1', 'WITHVALUES'))
    if key then
      local single = id .. ' ' .. count .. ' ' .. key
      redis.call('HDEL', KEYS[index], key)
      redis.call('HSET', singles, id, single)
      return single
    end
  end`)

/** KEYS: batch, singles. ARGV: the id that the batch must have, then id, single, id, single… Returns nothing. */
const splitScript = defineScript(
  `
  local batch, singles, id = KEYS[1], KEYS[2], ARGV[1]
  if redis.call('LINDEX', batch, '0') ~= id then return end
  redis.call('UNLINK', batch)
  if ARGV[2] then redis.call('HSET', singles, unpack(ARGV, 2)) end`,
  { idempotent: true },
)

/** KEYS: singles, rejected, held. ARGV: the single's id, key and count. Returns nothing. */
const rejectScript = defineScript(
  `
  local singles, rejected, held, id, key, count = KEYS[1], KEYS[2], KEYS[3], ARGV[1], ARGV[2], ARGV[3]
  local single = redis.call('HGET', singles, id)
  if not single then return end
  redis.call('HDEL', singles, id)
  if redis.call('HGET', rejected, key) then redis.call('HINCRBYFLOAT', held, key, count)
  else redis.call('HSET', rejected, key, single) end`,
  { idempotent: true },
)

/** KEYS: singles, rejected, held, open. ARGV: the single's id and key. Returns nothing. */
const deleteScript = defineScript(
  `
  local singles, rejected, held, open, id, key = KEYS[1], KEYS[2], KEYS[3], KEYS[4], ARGV[1], ARGV[2]
  redis.call('HDEL', singles, id)
  if (redis.call('HGET', rejected, key) or ''):sub(1, #id) ~= id then return end
  local later = redis.call('HGET', held, key)
  redis.call('HDEL', rejected, key)
  redis.call('HDEL', held, key)
  if later then redis.call('HINCRBYFLOAT', open, key, later) end`,
  { idempotent: true },
)

/** KEYS: singles or rejected, held. ARGV: how many. Returns some singles, each with the sum held for it: single, sum… */
const sampleScript = defineScript<string[]>(
  `
  local found = redis.call('HRANDFIELD', KEYS[1], ARGV[1], 'WITHVALUES')
  for index = 1, #found, 2 do
    found[index], found[index + 1] = found[index + 1], redis.call('HGET', KEYS[2], found[index]) or '0'
  end
  return found`,
  { idempotent: true },
)

/** KEYS: rejected, held. ARGV: the key. Returns 1 if it was rejected, or else 0. */
const discardScript = defineScript<0 | 1>(`
  redis.call('HDEL', KEYS[2], ARGV[1])
  return redis.call('HDEL', KEYS[1], ARGV[1])`)

/**
 * The counts that have left the usual way, because a batch failed. Each is in one of three hashes:
 *
 * 1. `singles` has those that are still to be offered, by id.
 * 2. `rejected` has those that the database refuses, by key.
 * 3. `held` sums the later counts of a rejected key, so that they spoil no other batch. They go back to `open` once
 *    the rejected one is stored.
 */
export class SingleCounts {
  constructor(
    private readonly redis: ScopedClient,
    private readonly keys: CountKeys,
  ) {}

  /** Makes a single of any count that is not in a batch yet. */
  async take(): Promise<Single | undefined> {
    const { singles, sealed, open } = this.keys
    const text = await this.redis.evalScript(takeScript, [singles, sealed, open], [randomUUID()])
    return text ? parseSingle(text) : undefined
  }

  /** Replaces the batch on offer with a single for each of its counts. */
  split({ id, counts }: WriteBehindBatch): Promise<unknown> {
    const fields = [...counts].flatMap(([key, count]) => {
      const ownId = randomUUID()
      return [ownId, `${ownId} ${count} ${key}`]
    })
    return this.redis.evalScript(splitScript, [this.keys.batch, this.keys.singles], [id, ...fields])
  }

  reject({ id, key, count }: Single): Promise<unknown> {
    const { singles, rejected, held } = this.keys
    return this.redis.evalScript(rejectScript, [singles, rejected, held], [id, key, count])
  }

  /** Forgets a single that has been stored, rejected before or not. */
  delete({ id, key }: Single): Promise<unknown> {
    const { singles, rejected, held, open } = this.keys
    return this.redis.evalScript(deleteScript, [singles, rejected, held, open], [id, key])
  }

  /** Up to `size` singles, picked at random. */
  async sample(from: 'singles' | 'rejected', size: number): Promise<(Single & { held: number })[]> {
    const reply = await this.redis.evalScript(sampleScript, [this.keys[from], this.keys.held], [size])
    return reply.flatMap((text, index) => (index % 2 ? [] : { ...parseSingle(text), held: Number(reply[index + 1]) }))
  }

  async listRejected(): Promise<Map<string, number>> {
    const found = await this.sample('rejected', MAX_LISTED)
    return new Map(found.map(({ key, count, held }) => [key, count + held]))
  }

  async discard(key: string): Promise<boolean> {
    return (await this.redis.evalScript(discardScript, [this.keys.rejected, this.keys.held], [key])) === 1
  }
}

function parseSingle(text: string): Single {
  const [id = '', count, ...key] = text.split(' ')
  return { id, count: Number(count), key: key.join(' ') }
}
