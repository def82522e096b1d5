import { isIPv4, isIPv6 } from 'node:net'
import type { Application, Request, Response } from 'express'
import { IPv6 } from 'ipaddr.js'
import proxyAddr from 'proxy-addr'
import { userIdToString } from '../shared/ids'
import { badOption, integer, isWord } from '../shared/validate'
import type { FromRequest } from './types'
import type { Validator } from './validations'

/** Captures the address in `1.2.3.4:80`, `[::1]:80`, `[::1]`, and the `::ffff:1.2.3.4` of a dual-stack server. */
const WRAPPED_ADDRESS = /^(?:::ffff:)?(\d+\.\d+\.\d+\.\d+)(?::\d+)?$|^\[(.+)\](?::\d+)?$/
const DEFAULT_SUBNET = 56

/** The last range is the shared address space of RFC 6598, which container platforms use inside. */
const isPrivate = proxyAddr.compile(['loopback', 'linklocal', 'uniquelocal', '100.64.0.0/10'])
const parsePrefixLength = integer(1, 128)

export function parseSubnet(value: unknown, name: string): number | false {
  return value === false || isWord(value, 'false') ? false : parsePrefixLength(value, name)
}

/** Parses a key that was passed to a method such as `consume` or `resetKey`. */
export function parseKey(value: unknown, name: string): string {
  const key = userIdToString(value)
  if (key) return key
  throw badOption(name, 'text that is not empty, a number, or an object with its own toString', value)
}

/** Tells `{ user, ip }` from an id that is an object. */
export function isKeysByName(keys: unknown): keys is Record<string, unknown> {
  return typeof keys === 'object' && keys !== null && !Array.isArray(keys) && userIdToString(keys) === undefined
}

/** Calls a `keyGenerator`. Gives its result as a key, or undefined if it cannot be one. */
export function keyFromGenerator(
  req: Request,
  res: Response,
  keyGenerator: FromRequest<unknown>,
  validator: Validator,
): string | undefined | Promise<string | undefined> {
  if (guessesAddress(req) && findPublicAddress(req) !== req.ip)
    return withPublicAddress(req, validator, async () => toKey(req, await keyGenerator(req, res), validator))
  const result = keyGenerator(req, res)
  if (typeof result === 'string') return toKey(req, result, validator)
  return Promise.resolve(result).then((id) => toKey(req, id, validator))
}

function toKey(req: Request, id: unknown, validator: Validator): string | undefined {
  const key = userIdToString(id)
  if (!key) validator.reportOnce('missingKey')
  else if (key.includes(':') && key === req.ip) validator.reportOnce('keyGeneratorIpFallback')
  return key || undefined
}

/** A key that is made from `req.ip` would be as wrong as `req.ip` is, so that is put right while `work` runs. */
async function withPublicAddress<Result>(
  req: Request,
  validator: Validator,
  work: () => Promise<Result>,
): Promise<Result> {
  const own = Object.getOwnPropertyDescriptor(req, 'ip')
  const address = normalizeAddress(findPublicAddress(req), false) ?? req.socket.remoteAddress
  const get = () => {
    checkTrustProxy(req, validator)
    return address
  }
  Reflect.defineProperty(req, 'ip', { get, configurable: true })
  try {
    return await work()
  } finally {
    if (own) Reflect.defineProperty(req, 'ip', own)
    else Reflect.deleteProperty(req, 'ip')
  }
}

/**
 * Returns the key for the request's address. X-Forwarded-For can hold any text. If that is not an address, the socket's
 * address is used, because a client could otherwise get a new quota by sending different text.
 */
export function keyFromAddress(req: Request, ipv6Subnet: number | false, validator: Validator): string {
  const { headers, socket } = req
  const address = guessesAddress(req) ? findPublicAddress(req) : req.ip
  checkTrustProxy(req, validator)
  if (headers.forwarded && address === socket.remoteAddress) validator.reportOnce('forwardedHeader')

  const key = normalizeAddress(address, ipv6Subnet)
  if (key) return key
  validator.reportOnce('ip')
  return normalizeAddress(socket.remoteAddress, ipv6Subnet) ?? 'unknown'
}

function checkTrustProxy({ app, headers }: Request, validator: Validator): void {
  const trustProxy: unknown = app.get('trust proxy')
  if (trustProxy === true) validator.reportOnce('trustProxy')
  if (!trustProxy && headers['x-forwarded-for']) validator.reportOnce('xForwardedForHeader')
}

/**
 * Whether the request was forwarded, and the app has not said which proxies are its own. With `trust proxy` true, `req.ip`
 * is whatever the client wrote. With it unset, `req.ip` is the proxy. Any other setting is the app's word, and so is a
 * `req.ip` of its own making.
 */
function guessesAddress(req: Request): boolean {
  if (!req.headers['x-forwarded-for']) return false
  const trustsAll = req.app.get('trust proxy') === true
  return (trustsAll || isTrustProxyUnset(req.app)) && req.ip === proxyAddr(req, () => trustsAll)
}

/** Only this setting of Express's own tells the default from a `false` that the app chose. A sub-app inherits. */
function isTrustProxyUnset(app: Application & { parent?: Application }): boolean {
  return app.get('@@symbol:trust_proxy_default') === true && (!app.parent || isTrustProxyUnset(app.parent))
}

/** The nearest address in the chain that is not a private one. A client can write only to the far side of its own. */
function findPublicAddress(req: Request): string | undefined {
  return proxyAddr(req, (address) =>
    // A Unix socket has no address. Nor has one that the client has closed, and that may have come from anywhere.
    address === undefined ? !req.socket.destroyed : isPrivate(unwrapAddress(address)),
  )
}

/**
 * Turns a client's address into a key. It drops the port, and reduces an IPv6 address to its subnet, because one
 * customer usually holds a whole subnet. Text that is not an address is returned unchanged.
 *
 * @example
 * rateLimit({ redis, keyGenerator: (req, res) => res.locals.userId ?? ipKeyGenerator(req.ip) })
 */
export function ipKeyGenerator(ip: string | undefined, ipv6Subnet: number | false = DEFAULT_SUBNET): string {
  return normalizeAddress(ip, parseSubnet(ipv6Subnet, 'ipKeyGenerator() subnet')) ?? ip ?? ''
}

/**
 * Lists the keys under which a client may be counted, given any spelling of its address or subnet. With the subnet
 * `'any'`, the app makes the keys, so it may have used the text as it is, or any prefix length.
 */
export function listAddressKeys(text: string, ipv6Subnet: number | false | 'any'): string[] {
  const [, address = text, length] = /^(.+)\/(\d{1,3})$/.exec(text.trim()) ?? [text, text.trim()]
  const whole = normalizeAddress(address, false)
  if (!whole || Number(length) > 128) return [text]
  if (length) return [...new Set([text, isIPv4(whole) ? text : (normalizeAddress(whole, Number(length)) ?? text)])]
  if (ipv6Subnet !== 'any') return [normalizeAddress(whole, ipv6Subnet) ?? text]
  if (isIPv4(whole)) return [...new Set([text, whole, `::ffff:${whole}`])]
  const subnets = Array.from({ length: 128 }, (_, index) => normalizeAddress(whole, 128 - index) ?? text)
  return [...new Set([text, whole, ...subnets])]
}

function unwrapAddress(text: string): string {
  const wrapped = WRAPPED_ADDRESS.exec(text)
  return wrapped?.[1] ?? wrapped?.[2] ?? text
}

/** Gives the same key for every spelling of an address. Returns undefined if the text is not an address. */
function normalizeAddress(text: string | undefined, ipv6Subnet: number | false): string | undefined {
  if (!text) return undefined
  const ip = unwrapAddress(text)
  if (isIPv4(ip)) return ip
  if (!isIPv6(ip)) return undefined

  const withoutZone = ip.replace(/%.*/, '')
  const address = IPv6.parse(withoutZone)
  const ipv4 = findEmbeddedIPv4(address)
  if (ipv4) return ipv4.join('.')
  if (!ipv6Subnet) return address.toRFC5952String()
  return `${IPv6.networkAddressFromCIDR(`${address}/${ipv6Subnet}`).toRFC5952String()}/${ipv6Subnet}`
}

/** The bytes of the IPv4 client's address, if this IPv6 address only carries one. */
function findEmbeddedIPv4(address: IPv6): number[] | undefined {
  const bytes = address.toByteArray()
  const range = address.range()
  if (range === '6to4') return bytes.slice(2, 6)
  // Bytes 4 to 7 are the Teredo server's address, which cannot begin with 0.
  if (range === 'teredo' && bytes[4]) return bytes.slice(12).map((byte) => byte ^ 0xff)
  if (range === 'rfc6052' && bytes[5] === 1) {
    // Under NAT64's local prefix, the address follows 48, 56, 64 or 96 bits, skips byte 8, and is padded with zeros.
    const tail = bytes.toSpliced(8, 1).slice(6)
    const length = tail.findLastIndex(Boolean) + 1
    return tail.slice(0, length > 6 ? undefined : Math.max(4, length)).slice(-4)
  }
  // The deprecated form ::a.b.c.d begins with 96 zero bits. So does ::1, but no IPv4 client's address begins with 0.
  const isCompatible = bytes.findIndex(Boolean) === 12
  return isCompatible || ['ipv4Mapped', 'rfc6145', 'rfc6052'].includes(range) ? bytes.slice(12) : undefined
}
