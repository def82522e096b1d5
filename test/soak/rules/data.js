const { findGets } = require('./caches')
const { before, mayPrecede, ofType, succeeded } = require('./history')
const { bySession } = require('./sessions')

/** No fault excuses this. */
function* nobodySeesAnothersData({ operations }) {
  for (const [signIn, uses] of bySession(operations)) {
    for (const use of uses)
      if (use.body?.user && use.body.user !== signIn.user) yield ["another user's data was shown", signIn, use]
  }
  for (const get of findGets(operations)) {
    if (get.call && get.body.key !== get.key) yield ["another key's value was returned", get]
    if (get.body.viewer !== get.viewer) yield [`${get.viewer} was shown another's page`, get]
  }
}

/** Each `update` adds 1 to its session's count, and answers with the sum. */
function* updatesAreAtomic({ operations, losesData }) {
  for (const uses of bySession(operations).values()) {
    const updates = uses.filter(({ counts }) => counts)
    const rotations = uses.filter(({ rotates }) => rotates)
    const applied = updates.filter((update) => succeeded(update) && update.body.user)
    for (const update of applied) {
      const { count } = update.body
      const earlier = updates.filter((one) => mayPrecede(one, update))
      if (!(count <= earlier.length)) yield ['an update was applied twice', ...earlier]
      const clashes = (one) => one.body.count === count || (before(one, update) && one.body.count > count)
      const lost = applied.find((one) => one !== update && clashes(one))
      if (lost && !losesData) yield ['an update was lost', ...rotations, lost, update]
    }
  }
}

function* dataStaysWhole(history) {
  yield* updatesAreAtomic(history)
  for (const get of ofType(history.operations, 'get'))
    if (get.body?.isCutShort) yield ['a page that was cut short for one client was sent to another', get]
}

module.exports = { dataStaysWhole, nobodySeesAnothersData }
