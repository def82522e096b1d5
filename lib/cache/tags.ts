// A tag is a Redis key that holds a version. An entry records the versions of its tags, and is valid while they are
// unchanged. Invalidating a tag deletes its key. A version is never used twice, so a key that expires or is evicted causes
// misses, but never revives an entry.
//
// A load learns some of its tags only at its end, so it takes the versions then, and asks the log whether one of the tags
// was invalidated since it began. An invalidation writes the log and then deletes the tag. So the load finds it in the
// log, or holds a version that is about to be deleted.
import type { Keys } from '../redis/batch'
import { KitError } from '../shared/errors'
import { getOrAdd } from '../shared/maps'
import { newToken } from './entry'
import type { Keyspace } from './keyspace'
import { INVALIDATED, NO_ROOM, pinTag } from './scripts'
import type { Source } from './trace'

/** On Cluster each tag takes its own script run, and all the runs that are sent together share one deadline. */
const MAX_CALLS_AT_ONCE = 500

export type Versions = Map<string, string>

/** Calls `work` for each item, a few hundred at a time. A failure stops nothing, and the first is thrown at the end. */
export async function mapInSteps<Item, Result>(
  items: Item[],
  work: (item: Item) => Promise<Result>,
): Promise<Result[]> {
  const results: PromiseSettledResult<Result>[] = []
  for (let start = 0; start < items.length; start += MAX_CALLS_AT_ONCE)
    results.push(...(await Promise.allSettled(items.slice(start, start + MAX_CALLS_AT_ONCE).map(work))))
  return results.map((result) => {
    if (result.status === 'rejected') throw result.reason
    return result.value
  })
}

export function tagsOf({ store, tags, key }: Source): string[] {
  return key ? [...tags, store.keys.keyTag(key)] : tags
}

/**
 * Checks that no source has been invalidated, and returns the versions for an entry of `own` that is made from them. The
 * tags are made to last for `ttlMs`. With 0, nothing is written. `existedAt` is a position at which the log of `own` existed.
 */
export async function verifySources(
  own: Keyspace,
  sources: Source[],
  ttlMs: number,
  existedAt: number,
): Promise<Versions | typeof INVALIDATED | typeof NO_ROOM> {
  const byStore = new Map<Keyspace, Source[]>()
  for (const source of sources) getOrAdd(byStore, source.store, () => []).push(source)
  const all: Versions = new Map()
  for (const [store, group] of byStore) {
    const versions = await readVersions(store, [...new Set(group.flatMap(tagsOf))], ttlMs)
    if (ttlMs && [...versions.values()].includes('')) return NO_ROOM
    if (await isInvalidated(store, group, versions, store.keys.log === own.keys.log ? existedAt : 0)) return INVALIDATED
    if (ttlMs && store.client !== own.client && !(await sharesServer(own, versions))) return INVALIDATED
    for (const [tag, version] of versions) if (getOrAdd(all, tag, () => version) !== version) return INVALIDATED
  }
  return all
}

/** A tag that has no version gives ''. */
async function readVersions({ redis, givesWay }: Keyspace, tags: string[], ttlMs: number): Promise<Versions> {
  const args = [newToken(), ttlMs, Number(givesWay)]
  const versions = ttlMs
    ? await mapInSteps(tags, (tag) => redis.evalScript(pinTag, [tag], args))
    : await redis.mgetText(tags as Keys)
  return new Map(tags.map((tag, index) => [tag, versions[index] ?? '']))
}

async function isInvalidated(
  store: Keyspace,
  sources: Source[],
  current: Versions,
  existedAt: number,
): Promise<boolean> {
  const positions = new Map<string, number>()
  for (const source of sources) {
    const position = store.positionAt(source.since)
    for (const [index, tag] of tagsOf(source).entries()) {
      const version = source.versions[index]
      if (!version) positions.set(tag, Math.min(position, positions.get(tag) ?? position))
      else if (version !== current.get(tag)) return true
    }
  }
  return store.log.mayIncludeAny(positions, existedAt)
}

/** A hit reads all its tags from its own Redis, so it could never see the invalidations in another. */
async function sharesServer({ redis }: Keyspace, versions: Versions): Promise<boolean> {
  const [tag, version] = versions.entries().next().value as [string, string]
  if ((await redis.mgetText([tag]))[0] === version) return true
  const message =
    'A result was not cached, since it was made from a value that is cached in another Redis, whose invalidations could not reach it'
  redis.report(new KitError('ERK_VALUE_NOT_CACHEABLE', message))
  return false
}
