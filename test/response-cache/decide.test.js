const { decide } = require('../../dist/response-cache/decide')

/** By default a page is fresh for 1000 ms, and may then be sent stale for 500 ms. */
function page({ ageMs = 0, fresh = 1000, shared = false, tags = ['tag'], variant = '' } = {}) {
  const head = { status: 200, vary: variant ? ['accept-language'] : [], variant, shared }
  return { ageMs, entry: { head, tags, lifetime: { fresh, whileRevalidate: fresh && 500, ifError: 0, keep: 60_000 } } }
}
const marker = (head) => ({ ageMs: 0, entry: { head } })
const NOTHING = { ageMs: 0 }

const HEAD = { method: 'HEAD' }
const NO_STORE = { headers: { 'cache-control': 'no-store' } }
const RANGE = { headers: { range: 'bytes=0-1' } }
const CREDENTIALS = { hasCredentials: true }
const RELOAD = { reload: [] }
const DETACHED = { isDetached: true }

// An expected decision is its action, its detail, and whether it has the page.
test.each([
  ['nothing stored', {}, NOTHING, 'load'],
  ['the last moment of stale-while-revalidate', {}, page({ ageMs: 1499 }), 'send page'],
  ['past stale-while-revalidate', {}, page({ ageMs: 1500 }), 'load page'],
  ['a page that lacks a tag', {}, page({ tags: ['other'] }), 'load'],
  ['a page that is never fresh', {}, page({ fresh: 0 }), 'try page'],
  ['the same variant', {}, page({ variant: 'mine' }), 'send page'],
  ['another variant', {}, page({ variant: 'theirs' }), 'select-variant'],

  ['a detached request and the last fresh moment', DETACHED, page({ ageMs: 999 }), 'send page'],
  ['a detached request and the first stale moment', DETACHED, page({ ageMs: 1000 }), 'load page'],

  ['credentials and nothing stored', CREDENTIALS, NOTHING, 'load'],
  ['credentials and a shared page', CREDENTIALS, page({ shared: true }), 'send page'],
  ['credentials and an unshared page', CREDENTIALS, page(), 'try'],

  ['HEAD and a stale page', HEAD, page({ ageMs: 1000 }), 'send page'],
  ['HEAD and an expired page', HEAD, page({ ageMs: 1500 }), 'pass head page'],
  ['a range and a stale page', RANGE, page({ ageMs: 1000 }), 'send page'],
  ['a range and an expired page', RANGE, page({ ageMs: 1500 }), 'pass range'],
  ['no-store and a stale page', NO_STORE, page({ ageMs: 1000 }), 'send page'],
  ['no-store and nothing stored', NO_STORE, NOTHING, 'pass no-store'],
  ['a reload and a fresh page', RELOAD, page(), 'try page'],
  ['a reload and nothing stored', RELOAD, NOTHING, 'try'],

  ['a marker for all', {}, marker('all'), 'try'],
  ['a marker for credentials, with them', CREDENTIALS, marker('credentials'), 'try'],
  ['a marker for credentials, without them', {}, marker('credentials'), 'load'],
])('%s', (_name, { method = 'GET', headers = {}, hasCredentials, reload, isDetached }, found, expected) => {
  const variantFor = (traits) => (traits.length ? 'mine' : '')
  const key = { tags: ['tag'], hasCredentials, reload }
  const decision = decide({ method, headers, key, isDetached, variantFor }, found)
  expect([decision.action, decision.detail, decision.page && 'page'].filter(Boolean).join(' ')).toBe(expected)
})
