import type { IncomingHttpHeaders } from 'node:http'
import type { Response } from 'express'
import { type LoadResult, tooLargeError } from '../../cache/core/store'
import { parseList } from '../../http/headers'
import { performance } from '../../shared/timers'
import { parseAge } from '../fields'
import type { CacheConfig } from '../options'
import { type CacheKey, hashVariant } from '../request/cache-key'
import { hasSessionData, watchMountOrder } from '../request/credentials'
import type { HeaderDiff } from './header-diff'
import type { LateHeaders } from './late-headers'
import { checkStorability, type NotStorable, notStorable, type Storability } from './storability'
import type { StoredHead } from './stored-response'

/** All that is stored of a response, except its body. */
export type Metadata = Omit<LoadResult, 'body'> & { head: StoredHead }
export type Checked = { storable: true; metadata: Metadata } | NotStorable

/**
 * Applies HTTP's rules to a response, and then the kit's own, which keep one user's response from reaching another.
 * Create it before the handler runs.
 */
export class ResponseCheck {
  readonly #startedAt = performance.now()
  readonly #foundUserTooLate: () => boolean
  /** In seconds. */
  #age = 0

  constructor(
    private readonly res: Response,
    private readonly config: CacheConfig,
    private readonly key: CacheKey,
    private readonly requestHeaders: IncomingHttpHeaders,
  ) {
    this.#foundUserTooLate = watchMountOrder(res.req, config)
  }

  /** Checks the head that the handler has made. `knownVary` is added to its `Vary`. */
  checkHead(diff: HeaderDiff, knownVary: string[] = []): Checked {
    const { res, config } = this
    // An upstream cache's Age counts from when the request was made (RFC 9111, section 4.2.3).
    const delay = Math.floor((performance.now() - this.#startedAt) / 1000)
    this.#age = res.hasHeader('Age') ? parseAge(res.getHeader('Age')) + delay : 0
    const storability = this.#checkSharing(res.statusCode, diff.hasNewCookie() ? 'set-cookie' : undefined)
    if (!storability.storable) return storability
    const vary = [...diff.getVary(), ...knownVary]
    if (vary.includes('*')) return notStorable('vary')
    const contentLength = Number(res.getHeader('Content-Length'))
    if (contentLength > config.maxSize) {
      config.store.redis.report(tooLargeError(contentLength, config.maxSize))
      return notStorable('too-large')
    }
    const { lifetime, shared } = storability
    const head = Object.assign(diff.getChanges(), this.#describeVariant(vary), { shared, age: this.#age })
    // Node would give each hit a new Date, and the response would look younger than it is (RFC 9110, section 6.6.1).
    if (res.sendDate && !res.hasHeader('Date')) head.set.push(['Date', new Date().toUTCString()])
    const lateTags = config.store.tagKeys(parseList(res.getHeader('Cache-Tag')))
    return { storable: true, metadata: { head, lifetime, lateTags } }
  }

  /** Checks again, since earlier middleware may add to the head, and a handler may find its user while it streams. */
  recheck(metadata: Metadata, late: LateHeaders): Checked {
    const { head } = metadata
    const storability = this.#checkSharing(head.status, late.findReasonNotToStore())
    if (!storability.storable) return storability
    const { vary, variant } = this.#describeVariant(head.vary.concat(late.getVary()))
    const shared = head.shared && storability.shared
    const { lifetime } = storability
    return { storable: true, metadata: { ...metadata, lifetime, head: { ...head, vary, variant, shared } } }
  }

  #checkSharing(status: number, reasonNotToStore: string | undefined): Storability {
    const { res, config } = this
    const storability = checkStorability(res, config, status, this.#age)
    if (!storability.storable) return storability
    if (reasonNotToStore) return notStorable(reasonNotToStore)
    if (storability.shared) return storability
    const foundUserTooLate = this.#foundUserTooLate()
    if (this.key.hasCredentials) return notStorable('credentials')
    // The response may show what has been put in the session behind the cache.
    if (!config.scope && hasSessionData(res.req)) return notStorable('session')
    return foundUserTooLate ? notStorable('credentials') : storability
  }

  #describeVariant(names: string[]): Pick<StoredHead, 'vary' | 'variant'> {
    const vary = [...new Set(names)].sort()
    return { vary, variant: hashVariant(vary, this.requestHeaders) }
  }
}
