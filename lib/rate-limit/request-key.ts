import type { Request } from 'express'
import type { Checks } from './checks'
import { addressKey, keyText } from './client-key'

/** What a `keyGenerator` returned, if it can serve as a key. */
export function generatedKey(req: Request, value: unknown, checks: Checks): string | undefined {
  const key = keyText(value)
  if (key === undefined) checks.found('missingKey')
  else if (key.includes(':') && key === req.ip) checks.found('keyGeneratorIpFallback')
  return key
}

/** Text in X-Forwarded-For that is no address would give a new allowance for each spelling, so it is not used. */
export function clientAddress(req: Request, subnet: number | false, checks: Checks): string {
  const { ip } = req
  checks.proxy(req, ip)
  const key = addressKey(ip, subnet)
  if (key) return key
  checks.found('ip')
  return addressKey(req.socket.remoteAddress, subnet) ?? 'unknown'
}
