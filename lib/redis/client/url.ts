import type { RedisOptions } from 'ioredis'
import { badOption, clean } from '../../shared/validate'

/** Parses `redis[s]://user:password@host:port/db`, `host:port` or a socket's path. No error quotes it, since it may hold a password. */
export function parseUrl(value: string, name: string): RedisOptions {
  const refuse = (fault: string) => badOption(name, `like redis://user:password@host:6379/0, but ${fault}`)
  const address = clean(value)
  if (address.startsWith('/')) return { path: address }

  const text = /^[a-z][\w+]*:\//i.test(address) ? address : `redis://${address}`
  if (!URL.canParse(text)) throw refuse('its host or port is not valid (percent-encode any # / ? in the password)')
  const url = new URL(text)
  if (url.protocol !== 'redis:' && url.protocol !== 'rediss:')
    throw refuse('it starts with neither redis:// nor rediss://')
  if (!url.hostname || /^\d+$/.test(url.hostname)) throw refuse('it has no host')
  if (url.hash) throw refuse('it holds a # (write %23 in a password)')
  if (!/^\/?\d*\/?$/.test(url.pathname)) throw refuse('its database is not a number')

  const decode = (part: string) => {
    try {
      return decodeURIComponent(part)
    } catch {
      throw refuse('its user or password holds a bare % (write %25)')
    }
  }
  const options: RedisOptions = {
    host: url.hostname.replace(/^\[(.*)\]$/, '$1').toLowerCase(),
    port: Number(url.port || 6379),
    db: Number(url.pathname.replaceAll('/', '')),
    username: decode(url.username) || undefined,
    password: decode(url.password) || undefined,
    tls: url.protocol === 'rediss:' ? {} : undefined,
  }
  for (const [key, setting] of url.searchParams) {
    if ((key !== 'family' && key !== 'db') || !/^\d+$/.test(setting)) {
      throw refuse('its query holds more than a numeric family or db (pass other settings as options)')
    }
    options[key] = Number(setting)
  }
  return options
}
