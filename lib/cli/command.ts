import type { ClientSettings } from '../redis/connect/options'
import type { CommonSettings } from '../redis/scoped-client'
import { describeServer } from '../redis/topology'
import { connect } from './connect'

/** What the options and the environment have said. */
export interface Options {
  server: ClientSettings['server']
  prefix: string
  /** Undefined unless it was given. */
  timeout: number | undefined
  /** The command's own options. */
  values: Partial<Record<string, string | boolean | (string | boolean)[]>>
}

export interface Result {
  /** What `--json` prints. */
  json: unknown
  /** What people read. Each is one line of the terminal. */
  lines: string[]
  /** What the result may hide. They follow the lines, or go to standard error beside the JSON. */
  caveats?: string[]
  /** Whether the exit code is 1. */
  hasFailed?: boolean
}

export interface Command {
  /** Its words, then its arguments in capitals, such as `limits inspect NAME KEY`. An argument in brackets may be left out. */
  usage: string
  summary: string
  /** More of its help. */
  details?: string
  /** Its own options. One with a `value` takes text. */
  options?: Record<string, { value?: string; multiple?: boolean; help: string }>
  run(options: Options, ...args: string[]): Promise<Result>
}

/** A mistake in the command, for which the exit code is 2. */
export class UsageError extends Error {}

const DEFAULT_TIMEOUT_MS = 5000
const connections = new WeakMap<Options, Promise<CommonSettings>>()

/** Connects once, however often `--watch` runs a command. */
export function open(options: Options): Promise<CommonSettings> {
  const { server, prefix, timeout = DEFAULT_TIMEOUT_MS } = options
  const connection =
    connections.get(options) ??
    connect(server, prefix).then(
      ({ client, sentinelMasters }): CommonSettings => {
        if (sentinelMasters) {
          throw new UsageError(
            `This address is a Sentinel, which holds no keys. Give --redis the master's: ${sentinelMasters.join(', ')}`,
          )
        }
        // No key that these commands name depends on `hashTag`, but for a limiter's, and its record says which it uses.
        return { redis: client, prefix, timeout, hashTag: 'first', onError() {} }
      },
      ({ message }: Error) => {
        connections.delete(options)
        const advice = 'Check that it runs, and its address, password and TLS (rediss://)'
        throw new Error(
          `Could not connect to Redis at ${describeServer(server)}: ${hidePassword(message, server).replace(/\.$/, '')}. ${advice}`,
        )
      },
    )
  connections.set(options, connection)
  return connection
}

/** A server or a proxy may quote the command that logged in. */
export function hidePassword(message: string, { password }: Options['server']): string {
  return password ? message.replaceAll(password, '***') : message
}

/** An empty result is most often a wrong prefix. */
export const describeNothing = (what: string, prefix: string) =>
  `${what} under the prefix ${prefix}. If the app has another, give --prefix`
