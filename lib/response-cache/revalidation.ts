import type { IncomingHttpHeaders } from 'node:http'
import type { HeaderChanges } from './changes'
import { applyHead, type Page } from './page'

const VALIDATORS = { 'if-none-match': 'etag', 'if-modified-since': 'last-modified' }

/** Puts the page's validators, or none, in place of the client's. */
export function askFor(headers: IncomingHttpHeaders, page: Page | undefined): void {
  for (const [condition, validator] of Object.entries(VALIDATORS)) {
    const header = page?.head.set.find(([name]) => name.toLowerCase() === validator)
    if (header) headers[condition] = `${header[1]}`
    else delete headers[condition]
  }
}

/** Turns the handler's 304 into the stored response, with the headers that the 304 brought (RFC 9111, 3.2). */
export function confirm(changes: HeaderChanges, { head, body }: Page): void {
  const { res, head: update } = changes
  const tags = res.getHeader('Cache-Tag')
  changes.undo()
  applyHead(res, { ...head, set: head.set.filter(([name]) => name.toLowerCase() !== 'date') })
  const set = update.set.filter(([name]) => !/^content-(type|encoding)$/i.test(name))
  applyHead(res, { ...head, set, remove: [], append: update.append.filter(([name]) => name === 'Vary') })
  if (tags) res.setHeader('Cache-Tag', tags)
  if (head.status !== 204) res.setHeader('Content-Length', body.length)
}
