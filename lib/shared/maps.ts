import { LRUCache } from 'lru-cache'

/** An LRU cache that takes memory only as it fills. lru-cache's own `max` allocates room for all the entries at once. */
export function createLru<Value extends {}>(maxEntries: number): LRUCache<string, Value> {
  return new LRUCache({ maxSize: maxEntries, sizeCalculation: () => 1 })
}

/** Returns the value under `key`, after adding the result of `create` if there was none. */
export function getOrAdd<Key, Value>(
  map: { get(key: Key): Value | undefined; set(key: Key, value: Value): unknown },
  key: Key,
  create: () => Value,
): Value {
  let value = map.get(key)
  if (value === undefined) {
    value = create()
    map.set(key, value)
  }
  return value
}

/**
 * Holds values that come and go with requests. A Set would keep them in memory until a full garbage collection, because
 * V8 links the hash tables that it discards.
 */
export class Bag<Value> {
  #values: (Value | undefined)[] = []
  #freePlaces: number[] = []

  /** Returns the function that removes the value again. */
  add(value: Value): () => void {
    const place = this.#freePlaces.pop() ?? this.#values.length
    this.#values[place] = value
    return () => {
      if (this.#values[place] !== value) return
      this.#values[place] = undefined
      this.#freePlaces.push(place)
    }
  }

  takeAll(): Value[] {
    const values = this.#values.filter((value) => value !== undefined)
    this.#values = []
    this.#freePlaces = []
    return values
  }
}
