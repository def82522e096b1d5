import { LRUCache } from 'lru-cache'
import { KitError } from '../errors'
import type { Link } from '../redis/link'
import { defineScript } from '../redis/script'
import { decodeEntry, type Found, TOKEN_LENGTH } from './entry'
import type { LocalTier } from './local-tier'
import { SharedCalls } from './shared-calls'
import type { Tags } from './tags'

/** How many characters of tags are remembered for entries, in all. */
const HINTS_SIZE = 2_000_000

/** KEYS: an entry. Returns nothing, or its bytes (none for a key of another type) and its milliseconds left. */
const read = defineScript<[Buffer, number] | null>(
  `local left = redis.call('PTTL', KEYS[1])
  if left == -2 then return false end
  return { redis.call('MGET', KEYS[1])[1] or '', left }`,
  { binary: true },
)

const NOTHING: Found = { version: '' }

/** Reads entries, and checks them against their tags. */
export class Entries {
  readonly #lookups: SharedCalls<Found | undefined>
  /** The tags that an entry had beyond those that its callers name, so that they can be asked for up front. */
  readonly #hints = new LRUCache<string, string[]>({
    maxSize: HINTS_SIZE,
    sizeCalculation: (tags, key) => key.length + tags.join().length,
  })

  constructor(
    readonly link: Link,
    readonly tags: Tags,
    readonly local: LocalTier | undefined,
  ) {
    this.#lookups = new SharedCalls(link)
  }

  /** `tags` are those that the entry is expected to carry. Gives undefined, and reports, if Redis fails. */
  find(key: string, tags: string[]): Promise<Found | undefined> | Found {
    return this.local?.get(key) ?? this.#lookups.get(key) ?? this.#lookups.add(key, this.#lookUp(key, tags))
  }

  hintsFor(key: string): string[] {
    return this.#hints.get(key) ?? []
  }

  hint(key: string, tags: string[]): void {
    if (tags.length) this.#hints.set(key, tags)
  }

  reportCorrupt(): void {
    this.link.report(new KitError('ERK_CORRUPT_ENTRY', 'A cache entry could not be read, and counts as a miss'))
  }

  async #lookUp(key: string, named: string[]): Promise<Found | undefined> {
    try {
      const expected = [this.tags.all, ...named, ...this.hintsFor(key)]
      const [found, ...tokens] = await Promise.all([this.#read(key), ...expected.map((tag) => this.tags.read(tag))])
      if (!found.entry) return found
      // A token that was read beside the entry may be older than the entry, so only a later read can condemn it.
      const { stamp } = found.entry
      const doubtful = [...stamp].filter(([tag, token]) => tokens[expected.indexOf(tag)] !== token)
      if (doubtful.length === 0) return found
      this.hint(
        key,
        [...stamp.keys()].filter((tag) => tag !== this.tags.all && !named.includes(tag)),
      )
      const checks = await Promise.all(doubtful.map(async ([tag, token]) => (await this.tags.read(tag)) === token))
      return checks.includes(false) ? { version: found.version } : found
    } catch (error) {
      this.link.report(error as KitError)
      return undefined
    }
  }

  #read(key: string): Promise<Found> {
    const askedAt = performance.now()
    const found = this.link.run(read, [key]).then((reply): Found => {
      if (!reply) return NOTHING
      const [bytes, left] = reply
      const version = bytes.toString('latin1', 0, TOKEN_LENGTH)
      try {
        return { version, entry: decodeEntry(bytes, askedAt + left) }
      } catch {
        this.reportCorrupt()
        return { version }
      }
    })
    this.local?.fill(key, found)
    return found
  }
}
