import type { Cached } from '../shared/serializer'
import type { EntryOptions, KeepFreshOptions, Name } from './options'

export interface Cache {
  /** Returns the key's value. On a miss, one `loader` runs, and callers in all processes share its result. */
  getOrLoad<Value>(
    key: Name,
    loader: () => Value | PromiseLike<Value>,
    options?: EntryOptions<Value>,
  ): Promise<Cached<Value>>
  /**
   * Like `getOrLoad` for each key, with one call of `loader` for the keys to load. It returns a Map from those keys
   * to their values, and a key that it leaves out is a negative result. The values come back in the order of `keys`.
   */
  getOrLoadMany<Key extends Name, Value>(
    keys: readonly Key[],
    loader: (missing: Key[]) => ReadonlyMap<Name, Value> | PromiseLike<ReadonlyMap<Name, Value>>,
    options?: EntryOptions<Value | undefined, [key: Key]>,
  ): Promise<(Cached<Value> | undefined)[]>
  /** Caches a function's results. Arguments that are equal by value share an entry. Give each function its own `name`. */
  wrap<Args extends unknown[], Result>(
    name: string,
    fn: (...args: Args) => Result,
    options?: NoInfer<EntryOptions<Awaited<Result>, Args>>,
  ): CachedFunction<Args, Cached<Awaited<Result>>>
  /** Returns the key's value if it is fresh, and else undefined. It never loads, and never waits for a load. */
  get<Value = unknown>(key: Name): Promise<Cached<Value> | undefined>
  /** Stores a value, which no load in flight can overwrite. Rejects if Redis may still hold the old one. */
  set<Value>(key: Name, value: Value, options?: EntryOptions<Value>): Promise<void>
  /** Runs `write` and stores what it returns. If that might not be the latest value, it deletes the entry instead. */
  writeThrough<Value>(
    key: Name,
    write: () => Value | PromiseLike<Value>,
    options?: EntryOptions<Value>,
  ): Promise<Cached<Value>>
  /** Loads the key now and then on a schedule, in one process at a time. Read it with `getOrLoad`. */
  keepFresh<Value>(key: Name, loader: () => Value | PromiseLike<Value>, options: KeepFreshOptions<Value>): RefreshJob
  /** Removes an entry, and all that was made from it. Rejects if Redis did not confirm, and then goes on trying. */
  invalidate(key: Name): Promise<void>
  /** Like `invalidate`, for all entries and responses that have one of the tags, however many there are. */
  invalidateTags(tags: readonly Name[]): Promise<void>
  /** Like `invalidate`, for all entries and responses under this cache's prefix. */
  clear(): Promise<void>
}

/** What `wrap` returns. */
export interface CachedFunction<Args extends unknown[], Value> {
  (...args: Args): Promise<Value>
  /** Like the cache's `invalidate`, for every entry whose arguments begin with these. 7 and '7' count as the same. */
  readonly invalidate: (...args: Args) => Promise<void>
}

/** A running `keepFresh`. */
export interface RefreshJob {
  /** Ends the schedule in this process. If a load is running, it resolves when that has ended or timed out. */
  stop(): Promise<void>
}
