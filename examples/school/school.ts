import express, { type Router } from 'express'
import { createCache, health, rateLimit, session } from 'express-redis-kit'
import { invalidateFromPostgres } from 'express-redis-kit/postgres'
import type { Redis } from 'ioredis'
import type { Pool } from 'pg'
import { accounts } from './accounts'
import { prepareDatabase } from './database'
import { answerError } from './errors'
import { cachedCatalogue, lessons } from './lessons'
import { study } from './study'

/** A small online school, on Express 5, which catches what its handlers reject. Run as many instances as you like. */
export async function openSchool(
  redis: Redis,
  pool: Pool,
  secret: string,
): Promise<{ router: Router; close(): Promise<void> }> {
  await prepareDatabase(pool)
  const sessions = session({
    redis,
    secret,
    name: 'school.sid',
    idleTimeout: '30m',
    maxPerUser: 5,
    // A page polls these, and an open tab alone should keep nobody signed in.
    passive: (req) => req.path === '/me' || req.path === '/recent',
  })
  const cache = createCache({ redis })
  const relay = await invalidateFromPostgres({ pool, cache })
  const catalogue = cachedCatalogue(pool, cache)
  const studying = study({ redis, pool, cache, catalogue, sessions })

  const router = express.Router()
  // Always 200: all instances share one Redis, so taking them out of service would make its outage the school's.
  router.get('/health', async (_req, res) => {
    res.json({ redis: (await health(redis)).status })
  })

  const message = { error: 'The limit of 3,000 requests a minute from one IP address was reached.' }
  router.use(rateLimit({ redis, name: 'school', limit: 3000, window: '1m', message }), express.json())
  router.use(accounts(redis, pool, sessions), lessons(catalogue, cache), studying.router, answerError)

  const close = async () => {
    await Promise.allSettled([relay.stop(), studying.stop()])
  }
  return { router, close }
}
