// What this process keeps of the entries that it has read. Redis is still asked for each hit: a copy only saves decoding
// the same bytes, or fetching the same body, again.
import { LRUCache } from 'lru-cache'
import { createLru } from '../shared/maps'
import type { Entry } from './entry'

const MIB = 2 ** 20
/** An estimate of the memory that the objects around one copy take. */
export const OVERHEAD_BYTES = 500

/** The last bytes that each key held, and what they decode to. They take room twice, as bytes and as objects. */
export const decodedEntries = new LRUCache<string, { bytes: Buffer; entry: Entry }>({
  maxSize: 32 * MIB,
  sizeCalculation: ({ bytes, entry }) => OVERHEAD_BYTES + 2 * bytes.length - (entry.body?.length ?? 0),
})

const recentBodies = new LRUCache<string, Buffer>({
  maxSize: 32 * MIB,
  sizeCalculation: (body) => OVERHEAD_BYTES + body.length,
})
/** A body that a slow client still holds is shared too, after it has left `recentBodies`. */
const liveBodies = createLru<WeakRef<Buffer>>(10_000)
const comingBodies = new Map<string, Promise<Buffer | undefined>>()

export function findBody(name: string): Buffer | undefined {
  return recentBodies.get(name) ?? liveBodies.get(name)?.deref()
}

/** Gives all readers one copy of a large or compressed body. No other body may ever have the same `name`. */
export function shareBody(name: string, make: () => Promise<Buffer | undefined>): Buffer | Promise<Buffer | undefined> {
  const known = findBody(name) ?? comingBodies.get(name)
  if (known) return known
  const coming = make()
    .then((body) => {
      if (body) recentBodies.set(name, body)
      if (body) liveBodies.set(name, new WeakRef(body))
      return body
    })
    .finally(() => comingBodies.delete(name))
  comingBodies.set(name, coming)
  return coming
}

/** A reply or a compressed body is a view of a larger buffer, which would stay in memory with it. */
export function ownCopy(bytes: Buffer): Buffer {
  const copy = Buffer.allocUnsafeSlow(bytes.length)
  copy.set(bytes)
  return copy
}

/** Replies that wait to be read count towards `maxmemory`, so only so many bytes are asked for at a time. */
export class ByteBudget {
  #taken = 0
  readonly #queue = new Set<{ bytes: number; resolve(): void }>()

  constructor(private readonly maxBytes: number) {}

  /** Returns a promise if the caller has to wait. */
  take(bytes: number): Promise<void> | undefined {
    if (this.#queue.size === 0 && this.#tryTake(bytes)) return undefined
    return new Promise((resolve) => this.#queue.add({ bytes, resolve }))
  }

  give(bytes: number): void {
    this.#taken -= bytes
    if (this.#queue.size === 0) return
    for (const next of this.#queue) {
      if (!this.#tryTake(next.bytes)) return
      this.#queue.delete(next)
      next.resolve()
    }
  }

  #tryTake(bytes: number): boolean {
    if (this.#taken > 0 && this.#taken + bytes > this.maxBytes) return false
    this.#taken += bytes
    return true
  }
}
