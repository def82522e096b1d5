export { type Cache, createCache } from './create-cache'
export type { RefreshJob } from './keep-fresh'
export type { CacheOptions, EntryOptions, KeepFreshOptions } from './options'
