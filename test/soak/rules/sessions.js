const { teamOf } = require('../app/session-routes')
const { before, bindsIn, groupBy, lostMs, mayPrecede, ofType, overlap, succeeded } = require('./history')

/** The second that `watch` promises, and half as much again for a machine that has no idle CPU. */
const WATCH_PATIENCE_MS = 1500

// An operation's `signIn` is the one that gave it its id: a sign-in, or a rotation, which has a `signIn` of its own.
const firstSignIn = (signIn) => (signIn.signIn ? firstSignIn(signIn.signIn) : signIn)
const ledTo = (rotation, signIn) => Boolean(signIn) && (rotation === signIn || ledTo(rotation, signIn.signIn))

/** The operations of each session, through all its ids, by the sign-in that began it. */
const bySession = (operations) =>
  groupBy(
    operations.filter(({ signIn }) => signIn),
    ({ signIn }) => firstSignIn(signIn),
  )

/** `mayHaveEnded({ end })` says whether the session can have ended by that time. */
function* watcherIsExact(history, watch, logouts, mayHaveEnded) {
  const { endedAt, stoppedAt } = watch.body
  if (endedAt.length > 1) yield ['a watcher was called twice', watch]
  if (endedAt.length && !mayHaveEnded({ end: endedAt[0] }))
    yield ['a watcher ended a live session', watch.signIn, watch]

  const [logout] = logouts.filter(succeeded).sort((a, b) => a.end - b.end)
  if (!logout || history.losesData) return
  const waiting = { instance: watch.instance, start: Math.max(logout.end, watch.end), end: endedAt[0] ?? stoppedAt }
  const isLate = waiting.end - waiting.start - lostMs(history, waiting) > WATCH_PATIENCE_MS
  if (isLate && !history.outages.some((outage) => overlap(outage, waiting)))
    yield ['a watcher missed a logout', logout, watch]
}

function* logoutsAreFinal(history) {
  const { operations, losesData } = history
  const binds = bindsIn(history)
  const byUser = groupBy(ofType(operations, 'logout-all'), ({ user }) => user)
  const byTeam = groupBy(ofType(operations, 'logout-by'), ({ team }) => team)
  for (const [first, uses] of bySession(operations)) {
    const forMany = [...(byUser.get(first.user) ?? []), ...(byTeam.get(teamOf(first.user)) ?? [])]
    const [signOuts, rotations] = [ofType(uses, 'logout'), uses.filter(({ rotates }) => rotates)]
    // A request that found nobody signed in has asked for nothing.
    const foundUser = ({ body }) => body?.user
    const certain = [...signOuts.filter(foundUser), ...forMany.filter((logout) => first.end < logout.start)]
    const possible = [...signOuts, ...forMany.filter((logout) => !before(logout, first))]

    for (const read of ofType(uses, 'read')) {
      const { signIn, status, body } = read
      const replacements = rotations.filter((one) => one !== read && !ledTo(one, signIn))
      const mayHaveEnded = (by) => losesData || [...possible, ...replacements].some((one) => mayPrecede(one, by))
      const isRefused = status === 401 || status === 409
      if ((isRefused || (succeeded(read) && !body.user)) && !mayHaveEnded(read))
        yield ['a user was signed out for no reason', signIn, read]
      if (!succeeded(read) || !body.user) continue

      const final = certain.find((logout) => binds(logout, read))
      if (final) yield ['a session came back', first, ...rotations, final, read]
      const rotation = replacements.find((one) => one.signIn === signIn && one.credentials && binds(one, read))
      if (rotation) yield ['an id outlived its rotation', signIn, rotation, read]
      if (body.stoppedAt) yield* watcherIsExact(history, read, certain, mayHaveEnded)
    }
  }
}

module.exports = { bySession, logoutsAreFinal, WATCH_PATIENCE_MS }
