import type { ScopedClient } from '../../../redis/scoped-client'
import { defineScript } from '../../../redis/script'
import { SharedCalls } from '../../../redis/shared-calls'
import type { KitError } from '../../../shared/errors'
import { createLru } from '../../../shared/maps'
import { performance } from '../../../shared/timers'
import { KIND, newToken, type TagVersions } from '../entry'
import { defineMaxmemoryScript, isOutOfMemory } from '../maxmemory'
import { unlink } from '../unlink'
import { InvalidationLog } from './invalidation-log'

/** The TTL of a tag that only a running load needs. The load renews it when half is left. */
const LOAD_TAG_TTL_MS = 20_000
/** On Cluster each tag takes its own script run, and all the runs that are sent together share one deadline. */
const MAX_TAGS_PER_ROUND_TRIP = 500
/** How many tags a cache may create in a full Redis during `LOAD_TAG_TTL_MS`. They take about 30 kB. */
const MAX_TAGS_PAST_MAXMEMORY = 200
const MAX_KNOWN_EXPIRIES = 5000
const CLEAR_TAG_COUNT = 64

/** The version of a tag that a full Redis had no room for. It proves nothing, so no entry is stored with it. */
export const NO_VERSION = ''

type VersionAndTtl = [version: string, ttlMs: number]

// The scripts read with MGET because GET fails on a key of another type, while MGET treats it as missing. They renew
// with SET and not PEXPIRE, because after a PEXPIRE a full Redis would accept the new tags of the other calls in the run.

/**
 * Creates a tag if it is missing, and renews it if it is about to expire. It uses the bulk connection, so that it can
 * share a write with the read of the entry.
 * KEYS: the tag. ARGV: the version to give it if it has none.
 * Returns the tag's version and TTL.
 */
const ensureVersionScript = defineMaxmemoryScript<VersionAndTtl>(
  `local tagKey, newVersion = KEYS[1], ARGV[1]
  local version = redis.call('MGET', tagKey)[1]
  if not version or version == '' then
    set(tagKey, newVersion, '${LOAD_TAG_TTL_MS}')
    return { newVersion, ${LOAD_TAG_TTL_MS} }
  end
  local ttlMs = redis.call('PTTL', tagKey)
  if ttlMs < ${LOAD_TAG_TTL_MS / 2} and pcall(set, tagKey, version, '${LOAD_TAG_TTL_MS}') then ttlMs = ${LOAD_TAG_TTL_MS} end
  return { version, ttlMs }`,
  // Sent twice, it could bring back a version that was invalidated in between, so it is not idempotent.
  { distinct: 1, bulk: true },
)

/**
 * Extends a tag's TTL if it is too short.
 * KEYS: the tag. ARGV: the shortest TTL that is enough, and the TTL to set otherwise.
 * Returns the tag's version and TTL, or nil if it is missing.
 */
const extendTtlScript = defineScript<VersionAndTtl | null>(
  `local tagKey, minTtlMs, newTtlMs = KEYS[1], tonumber(ARGV[1]), ARGV[2]
  local version = redis.call('MGET', tagKey)[1]
  if not version then return false end
  local ttlMs = redis.call('PTTL', tagKey)
  if ttlMs >= minTtlMs then return { version, ttlMs } end
  redis.call('SET', tagKey, version, 'PX', newTtlMs)
  return { version, tonumber(newTtlMs) }`,
  { idempotent: true },
)

/**
 * A tag is a Redis key that holds a version. An entry records the versions of its tags, and is valid while they are
 * unchanged. Invalidating a tag deletes its key. A version is never used twice, so a key that expires or is evicted
 * causes misses, but never revives an entry. Everywhere in `core/`, a tag is given as its Redis key.
 */
export class Tags {
  /**
   * The built-in tags that `clear()` deletes. Every entry has one. There are many so that, on Cluster, an entry can use
   * one on its own shard, and a hit does not depend on another shard.
   */
  readonly clearTags: [string, ...string[]]
  readonly log: InvalidationLog
  readonly #versionCalls: SharedCalls<string>
  readonly #ttlCalls: SharedCalls<string>
  /** The earliest time at which a tag's version can expire. A tag that is known to last needs no script. */
  readonly #expiries = createLru<{ version: string; expiresAt: number }>(MAX_KNOWN_EXPIRIES)
  /** When each of the tags that this cache created in a full Redis expires, oldest first. */
  readonly #pastMaxmemory: number[] = []

  constructor(readonly redis: ScopedClient) {
    const clearTags = Array.from({ length: CLEAR_TAG_COUNT }, (_, index) => redis.key(KIND.tag, `${index}`, 'all'))
    this.clearTags = clearTags as [string, ...string[]]
    this.log = new InvalidationLog(redis)
    this.#versionCalls = new SharedCalls(redis)
    this.#ttlCalls = new SharedCalls(redis)
  }

  clearTagFor(entryKey: string): string {
    return this.redis.keyOnSameShard(this.clearTags, entryKey)
  }

  /** Returns the tags' current versions. It creates missing tags, and renews those that are about to expire. */
  ensureVersions(tags: string[]): Promise<TagVersions> {
    return collectVersions(tags, (tag) => this.#versionCalls.share(tag, () => this.#ensureVersion(tag)))
  }

  /**
   * Makes the tags outlive an entry, and returns their current versions. It adds a margin, because each write to a tag
   * drops it from every local tier.
   */
  extendTtl(tags: string[], entryTtlMs: number): Promise<TagVersions> {
    const { redis } = this
    const minTtlMs = entryTtlMs + redis.timeout
    const newTtlMs = Math.ceil(entryTtlMs * 1.25) + LOAD_TAG_TTL_MS + redis.timeout
    const extend = (tag: string) => this.#remember(tag, redis.evalScript(extendTtlScript, [tag], [minTtlMs, newTtlMs]))
    return collectVersions(tags, (tag) => this.#ttlCalls.share(`${entryTtlMs} ${tag}`, () => extend(tag)))
  }

  /** The tags that are not known to outlive an entry already. */
  needingExtension(versions: TagVersions, entryTtlMs: number): string[] {
    const minTtlMs = entryTtlMs + this.redis.timeout
    return [...versions.keys()].filter((tag) => this.#versionThatLasts(tag, minTtlMs) !== versions.get(tag))
  }

  /** Whether a tag that is in both maps has changed its version. The epoch is ignored: unrelated tags change it too. */
  anyInvalidated(earlier: TagVersions, later: TagVersions): boolean {
    for (const tag of later.keys())
      if (tag !== this.log.epoch && earlier.has(tag) && earlier.get(tag) !== later.get(tag)) return true
    return false
  }

  async remove(tags: string[]): Promise<void> {
    for (const chunk of toChunks(tags))
      await Promise.all(chunk.map((tag) => unlink(this.redis, tag).finally(() => this.#expiries.delete(tag))))
  }

  async #ensureVersion(tag: string): Promise<string> {
    const { redis } = this
    const known = this.#versionThatLasts(tag, LOAD_TAG_TTL_MS / 2)
    if (known) {
      const version = (await redis.mget([tag]))[0]?.toString()
      if (version !== known) this.#expiries.delete(tag)
      if (version) return version
    }
    const reply = redis
      .evalScript(ensureVersionScript.withinMaxmemory, [tag], [newToken()])
      .catch((error: KitError) => {
        if (!isOutOfMemory(error)) throw error
        if (this.#mayExceedMaxmemory(tag))
          return redis.evalScript(ensureVersionScript.pastMaxmemory, [tag], [newToken()])
        return null
      })
    return this.#remember(tag, reply)
  }

  /** The built-in tags are few, so they do not count against the limit. */
  #mayExceedMaxmemory(tag: string): boolean {
    if (tag === this.log.epoch || this.clearTags.includes(tag)) return true
    const now = performance.now()
    const expiries = this.#pastMaxmemory
    while ((expiries[0] ?? now) < now) expiries.shift()
    if (expiries.length >= MAX_TAGS_PAST_MAXMEMORY) return false
    expiries.push(now + LOAD_TAG_TTL_MS)
    return true
  }

  #versionThatLasts(tag: string, ttlMs: number): string | undefined {
    const known = this.#expiries.get(tag)
    return known && known.expiresAt - performance.now() >= ttlMs ? known.version : undefined
  }

  /** Resolves with the version in a script's reply, and notes when it expires. Call it as soon as the script is called. */
  async #remember(tag: string, reply: Promise<VersionAndTtl | null>): Promise<string> {
    const sentAt = performance.now()
    const [version, ttlMs] = (await reply) ?? [NO_VERSION, 0]
    this.#expiries.set(tag, { version, expiresAt: sentAt + ttlMs })
    return version
  }
}

async function collectVersions(tags: string[], getVersion: (tag: string) => Promise<string>): Promise<TagVersions> {
  const versions: TagVersions = new Map()
  for (const chunk of toChunks(tags)) {
    const replies = await Promise.all(chunk.map(getVersion))
    for (let index = 0; index < chunk.length; index++) versions.set(chunk[index] as string, replies[index] as string)
  }
  return versions
}

function toChunks(tags: string[]): string[][] {
  const chunks: string[][] = []
  for (let start = 0; start < tags.length; start += MAX_TAGS_PER_ROUND_TRIP)
    chunks.push(tags.slice(start, start + MAX_TAGS_PER_ROUND_TRIP))
  return chunks
}
