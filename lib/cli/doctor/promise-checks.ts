// Each promise, tried with a small concurrent workload on two instances. Every key expires within minutes.

import { randomUUID } from 'node:crypto'
import { IncomingMessage, ServerResponse } from 'node:http'
import { Socket } from 'node:net'
import { sign } from 'cookie-signature'
import type { Request, Response } from 'express'
import { createCache } from '../../cache'
import { createLimiter } from '../../rate-limit'
import { definitionsKey } from '../../rate-limit/definitions'
import { duplicate } from '../../redis/connect/duplicate'
import { close } from '../../redis/connect/ioredis-fixes'
import { Pipeline } from '../../redis/pipeline'
import { commonOptions, ScopedClient } from '../../redis/scoped-client'
import { mastersOf } from '../../redis/topology'
import { session } from '../../session'
import { type SessionStore, stores } from '../../session/store/store'
import { performance, sleep } from '../../shared/timers'
import { parseOptions } from '../../shared/validate'
import { type Finding, fail, pass, type Target } from './check'

const KEYS = Array.from({ length: 12 }, (_, index) => `key-${index}`)
const LIMIT = 5
const TTL = '1m'
const MAX_SILENCE_MS = 500
const FIX = 'Repair any failure above. Otherwise look for a proxy that splits scripts, or reads from replicas'

type Options = Target['common']
type Workload = (a: Options, b: Options) => Promise<Finding>

const onAllKeys = <Result>(work: (key: string, index: number) => Promise<Result>) => Promise.all(KEYS.map(work))
const count = (results: boolean[]) => results.filter(Boolean).length

/** Runs a workload on two clients. An error that a part absorbs fails it too, since the part then keeps no promise. */
function onTwoInstances(name: string, workload: Workload) {
  return async ({ common }: Target, other: Options['redis']): Promise<Finding> => {
    const errors: Error[] = []
    const options = { ...common, prefix: `${common.prefix}${name}:`, onError: (error: Error) => errors.push(error) }
    const finding = await workload(options, { ...options, redis: other })
    if (errors[0]) throw errors[0]
    return finding
  }
}

export const checkLogouts = onTwoInstances('logout', async (...instances) => {
  const secret = randomUUID()
  const [a, b] = instances.map((options) => session({ ...options, secret, idleTimeout: TTL }))
  const open = (sessions: typeof a, id?: string) =>
    new Promise<Request>((resolve, reject) => {
      const cookie = id && `connect.sid=${encodeURIComponent(`s:${sign(id, secret)}`)}`
      const req = Object.assign(new IncomingMessage(new Socket()), { url: '/', headers: { cookie } }) as Request
      void sessions?.(req, new ServerResponse(req) as Response, (error) => (error ? reject(error) : resolve(req)))
    })
  const save = (req: Request, data: object) => Object.assign(req.session, data).save()
  const isSignedIn = (req: Request) => 'userId' in req.session

  const wrong = await onAllKeys(async (userId, index) => {
    const signIn = await open(a)
    await save(signIn, { userId })
    const inFlight = await open(b, signIn.sessionID)
    if (!isSignedIn(inFlight)) return true
    await (index % 2 ? signIn.session.destroy() : a?.logoutAll(userId))
    await save(inFlight, { note: 'saved after the logout' })
    return isSignedIn(await open(b, signIn.sessionID))
  })
  // The notes and the marks of the logouts would stay for a month or more.
  const { redis, notes, logouts } = stores.get(a as object) as SessionStore
  await Promise.all([notes.key, ...KEYS.map((value) => logouts.markKey({ value }))].map((key) => redis.unlink(key)))
  if (count(wrong)) return fail(`${count(wrong)} of ${KEYS.length} sessions were lost, or outlived their logout`, FIX)
  return pass(`${KEYS.length} sessions stayed ended, each with a request in flight`)
})

export const checkLimits = onTwoInstances('limit', async (...instances) => {
  const limits = [LIMIT, LIMIT * 2].map((limit) => ({ name: `${limit}`, limit, window: TTL }))
  const limiters = instances.map((options) => createLimiter({ ...options, name: 'doctor', limits }))
  const wrong = await onAllKeys(async (key) => {
    const calls = limiters.flatMap((limiter) => Array.from({ length: LIMIT }, () => limiter.consume(key)))
    return count((await Promise.all(calls)).map(({ allowed }) => allowed)) !== LIMIT
  })
  // The limiter's definition would stay for a week.
  const clients = instances.map((options) => new ScopedClient(parseOptions('doctor', options, commonOptions)))
  await Promise.all(clients.map((redis) => redis.unlink(definitionsKey(redis))))
  if (count(wrong)) return fail(`${count(wrong)} of ${KEYS.length} limits allowed too many calls, or too few`, FIX)
  return pass(`${KEYS.length} limits each allowed exactly ${LIMIT} of ${LIMIT * 2} calls`)
})

export const checkInvalidations = onTwoInstances('invalidation', async (first, second) => {
  const [a, b] = [createCache(first), createCache(second)]
  const wrong = await onAllKeys(async (key, index) => {
    const options = { ttl: TTL, tags: [key] }
    const invalidate = () => (index % 2 ? b.invalidate(key) : b.invalidateTags([key]))
    await a.getOrLoad(key, () => invalidate().then(() => 'overtaken'), options)
    const afterOvertaken = await b.getOrLoad(key, () => 'stored', options)
    await invalidate()
    return afterOvertaken !== 'stored' || (await a.getOrLoad(key, () => 'new', options)) !== 'new'
  })
  if (count(wrong)) return fail(`${count(wrong)} of ${KEYS.length} values outlived their invalidation`, FIX)
  return pass(`${KEYS.length} values stayed invalid, each with a load in flight`)
})

export const checkLoads = onTwoInstances('load', async (...instances) => {
  const caches = instances.map((options) => createCache(options))
  let loads = 0
  const load = () => sleep(50, ++loads)
  await onAllKeys((key) => Promise.all([...caches, ...caches].map((cache) => cache.getOrLoad(key, load, { ttl: TTL }))))
  const detail = `${loads} loads for ${KEYS.length} cold keys, with 4 callers each`
  return loads === KEYS.length ? pass(detail) : fail(detail, FIX)
})

/** Redis is made to look frozen by holding back what one client of doctor's own writes. The server notices nothing. */
export async function checkDeadlines({ common, timeout: appTimeout }: Target): Promise<Finding> {
  const redis = duplicate(common.redis)
  const timeout = Math.min(appTimeout, MAX_SILENCE_MS)
  await createCache({ ...common, redis }).invalidate('silence')
  const cache = createCache({ ...common, redis, timeout })
  for (const { client } of Pipeline.of(redis).connections) for (const { stream } of mastersOf(client)) stream?.cork()
  const startedAt = performance.now()
  const results = await Promise.allSettled(KEYS.map(() => cache.invalidate('silence')))
  const detail = `${KEYS.length} calls to a silent Redis ended after ${Math.round(performance.now() - startedAt)} ms`
  close(redis)
  return results.every(({ status }) => status === 'rejected')
    ? pass(detail)
    : fail('a call succeeded without Redis', FIX)
}
