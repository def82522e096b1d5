import { LRUCache } from 'lru-cache'
import { KitError } from '../errors'
import type { Link } from '../redis/link'
import { MGET } from '../redis/script'
import { Clocks } from './clocks'
import { decodeEntry, type Entry, type Found, TOKEN_LENGTH } from './entry'
import type { LocalTier } from './local-tier'
import { SharedCalls } from './shared-calls'
import type { Tags } from './tags'

/** How many characters of tags are remembered for entries, in all. */
const HINTS_SIZE = 2_000_000

const NOTHING: Found = { version: '' }

/** An entry with tags that were not foreseen, or that seem invalidated, takes a second round trip to check. */
type Look = Found | { unchecked: Entry; checked: Promise<Found | undefined> } | undefined

/** Reads entries, and checks them against their tags. */
export class Entries {
  readonly #looks: SharedCalls<Look>
  readonly #clocks: Clocks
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
    this.#clocks = new Clocks(link)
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
    const [found, ...tokens] = await Promise.all([this.#read(key, all), ...expected.map((tag) => tags.read(tag))])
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

  /** `neighbour` is a key on the same server, which the reads of one turn have in common. */
  #read(key: string, neighbour: string): Promise<Found> {
    const replies = Promise.all([this.link.run(MGET, [key]), this.#clocks.offsetOf(neighbour)])
    const found = replies.then(([bytes, clockOffset]) => this.#decode(bytes, clockOffset))
    this.local?.fill(key, found)
    return found
  }

  #decode(bytes: Buffer | null, clockOffset: number): Found {
    if (!bytes) return NOTHING
    const version = bytes.toString('latin1', 0, TOKEN_LENGTH)
    try {
      return { version, entry: decodeEntry(bytes, clockOffset) }
    } catch {
      this.reportCorrupt()
      return { version }
    }
  }
}
