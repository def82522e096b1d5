import type { IncomingHttpHeaders } from 'node:http'
import type { Lifetime } from '../cache/entry'
import type { HeaderSnapshot } from '../http/headers'
import { performance } from '../shared/timers'
import { CREDENTIAL_HEADERS, hasSessionData, watchMountOrder } from './credentials'
import { parseAge, parseVary } from './fields'
import { type HeaderDiff, toArray } from './header-diff'
import type { PageHead } from './page'
import { checkStorability, hasFileDefault } from './storability'
import { hasChangedQuery, hashTraits, isOrdinaryHeader, isProtocolHeader, routeTrait, traitOf } from './traits'
import type { Visit } from './visit'
import { Watch } from './watch'

/** `compression`, `cors` and sessions go by these as the head goes out. They run again on every hit, so the page does not depend on them. */
const OF_EARLIER_MIDDLEWARE = ['accept-encoding', 'origin', 'req.sessionID']

/**
 * Applies HTTP's rules to a response, and then the kit's own, which keep one user's page from reaching another. Create it
 * just before the handler runs.
 */
export class Check {
  /** The reason not to store the response, once there is one. */
  refusal: string | undefined
  lifetime!: Lifetime
  /** Whether requests with credentials may use the page. */
  shared = true
  /** In seconds. */
  age = 0
  /** Whether the response says `public` only because it is a file. */
  isFile = false
  readonly #startedAt = performance.now()
  readonly #foundUserTooLate: () => boolean
  readonly #watch: Watch | undefined
  readonly #routeAtCache: unknown
  #status = 0
  /** The response's headers, without what the kit's own parts add later. */
  #headers!: HeaderSnapshot
  #vary: string[] = []

  constructor(
    private readonly visit: Visit,
    private readonly requestHeaders: IncomingHttpHeaders,
    isRecorded: boolean,
  ) {
    const { req, config } = visit
    this.#foundUserTooLate = watchMountOrder(req, config)
    this.#routeAtCache = req.route
    this.#watch =
      config.isCautious && isRecorded ? new Watch(req, !config.key && hasChangedQuery(req) ? ['query'] : []) : undefined
    // Earlier middleware has picked a language. On Lambda, this is the only sign of that.
    if (visit.res.hasHeader('content-language')) this.#watch?.headers.add('accept-language')
  }

  /** Checks the head that the handler has made. `earlier` is the page that it has confirmed with a 304. */
  checkHead(headers: HeaderSnapshot, diff: HeaderDiff, isPipedFile: boolean, earlier: PageHead | undefined): void {
    const { res } = this.visit
    this.#headers = headers
    this.#status = res.statusCode
    this.#vary = diff.getVary()
    if (earlier) this.#vary.push(...earlier.vary)
    const age = headers.get('age')
    // An upstream cache's Age counts from when the request was made (RFC 9111, section 4.2.3).
    if (age !== undefined) this.age = parseAge(age) + Math.floor((performance.now() - this.#startedAt) / 1000)
    this.isFile = hasFileDefault(headers, isPipedFile)
    this.shared = !this.isFile && (earlier?.shared ?? true)
    if (this.#watch) this.#watch.ignored = OF_EARLIER_MIDDLEWARE
    const hasNewCookie = toArray(headers.get('set-cookie')).some(
      (cookie) => !diff.earlier('set-cookie').includes(cookie),
    )
    this.#judge(hasNewCookie)
  }

  /** Checks a header that earlier middleware has set as the head went out. */
  checkLateHeader(name: string): void {
    const { req, res, config } = this.visit
    const [before, value] = [this.#headers.get(name), res.getHeader(name)]
    if (name === 'vary') {
      const known = [...parseVary(before), ...OF_EARLIER_MIDDLEWARE]
      this.#vary.push(...parseVary(value).filter((trait) => !known.includes(trait)))
    } else if (name !== 'set-cookie') this.#headers.update(res, name)
    // The cookie itself is never stored. It only hints at a personal page, and a `scope` has settled who shares the page.
    // A session's cookie does not count, since every new visitor may get one. The session's data is checked instead.
    const { sessionID } = req as { sessionID?: string }
    const isNew = (cookie: string) =>
      !toArray(before).includes(cookie) && !(sessionID && cookie.includes(encodeURIComponent(sessionID)))
    this.#judge(name === 'set-cookie' && !config.scope && toArray(value).some(isNew))
  }

  /** A handler may find its user while it streams. */
  checkEnd(): void {
    this.refusal ??= this.#checkSharing()
  }

  stop(): void {
    this.#watch?.stop()
  }

  /** The traits that the handler has read so far, and that neither the key nor `Vary` covers. */
  findReadTraits(): string[] {
    const { req, config } = this.visit
    const watch = this.#watch
    const traits = watch ? [...[...watch.headers].filter((name) => this.#counts(name)), ...watch.fields.keys()] : []
    // A `key` stands for the path within one route.
    if (config.key && req.route !== this.#routeAtCache) traits.push(routeTrait(req))
    return traits.filter((trait) => !this.#vary.includes(trait))
  }

  describeVariant(): Pick<PageHead, 'vary' | 'variant' | 'read'> {
    const read = this.findReadTraits()
    const vary = [...this.#vary, ...read].filter((name, index, all) => all.indexOf(name) === index).sort()
    const getValue = (name: string) =>
      this.#watch?.fields.get(name) ?? traitOf(name, this.visit.req, this.requestHeaders)
    return { vary, variant: hashTraits(vary, getValue), read }
  }

  /** Any other header is in the key already, or makes no difference to a page. */
  #counts(header: string): boolean {
    if (isProtocolHeader(header)) return false
    const isExempt = this.visit.key.reload?.includes(header) || (this.shared && CREDENTIAL_HEADERS.includes(header))
    return isExempt || isOrdinaryHeader(header)
  }

  #judge(hasNewCookie: boolean): void {
    const storability = checkStorability(this.#headers, this.visit.config, this.#status, this.age)
    // A session makes the response that carries its cookie private.
    if (storability === 'private' && hasNewCookie) this.refusal ??= 'set-cookie'
    else if (typeof storability === 'string') this.refusal ??= storability
    else {
      this.lifetime = storability.lifetime
      this.shared &&= storability.shared
      if (hasNewCookie) this.refusal ??= 'set-cookie'
      this.refusal ??= this.#vary.includes('*') ? 'vary' : this.#checkSharing()
    }
  }

  #checkSharing(): string | undefined {
    if (this.shared) return undefined
    const { req, config, key } = this.visit
    const foundUserTooLate = this.#foundUserTooLate()
    if (key.hasCredentials) return 'credentials'
    // The response may show what has been put in the session behind the cache.
    if (!config.scope && hasSessionData(req)) return 'session'
    return foundUserTooLate ? 'credentials' : undefined
  }
}
