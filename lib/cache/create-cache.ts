import { traced } from '../shared/tracing'
import { badOption, callable, parseOptions } from '../shared/validate'
import { Call, type Loader } from './get-or-load'
import { keepFresh } from './keep-fresh'
import { getOrLoadMany, type ManyLoader } from './many'
import {
  type CacheOptions,
  cacheOptions,
  DEFAULT_LIMITS,
  entryOptions,
  keepFreshOptions,
  parseName,
  parseTags,
} from './options'
import { cacheInternals, Store } from './store'
import { startTracing } from './trace'
import type { Cache } from './types'
import { type Wrappable, wrap } from './wrap'
import { set, writeThrough } from './writes'

type AsyncMethod = (...args: never[]) => Promise<unknown>

const TRACED_METHODS = [
  'getOrLoad',
  'getOrLoadMany',
  'get',
  'set',
  'writeThrough',
  'invalidate',
  'invalidateTags',
  'clear',
] as const

/**
 * A cache for data that all instances share.
 *
 * @example
 * const cache = createCache({ redis })
 * const product = await cache.getOrLoad(`product:${id}`, () => findProduct(id), { ttl: '5m', tags: ['products'] })
 * await cache.invalidateTags(['products'])
 */
export function createCache(options: CacheOptions): Cache {
  const settings = parseOptions('createCache()', options, cacheOptions)
  const { loadTimeout = DEFAULT_LIMITS.loadTimeout, maxSize = DEFAULT_LIMITS.maxSize } = settings
  const store = new Store(settings, settings.local)
  const { keys, invalidate } = store
  const context = { store, loadTimeout, maxSize }
  startTracing()

  const createCall = (apiName: string, options: unknown) =>
    new Call(context, parseOptions(apiName, options, entryOptions))

  function prepare(apiName: string, key: unknown, options?: unknown) {
    const call = createCall(apiName, options)
    const name = parseName(key, `${apiName} key`)
    return [call, call.item(keys.value(name), name)] as const
  }

  const cache: Cache = {
    async getOrLoad(key, loader, options) {
      const [call, item] = prepare('getOrLoad()', key, options)
      await call.getOrLoad([item], loaderOfOne(loader, 'getOrLoad() loader'))
      return item.value as never
    },
    async getOrLoadMany(list, loader, options) {
      const call = createCall('getOrLoadMany()', options)
      return (await getOrLoadMany(call, list, callable<ManyLoader>(loader, 'getOrLoadMany() loader'))) as never
    },
    wrap(name, fn, options) {
      const entry = parseOptions('wrap()', options, entryOptions)
      return wrap(context, parseName(name, 'wrap() name'), callable<Wrappable>(fn, 'wrap() fn'), entry) as never
    },
    async get(key) {
      const [call, item] = prepare('get()', key)
      return (await call.get(item)) as never
    },
    async set(key, value, options) {
      await set(...prepare('set()', key, options), value)
    },
    async writeThrough(key, write, options) {
      const [call, item] = prepare('writeThrough()', key, options)
      return (await writeThrough(call, item, callable<() => unknown>(write, 'writeThrough() write'))) as never
    },
    keepFresh(key, loader, options) {
      const { every, ...entry } = parseOptions('keepFresh()', options, keepFreshOptions)
      entry.ttl ??= 3 * every
      entry.negativeTtl ??= entry.ttl
      entry.loadTimeout ??= Math.max(every, loadTimeout)
      if (entry.ttl <= every) throw badOption('keepFresh() option ttl', 'longer than every', options.ttl)
      const entryKey = keys.value(parseName(key, 'keepFresh() key'))
      return keepFresh(() => new Call(context, entry), entryKey, loaderOfOne(loader, 'keepFresh() loader'), every)
    },
    async invalidate(key) {
      await invalidate.key(keys.value(parseName(key, 'invalidate() key')))
    },
    async invalidateTags(tags) {
      const names = parseTags(tags, 'invalidateTags() tags')
      if (names.length > 0) await invalidate.tags(keys.namedTags(names))
    },
    clear: () => invalidate.all(),
  }
  for (const name of TRACED_METHODS) cache[name] = traced(`cache.${name}`)(cache[name] as AsyncMethod) as never
  cacheInternals.set(cache, { store, settings })
  return cache
}

function loaderOfOne(value: unknown, name: string): Loader {
  const loader = callable<() => unknown>(value, name)
  return async () => [await loader()]
}
