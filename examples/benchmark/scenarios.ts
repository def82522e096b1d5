import type { DEPLOYMENTS } from './deployment'
import type { Stack } from './parts'

export interface Contender extends Stack {
  name: string
}

export interface Scenario {
  name: string
  title: string
  /** Each is compared with bare Express, and with the fastest of the peers. */
  kit: Contender[]
  peers: Contender[]
  users: number
  /** How many URLs the users share, or 'new' if each request asks for one that nobody has asked for. */
  urls: number | 'new'
  connections: number
  bodyBytes: number
  /** Whether each request changes its session. */
  writes?: boolean
  /** How the apps reach Redis. The default is `'local'`. */
  redis?: keyof typeof DEPLOYMENTS
  /** How long a session lasts unused. */
  idleMs: number
  /** How long each user stays away, at least. Every request must then extend its session. */
  restMs?: number
  /** More header fields for each request. */
  headers?: string[]
  /** Whether the requests do not say whose they are. */
  anonymous?: boolean
  /** Whether `compression` is in front of the route. */
  compression?: boolean
  /** The meter divides its rounds by this, where a request is slow. */
  weight?: number
}

const ENCODINGS = 'Accept-Encoding: gzip, deflate, br, zstd'
const BROWSER_BEHIND_PROXY = [
  'User-Agent: Mozilla/5.0 (X11; Linux x86_64; rv:140.0) Gecko/20100101 Firefox/140.0',
  'Accept: */*',
  'Accept-Language: en-GB,en;q=0.5',
  ENCODINGS,
  'Referer: https://example.com/lessons',
  'Sec-Fetch-Dest: empty',
  'Sec-Fetch-Mode: cors',
  'Sec-Fetch-Site: same-origin',
  'X-Forwarded-For: 203.0.113.7',
  'X-Forwarded-Proto: https',
]

const usual = { users: 300, urls: 300, connections: 64, bodyBytes: 1000, idleMs: 3_600_000 }
const kit: Contender = { name: 'kit', session: 'kit session', limit: 'kit limit', cache: 'kit cache' }
const fastestPeers: Contender = {
  name: 'connect-redis + rate-limiter-flexible + BentoCache',
  session: 'connect-redis',
  limit: 'rate-limiter-flexible',
  cache: 'BentoCache',
}
const commonPeers: Contender = {
  name: 'connect-redis + express-rate-limit + apicache',
  session: 'connect-redis',
  limit: 'express-rate-limit',
  cache: 'apicache',
}
const allThree = { ...usual, kit: [kit], peers: [fastestPeers] }

function alone<Part extends 'session' | 'limit' | 'cache'>(
  part: Part,
  ...names: NonNullable<Stack[Part]>[]
): Contender[] {
  return names.map((name) => ({ name, [part]: name }))
}

const sessions = { ...usual, kit: alone('session', 'kit session'), peers: alone('session', 'connect-redis') }
const limits = { ...usual, peers: alone('limit', 'rate-limiter-flexible', 'express-rate-limit') }
const caches = { ...usual, kit: alone('cache', 'kit cache'), peers: alone('cache', 'BentoCache', 'apicache') }

export const SCENARIOS: Scenario[] = [
  { ...allThree, name: 'all', title: 'Session, limit and cache hit', peers: [fastestPeers, commonPeers] },
  {
    ...allThree,
    name: 'all-local',
    title: 'All three, with the local tier',
    kit: [{ ...kit, cache: 'kit local cache' }],
  },
  {
    ...allThree,
    name: 'all-hot',
    title: 'All three, one URL for everyone',
    urls: 1,
    peers: [fastestPeers, commonPeers],
  },
  {
    ...allThree,
    name: 'compress',
    title: 'All three behind compression, 10 kB body',
    kit: [{ ...kit, cache: 'kit compressing cache' }],
    compression: true,
    headers: [ENCODINGS],
    bodyBytes: 10_000,
    weight: 2,
  },
  { ...allThree, name: 'single', title: 'All three, one connection', connections: 1, weight: 2 },
  { ...allThree, name: 'many', title: 'All three, 100,000 users and URLs', users: 100_000, urls: 100_000 },
  { ...allThree, name: 'large', title: 'All three, 100 kB body', bodyBytes: 100_000, weight: 5 },
  { ...allThree, name: 'distant', title: 'All three, Redis 1 ms away', redis: 'distant' },
  { ...allThree, name: 'cluster', title: 'All three, a Cluster of three masters', redis: 'cluster' },

  {
    ...sessions,
    name: 'session',
    title: 'Session read',
    peers: alone('session', 'connect-redis', 'connect-pg-simple'),
  },
  {
    ...sessions,
    name: 'session-rare',
    title: 'Session read, by users who come back less often than a slide is due',
    // A slide is due after a sixtieth of the idle timeout. No user may come twice in one second of the wall clock.
    users: 25_600,
    idleMs: 300_000,
    restMs: 5500,
  },
  { ...sessions, name: 'write', title: 'Session write', writes: true },

  { ...limits, name: 'limit', title: 'Limit', kit: alone('limit', 'kit limit') },
  {
    ...limits,
    name: 'algorithms',
    title: 'Limit, by algorithm',
    kit: alone('limit', 'kit sliding-log', 'kit sliding-counter', 'kit fixed-window', 'kit token-bucket'),
  },

  { ...caches, name: 'hit', title: 'Cache hit' },
  {
    ...caches,
    name: 'hit-no-scope',
    title: 'Cache hit with no scope, for a browser behind a proxy',
    kit: alone('cache', 'kit cache with no scope', 'kit cache'),
    headers: BROWSER_BEHIND_PROXY,
    anonymous: true,
  },
  { ...caches, name: 'hit-local', title: 'Cache hit in the local tier', kit: alone('cache', 'kit local cache') },
  { ...caches, name: 'hit-hot', title: 'Cache hit, one URL for everyone', urls: 1 },
  { ...caches, name: 'miss', title: 'Cache miss', urls: 'new' },
  {
    ...usual,
    name: 'get-many',
    title: 'Cache hits for 100 keys at once',
    kit: alone('cache', 'kit getOrLoadMany'),
    peers: alone('cache', 'BentoCache, a getOrSet for each'),
    bodyBytes: 66,
    weight: 10,
  },
]
