// Prometheus metrics from the kit's diagnostics channels.
import { subscribe } from 'node:diagnostics_channel'
import express, { type Express } from 'express'
import { rateLimit, responseCache } from 'express-redis-kit'
import type { Redis } from 'ioredis'
import { Counter, Registry } from 'prom-client'

const EVENTS = [
  'cache:hit',
  'cache:miss',
  'response-cache:hit',
  'response-cache:miss',
  'rate-limit:denied',
  'session:revoked',
  'redis:outage',
  'redis:recovery',
]

export function createApp({ redis }: { redis: Redis }): Express {
  const registry = new Registry()
  const counter = (name: string, help: string, label: string) =>
    new Counter({ name, help, labelNames: [label], registers: [registry] })

  const events = counter('redis_kit_events_total', 'Hits, misses, denials, revocations and outages', 'event')
  for (const event of EVENTS) subscribe(`express-redis-kit:${event}`, () => events.inc({ event }))

  const failures = counter('redis_kit_failures_total', 'Failures that a middleware absorbed', 'code')
  const onError = ({ code }: { code: string }) => failures.inc({ code })

  const app = express()
  app.get('/metrics', async (_req, res) => {
    res.type(registry.contentType).send(await registry.metrics())
  })
  app.use(rateLimit({ redis, onError, limit: 5, window: '1m' }))
  app.get('/news', responseCache({ redis, onError, ttl: '1m' }), (_req, res) => {
    res.json({ headline: 'All is well' })
  })
  return app
}
