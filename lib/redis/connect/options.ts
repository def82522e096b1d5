import type { ClusterOptions, RedisOptions } from 'ioredis'
import {
  badOption,
  boolean,
  callable,
  clean,
  duration,
  durationOrZero,
  integer,
  isBlank,
  type Parser,
  record,
  refuseUnknown,
  text,
  verbatim,
  wordsOf,
} from '../../shared/validate'
import type { CredentialsFunction } from './credentials'
import { IOREDIS_OPTION_NAMES } from './ioredis-fixes'
import { isHost, parseUrl, withoutBrackets } from './url'

type Address = { host?: string; port?: number | string }
/** Addresses, or `'host:port'` texts: in an array, or joined by commas. */
type Addresses = (Address | string)[] | string

/** ioredis's options for one server, Sentinel or Cluster, side by side. */
export interface CreateRedisOptions
  extends Omit<RedisOptions, 'port' | 'sentinels'>,
    Omit<ClusterOptions, keyof RedisOptions> {
  /** @default 6379 */
  port?: number | string
  /**
   * Some nodes of a Cluster.
   * @default none: one server
   */
  cluster?: Addresses
  /**
   * Some Sentinels. `name` then says which master to ask them for.
   * @default none: one server
   */
  sentinels?: Addresses
  /**
   * Asked at each connect, for tokens that expire. It gets `connectTimeout` to answer.
   * @default none: the URL's or the options' user and password
   */
  credentials?: CredentialsFunction | undefined
}

export interface ClientSettings {
  server: RedisOptions
  credentials?: CredentialsFunction | undefined
  cluster?: { nodes: RedisOptions[]; options: ClusterOptions }
}

const SERVER_NAMES = [
  ...IOREDIS_OPTION_NAMES,
  ...`tls path Connector commandTimeout socketTimeout blockingTimeout scripts showFriendlyErrorStack himportFieldsets
    sentinelUsername sentinelPassword sentinelTLS sentinelCommandTimeout preferredSlaves protocol disableClientInfo`.split(
    /\s+/,
  ),
]
const CLUSTER_NAMES = `clusterRetryStrategy clusterNodeRetryStrategy scaleReads maxRedirections retryDelayOnFailover
  retryDelayOnClusterDown retryDelayOnTryAgain retryDelayOnMoved slotsRefreshTimeout slotsRefreshInterval useSRVRecords
  resolveSrv dnsLookup shardedSubscribers shardedSubscriberHealthCheckInterval subscriberNodeRole redisOptions
  commandTimeoutIncludesOfflineQueue`.split(/\s+/)
/** These go to the Cluster client as well as to its nodes. */
const SHARED_NAMES = ['natMap', 'lazyConnect', 'keyPrefix', 'enableAutoPipelining', 'enableOfflineQueue', 'scripts']

const port = integer(1, 65_535)

function host(value: unknown, name: string): string {
  const given = withoutBrackets(text(value, name))
  if (isHost(given)) return given
  throw badOption(name, "a host's name alone (a URL is the first argument)")
}

function address(value: unknown, name: string): RedisOptions {
  const given = typeof value === 'string' ? parseUrl(value, name) : record(value, name)
  if (given.password || given.username || given.tls || given.db)
    throw badOption(name, 'only a host and a port (pass password, tls and db as options)')
  return { host: host(given.host ?? '127.0.0.1', `${name}.host`), port: port(given.port, `${name}.port`) }
}

function addresses(value: unknown, name: string): RedisOptions[] {
  const list = wordsOf(address)(value, name)
  if (list.length === 0) throw badOption(name, 'at least one address')
  return list
}

/** Gives several options one parser for text. Their other values are ioredis's to judge. */
function fromText(parse: Parser<unknown>, names: string): Record<string, Parser<unknown>> {
  const parseText: Parser<unknown> = (value, name) => (typeof value === 'string' ? parse(value, name) : value)
  return Object.fromEntries(names.split(/\s+/).map((name) => [name, parseText]))
}

/** Many env files have a line for these whether or not the server needs them, so blank means left out. */
const MAY_BE_BLANK = [
  'username',
  'password',
  'sentinelUsername',
  'sentinelPassword',
  'keyPrefix',
  'connectionName',
  'path',
]

/** The options that can come from the environment. The others pass through as they are. */
const PARSERS: Record<string, Parser<unknown>> = {
  host,
  port,
  db: integer(0),
  name: text,
  connectTimeout: duration,
  tls: (value, name) => (typeof value === 'object' ? value : boolean(value, name) ? {} : undefined),
  credentials: callable,
  cluster: addresses,
  sentinels: addresses,
  ...fromText(text, 'username sentinelUsername connectionName path role scaleReads'),
  ...fromText(verbatim('percent-encode it in the URL, or return it from credentials'), 'password'),
  ...fromText(verbatim('pass a client of your own'), 'sentinelPassword keyPrefix'),
  ...fromText(integer(0), 'family protocol maxRetriesPerRequest maxRedirections sentinelMaxConnections'),
  ...fromText(
    durationOrZero,
    `commandTimeout socketTimeout blockingTimeout disconnectTimeout keepAlive maxLoadingRetryTime sentinelCommandTimeout
    slotsRefreshTimeout slotsRefreshInterval retryDelayOnFailover retryDelayOnClusterDown retryDelayOnTryAgain
    retryDelayOnMoved`,
  ),
  ...fromText(
    boolean,
    `lazyConnect noDelay readOnly stringNumbers enableReadyCheck enableOfflineQueue enableAutoPipelining
    enableTLSForSentinelMode updateSentinels failoverDetector disableClientInfo showFriendlyErrorStack autoResubscribe
    autoResendUnfulfilledCommands useSRVRecords shardedSubscribers`,
  ),
}

export function parseClientSettings(url: unknown, options: unknown): ClientSettings {
  const given = Object.entries(record(options ?? {}, 'createRedis() options')).filter(
    ([name, value]) => value !== undefined && !(MAY_BE_BLANK.includes(name) && (value === null || isBlank(value))),
  )
  const names = given.map(([name]) => name)
  if (names.includes('url'))
    throw badOption('createRedis() option url', 'the first argument instead: createRedis(url, options)')
  const clusterNames = names.includes('cluster') ? CLUSTER_NAMES : []
  refuseUnknown('createRedis()', names, ['cluster', 'credentials', ...SERVER_NAMES, ...clusterNames])
  const parsed = given.map(([name, value]): [string, unknown] => {
    const parse = PARSERS[name]
    return [name, parse && value !== null ? parse(value, `createRedis() option ${name}`) : value]
  })
  const pick = (keep: (name: string) => boolean) => Object.fromEntries(parsed.filter(([name]) => keep(name)))

  const { cluster: nodes, credentials: ask, ...server } = pick((name) => !CLUSTER_NAMES.includes(name))
  const credentials = ask as CredentialsFunction | undefined
  if (url !== undefined && typeof url !== 'string')
    throw badOption('createRedis() URL', 'text, such as redis://host:6379', url)
  const hasUrl = url !== undefined && !isBlank(url)
  const addressKinds = [hasUrl && 'a URL', nodes && 'cluster', server.sentinels && 'sentinels'].filter(Boolean)
  if (addressKinds.length > 1)
    throw badOption('createRedis() address', `one of ${addressKinds.join(' and ')}, not both`)
  if (server.sentinels && !server.name) throw badOption('createRedis() option name', "the Sentinel master's name")

  if (!nodes) {
    const hasAddress = ['sentinels', 'host', 'port', 'path'].some((name) => server[name])
    const fromUrl = hasUrl ? parseUrl(url, 'createRedis() URL') : hasAddress ? {} : parseEnvironment()
    return { server: { host: '127.0.0.1', ...fromUrl, ...server }, credentials }
  }
  const own: ClusterOptions = pick((name) => CLUSTER_NAMES.includes(name) || SHARED_NAMES.includes(name))
  if (server.db || own.redisOptions?.db)
    throw badOption(
      'createRedis() option db',
      'left out with cluster, which has only database 0. Use prefix to keep apps apart',
    )
  const cluster = { nodes: nodes as RedisOptions[], options: own }
  return { server: { ...server, ...own.redisOptions }, cluster, credentials }
}

function parseEnvironment(): RedisOptions {
  return parseUrl(clean(process.env.REDIS_URL ?? '') || '127.0.0.1', 'REDIS_URL')
}
