const { findGets } = require('./caches')
const { before, mayPrecede, ofType, overlap, succeeded } = require('./history')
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

/**
 * Whether the id that `signIn` gave holds what `update` wrote. A double click on `rotate` gives two ids, each with its own
 * copy of the data, and the second copy is made from what its request had loaded.
 */
function holds(signIn, update, rotations) {
  if (signIn === update.signIn) return true
  if (!signIn.rotates) return false
  const isDoubleClick = rotations.some((one) => one !== signIn && one.signIn === signIn.signIn && overlap(one, signIn))
  return (!isDoubleClick || before(update, signIn)) && holds(signIn.signIn, update, rotations)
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
      const lost = applied.find((one) => one !== update && clashes(one) && holds(update.signIn, one, rotations))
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
