import type { IncomingMessage } from 'node:http'
import type { TLSSocket } from 'node:tls'

type Request = IncomingMessage & { secure?: boolean }

const FIRST_IS_HTTPS = /^\s*https\s*(,|$)/i
/** The ways in which proxies and CDNs say that their client used HTTPS. The first proxy of a list is the client's. */
const HTTPS_HEADERS = Object.entries({
  'x-forwarded-proto': FIRST_IS_HTTPS,
  'cloudfront-forwarded-proto': FIRST_IS_HTTPS,
  forwarded: /^[^,]*\bproto="?https\b/i,
  'x-forwarded-ssl': /^on$/i,
  'cf-visitor': /"https"/,
})

/** By the connection, or by a proxy that the app trusts. `proxy` is the option of that name. */
export function isHttps(req: Request, proxy: boolean | undefined): boolean {
  if ((req.socket as TLSSocket | undefined)?.encrypted) return true
  return proxy === undefined
    ? req.secure === true
    : proxy && FIRST_IS_HTTPS.test(String(req.headers['x-forwarded-proto']))
}

/** Believes any proxy, unless `proxy` is false. A client that forges the header only makes its own cookie stricter. */
export function seemsHttps(req: Request, proxy: boolean | undefined): boolean {
  const saysHttps = ([name, pattern]: [string, RegExp]) =>
    name in req.headers && pattern.test(String(req.headers[name]))
  return (proxy !== false && HTTPS_HEADERS.some(saysHttps)) || isHttps(req, proxy)
}
