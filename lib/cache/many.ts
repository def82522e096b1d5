import { types } from 'node:util'
import { getOrAdd } from '../shared/maps'
import { badOption, idToString } from '../shared/validate'
import type { Call, Item } from './get-or-load'
import { type Name, parseName } from './options'

/** Each key that misses holds a lease until the loader has answered for them all. */
const MAX_KEYS = 10_000
const RESULT = 'What getOrLoadMany() loader returns'

export type ManyLoader = (missing: Name[]) => unknown

export async function getOrLoadMany(call: Call, keys: unknown, loader: ManyLoader): Promise<unknown[]> {
  if (!Array.isArray(keys)) throw badOption('getOrLoadMany() keys', 'an array')
  if (keys.length > MAX_KEYS)
    throw badOption('getOrLoadMany() keys', `a list of at most ${MAX_KEYS} keys (split a longer one)`, keys.length)
  const byName = new Map<string, Item>()
  const items = Array.from(keys, (key: Name) => {
    const name = parseName(key, 'getOrLoadMany() keys: a key')
    return getOrAdd(byName, name, () => call.item(call.store.keys.value(name), name, [key]))
  })
  await call.getOrLoad([...byName.values()], async (missing) => {
    const values = indexByName(await loader(missing.map(({ args }) => args[0] as Name)), byName)
    return missing.map(({ name }) => values.get(name))
  })
  return items.map(({ value }) => value)
}

/** A Map by other keys, such as ids for `'product:1'`, is refused: every key would be cached as not found. */
function indexByName(result: unknown, asked: Map<string, Item>): Map<string, unknown> {
  if (!types.isMap(result)) throw badOption(RESULT, 'a Map from the keys that it was given to their values', result)
  const values = new Map<string, unknown>()
  for (const [key, value] of result) {
    const name = idToString(key)
    if (name === undefined || !asked.has(name))
      throw badOption(RESULT, 'a Map whose keys are those that it was given, and it has another')
    values.set(name, value)
  }
  return values
}
