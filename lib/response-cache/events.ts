import { channel } from 'node:diagnostics_channel'
import type { Request } from 'express'
import type { KitEvents } from '../shared/events'
import { extractPath } from './key'

const HIT = 'express-redis-kit:response-cache:hit'
const MISS = 'express-redis-kit:response-cache:miss'
const [hits, misses] = [channel(HIT), channel(MISS)]

export function publishHit(url: string, route: string | undefined, stale: boolean): void {
  if (hits.hasSubscribers) hits.publish({ path: extractPath(url), route, stale } satisfies KitEvents[typeof HIT])
}

export function publishMiss(url: string, req: Request, reason: string): void {
  if (misses.hasSubscribers)
    misses.publish({ path: extractPath(url), route: routeOf(req), reason } satisfies KitEvents[typeof MISS])
}

/** The route's pattern, such as `/products/:id`. Express keeps no pattern of a router's path, so its parameters are put back. */
export function routeOf({ route, baseUrl, params }: Request): string | undefined {
  if (!route) return undefined
  if (!baseUrl) return `${route.path}`
  const nameOf = (segment: string) => Object.keys(params ?? {}).find((name) => params[name] === segment)
  const toPattern = (segment: string) => (nameOf(segment) ? `:${nameOf(segment)}` : segment.toLowerCase())
  return `${baseUrl.replace(/[^/]+/g, toPattern)}${route.path}`
}
