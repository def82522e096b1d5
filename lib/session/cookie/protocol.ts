import type { IncomingHttpHeaders, IncomingMessage } from 'node:http'
import type { TLSSocket } from 'node:tls'

type Request = IncomingMessage & { secure?: boolean }

const FIRST_IS_HTTPS = /^\s*https\s*(,|$)/i

/** The ways in which proxies and CDNs say that their client used HTTPS. The first proxy of a list is the client's. */
function proxySaysHttps(headers: IncomingHttpHeaders): boolean {
  return (
    matches(headers['x-forwarded-proto'], FIRST_IS_HTTPS) ||
    matches(headers['cloudfront-forwarded-proto'], FIRST_IS_HTTPS) ||
    matches(headers.forwarded, /^[^,]*\bproto="?https\b/i) ||
    matches(headers['x-forwarded-ssl'], /^on$/i) ||
    matches(headers['cf-visitor'], /"https"/)
  )
}

function matches(value: unknown, pattern: RegExp): boolean {
  return value !== undefined && pattern.test(String(value))
}

/** By the connection, or by a proxy that the app trusts. `proxy` is the option of that name. */
export function isHttps(req: Request, proxy: boolean | undefined): boolean {
  if ((req.socket as TLSSocket | undefined)?.encrypted) return true
  return proxy === undefined ? req.secure === true : proxy && matches(req.headers['x-forwarded-proto'], FIRST_IS_HTTPS)
}

/** Whether a cookie gets `Secure`. Browsers drop one that has `SameSite=None` or `Partitioned` without it. */
export function isSecureCookie(
  { secure, sameSite, partitioned }: { secure?: unknown; sameSite?: unknown; partitioned?: unknown },
  req: Request,
  proxy: boolean | undefined,
): boolean {
  if (partitioned || (typeof sameSite === 'string' && sameSite.toLowerCase() === 'none')) return true
  return Boolean(secure ?? seemsHttps(req, proxy))
}

/** Believes any proxy, unless `proxy` is false. A client that forges the header only makes its own cookie stricter. */
export function seemsHttps(req: Request, proxy: boolean | undefined): boolean {
  return (proxy !== false && proxySaysHttps(req.headers)) || isHttps(req, proxy)
}
