// A version is a random text that never repeats, and every logout deletes that of its user after the index entries. So
// if a session was listed after a version had been read, it is still listed for as long as that version is there, and
// reading the version stands in for asking the indexes. Users share a few versions, so that one is usually known already.
import { randomBytes } from 'node:crypto'
import hashSlotOf from 'cluster-key-slot'
import type { EvalScript } from '../../redis/deletions'
import type { ScopedClient } from '../../redis/scoped-client'
import { defineScript } from '../../redis/script'
import type { Device } from './records'

/** The number of a version: the low byte of the user's Cluster hash slot. */
export type Slot = number

export const ALL_SLOTS: Slot[] = Array.from({ length: 256 }, (_, slot) => slot)

/** A version as this process has read it. */
export interface Version {
  slot: Slot
  key: string
  /** Null if Redis could not store one. That vouches for nothing. */
  text: string | null
  logouts: number
}

/**
 * How many logouts this process has tried in each slot. One that has failed, or that a failover has undone, leaves the
 * version in Redis, and the next read here must still reach the index, where it waits for the logout to be repeated.
 */
const logoutCounts = new Uint32Array(ALL_SLOTS.length)

/** KEYS: the version. ARGV: a new text, its TTL. Returns the version, or nil if there is none and Redis refuses writes. */
const getOrCreateScript = defineScript<string | null>(
  `local version = redis.pcall('GET', KEYS[1])
  if type(version) == 'string' then return version end
  return redis.pcall('SET', KEYS[1], ARGV[1], 'PX', ARGV[2]).ok and ARGV[1]`,
  { distinct: 1, idempotent: true },
)

/** KEYS: the version. */
const deleteScript = defineScript(`redis.call('UNLINK', KEYS[1])`, { idempotent: true })

export function slotOf({ user, handle }: Device): Slot {
  return hashSlotOf(user || handle) % ALL_SLOTS.length
}

export class Versions {
  readonly #lastRead = new Map<Slot, Version>()

  constructor(
    private readonly redis: ScopedClient,
    private readonly ttlMs: number,
  ) {}

  key(slot: Slot): string {
    return this.redis.key('sv1', String(slot))
  }

  /** The slot's version as it was last read. It may be gone, and then the next read notices. */
  lastRead(slot: Slot): Version | undefined {
    const version = this.#lastRead.get(slot)
    return version?.logouts === logoutCounts[slot] ? version : undefined
  }

  async read(slot: Slot): Promise<Version> {
    const [key, logouts] = [this.key(slot), logoutCounts[slot] as number]
    const text = await this.redis.evalScript(
      getOrCreateScript,
      [key],
      [randomBytes(6).toString('base64url'), this.ttlMs],
    )
    const version = { slot, key, text, logouts }
    if (text) this.#lastRead.set(slot, version)
    return version
  }

  /** Whether `version` still holds, given the `text` that its key has now. */
  holds(version: Version, text: string | null | undefined): boolean {
    const { slot } = version
    if (text && text === version.text && version.logouts === logoutCounts[slot]) return true
    if (text !== this.#lastRead.get(slot)?.text) this.#lastRead.delete(slot)
    return false
  }

  async delete(slots: Iterable<Slot>, evalScript: EvalScript): Promise<void> {
    await Promise.all(Array.from(slots, (slot) => evalScript(deleteScript, [this.key(slot)])))
  }
}

/** Call this when a logout has ended, however it ended. */
export function countLogout(slots: Iterable<Slot>): void {
  for (const slot of slots) logoutCounts[slot] = (logoutCounts[slot] as number) + 1
}
