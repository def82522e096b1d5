import { type OutgoingHttpHeaders, type ServerResponse, STATUS_CODES } from 'node:http'
import { type Head, type Header, listOf } from './page'

/** Those of one connection (RFC 9111, 3.1), and those that the cache works out for each answer. */
const NEVER_STORED = new Set(
  `connection keep-alive proxy-connection proxy-authenticate proxy-authentication-info te transfer-encoding upgrade
  age cache-status cache-tag content-length set-cookie vary`.split(/\s+/),
)

/** Tells what the handler does to a response's headers from what earlier middleware did, which is each request's own. */
export class HeaderChanges {
  readonly #before: Header[]
  /** Their values, by their names in lower case. */
  readonly #earlier = new Map<string, string[]>()
  /** A handler may set a header to the value that it happens to have for this request. */
  readonly #touched = new Set<string>()

  constructor(readonly res: ServerResponse) {
    this.#before = headersOf(res)
    for (const [name, value] of this.#before) this.#earlier.set(name.toLowerCase(), valuesOf(value))
    const { setHeader } = res
    const noteAndSet: typeof setHeader = (name, value) => {
      this.#touched.add(String(name).toLowerCase())
      return setHeader.call(res, name, value)
    }
    res.setHeader = noteAndSet
  }

  /** Whether the handler has set a cookie. */
  get cookie(): boolean {
    const now = valuesOf(copyOf(this.res.getHeader('set-cookie') ?? []))
    return now.some((cookie) => !this.#earlier.get('set-cookie')?.includes(cookie))
  }

  /** The request headers that the handler's output may depend on. */
  get vary(): string[] {
    const names = new Set(listOf(this.res.getHeader('vary')).map((name) => name.toLowerCase()))
    // Earlier middleware may pick a language for the handler. But one that names Origin is cors, which runs anew.
    const fromCors = !this.#touched.has('vary') && `${this.#earlier.get('vary')}` === `${this.res.getHeader('vary')}`
    if (fromCors) names.delete('origin')
    return [...names].sort()
  }

  get head(): Pick<Head, 'status' | 'message' | 'set' | 'append' | 'remove'> {
    const { res } = this
    const hopByHop = listOf(res.getHeader('connection')).map((name) => name.toLowerCase())
    const set: Header[] = []
    const append: Header[] = []
    for (const [name, value] of headersOf(res)) {
      const lower = name.toLowerCase()
      const earlier = this.#earlier.get(lower) ?? []
      const values = valuesOf(value)
      const kept = earlier.length > 0 && earlier.every((each, index) => each === values[index])
      if (kept && values.length === earlier.length && !this.#touched.has(lower)) continue
      if (lower === 'vary') append.push(['Vary', values.join(', ')])
      if (NEVER_STORED.has(lower) || hopByHop.includes(lower)) continue
      if (kept && values.length > earlier.length) append.push([name, values.slice(earlier.length)])
      else set.push([name, value])
    }
    const remove = this.#before.map(([name]) => name).filter((name) => !res.hasHeader(name))
    const message = res.statusMessage === STATUS_CODES[res.statusCode] ? undefined : res.statusMessage
    return { status: res.statusCode, message, set, append, remove }
  }

  /** Takes back all that the handler did, but for its cookies. */
  undo(): void {
    const { res } = this
    res.statusMessage = ''
    for (const name of res.getHeaderNames()) if (name !== 'set-cookie') res.removeHeader(name)
    for (const [name, value] of this.#before) if (!res.hasHeader(name)) res.setHeader(name, value)
    this.#touched.clear()
  }
}

/** A copy of the headers, with their names as they were written. */
export function headersOf(res: ServerResponse): Header[] {
  const names = (res as ServerResponse & { getRawHeaderNames(): string[] }).getRawHeaderNames()
  return names.map((name) => [name, copyOf(res.getHeader(name))])
}

function valuesOf(value: Header[1]): string[] {
  return typeof value === 'string' ? [value] : value
}

function copyOf(value: OutgoingHttpHeaders[string]): Header[1] {
  return Array.isArray(value) ? value.map(String) : String(value)
}
