import { type ServerResponse, STATUS_CODES } from 'node:http'
import { type Header, HeaderSnapshot } from '../http/headers'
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
  /**
   * The handler's spelling of each name. Comparing values is not enough: a handler may set a header to the value that it
   * has in this request.
   */
  readonly setByHandler = new Map<string, string>()
  readonly #before: HeaderSnapshot

  constructor(readonly res: ServerResponse) {
    this.#before = new HeaderSnapshot(res)
  }

  /** The values that a header had before the handler. */
  earlier(lowerName: string): string[] {
    return toArray(this.#before.get(lowerName))
  }

  /** The request headers that the handler's output may depend on, in lower case. */
  getVary(): string[] {
    const vary = this.res.getHeader('vary')
    if (vary === undefined) return []
    // The Vary of earlier middleware counts, since it may have picked a language for the handler. Its `Origin` does not:
    // that comes from cors, which sets its headers again on every hit.
    const isUnchanged = !this.setByHandler.has('vary') && `${this.earlier('vary')}` === `${vary}`
    return parseVary(vary).filter((name) => !isUnchanged || name !== 'origin')
  }

  getChanges(headers = new HeaderSnapshot(this.res)): HeadChanges {
    const { res } = this
    const hopByHop = parseVary(headers.get('connection'))
    const set: Header[] = []
    const append: Header[] = []
    for (const name of headers.names) {
      const value = headers.get(name) ?? ''
      const added = findAddedValues(this.#before.get(name), value)
      const spelling = this.setByHandler.get(name)
      if (added?.length === 0 && !spelling) continue
      if (name === 'vary') append.push(['Vary', toArray(value).join(', ')])
      if (NEVER_STORED.has(name) || hopByHop.includes(name)) continue
      if (added?.length) append.push([spelling ?? name, added])
      else set.push([spelling ?? name, value])
    }
    const remove = this.#before.names.filter((name) => !headers.names.includes(name))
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
    for (const name of this.#before.names) if (!res.hasHeader(name)) res.setHeader(name, this.#before.get(name) ?? '')
    this.setByHandler.clear()
  }
}

/** The values that follow the earlier ones. Undefined if there were none, or if those have changed. */
function findAddedValues(before: Header[1] | undefined, now: Header[1]): string[] | undefined {
  if (before === undefined) return undefined
  const [earlier, values] = [toArray(before), toArray(now)]
  const keepsEarlier = earlier.length > 0 && earlier.every((each, index) => each === values[index])
  return keepsEarlier ? values.slice(earlier.length) : undefined
}

export function toArray(value: string | number | string[] | undefined): string[] {
  if (value === undefined) return []
  return Array.isArray(value) ? value.map(String) : [String(value)]
}
