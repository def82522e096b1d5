import { commonOptions } from '../../redis/scoped-client'
import {
  callable,
  delay,
  durationOrZero,
  integer,
  optional,
  parseOptions,
  type Settings,
  storedName,
} from '../../shared/validate'
import { parseLimit } from '../core/policy'
import { orFromRequest, parseOnOutage, requestOptions } from '../options'
import type { ConcurrencyLimitOptions, SemaphoreOptions } from './types'

/** The names that start each function's error messages. */
export const CONCURRENCY_LIMIT = 'concurrencyLimit()'
export const CREATE_SEMAPHORE = 'createSemaphore()'

const slotOptions = {
  ...commonOptions,
  name: optional(storedName),
  wait: optional(durationOrZero, 0),
  maxQueue: optional(integer(0, 10_000), 100),
  maxHold: optional(delay, 15 * 60_000),
  onOutage: optional(parseOnOutage, 'local'),
}

export type SlotSettings = Settings<typeof slotOptions> & { limit: unknown }

export function parseSemaphoreOptions(options: SemaphoreOptions) {
  return parseOptions(CREATE_SEMAPHORE, options, { ...slotOptions, limit: parseLimit })
}

export function parseConcurrencyOptions(options: ConcurrencyLimitOptions) {
  return parseOptions(CONCURRENCY_LIMIT, options, {
    ...slotOptions,
    ...requestOptions,
    limit: orFromRequest(parseLimit),
    handler: optional(callable<ConcurrencyLimitOptions['handler']>),
  })
}
