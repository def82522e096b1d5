// Middleware that picks a language or a country can hand it on in ways that no watch sees, such as a closure or an
// AsyncLocalStorage. So the headers that it goes by are watched from the start of the request. That cannot be done for the
// address or the other ordinary headers: logs, limits, cors and compression read those of every request.
import type { IncomingHttpHeaders, IncomingMessage } from 'node:http'

const NAMES = [
  'accept-language',
  'cf-ipcountry',
  'cloudfront-viewer-country',
  'x-vercel-ip-country',
  'dnt',
  'save-data',
  'sec-gpc',
]
const WATCHED = Symbol('preferences')

interface Watched {
  [WATCHED]: { values: unknown[]; read: string[] }
}
type WatchedRequest = IncomingMessage & Partial<Watched>

/** All requests share these accessors, so that their headers keep one shape. */
const ACCESSORS = NAMES.map((name, index) => ({
  configurable: true,
  enumerable: true,
  get(this: Watched) {
    const { values, read } = this[WATCHED]
    if (!read.includes(name)) read.push(name)
    return values[index]
  },
  set(this: Watched, value: unknown) {
    this[WATCHED].values[index] = value
  },
}))

export function watchPreferences(req: WatchedRequest): void {
  const { headers } = req
  if (!Object.keys(headers).some((name) => NAMES.includes(name))) return
  const values: unknown[] = []
  // V8 makes a slow hash table of an object whose field turns into an accessor. But HTTP/2's headers cannot be replaced.
  const watched: IncomingHttpHeaders = req.httpVersionMajor === 2 ? headers : {}
  for (const name in headers) {
    const index = NAMES.indexOf(name)
    if (index < 0) watched[name] = headers[name]
    else {
      values[index] = headers[name]
      Object.defineProperty(watched, name, ACCESSORS[index] as PropertyDescriptor)
    }
  }
  req[WATCHED] = { values, read: [] }
  Object.defineProperty(watched, WATCHED, { value: req[WATCHED] })
  if (watched !== headers) req.headers = watched
}

/** The preferences that the request has, and that have been read. */
export function findReadPreferences(req: WatchedRequest): string[] {
  return req[WATCHED]?.read ?? []
}
