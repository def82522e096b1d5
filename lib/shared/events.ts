import { channel } from 'node:diagnostics_channel'
import type { KitError } from './errors'

/**
 * The message of each event, by the name of its `node:diagnostics_channel`.
 * @example
 * subscribe('express-redis-kit:cache:hit', (message) => {
 *   const { key, stale } = message as KitEvents['express-redis-kit:cache:hit']
 * })
 */
export interface KitEvents {
  'express-redis-kit:cache:hit': { key: string; stale: boolean }
  'express-redis-kit:cache:miss': { key: string }
  'express-redis-kit:cache:invalidated': { tags: string[]; paths: string[]; all: boolean }
  'express-redis-kit:response-cache:hit': { path: string; route?: string | undefined; stale: boolean }
  'express-redis-kit:response-cache:miss': { path: string; route?: string | undefined; reason: string }
  'express-redis-kit:rate-limit:denied': { limiter: string; limit?: string; retryAfterMs: number; dryRun: boolean }
  'express-redis-kit:session:revoked': {
    reason: 'destroy' | 'sign-out' | 'revoke' | 'logoutAll' | 'logoutBy' | 'maxPerUser'
    user: string | undefined
  }
  'express-redis-kit:redis:outage': { error: KitError }
  'express-redis-kit:redis:recovery': { durationMs: number }
}

/** Returns the function that publishes an event. */
export function publisher<Name extends keyof KitEvents>(name: Name): (message: KitEvents[Name]) => void {
  const events = channel(name)
  return (message) => events.publish(message)
}
