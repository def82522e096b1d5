import { randomUUID } from 'node:crypto'
import { isIP } from 'node:net'
import { dropAllLocalCopies } from '../cache/local-tier'
import { forgetLocalUsage } from '../rate-limit/local'
import { createRedis, type RedisClient } from '../redis/connect/create-redis'
import { parseUrl } from '../redis/connect/url'
import { Pipeline } from '../redis/pipeline'
import { KitError } from '../shared/errors'
import { sleep } from '../shared/timers'
import { clean, isBlank, optional, parseOptions, text } from '../shared/validate'
import { CuttableProxy } from './proxy'
import { startServer } from './server'

const MAX_CONNECT_MS = 5000

export interface TestRedisOptions {
  /**
   * A running Redis to use in place of a throwaway one. The tests then keep to a random key prefix.
   * @default TEST_REDIS_URL
   */
  url?: string | undefined
}

export interface TestRedis {
  /** A connected client, to give to the app. */
  redis: RedisClient
  /** The address, for an app that makes its own client. In a Redis that you name, give that client `keyPrefix` too. */
  url: string
  /** What all keys of `redis` start with. It is empty on a throwaway server. */
  keyPrefix: string
  /** Deletes all keys of these tests, and what the kit remembers of them. It also restores a link that was cut. */
  reset(): Promise<void>
  /** Cuts the link to Redis, so that each part follows its outage policy. */
  cut(): Promise<void>
  /** Restores the link. Resolves when the kit is back in service. */
  restore(): Promise<void>
  /** Closes the client, and stops the server or deletes the keys. */
  stop(): Promise<void>
}

/**
 * Starts a throwaway Redis for tests, from the `redis-server` or `valkey-server` on the PATH.
 * @example
 * const { redis, reset, stop } = await startTestRedis()
 * beforeEach(reset)
 * afterAll(stop)
 */
export async function startTestRedis(options?: TestRedisOptions): Promise<TestRedis> {
  const settings = parseOptions('startTestRedis()', options, {
    url: optional((url, name) => !isBlank(url) && text(url, name)),
  })
  const named = settings.url || clean(process.env.TEST_REDIS_URL ?? '')
  const server = named ? undefined : await startServer()
  const {
    path,
    host = '',
    port = 0,
    db,
    username,
    password,
    tls,
  } = parseUrl(named || `${server?.path}`, 'The test Redis')
  const proxy = new CuttableProxy(path ? { path } : { host, port })
  const proxyPort = await proxy.listen()
  const url = new URL(`${tls ? 'rediss' : 'redis'}://127.0.0.1:${proxyPort}/${db || ''}`)
  Object.assign(url, { username: encodeURIComponent(username ?? ''), password: encodeURIComponent(password ?? '') })

  const keyPrefix = named ? `test:${randomUUID()}:` : ''
  const redis = createRedis(url.href, { keyPrefix, tls: tls && (isIP(host) ? { host } : { servername: host }) })
  const pipeline = Pipeline.of(redis)
  pipeline.openBulk()
  /** The app may make clients of its own from `url`. */
  const getPipelines = () => Pipeline.all().filter(({ parent }) => (parent as RedisClient).options.port === proxyPort)

  async function restore(): Promise<void> {
    proxy.isCut = false
    for (let waitedMs = 0; !getPipelines().every(isInService); waitedMs += 5) {
      if (waitedMs > MAX_CONNECT_MS) {
        const reason = pipeline.main.connectError?.message ?? 'no answer'
        throw new KitError(
          'ERK_NO_TEST_REDIS',
          `Could not connect to the test Redis at ${path ?? `${host}:${port}`}: ${reason}`,
        )
      }
      await sleep(5)
    }
  }

  async function cut(): Promise<void> {
    proxy.cut()
    // Once the kit has seen its sockets close, no call can be lost halfway.
    while (getPipelines().some((each) => each.main.client.status === 'ready' && isInService(each))) await sleep(1)
  }

  async function reset(): Promise<void> {
    await restore()
    if (server) await redis.flushall()
    else await deleteKeys(redis, keyPrefix)
    forgetLocalUsage(redis)
    dropAllLocalCopies()
  }

  async function close(): Promise<void> {
    await redis.quit()
    proxy.close()
    await server?.stop()
  }

  await restore().catch(async (error) => {
    await close()
    throw error
  })
  let stopping: Promise<void> | undefined
  const stop = () => {
    stopping ??= server || redis.status === 'end' ? close() : reset().finally(close)
    return stopping
  }
  return { redis, url: url.href, keyPrefix, reset, cut, restore, stop }
}

/** A client with `lazyConnect` has the status 'wait' until its first command. */
function isInService({ parent, connections, outageCount }: Pipeline): boolean {
  const clients = [parent, ...connections.map(({ client }) => client)]
  return outageCount === 0 && clients.every(({ status }) => status === 'ready' || status === 'wait')
}

/** ioredis adds `keyPrefix` to the keys of UNLINK, but not to the pattern of SCAN. */
async function deleteKeys(redis: RedisClient, keyPrefix: string): Promise<void> {
  let cursor = '0'
  do {
    const [next, keys] = await redis.scan(cursor, 'MATCH', `${keyPrefix}*`, 'COUNT', 1000)
    if (keys.length > 0) await redis.unlink(keys.map((key) => key.slice(keyPrefix.length)))
    cursor = next
  } while (cursor !== '0')
}
