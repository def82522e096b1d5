// Follows what a request or a load reads from the caches, so that what it makes is invalidated with those values.
import { AsyncLocalStorage } from 'node:async_hooks'
import { KitError } from '../shared/errors'
import { performance } from '../shared/timers'
import type { Keyspace } from './keyspace'

/** How many loaders may run inside one another. */
const MAX_DEPTH = 256
/** How many cached values one result may be made from. Each is a tag, which every hit has to read. */
export const MAX_SOURCES = 10_000

/** Something that a result was made from. The result is valid only if none of its tags has been invalidated since. */
export interface Source {
  store: Keyspace
  /** When it was known to be valid, as a `performance.now()` time. */
  since: number
  tags: string[]
  /** The versions that the tags had then, or none if those were not read. */
  versions: string[]
  /** The entry's key, if it is a cached value. */
  key?: string
}

const traces = new AsyncLocalStorage<Trace>()
let isTracing = false

/** Before Node 24, an AsyncLocalStorage slows every promise. So it stays off in an app that has no data cache. */
export function startTracing(): void {
  isTracing = true
}

export class Trace {
  readonly startedAt = performance.now()
  /** By their entry's token, so that a value which is read again counts once. */
  #sources: Map<unknown, Source> | undefined
  #isOpen = true
  #depth: number

  /** `keys` are those that it loads, and `parent` is the trace in which they were asked for. */
  constructor(
    private keys?: Set<string>,
    private parent?: Trace,
  ) {
    this.#depth = parent ? parent.#depth + 1 : 0
  }

  static current(): Trace | undefined {
    return traces.getStore()
  }

  /** One more than MAX_SOURCES means that some were left out. */
  get sources(): Source[] {
    return this.#sources ? [...this.#sources.values()] : []
  }

  run<Result>(work: () => Result): Result {
    return isTracing ? traces.run(this, work) : work()
  }

  /** Like `run`, for the rest of the event that is being handled. */
  enter(): void {
    if (isTracing) traces.enterWith(this)
  }

  add(source: Source, identity: unknown = source): void {
    if (!this.#isOpen) return
    this.#sources ??= new Map()
    if (this.#sources.size <= MAX_SOURCES && !this.#sources.has(identity)) this.#sources.set(identity, source)
  }

  /** Returns the sources. Work that outlives the load keeps its context, but is no part of it. */
  close(): Source[] {
    const { sources } = this
    this.#isOpen = false
    this.#depth = 0
    this.#sources = this.keys = this.parent = undefined
    return sources
  }

  /** Throws if loaders might go on nesting for ever. */
  assertMayNest(): void {
    if (this.#depth >= MAX_DEPTH)
      throw new KitError('ERK_LOAD_CYCLE', `Loaders are nested more than ${MAX_DEPTH} deep. Look for endless recursion`)
  }

  /** Throws if one of `keys` is being loaded by this trace, or by one that waits for it. */
  assertMayWaitFor(keys: string[]): void {
    if (keys.some((key) => this.keys?.has(key)))
      throw new KitError('ERK_LOAD_CYCLE', 'A loader asked for the key that it is loading, and would wait for itself')
    this.parent?.assertMayWaitFor(keys)
  }
}
