const { VIEWER_HEADERS } = require('./app/page-routes')
const { teamOf } = require('./app/session-routes')

/** Each kind of operation, with the fields that the checker reads. */
const plan = {
  signIn: (user) => ({ type: 'sign-in', user, request: `POST /sign-in/${user}` }),
  signInForToken: (user) => ({ type: 'sign-in', user, request: `POST /token/${user}` }),
  watch: (signIn, watcher) => ({ type: 'read', signIn, watcher, request: `POST /watch/${watcher}` }),
  read: (signIn, request = 'GET /me') => ({ type: 'read', signIn, request }),
  update: (signIn) => ({ type: 'read', signIn, counts: true, request: 'POST /count' }),
  rotate: (signIn) => ({ type: 'read', signIn, rotates: true, request: 'POST /rotate' }),
  logout: (signIn, query = '') => ({ type: 'logout', signIn, request: `POST /sign-out?${query}` }),
  logoutBy: (user) => ({ type: 'logout-by', team: teamOf(user), request: `POST /logout-team/${teamOf(user)}` }),
  logoutAll: (user) => ({ type: 'logout-all', user, request: `POST /logout-all/${user}` }),
  limit: (name, key, cost) => ({ type: 'limit', name, key, cost, request: `GET /limit/${name}/${key}?cost=${cost}` }),
  get: (kind, key, query = '') => ({ type: 'get', kind, key, request: `GET /cached/${kind}/${key}?${query}` }),
  getAs: (kind, key, viewer) => ({ ...plan.get(kind, key), viewer, headers: [VIEWER_HEADERS[kind], viewer] }),
  hangUp: (key, patienceMs) => ({ ...plan.get('streamed', key), type: 'hang-up', patienceMs }),
  invalidate: (kind, key, means) => ({
    type: 'invalidate',
    kind,
    key,
    means,
    request: `POST /invalidate/${kind}/${key}/by/${means}`,
  }),
}

/** The same for the operations that need no HTTP request. app/calls.js runs them. */
const planCall = {
  consume: (algorithm, key, cost) => ({
    type: 'limit',
    name: `plain-${algorithm}`,
    key,
    cost,
    call: ['consume', algorithm, key, cost],
  }),
  reserve: (algorithm, key, cost, realCost, waitMs) => ({
    type: 'reserve',
    algorithm,
    key,
    cost,
    realCost,
    call: ['reserve', algorithm, key, cost, realCost, waitMs],
  }),
  useSlot: (key, wait, workMs) => ({ type: 'slot', key, wait, call: ['useSlot', key, wait, workMs] }),
  keepSlot: (key) => ({ type: 'slot', key, call: ['keepSlot', key] }),
  getOrLoad: (kind, key, waitMs) => ({ type: 'get', kind, key, call: ['getOrLoad', kind, key, waitMs] }),
  getOrLoadMany: (kind, keys, waitMs) => ({ type: 'get', kind, keys, call: ['getOrLoadMany', kind, keys, waitMs] }),
  getOrLoadTimed: (key, waitMs) => ({ type: 'get', kind: 'timed', key, call: ['getOrLoadTimed', key, waitMs] }),
  wrapped: (key) => ({ type: 'get', kind: 'wrapped', key, call: ['wrapped', key] }),
  get: (kind, key) => ({ type: 'get', kind, key, mayMiss: true, call: ['get', kind, key] }),
  // A set ends every earlier value of its key, as an invalidation does.
  set: (kind, key, id) => ({ type: 'invalidate', kind, key, means: 'key', id, call: ['set', kind, key, id] }),
  invalidate: (kind, key, means) => ({ type: 'invalidate', kind, key, means, call: ['invalidate', kind, key, means] }),
}

module.exports = { plan, planCall }
