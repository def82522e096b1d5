import { isIP } from 'node:net'
import { type ConnectionOptions, checkServerIdentity } from 'node:tls'
import type { RedisOptions } from 'ioredis'

/**
 * The TLS options for one server, with the name to send in the handshake (SNI). Providers route by that name, and
 * neither Node nor ioredis sends one unasked.
 *
 * A Cluster announces its nodes by IP address while their certificate names the host that the app was given. So for
 * a node, `seedHosts` are those hosts, and a certificate may name either the node or one of them.
 */
export function withServerName({ tls, host = '' }: RedisOptions, seedHosts: string[] = []): RedisOptions['tls'] {
  const servername = [host, ...seedHosts].find((name) => name && !isIP(name))
  if (!tls || typeof tls === 'string' || tls.servername !== undefined || !servername) return tls
  if (seedHosts.length === 0) return { ...tls, servername }

  const names = [host, ...seedHosts.filter((name) => !isIP(name))]
  const checkAnyName: ConnectionOptions['checkServerIdentity'] = (_name, certificate) => {
    const errors = names.map((name) => checkServerIdentity(name, certificate))
    return errors.includes(undefined) ? undefined : errors.at(-1)
  }
  return { checkServerIdentity: checkAnyName, ...tls, servername }
}
