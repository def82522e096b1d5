import { LRUCache } from 'lru-cache'
import { KitError } from '../errors'
import type { Link } from '../redis/link'
import { defineScript } from '../redis/script'
import { decodeEntry, type Entry, type Found, TOKEN_LENGTH } from './entry'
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

/** An entry with tags that were not foreseen, or that seem invalidated, takes a second round trip to check. */
type Look = Found | { unchecked: Entry; checked: Promise<Found | undefined> } | undefined

/** Reads entries, and checks them against their tags. */
export class Entries {
  readonly #looks: SharedCalls<Look>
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
    this.#looks = new SharedCalls(link)
  }

  /** `tags` are those that the entry is expected to carry. Gives undefined, and reports, if Redis fails. */
  async find(key: string, tags: string[]): Promise<Found | undefined> {
    const look = await this.look(key, tags)
    return look && 'checked' in look ? look.checked : look
  }

  /** The first round trip of `find`. */
  look(key: string, tags: string[]): Promise<Look> | Found {
    return (
      this.local?.get(key) ?? this.#looks.get(key) ?? this.#looks.add(key, this.#ask(key, tags).catch(this.#report))
    )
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

  async #ask(key: string, named: string[]): Promise<Look> {
    const { tags } = this
    const all = tags.allFor(key)
    const expected = [all, ...named, ...this.hintsFor(key)]
    const [found, ...tokens] = await Promise.all([this.#read(key), ...expected.map((tag) => tags.read(tag))])
    const { entry, version } = found
    if (!entry) return found
    // A token that was read beside the entry may be older than the entry, so only a later read can condemn it.
    const doubtful = [...entry.stamp].filter(([tag, token]) => tokens[expected.indexOf(tag)] !== token)
    if (doubtful.length === 0) return found
    const unnamed = [...entry.stamp.keys()].filter((tag) => tag !== all && !named.includes(tag))
    this.hint(key, unnamed)
    const checks = Promise.all(doubtful.map(async ([tag, token]) => (await tags.read(tag)) === token))
    const checked = checks.then((valid) => (valid.includes(false) ? { version } : found), this.#report)
    return { unchecked: entry, checked }
  }

  readonly #report = (error: KitError): undefined => void this.link.report(error)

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
