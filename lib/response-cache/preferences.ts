// Middleware that picks a language or a country can hand it on in ways that no watch sees, such as a closure or an
// AsyncLocalStorage. So the headers that it goes by are watched from the start of the request. That cannot be done for the
// address or the other ordinary headers: logs, limits, cors and compression read those of every request.
import type { IncomingMessage } from 'node:http'

const NAMES = [
  'accept-language',
  'cf-ipcountry',
  'cloudfront-viewer-country',
  'x-vercel-ip-country',
  'dnt',
  'save-data',
  'sec-gpc',
]
const READ = Symbol('preferences')
type WatchedRequest = IncomingMessage & { [READ]?: string[] }

/** The headers get no field of ours, not even a hidden one: `fetch` refuses an object that has a symbol as a key. */
export function watchPreferences(req: WatchedRequest): void {
  const { headers } = req
  for (const name of NAMES) {
    let value = headers[name]
    if (value === undefined) continue
    Object.defineProperty(headers, name, {
      get() {
        req[READ] ??= []
        if (!req[READ].includes(name)) req[READ].push(name)
        return value
      },
      set(newValue) {
        value = newValue
      },
    })
  }
}

/** The preferences that the request has, and that have been read. */
export function findReadPreferences(req: WatchedRequest): string[] {
  return req[READ] ?? []
}
