const { Router } = require('express')
const { answerError, clock } = require('../../support/kit-app')

/** Users whose names differ only in their last character are a team, which `logoutBy` ends together. */
const teamOf = (user) => user?.slice(0, -1)

/** Runs `work` if somebody is signed in. Even a failure says who that was, and so that the work was asked for. */
const asUser = (work) => async (req, res) => {
  const user = req.session.userId
  try {
    res.json({ user, ...(user && (await work(req))) })
  } catch ({ status = 500, code, message }) {
    res.status(status).json({ user, code, message })
  }
}

/** Routes for the rest of the sessions' API, beside those of kit-app.js. */
function sessionRoutes(sessions, { pause }) {
  const stops = []
  let endedAt = {}
  const count = async ({ session }) => {
    await session.update((data) => {
      data.count = (data.count ?? 0) + 1
    })
    return { count: session.count }
  }
  const rotate = async (req) => {
    await req.session.rotate()
    return req.headers.authorization && { token: await sessions.token(req) }
  }
  const signOut = async (req) => {
    await pause(req)
    await req.session.destroy()
  }
  return Router()
    .post('/token/:user', sessions, (req, res, next) => {
      req.session.userId = req.params.user
      void sessions.token(req).then((token) => res.json({ token }), next)
    })
    .post('/count', sessions, asUser(count))
    .post('/rotate', sessions, asUser(rotate))
    .post('/sign-out', sessions, asUser(signOut))
    .post('/logout-team/:team', (req, res, next) => {
      void sessions.logoutBy('team', req.params.team).then(() => res.json({}), next)
    })
    .post('/watch/:id', sessions, (req, res) => {
      const user = req.session.userId
      const { id } = req.params
      if (user) stops.push(sessions.watch(req, () => (endedAt[id] = [...(endedAt[id] ?? []), clock()])))
      res.json({ user })
    })
    .post('/unwatch', (_req, res) => {
      for (const stop of stops.splice(0)) stop()
      res.json({ endedAt, stoppedAt: clock() })
      endedAt = {}
    })
    .use(answerError)
}

module.exports = { sessionRoutes, teamOf }
