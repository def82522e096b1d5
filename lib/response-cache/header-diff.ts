import { type OutgoingHttpHeaders, type ServerResponse, STATUS_CODES } from 'node:http'
import { type Header, snapshotHeaders } from '../http/headers'
import { getStatusMessage, setStatus } from '../http/runtime'
import { parseVary } from './fields'
import type { HeadChanges } from './page'

/** The headers that belong to one connection (RFC 9111, section 3.1), and those that the cache handles separately. */
const NEVER_STORED = new Set(
  `connection keep-alive proxy-connection proxy-authenticate proxy-authentication-info proxy-authorization te
  transfer-encoding upgrade http2-settings age cache-tag content-length set-cookie vary`.split(/\s+/),
)

/**
 * Finds what the handler did to a response's headers. Only that is stored, because the headers of earlier middleware (a
 * request id, a rate limit) belong to one request. Create it just before the handler runs.
 */
export class HeaderDiff {
  /** In lower case. Comparing values is not enough: a handler may set a header to the value that it has in this request. */
  readonly setByHandler = new Set<string>()
  readonly #snapshot: OutgoingHttpHeaders

  constructor(readonly res: ServerResponse) {
    const snapshot = res.getHeaders()
    // Node adds to an array in place.
    for (const name in snapshot) if (Array.isArray(snapshot[name])) snapshot[name] = toArray(snapshot[name])
    this.#snapshot = snapshot
  }

  /** The values that a header had before the handler. */
  earlier(lowerName: string): string[] {
    return toArray(this.#snapshot[lowerName])
  }

  /** The request headers that the handler's output may depend on, in lower case. */
  getVary(): string[] {
    const vary = this.res.getHeader('vary')
    // The Vary of earlier middleware counts, since it may have picked a language for the handler. Its `Origin` does not:
    // that comes from cors, which sets its headers again on every hit.
    const isUnchanged = !this.setByHandler.has('vary') && `${this.earlier('vary')}` === `${vary}`
    return parseVary(vary).filter((name) => !isUnchanged || name !== 'origin')
  }

  getChanges(): HeadChanges {
    const { res } = this
    const hopByHop = parseVary(res.getHeader('connection'))
    const set: Header[] = []
    const append: Header[] = []
    for (const header of snapshotHeaders(res)) {
      const [name, value] = header
      const lowerName = name.toLowerCase()
      const earlier = this.earlier(lowerName)
      const values = toArray(value)
      const keepsEarlier = earlier.length > 0 && earlier.every((each, index) => each === values[index])
      if (keepsEarlier && values.length === earlier.length && !this.setByHandler.has(lowerName)) continue
      if (lowerName === 'vary') append.push(['Vary', values.join(', ')])
      if (NEVER_STORED.has(lowerName) || hopByHop.includes(lowerName)) continue
      if (keepsEarlier && values.length > earlier.length) append.push([name, values.slice(earlier.length)])
      else set.push(header)
    }
    const remove = Object.keys(this.#snapshot).filter((name) => !res.hasHeader(name))
    const statusMessage = getStatusMessage(res)
    const message = statusMessage === STATUS_CODES[res.statusCode] ? undefined : statusMessage
    return { status: res.statusCode, message, set, append, remove }
  }

  /** Restores the headers that the response had before the handler. The handler's cookies stay. */
  undo(): void {
    const { res } = this
    const { sendDate } = res
    setStatus(res, res.statusCode)
    for (const name of res.getHeaderNames()) if (name !== 'set-cookie') res.removeHeader(name)
    // Node takes the removal of a Date header as a wish to send none.
    res.sendDate = sendDate
    for (const [name, value = ''] of Object.entries(this.#snapshot))
      if (!res.hasHeader(name)) res.setHeader(name, value)
    this.setByHandler.clear()
  }
}

export function toArray(value: string | number | string[] | undefined): string[] {
  if (value === undefined) return []
  return Array.isArray(value) ? value.map(String) : [String(value)]
}
