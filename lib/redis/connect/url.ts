import { isIPv6 } from 'node:net'
import type { RedisOptions } from 'ioredis'
import { badOption, clean } from '../../shared/validate'

/** What dashboards and frameworks print in place of a URL, and what to write for each. */
const OTHER_FORMS: [form: RegExp, fault: string][] = [
  [/^(\$ )?(redis|valkey)-cli\s/i, 'it is a command line (give its URL alone, and rediss:// if it has --tls)'],
  [/^(export )?\w+ ?=/, "it starts with a variable's name (give what follows the =)"],
  [/^\$[{(\w]/, 'it names a variable that was not expanded'],
  [/^[^/@]*,\s*(password|ssl|abortConnect)=/i, 'it is a .NET connection string (write rediss://:password@host:port)'],
  [/^[\w+-]*sentinels?:\/\//i, "it is a Sentinel URL (call createRedis({ sentinels: 'host:26379', name, password }))"],
  [/^[\w+-]*cluster:\/\/|,[^@]*:\d+[^@]*$/i, "it names several nodes (call createRedis({ cluster: 'a:6379,b:6379' }))"],
  [/^[\w+-]*(unix|socket):\//i, "it is a socket's URL (give the path alone, as /run/redis.sock)"],
  [/^[^@]*:(["']).*\1@/s, 'its password has quotes around it (remove them, or write %22 or %27 if they belong)'],
]

export const isHost = (host: string): boolean => /^[\p{L}\w.-]+$/u.test(host) || isIPv6(host)

/** An IPv6 address has brackets in a URL, and none for a socket. */
export const withoutBrackets = (host: string): string => host.replace(/^\[(.*)\]$/, '$1')

/** Parses `redis[s]://user:password@host:port/db`, `host:port` or a socket's path. No error quotes it, since it may hold a password. */
export function parseUrl(value: string, name: string): RedisOptions {
  const refuse = (fault: string) => badOption(name, `like redis://user:password@host:6379/0, but ${fault}`)
  const address = clean(value)
  if (address.startsWith('/')) return { path: address }
  for (const [form, fault] of OTHER_FORMS) if (form.test(address)) throw refuse(fault)

  const text = /^[a-z][\w+]*:\//i.test(address) ? address : `redis://${address}`
  if (!URL.canParse(text)) throw refuse('its host or port is not valid (percent-encode any # / ? in the password)')
  const url = new URL(text)
  if (!/^(redis|valkey)s?:$/.test(url.protocol)) throw refuse('it starts with neither redis:// nor rediss://')
  const host = withoutBrackets(url.hostname).toLowerCase()
  if (/^\d*$/.test(host)) throw refuse('it has no host')
  if (url.hash) throw refuse('it holds a # (write %23 in a password)')
  if (!/^\/?\d*\/?$/.test(url.pathname)) throw refuse('its database is not a number')
  if (!isHost(host)) throw refuse('its host holds quotes or other characters that no host has')

  const decode = (part: string) => {
    try {
      return decodeURIComponent(part)
    } catch {
      throw refuse('its user or password holds a bare % (write %25)')
    }
  }
  const options: RedisOptions = {
    host,
    port: Number(url.port || 6379),
    db: Number(url.pathname.replaceAll('/', '')),
    username: decode(url.username) || undefined,
    password: decode(url.password) || undefined,
    tls: /^(rediss|valkeys):$/.test(url.protocol) ? {} : undefined,
  }
  for (const [key, setting] of url.searchParams) {
    if ((key !== 'family' && key !== 'db') || !/^\d+$/.test(setting)) {
      throw refuse('its query holds more than a numeric family or db (pass other settings as options)')
    }
    options[key] = Number(setting)
  }
  return options
}
