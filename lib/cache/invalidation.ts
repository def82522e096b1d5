import { channel } from 'node:diagnostics_channel'
import type { Keys } from '../redis/batch'
import { type Deletion, type EvalScript, unlinkKey } from '../redis/deletions'
import type { Log } from '../redis/log'
import type { ScopedClient } from '../redis/scoped-client'
import type { KitEvents } from '../shared/events'
import { newToken } from './entry'
import { type CacheKeys, labelsOf } from './keys'
import type { Lease } from './lease'
import { dropLocalCopies } from './local-tier'
import { hasEntry } from './scripts'
import { mapInSteps } from './tags'

const EVENT = 'express-redis-kit:cache:invalidated'
const events = channel(EVENT)
const MAX_UNPUBLISHED = 10_000

/** One deletion, and what to repeat in its place after a failover. */
type Job = [keys: Keys, deletion: Deletion, repeat?: Deletion]

/** How many invalidations this process has begun. */
export let invalidationCount = 0

/** Ends entries. Every step deletes, so it works on a full Redis, and the process can repeat it after an outage. */
export class Invalidation {
  /** What has failed since the last success, and has an event waiting. */
  readonly #unpublished = new Set<string>()

  constructor(
    private readonly redis: ScopedClient,
    private readonly keys: CacheKeys,
    private readonly log: Log,
  ) {
    // Without the log, no load that is running can store.
    redis.unlinkOnOverflow([...keys.clearTags, keys.log], () => {
      // The events that were waiting are forgotten too, so one for everything takes their place.
      this.#unpublished.clear()
      if (events.hasSubscribers) this.all().catch(() => {})
    })
  }

  /** Ends an entry, its running load, and all that was made from its value. */
  key(key: string): Promise<void> {
    const tag = this.keys.keyTag(key)
    return this.#run([[[key, tag], this.#deleteKey]], [tag])
  }

  /** For a key whose entry a write has just replaced. If a failover undoes that write, the old entry must not return. */
  madeFrom({ key, token }: Lease): Promise<void> {
    const tag = this.keys.keyTag(key)
    return this.#run([[[key, tag, token], (evalScript) => this.#deleteTag(evalScript, [tag]), this.#deleteKey]], [tag])
  }

  tags(tags: string[]): Promise<void> {
    return this.#run(this.#jobsFor(tags), tags)
  }

  paths(paths: string[]): Promise<void> {
    return this.#run(this.#jobsFor(paths.map((path) => this.keys.pathTag(path))), [], [...new Set(paths)])
  }

  all(): Promise<void> {
    return this.#run(this.#jobsFor(this.keys.clearTags), [], [], true)
  }

  /** Each tag is remembered and repeated on its own. The first time, one append serves them all. */
  #jobsFor(tags: string[]): Job[] {
    const unique = [...new Set(tags)]
    let logging: Promise<void> | undefined
    const deletion: Deletion = (evalScript, [tag]) => {
      logging ??= this.log.append(unique, evalScript)
      return unlinkAfter(logging, evalScript, tag)
    }
    return unique.map((tag) => [[tag], deletion, this.#deleteTag])
  }

  async #run(jobs: Job[], tags: string[], paths: string[] = [], all = false): Promise<void> {
    invalidationCount++
    const event: KitEvents[typeof EVENT] | false = events.hasSubscribers && { tags: labelsOf(tags), paths, all }
    try {
      await mapInSteps(jobs, (job) => this.redis.runDeletion(...job))
    } catch (error) {
      if (event) this.#publishAfterRepeat(jobs, event)
      throw error
    }
    if (this.#unpublished.size > 0) this.#unpublished.clear()
    if (event) events.publish(event)
  }

  /** A CDN that purged now could fetch the old page again from another process. */
  #publishAfterRepeat(failed: Job[], event: object): void {
    // A caller that tries again and again, as the outbox's relay does, must not pile up work and events.
    const jobs = failed.filter(([[key]]) => !this.#unpublished.has(key))
    if (jobs.length === 0) return
    if (this.#unpublished.size > MAX_UNPUBLISHED) this.#unpublished.clear()
    for (const [[key]] of jobs) this.#unpublished.add(key)
    let isPublished = false
    const repeatAndPublish: Deletion = async (evalScript) => {
      if (!isPublished) await mapInSteps(jobs, ([keys, deletion, repeat = deletion]) => repeat(evalScript, keys))
      if (isPublished) return
      for (const [[key]] of jobs) this.#unpublished.delete(key)
      events.publish(event)
      isPublished = true
    }
    // It goes by a name of its own, so that no read waits for it.
    this.redis.runDeletion([newToken()], repeatAndPublish).catch(() => {})
  }

  /**
   * The entry goes first. A load that read it before then is found in the log, or holds the tag's last version. The repeat
   * of a write leaves the entry with that write's `token`, which proves that Redis has not lost it.
   */
  readonly #deleteKey: Deletion = async (evalScript, [key, tag, token]) => {
    dropLocalCopies(tag as string)
    const isWritten = token && (await evalScript(hasEntry, [key], [token]))
    if (!isWritten) await Promise.all([unlink(evalScript, key), unlinkKey(evalScript, [this.keys.body(key)])])
    await this.#deleteTag(evalScript, [tag as string])
  }

  readonly #deleteTag: Deletion = (evalScript, [tag]) =>
    unlinkAfter(this.log.append([tag], evalScript), evalScript, tag)
}

/** The tag is deleted even if the log's shard is down. */
async function unlinkAfter(logging: Promise<void>, evalScript: EvalScript, tag: string): Promise<void> {
  dropLocalCopies(tag)
  try {
    await logging
  } finally {
    await unlink(evalScript, tag)
  }
}

function unlink(evalScript: EvalScript, key: string): Promise<unknown> {
  return unlinkKey(evalScript, [key]).finally(() => dropLocalCopies(key))
}
