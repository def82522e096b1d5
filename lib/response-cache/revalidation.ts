// Asks the handler whether a stale response is still good (RFC 9111, section 4.3).
import type { IncomingHttpHeaders } from 'node:http'
import type { HeaderDiff } from './header-diff'
import { applyChanges, findHeader, type Page } from './page'

/** Each conditional request header, with the response header that supplies its value. */
const VALIDATORS = Object.entries({ 'if-none-match': 'etag', 'if-modified-since': 'last-modified' })

/** Replaces the client's validators with those of the stored response. Without a stored response, it removes them. */
export function setValidators(requestHeaders: IncomingHttpHeaders, stored: Page | undefined): void {
  for (const [condition, validator] of VALIDATORS) {
    const value = stored && findHeader(stored.head, validator)
    if (value) requestHeaders[condition] = value
    else if (Object.hasOwn(requestHeaders, condition)) delete requestHeaders[condition]
  }
}

/**
 * Turns the handler's 304 into the stored response, updated with the headers of the 304 (RFC 9111, section 4.3.4). Returns
 * false, and updates nothing, if the 304 has the ETag of another version.
 */
export function freshen(diff: HeaderDiff, { head, size }: Page): boolean {
  const { res } = diff
  const update = diff.getChanges()
  const unstored = ['Cache-Tag', 'Age'].map((name) => [name, res.getHeader(name)] as const)
  const [storedTag, newTag] = [head, update].map((changes) => findHeader(changes, 'etag')?.replace(/^W\//, ''))
  const isSameVersion = !storedTag || !newTag || storedTag === newTag
  diff.undo()
  applyChanges(res, { ...head, set: head.set.filter(([name]) => name.toLowerCase() !== 'date') })
  if (head.status !== 204) res.setHeader('Content-Length', size)
  // They are the page's own, even where earlier middleware has set the same value.
  for (const [name] of [...head.set, ...head.append, ...update.set]) diff.setByHandler.set(name.toLowerCase(), name)
  if (!isSameVersion) return false
  applyChanges(res, {
    ...head,
    // The stored body stays, so the headers that say how to read it must stay too.
    set: update.set.filter(([name]) => !/^content-(type|encoding|range)$/i.test(name)),
    append: update.append.filter(([name]) => name === 'Vary'),
    remove: [],
  })
  for (const [name, value] of unstored) if (value) res.setHeader(name, value)
  return true
}
