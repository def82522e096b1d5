const { TIMEOUT_MS } = require('../deployment')
const { lostMs, overlap, wasRejected } = require('./history')

/** A few Redis deadlines and a noisy machine, but less than a long freeze. */
const PATIENCE_MS = 2500
/** A waiter also sits out the lease of a process that died, or that lost Redis before it could release it. */
const WAITER_PATIENCE_MS = 10_000

const STATUSES = {
  read: [200, 401, 409, 503],
  'hang-up': [499],
  get: [200],
  limit: [200, 429, 503],
  reserve: [200, 429, 503],
  slot: [200, 429, 503],
}
/** These reject when Redis fails, and the app answers 500. */
const PLAIN_CALLS = ['invalidate', 'logout', 'logout-all', 'logout-by']

function* nothingHangs(history) {
  for (const operation of history.operations) {
    const { type, start, end, status } = operation
    const mayWait = type === 'get' || operation.wait === 'long' || operation.request?.startsWith('GET /my/')
    const patienceMs = mayWait ? WAITER_PATIENCE_MS : PATIENCE_MS
    if (end - start > patienceMs && end - start - lostMs(history, operation) > patienceMs)
      yield ['a request hung', operation]
    if (!status || (STATUSES[type] ?? [200, 503]).includes(status)) continue
    const isRefusedCall = PLAIN_CALLS.includes(type) && wasRejected(operation)
    if (!isRefusedCall) yield ['an answer that no policy gives', operation]
  }
}

/** Every outage policy tells `onError`, so the reports show those that the answers hide. */
function* healthyRedisIsUsed({ operations, reports, outages, slowMoves, fillsCache }) {
  const isDuring = (periods, span) => periods.some((period) => overlap(period, span))
  // Cluster refuses some calls for as long as their slot is moving. Such a call fails alone, and opens no breaker.
  const metSlowMove = (span, message) => isDuring(slowMoves, span) && /slot is being moved/.test(message)

  const unexplained = reports.filter(({ type, time, code, message }) => {
    if (fillsCache && code === 'ERK_CACHE_FULL') return false
    const span = { start: time - TIMEOUT_MS, end: time }
    return !isDuring(outages, span) && !(type === 'onError' && metSlowMove(span, message))
  })
  const failed = operations.filter((one) => one.status >= 500 && !isDuring(outages, one) && !isDuring(slowMoves, one))
  if (unexplained.length || failed.length) {
    const what = `${failed.length} failed requests and ${unexplained.length} reports while Redis was healthy`
    yield [what, ...unexplained.slice(0, 10), ...failed.slice(0, 10)]
  }
}

module.exports = { healthyRedisIsUsed, nothingHangs }
