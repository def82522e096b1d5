import { KitError } from '../shared/errors'
import { publisher } from '../shared/events'
import { performance } from '../shared/timers'
import { type Entry, hasTags } from './entry'
import { type Caller, Lease, tooManySourcesError } from './lease'
import type { EntrySettings } from './options'
import type { Found } from './reader'
import type { Claim, Store } from './store'
import { type Source, Trace } from './trace'
import { decodeValue, NO_VALUE, type Recipe, toContent, toValue } from './values'
import type { Outcome } from './waiters'

/** An entry may be refreshed early during this last fraction of its fresh time. */
const EARLY_REFRESH_FRACTION = 0.2
/** A list is read in parts of this many keys, so that the bytes in flight can be bounded. */
const KEYS_PER_READ = 250
/** An entry keeps the tags of the fresh one that it replaces, up to this many. */
const MAX_INHERITED_TAGS = 1000
/** Each value of a list depends on all that their one loader used. This bounds the product of the two numbers. */
const MAX_SOURCES_OF_LIST = 100_000

const publishHit = publisher('express-redis-kit:cache:hit')
const publishMiss = publisher('express-redis-kit:cache:miss')

/** What all the calls of one cache have in common. */
export interface CacheContext {
  store: Store
  loadTimeout: number
  maxSize: number
}

/** One key of a call. */
export interface Item extends Recipe {
  key: string
  /** What events call it. */
  name: string
  value: unknown
  found: Found
  /** The body of `found.entry`. */
  body: Buffer | undefined
}

/** Gives the items' values, in their order. */
export type Loader = (items: Item[]) => Promise<unknown[]>

/** One call of the data cache, for one key or a list. */
export class Call implements Caller {
  readonly cameAt = performance.now()
  readonly store: Store
  readonly loadTimeout: number
  readonly maxSize: number
  /** The tags that are known before a load. */
  readonly tags: string[]
  /** The request or the load that is asking. */
  readonly #trace = Trace.current()

  constructor(
    context: CacheContext,
    readonly settings: EntrySettings,
    moreTags: string[] = [],
  ) {
    this.store = context.store
    this.loadTimeout = settings.loadTimeout ?? context.loadTimeout
    this.maxSize = settings.maxSize ?? context.maxSize
    this.tags = Array.isArray(settings.tags) ? moreTags.concat(this.store.keys.namedTags(settings.tags)) : moreTags
  }

  item(key: string, name: string, args: readonly unknown[] = []): Item {
    const { settings, store } = this
    return { key, name, keys: store.keys, settings, args, value: NO_VALUE, found: undefined as never, body: undefined }
  }

  /** Gives each item its value: read; return a hit; or take the lease, load and commit; or wait and read again. */
  async getOrLoad(items: Item[], loader: Loader): Promise<void> {
    this.#trace?.assertMayNest()
    for (let open = items, isFirstTry = true; open.length > 0; isFirstTry = false) {
      await this.read(open, isFirstTry)
      const toLoad = open.filter((item) => {
        const isHit = this.#takeEntry(item, 'whileRevalidate')
        if (isFirstTry) publishLookup(item, isHit)
        return !isHit || shouldRefresh(item.found)
      })
      open = toLoad.filter(({ value }) => value === NO_VALUE)
      if (open.length > 0 && !isFirstTry) this.store.assertMayWait(this)
      if (open.length > 0 && !open[0]?.found.lease) this.#trace?.assertMayWaitFor(open.map(({ key }) => key))
      if (open.length > 0) await this.#loadOrWait(toLoad, loader)
      else if (toLoad.length > 0) this.#loadOrWait(toLoad, loader).catch(() => {})
      open = open.filter(({ value }) => value === NO_VALUE)
    }
  }

  /** Resolves with the fresh value, or undefined. It takes no lease and waits for no load. */
  async get(item: Item): Promise<unknown> {
    await this.read([item])
    const isHit = this.#takeEntry(item)
    publishLookup(item, isHit)
    if (!isHit) this.#noteAbsence(item)
    return isHit ? item.value : undefined
  }

  /** Sets each item's `found` and `body`. With `mayLease`, a single key that is likely to miss gets its lease at once. */
  async read(items: Item[], mayLease = false): Promise<void> {
    const { store } = this
    const { reader } = store
    const remote = items.filter((item) => {
      const local = reader.readLocal(item.key)
      if (local) item.found = local
      return !local
    })
    const [first] = remote
    if (first && items.length === 1) {
      const asksFirst = mayLease && reader.expectsMiss(first.key)
      first.found = await (asksFirst ? store.readOrLease(first.key, this) : reader.read(first.key, this))
    } else if (first) {
      const keys = remote.map(({ key }) => key)
      const reads: Promise<Found[]>[] = []
      for (let start = 0; start < keys.length; start += KEYS_PER_READ)
        reads.push(reader.readMany(keys.slice(start, start + KEYS_PER_READ), this))
      for (const [index, found] of (await Promise.all(reads)).flat().entries()) (remote[index] as Item).found = found
    }
    for (const item of items) item.body = item.found.entry?.body
    const large = items.filter(({ found, body }) => found.entry && !body)
    if (large.length > 0) await Promise.all(large.map((item) => this.#readBody(item)))
  }

  /** Runs one load for all the leases, and gives each item its value, or its error. Never rejects. */
  async load(leases: Map<Item, Lease>, loader: Loader): Promise<PromiseSettledResult<void>[]> {
    const items = [...leases.keys()]
    for (const [item, lease] of leases) lease.begin(this.tags.concat(inheritedTags(item.found)))
    const trace = new Trace(new Set(items.map(({ key }) => key)), this.#trace)
    const loading = trace.run(async () => loader(items))
    await loading.catch(() => {})
    const sources = trace.close()
    const isTooLarge = items.length * sources.length > MAX_SOURCES_OF_LIST
    if (isTooLarge) this.store.redis.report(tooManySourcesError())
    const commit = async ([item, lease]: [Item, Lease], index: number) => {
      try {
        const content = toContent((await loading)[index], item)
        if (isTooLarge) await lease.release()
        // Even the caller that ran the loader gets a decoded copy, so that a miss returns the same as a hit.
        this.#takeOutcome(item, await lease.commit(content, sources), decodeValue(content.body))
      } catch (error) {
        // An abort comes from one caller's signal, so the others load for themselves.
        await (isAbort(error) ? lease.release() : lease.fail(error))
        for (const source of sources) this.#trace?.add(source)
        throw error
      }
    }
    return Promise.allSettled([...leases].map(commit))
  }

  reportLoadError(cause: unknown): void {
    const message = 'A loader failed in the background, or behind a stale value that was returned in place of its error'
    this.store.redis.report(new KitError('ERK_LOAD_FAILED', message, { cause }))
  }

  /** The loader never waits for a key that another caller is loading, so overlapping lists cannot deadlock. */
  async #loadOrWait(items: Item[], loader: Loader): Promise<void> {
    const claims = await Promise.all(items.map(({ found }) => this.store.claim(found, this)))
    const leases = new Map<Item, Lease>()
    const work: Promise<void>[] = []
    items.forEach((item, index) => {
      const claim: Claim = claims[index]
      const isRefresh = item.value !== NO_VALUE
      if (typeof claim === 'string' && !isRefresh) work.push(this.#waitFor(item, claim))
      if (!(claim instanceof Lease)) return
      if (isRefresh && !claim.isInRedis) void claim.release()
      else leases.set(item, claim)
    })
    if (leases.size > 0) work.push(this.#loadAndRecover(leases, loader))
    await Promise.all(work)
  }

  async #loadAndRecover(leases: Map<Item, Lease>, loader: Loader): Promise<void> {
    const results = await this.load(leases, loader)
    const items = [...leases.keys()]
    const failed = items.filter((_, index) => results[index]?.status === 'rejected')
    if (failed.length > 0) await this.#recover(failed, results.find((one) => one.status === 'rejected')?.reason)
  }

  async #waitFor(item: Item, holder: string): Promise<void> {
    const outcome = await this.store.waitFor(item.key, holder, this).catch((error) => this.#recover([item], error))
    if (outcome && this.cameAt <= outcome.validAt && hasTags(outcome.entry, this.tags))
      this.#takeOutcome(item, outcome, toValue(outcome.entry, outcome.entry.body, item))
  }

  /** Answers with stale values in place of a load's error, or else throws it. */
  async #recover(items: Item[], error: unknown): Promise<undefined> {
    const open = items.filter(({ value }) => value === NO_VALUE)
    // The stale entries are read again, because they may have been invalidated during the load.
    if (open.every(({ found }) => found.entry)) await this.read(open)
    if (open.every((item) => this.#takeEntry(item, 'ifError'))) return void this.reportLoadError(error)
    for (const item of open) this.#noteAbsence(item)
    throw error
  }

  /** Gives the item the value that was found, if that is fresh or within `window`, and has all of this call's tags. */
  #takeEntry(item: Item, window?: 'whileRevalidate' | 'ifError'): boolean {
    const { found, body, key } = item
    const { entry, ageMs, readAt } = found
    if (!entry || !body || !hasTags(entry, this.tags)) return false
    if (ageMs >= entry.lifetime.fresh + (window ? entry.lifetime[window] : 0)) return false
    item.value = toValue(entry, body, item)
    if (item.value === NO_VALUE) return false
    this.#trace?.add({ store: this.store, since: readAt, tags: entry.tags, versions: entry.versions, key }, entry.token)
    return true
  }

  #takeOutcome(item: Item, { sources }: Outcome, value: unknown): void {
    if (item.value !== NO_VALUE || value === NO_VALUE) return
    item.value = value
    const [own, ...others] = sources as [Source, ...Source[]]
    this.#trace?.add({ ...own, key: item.key })
    for (const source of others) this.#trace?.add(source)
  }

  /** What is made without a value is out of date too once the key is set or invalidated. */
  #noteAbsence({ key, found }: Item): void {
    const { store, tags } = this
    const source = { store, since: found.readAt, tags: [store.keys.clearTag(key), ...tags], versions: [], key }
    this.#trace?.add(source, key)
  }

  async #readBody(item: Item): Promise<void> {
    item.body = await this.store.reader.readBody(item.key, item.found.entry as Entry)
    if (!item.body) item.found = { ...item.found, entry: undefined }
  }
}

function publishLookup({ name, found }: Item, isHit: boolean): void {
  if (isHit) publishHit({ key: name, stale: found.ageMs >= (found.entry as Entry).lifetime.fresh })
  else publishMiss({ key: name })
}

/**
 * True for a stale entry, and at random for one that is nearly stale, so that a busy key is refreshed before it
 * expires. The slower the entry's load was, the earlier that happens. This is the XFetch algorithm.
 */
function shouldRefresh({ entry, ageMs, isLoading }: Found): boolean {
  const { lifetime, loadMs } = entry as Entry
  const remainingMs = lifetime.fresh - ageMs
  if (isLoading || remainingMs >= lifetime.fresh * EARLY_REFRESH_FRACTION) return false
  return remainingMs <= 0 || remainingMs < loadMs * -Math.log(Math.random())
}

/** A fresh entry is loaded again when it lacks a caller's tag. If it lost its own, callers would replace each other's for ever. */
function inheritedTags({ entry, ageMs }: Found): string[] {
  const isLacking = entry && ageMs < entry.lifetime.fresh * (1 - EARLY_REFRESH_FRACTION)
  return isLacking && entry.tags.length <= MAX_INHERITED_TAGS ? entry.tags : []
}

/** The errors of an AbortSignal, as `fetch`, Node and axios give them. */
function isAbort(error: unknown, depth = 3): boolean {
  const { name, code, cause } = Object(error) as { name?: string; code?: unknown; cause?: unknown }
  const isTimeoutSignal = name === 'TimeoutError' && code === DOMException.TIMEOUT_ERR
  if (name === 'AbortError' || code === 'ERR_CANCELED' || isTimeoutSignal) return true
  return depth > 0 && cause !== undefined && isAbort(cause, depth - 1)
}
