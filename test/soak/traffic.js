const { ALGORITHMS } = require('../support/kit-app')
const { plan, planCall } = require('./plan')

/** After this many operations a group takes new names, so that its keys are cold and its limits unspent again. */
const OPERATIONS_PER_NAME_SET = 1500
const WAITS_MS = [0, 1, 5, 20]
const COSTS = [1, 1, 2, 5]
const VALUE_KINDS = ['value', 'late', 'local']
const INVALIDATED_KINDS = [...VALUE_KINDS, ...VALUE_KINDS, 'timed', 'wrapped']
const LIMITERS = [...ALGORITHMS, 'stacked', 'spread']

/** Random operations for one group of clients. The group uses few names, so that its requests collide. */
function traffic(random, group) {
  let planned = 0
  const name = (count) => `${group}.${Math.floor(planned / OPERATIONS_PER_NAME_SET)}-${random.below(count)}`
  const signIns = []
  const waitMs = () => random.pick(WAITS_MS)
  const cost = () => random.pick(COSTS)
  const kind = () => random.pick(VALUE_KINDS)

  const signIn = () => plan.signIn(name(12))
  const withSession = (planFor) => () => (signIns.length ? planFor(random.pick(signIns)) : signIn())
  // A clear reaches every group, and excuses one more load of each key.
  const means = () => (random.below(400) === 0 ? 'clear' : random.pick(['key', 'tag']))
  const choices = [
    [3, signIn],
    [1, () => plan.signInForToken(name(12))],
    [20, withSession(plan.read)],
    [2, withSession((session) => plan.watch(session, `${group}.${planned}`))],
    [8, withSession((session) => plan.read(session, `POST /note?wait=${waitMs()}`))],
    [3, withSession((session) => plan.read(session, random.pick(['GET /my/page', 'GET /my/scoped-page'])))],
    [5, withSession(plan.update)],
    [1, withSession(plan.rotate)],
    [1, withSession(plan.logout)],
    // A team is most of a group's users.
    [1, () => (random.below(8) === 0 ? plan.logoutBy : plan.logoutAll)(name(12))],
    [10, () => plan.limit(random.pick(LIMITERS), name(2), cost())],
    [44, () => planCall.consume(random.pick(ALGORITHMS), name(6), cost())],
    [8, () => planCall.reserve(random.pick(ALGORITHMS), name(1), cost(), random.below(7), waitMs())],
    [4, () => planCall.useSlot(name(1), random.pick(['none', 'short']), random.pick([5, 20, 50]))],
    // A page's query is part of its key.
    [10, () => plan.get('page', name(4), 'wait=5')],
    [4, () => plan.getAs(random.pick(['tenant', 'language']), name(2), random.pick(['de', 'en', 'fr']))],
    [4, () => plan.get('made', name(4))],
    [2, () => plan.get('streamed', name(8))],
    [1, () => plan.hangUp(name(8), 1 + random.below(30))],
    [1, () => plan.invalidate('page', name(2), means())],
    [60, () => planCall.getOrLoad(kind(), name(8), waitMs())],
    [2, () => planCall.getOrLoadMany(kind(), [name(8), name(8), name(8)], waitMs())],
    [4, () => planCall.getOrLoadTimed(name(2), waitMs())],
    [6, () => planCall.wrapped(name(2))],
    [10, () => planCall.get(kind(), name(8))],
    [1, () => planCall.set(kind(), name(5), planned)],
    [4, () => planCall.invalidate(random.pick(INVALIDATED_KINDS), name(5), means())],
  ].flatMap(([weight, choose]) => Array(weight).fill(choose))

  return {
    next() {
      planned++
      return random.pick(choices)()
    },
    /** Later operations use the latest ids, which come from sign-ins and rotations. */
    answered(operation) {
      if (operation.credentials && signIns.push(operation) > 20) signIns.shift()
    },
  }
}

module.exports = { traffic }
