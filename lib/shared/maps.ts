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
