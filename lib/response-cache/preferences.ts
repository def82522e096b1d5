// Middleware that picks a language or a country can hand it on in ways that no watch sees, such as a closure or an
// AsyncLocalStorage. So the headers that it goes by are watched from the start of the request. That cannot be done for the
// address or the other ordinary headers: logs, limits, cors and compression read those of every request.
import type { IncomingHttpHeaders, IncomingMessage } from 'node:http'

const PREFERENCES = 'accept-language cf-ipcountry cloudfront-viewer-country x-vercel-ip-country dnt save-data sec-gpc'
const WATCHED = Symbol('preferences')

interface Watched {
  [WATCHED]: { values: IncomingHttpHeaders; read: string[] }
}
type WatchedRequest = IncomingMessage & Partial<Watched>

/** All requests share these accessors, so that their headers keep one shape. */
const ACCESSORS = PREFERENCES.split(' ').map((name) => ({
  name,
  configurable: true,
  enumerable: true,
  get(this: Watched) {
    const { values, read } = this[WATCHED]
    if (!read.includes(name)) read.push(name)
    return values[name]
  },
  set(this: Watched, value: string) {
    this[WATCHED].values[name] = value
  },
}))

export function watchPreferences(req: WatchedRequest): void {
  const { headers } = req
  for (const accessor of ACCESSORS) {
    const value = headers[accessor.name]
    if (value === undefined) continue
    if (!req[WATCHED]) {
      req[WATCHED] = { values: {}, read: [] }
      Object.defineProperty(headers, WATCHED, { value: req[WATCHED] })
    }
    req[WATCHED].values[accessor.name] = value
    Object.defineProperty(headers, accessor.name, accessor)
  }
}

/** The preferences that the request has, and that have been read. */
export function findReadPreferences(req: WatchedRequest): string[] {
  return req[WATCHED]?.read ?? []
}
