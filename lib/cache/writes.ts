import { KitError } from '../shared/errors'
import { NO_LIFETIME } from './entry'
import type { Call, Item } from './get-or-load'
import type { Content, Lease } from './lease'
import { type Source, Trace } from './trace'
import { decodeValue, encodeValue, toContent } from './values'

/** The result of a write that leaves no entry. */
const NOTHING: Content = { body: encodeValue(undefined), lifetime: NO_LIFETIME, tags: [] }

/**
 * Stores a value. Taking the lease deletes the old entry, and keeps any running load from storing. If another write or an
 * invalidation then takes the lease away, that later call wins.
 */
export async function set(call: Call, item: Item, value: unknown): Promise<void> {
  const { invalidate } = call.store
  const content = toContent(value, item)
  const lease = await claim(call, item)
  await lease?.commit(content, [])
  await (lease ? invalidate.madeFrom(lease) : invalidate.key(item.key))
}

/** Runs a write to the source, and stores what it returns if that is surely the latest value. */
export async function writeThrough(call: Call, item: Item, write: () => unknown): Promise<unknown> {
  const { invalidate, redis } = call.store
  // If Redis fails, the write still runs, without a lease.
  const lease = await claim(call, item)
  const trace = new Trace()
  let value: unknown
  let sources: Source[]
  try {
    value = await trace.run(write)
  } catch (error) {
    // A write that throws may still have changed the data. Those who wait for it load for themselves.
    await invalidate.key(item.key).catch(redis.report)
    await lease?.release()
    throw error
  } finally {
    sources = trace.close()
  }
  let content = NOTHING
  let notCacheable: KitError | undefined
  try {
    // From a loader, undefined means "not found". From a write, it only means that the write returns nothing.
    if (value !== undefined) content = toContent(value, item)
  } catch (error) {
    notCacheable = resultNotCacheableError(error)
  }
  // What the write read of its own key is about to be invalidated, and the result must not go with it.
  await lease?.commit(
    content,
    sources.filter(({ key }) => key !== item.key),
  )
  await (lease?.hasReplaced ? invalidate.madeFrom(lease) : invalidate.key(item.key)).catch(throwNotInvalidated)
  if (notCacheable) throw notCacheable
  return decodeValue(content.body)
}

/** A call without the `tags` option keeps the tags of the entry that it replaces. Resolves with undefined if Redis fails. */
async function claim(call: Call, { key }: Item): Promise<Lease | undefined> {
  const { store } = call
  const found = call.settings.tags ? undefined : await store.read(key, call)
  if (found?.isDown) return undefined
  const lease = await store.claimToWrite(key, call).catch(store.redis.report)
  lease?.begin(found?.entry?.tags.filter((tag) => tag !== store.keys.keyTag(key)) ?? call.tags)
  return lease ?? undefined
}

function resultNotCacheableError(cause: unknown): KitError {
  const lead = 'The write was made, but its result was not cached'
  if (cause instanceof KitError) return new KitError(cause.code, `${lead}. ${cause.message}`, { cause })
  const message = `${lead}, because a tags function, a ttl function or the value's own code threw`
  return new KitError('ERK_VALUE_NOT_CACHEABLE', message, { cause })
}

function throwNotInvalidated(cause: unknown): never {
  const message =
    'The write was made, but other processes may get the old value until this one reaches Redis and invalidates it'
  throw new KitError('ERK_NOT_INVALIDATED', message, { cause })
}
