export type { Cached } from '../shared/serializer'
export { createCache } from './create-cache'
export type { CacheOptions, EntryOptions, KeepFreshOptions } from './options'
export type { Cache, CachedFunction, RefreshJob } from './types'
