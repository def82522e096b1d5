import { KitError } from '../shared/errors'
import { boolean, record, refuseUnknown } from '../shared/validate'
import type { Check } from './headers'
import type { Quota } from './quota'

/** Mistakes that show only in a running app, each with its error code and message. `validate` uses these names. */
const MISTAKES = {
  trustProxy: [
    'ERK_TRUST_PROXY_TRUE',
    `Express's 'trust proxy' is true, which lets a client choose req.ip. The limit counts the nearest public address instead, which is a proxy's if one of yours is public. Set it to the number of your proxies`,
  ],
  xForwardedForHeader: [
    'ERK_TRUST_PROXY_UNSET',
    `A request has X-Forwarded-For but Express's 'trust proxy' is not set. The limit counts the nearest public address, which is a proxy's if one of yours is public. Set it to the number of your proxies`,
  ],
  forwardedHeader: [
    'ERK_FORWARDED_IGNORED',
    'A request has a Forwarded header, which Express does not read, so all clients of a proxy share one limit. Have the proxy send X-Forwarded-For',
  ],
  ip: [
    'ERK_NO_CLIENT_ADDRESS',
    `req.ip is not an address, so the request counts for its connection's. Check 'trust proxy', or give a keyGenerator`,
  ],
  keyGeneratorIpFallback: [
    'ERK_RAW_ADDRESS_KEY',
    'keyGenerator returned req.ip, so another port or IPv6 address gets a new allowance. Return ipKeyGenerator(req.ip)',
  ],
  missingKey: [
    'ERK_MISSING_KEY',
    `keyGenerator returned no id, so the request counts for the client's address. Mount the limiter after what the key is read from, such as express.json() or the session. If the address is meant, return ipKeyGenerator(req.ip)`,
  ],
  singleCount: [
    'ERK_COUNTED_TWICE',
    'One request was counted twice under one key. Mount the limiter once on its path, or give each limiter its own name',
  ],
} as const

type Mistake = keyof typeof MISTAKES

/** express-rate-limit's other validations, accepted and ignored. Their mistakes cannot occur here, or throw at once. */
const IGNORED = `positiveHits unsharedStore limit draftPolliHeaders onLimitReached headersDraftVersion headersResetTime
  knownOptions validationsConfig ipv6Subnet ipv6SubnetOrKeyGenerator windowMs creationStack`.split(/\s+/)

/** Parses the option `validate` into the set of mistakes to look for. */
export function parseValidate(value: unknown, name: string): Set<Mistake> {
  const mistakes = Object.keys(MISTAKES) as Mistake[]
  const given = typeof value === 'object' ? record(value ?? {}, name) : { default: value }
  refuseUnknown(name, Object.keys(given), ['default', ...mistakes, ...IGNORED])
  return new Set(mistakes.filter((mistake) => boolean(given[mistake] ?? given.default ?? true, name)))
}

/** Reports each mistake in how one middleware is deployed once. */
export class Validator {
  /** `unreported` starts as the mistakes to look for. */
  constructor(
    readonly apiName: string,
    readonly unreported: Set<Mistake>,
    readonly report: (error: KitError) => void,
  ) {}

  reportOnce(mistake: Mistake): void {
    const [code, message] = MISTAKES[mistake]
    if (this.unreported.delete(mistake)) this.report(new KitError(code, `${this.apiName}: ${message}`))
  }

  checkCountedOnce(quotas: Quota[], earlier: Check[]): void {
    const counted = earlier.flatMap(({ decision }) => decision.states.map(({ quota }) => quota))
    const isCounted = ({ key, policy, plan }: Quota) =>
      counted.some((other) => other.key === key && other.policy.id === policy.id && other.plan.counter === plan.counter)
    if (quotas.some(isCounted)) this.reportOnce('singleCount')
  }
}
