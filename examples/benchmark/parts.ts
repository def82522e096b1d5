// Every middleware that is measured, each set up in the fastest way that its manual offers.
import { createRequire } from 'node:module'
import path from 'node:path'
import type { Request, RequestHandler } from 'express'
import type * as Kit from 'express-redis-kit'
import { Cluster, Redis } from 'ioredis'
import { Pool } from 'pg'

export const peer = createRequire(path.resolve('examples/benchmark/peers/package.json'))

export interface Context {
  /** This checkout's kit, or that of the commit it is compared with. */
  kit: typeof Kit
  redis: { url: string; isCluster: boolean }
  postgres?: string
  /** How long a session lasts unused. */
  idleMs: number
  /** What the table should say beside the app's name. */
  notes: string[]
  /** The route's own work: what a cache saves. */
  load(id: string): object
}

const secret = 'a secret for the benchmark and nothing else'
const HOUR = 3_600_000
/** Never reached: the benchmark measures requests that pass. */
const LIMIT = { limit: 100_000, windowMs: 10_000, keyGenerator: (req: Request) => req.headers['x-user'] as string }

const PIPELINED = { enableAutoPipelining: true }
const MANY_KEYS = Array.from({ length: 100 }, (_, index) => index)

let pipelined: Redis | Cluster | undefined
const ioredis = ({ url, isCluster }: Context['redis']) =>
  (pipelined ??= isCluster ? new Cluster([url], PIPELINED) : new Redis(url, PIPELINED))
const nodeRedis = ({ url, isCluster }: Context['redis']) =>
  isCluster ? peer('redis').createCluster({ rootNodes: [{ url }] }) : peer('redis').createClient({ url })
const kitRedis = (kit: typeof Kit, { url, isCluster }: Context['redis']) =>
  isCluster ? kit.createRedis({ cluster: [url] }) : kit.createRedis(url)
const bentoCache = (redis: Context['redis']) => {
  const { BentoCache, bentostore } = peer('bentocache')
  const driver = peer('bentocache/drivers/redis').redisDriver({ connection: ioredis(redis) })
  return new BentoCache({ default: 'redis', stores: { redis: bentostore().useL2Layer(driver) } })
}
const expressSession = (store: unknown, maxAge: number): RequestHandler =>
  peer('express-session')({ store, secret, resave: false, saveUninitialized: false, cookie: { maxAge } })
const kitLimit =
  (algorithm?: 'sliding-counter' | 'fixed-window' | 'sliding-log' | 'token-bucket') =>
  ({ kit, redis }: Context) =>
    kit.rateLimit({ redis: kitRedis(kit, redis), algorithm, ...LIMIT })

export const SESSIONS = {
  'kit session': ({ kit, redis, idleMs }) =>
    kit.session({ redis: kitRedis(kit, redis), secret, cookie: { maxAge: idleMs } }),
  'connect-redis': async ({ redis, idleMs }) => {
    const client = await nodeRedis(redis).connect()
    // Its name resolves only for `import`, so it is required by its path.
    const { RedisStore } = peer('./node_modules/connect-redis/dist/connect-redis.js')
    return expressSession(new RedisStore({ client }), idleMs)
  },
  'connect-pg-simple': ({ postgres, idleMs }) => {
    const Store = peer('connect-pg-simple')(peer('express-session'))
    const pool = new Pool({ connectionString: postgres })
    return expressSession(new Store({ pool, createTableIfMissing: true }), idleMs)
  },
} satisfies Parts

export const LIMITS = {
  'kit limit': kitLimit(),
  'kit sliding-counter': kitLimit('sliding-counter'),
  'kit fixed-window': kitLimit('fixed-window'),
  'kit sliding-log': kitLimit('sliding-log'),
  'kit token-bucket': kitLimit('token-bucket'),
  'express-rate-limit': ({ redis }) => {
    const sendCommand = (name: string, ...args: string[]) => ioredis(redis).call(name, ...args)
    const store = new (peer('rate-limit-redis').RedisStore)({ sendCommand })
    return peer('express-rate-limit').rateLimit({ store, validate: false, ...LIMIT })
  },
  'rate-limiter-flexible': ({ redis }) => {
    const options = { storeClient: ioredis(redis), points: LIMIT.limit, duration: LIMIT.windowMs / 1000 }
    const limiter = new (peer('rate-limiter-flexible').RateLimiterRedis)(options)
    return async (req, res, next) => {
      const { remainingPoints, msBeforeNext } = await limiter.consume(LIMIT.keyGenerator(req))
      res.setHeader('X-RateLimit-Limit', `${LIMIT.limit}`)
      res.setHeader('X-RateLimit-Remaining', `${remainingPoints}`)
      res.setHeader('X-RateLimit-Reset', `${Math.ceil((Date.now() + msBeforeNext) / 1000)}`)
      next()
    }
  },
} satisfies Parts

export const CACHES = {
  'kit cache': ({ kit, redis }) => kit.responseCache({ redis: kitRedis(kit, redis), ttl: HOUR, scope: 'public' }),
  'kit cache with no scope': ({ kit, redis }) => kit.responseCache({ redis: kitRedis(kit, redis), ttl: HOUR }),
  'kit compressing cache': ({ kit, redis, notes }) => {
    const options = { redis: kitRedis(kit, redis), ttl: HOUR, scope: 'public' } as const
    try {
      return kit.responseCache({ ...options, ...{ compress: true } })
    } catch (error) {
      if ((error as Kit.KitError).code !== 'ERK_UNKNOWN_OPTION') throw error
      notes.push('without compress')
      return kit.responseCache(options)
    }
  },
  'kit local cache': ({ kit, redis }) =>
    kit.responseCache({
      cache: kit.createCache({ redis: kitRedis(kit, redis), local: true }),
      ttl: HOUR,
      scope: 'public',
    }),
  BentoCache: ({ redis, load }) => {
    const bento = bentoCache(redis)
    return async (req, res) => {
      res.json(await bento.getOrSet({ key: req.url, ttl: HOUR, factory: () => load(String(req.params.id)) }))
    }
  },
  'kit getOrLoadMany': ({ kit, redis, load }) => {
    const cache = kit.createCache({ redis: kitRedis(kit, redis) })
    const loadAll = (missing: string[]) => new Map(missing.map((key) => [key, load(key)]))
    return async ({ params: { id } }, res) => {
      const keys = MANY_KEYS.map((index) => `${id}:${index}`)
      res.json({ id, values: await cache.getOrLoadMany(keys, loadAll, { ttl: HOUR }) })
    }
  },
  'BentoCache, a getOrSet for each': ({ redis, load }) => {
    const bento = bentoCache(redis)
    const get = (key: string) => bento.getOrSet({ key, ttl: HOUR, factory: () => load(key) })
    return async ({ params: { id } }, res) => {
      res.json({ id, values: await Promise.all(MANY_KEYS.map((index) => get(`${id}:${index}`))) })
    }
  },
  apicache: ({ redis }) => {
    // It looks for a field that only old node-redis clients have.
    const redisClient = Object.assign(ioredis(redis), { connected: true })
    return peer('apicache').options({ redisClient }).middleware(HOUR)
  },
} satisfies Parts

type Parts = Record<string, (context: Context) => RequestHandler | Promise<RequestHandler>>

export interface Stack {
  session?: keyof typeof SESSIONS
  limit?: keyof typeof LIMITS
  cache?: keyof typeof CACHES
}
