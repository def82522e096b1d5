// Holds one round's history against the five promises.
//
// An operation has `type`, `start`, `end` and `status` (0 if its process died). One that failed may have run, then or
// later, so it can excuse an answer but never demand one.
const { LIMIT } = require('../support/kit-app')

/** A few Redis deadlines and a noisy machine, but less than a long freeze. */
const PATIENCE = 2500
/** A waiter also sits out the lease of a process that died. */
const CACHE_PATIENCE = 10_000

const succeeded = ({ status }) => status === 200
const before = (first, second) => succeeded(first) && first.end < second.start
const mayPrecede = (first, second) => first.start < second.end
const total = (operations) => operations.reduce((sum, { cost }) => sum + cost, 0)

function groups(operations, type, nameOf) {
  const found = new Map()
  for (const operation of operations.filter((candidate) => candidate.type === type)) {
    if (!found.has(nameOf(operation))) found.set(nameOf(operation), [])
    found.get(nameOf(operation)).push(operation)
  }
  return found.values()
}

function* logoutsAreFinal({ operations, lostData }) {
  const logouts = operations.filter(({ type }) => type === 'logout' || type === 'logout-all')
  for (const read of operations.filter((operation) => operation.type === 'read' && succeeded(operation))) {
    const { signIn } = read
    const related = logouts.filter((logout) => (logout.signIn ? logout.signIn === signIn : logout.user === signIn.user))
    const final = related.find((logout) => before(logout, read) && before(signIn, logout))
    if (read.body.user && final) yield ['a session came back', signIn, final, read]
    if (read.body.user && read.body.user !== signIn.user) yield ["another user's session was read", signIn, read]
    const excused = lostData || related.some((logout) => mayPrecede(logout, read) && !before(logout, signIn))
    if (!read.body.user && !excused) yield ['a user was signed out for no reason', signIn, read]
  }
}

function* limitsAreExact({ operations, lostData }) {
  for (const checks of groups(operations, 'limit', ({ name, key }) => name + key)) {
    const passed = checks.filter(succeeded)
    if (!lostData && total(passed) > LIMIT) yield [`${total(passed)} passed a limit of ${LIMIT}`, ...passed]
    for (const denial of checks.filter(({ status }) => status === 429)) {
      const spent = checks.filter((check) => check.status !== 429 && mayPrecede(check, denial))
      if (total(spent) + denial.cost <= LIMIT) yield ['a request that fitted was denied', ...spent, denial]
    }
  }
}

function covers({ means, key, kind }, get) {
  return means === 'clear' || (key === get.key && (means === 'tag' || kind === get.kind))
}

function* invalidationsAreFinal({ operations, wasDegraded }) {
  const invalidations = operations.filter(({ type }) => type === 'invalidate')
  for (const get of operations.filter((operation) => operation.type === 'get' && succeeded(operation))) {
    // The local tier hears of others' invalidations one message later.
    const binds = ({ kind, instance }) => get.kind !== 'local' || (kind === 'local' && instance === get.instance)
    const missed = invalidations.find(
      (invalidation) =>
        covers(invalidation, get) &&
        binds(invalidation) &&
        before(invalidation, get) &&
        get.body.began < invalidation.start,
    )
    if (missed && !wasDegraded(get)) yield ['a value outlived its invalidation', missed, get]
  }
}

function* oneLoadPerColdKey({ operations, calm }) {
  if (!calm) return
  const invalidations = operations.filter(({ type }) => type === 'invalidate')
  for (const gets of groups(operations.filter(succeeded), 'get', ({ kind, key }) => kind + key)) {
    // Any tag's invalidation discards a load whose tags are not known yet.
    const reasons = invalidations.filter(
      (one) => covers(one, gets[0]) || (gets[0].kind === 'late' && one.means === 'tag'),
    )
    const loads = [...new Map(gets.map((get) => [get.body.load, get])).values()]
    if (loads.length > 1 + reasons.length) yield [`${loads.length} loads of one key`, ...reasons, ...loads]
  }
}

function* nothingHangs({ operations }) {
  for (const operation of operations) {
    const { type, start, end, status, body } = operation
    if (end - start > (type === 'get' ? CACHE_PATIENCE : PATIENCE)) yield ['a request hung', operation]
    const refusedCall = ['invalidate', 'logout', 'logout-all'].includes(type) && /^ERK_REDIS_/.test(body?.code)
    const allowed = { get: [200], limit: [200, 429, 503] }[type] ?? [200, 503]
    if (status && !refusedCall && !allowed.includes(status)) yield ['an answer that no policy gives', operation]
  }
}

const PROMISES = [logoutsAreFinal, limitsAreExact, invalidationsAreFinal, oneLoadPerColdKey, nothingHangs]

/** The first broken promise of a round, with the operations that show it. */
function check(round) {
  for (const [index, violations] of PROMISES.entries()) {
    for (const [what, ...operations] of violations(round)) return { promise: index + 1, what, operations }
  }
}

module.exports = { check }
