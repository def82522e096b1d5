// An operation has `type`, `start`, `end` and `status` (0 if its process died). One that failed may have run, then or
// later, so it can excuse an answer but never demand one. The exception is a deletion, which its process repeats.

const succeeded = ({ status }) => status === 200
const wasRejected = ({ body }) => /^ERK_REDIS_/.test(body?.code)
const before = (first, second) => succeeded(first) && first.end < second.start
const mayPrecede = (first, second) => first.start < second.end
const overlap = (first, second) => first.start <= second.end && second.start <= first.end

const ofType = (operations, type) => operations.filter((operation) => operation.type === type)

/** A Map of lists. With it, a rule compares an operation with the few of its key, and not with the whole round. */
function groupBy(items, keyOf) {
  const groups = new Map()
  for (const item of items) {
    const key = keyOf(item)
    if (groups.has(key)) groups.get(key).push(item)
    else groups.set(key, [item])
  }
  return groups
}

/** Returns the test for whether an operation's instance reported a failure during it, or died before it could tell. */
function degradedIn({ reports, survivors }) {
  const byInstance = groupBy(reports, ({ instance }) => instance)
  return ({ instance, start, end }) =>
    !survivors.includes(instance) || Boolean(byInstance.get(instance)?.some(({ time }) => start <= time && time <= end))
}

/** The time during an operation in which Redis, a proxy or its instance was measured not to run. */
const lostMs = ({ starved, pauses }, operation) =>
  [...starved, ...pauses.filter(({ instance }) => instance === operation.instance)]
    .filter((period) => overlap(period, operation))
    .reduce((sum, { start, end }) => sum + end - start, 0)

/**
 * Returns the test for whether a read has to see a logout or an invalidation. One that Redis rejected, or acknowledged
 * in a failover that may lose it, binds its own process at once, and the others once it has had the time to repeat it.
 */
function bindsIn(history) {
  const { atRiskFrom = Number.POSITIVE_INFINITY, settledAt = Number.POSITIVE_INFINITY } = history
  return (deletion, read) => {
    if (deletion.end >= read.start || !(succeeded(deletion) || wasRejected(deletion))) return false
    if (deletion.instance === read.instance || (succeeded(deletion) && deletion.end < atRiskFrom)) return true
    return read.start >= settledAt
  }
}

/** Whether no call to Redis failed, and no key or process was lost. */
const isUndisturbed = ({ reports, losesData, killsInstance }) => !reports.length && !losesData && !killsInstance

module.exports = {
  before,
  bindsIn,
  wasRejected,
  degradedIn,
  groupBy,
  isUndisturbed,
  lostMs,
  mayPrecede,
  ofType,
  overlap,
  succeeded,
}
