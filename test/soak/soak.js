const { check, isUndisturbed } = require('./checker')
const { call } = require('./client')
const { CONDITIONS } = require('./conditions')
const { deploy, findMasters } = require('./deployment')
const { FAULTS } = require('./faults')
const { seeded } = require('./random')
const { CLIENTS_PER_GROUP, inService, runRound, takeReports } = require('./round')

const ROUNDS_PER_CLEANUP = 20

/** Returns the function that names the next event: each of `events` once, and then one at random by its weight. */
function schedule(events, random) {
  const due = Object.keys(events)
  const weighted = due.flatMap((name) => Array(events[name].weight).fill(name))
  return { due, next: () => due.shift() ?? random.pick(weighted) }
}

/** Measures the first instance's heap, and empties Redis of the keys that earlier rounds have left. */
async function cleanUp({ instances, nodes }, summary) {
  summary.heapBytes.push((await call(instances[0], 'GET', '/heap')).body.bytes)
  for (const { admin } of await findMasters(nodes)) await admin.flushall('ASYNC')
}

function addToSummary(summary, history) {
  summary.operations += history.operations.length
  summary.failed += history.operations.filter(({ status }) => !status || status >= 500).length
  summary.rounds++
  summary.undisturbedRounds += isUndisturbed(history)
  summary.starvedRounds += history.starved.length > 0
  summary.slowestRecoveryMs = Math.max(summary.slowestRecoveryMs, Math.round(history.recoveryMs))
}

/**
 * Runs rounds until `operations` are done and every fault and condition has had one, or until a rule breaks. Rounds
 * take turns: a calm one, one under a condition, and one with a fault. `only` names the faults and conditions to use.
 */
async function soak({ topology, operations, seed, bug, only, groups = 1, roundSize = 1000 * groups, onRound }) {
  const random = seeded(seed)
  const world = {
    ...(await deploy(topology, groups * CLIENTS_PER_GROUP, bug)),
    seed,
    groups,
    roundSize,
    random,
    round: 0,
  }
  const counts = { operations: 0, failed: 0, rounds: 0, undisturbedRounds: 0, starvedRounds: 0, slowestRecoveryMs: 0 }
  const summary = { ...counts, conditions: {}, faults: {}, heapBytes: [] }
  const events = { ...CONDITIONS[topology], ...FAULTS[topology] }
  const turns = [
    [CONDITIONS[topology], summary.conditions],
    [FAULTS[topology], summary.faults],
  ].map(([all, tally]) => {
    const chosen = Object.entries(all).filter(([name]) => only?.includes(name) ?? true)
    return { ...schedule(Object.fromEntries(chosen), random), tally, isEmpty: chosen.length === 0 }
  })
  await inService(world)
  await takeReports(world)

  const findDue = () => turns.find(({ due }) => due.length)
  while (summary.operations < operations || findDue()) {
    const turn = summary.operations < operations ? turns[(world.round % 3) - 1] : findDue()
    const event = turn && !turn.isEmpty ? turn.next() : undefined
    world.round++
    const history = await runRound(world, events[event])
    const violation = check(history)
    if (violation) return { ...summary, violation: { ...violation, seed, round: world.round, event } }

    addToSummary(summary, history)
    if (event) turn.tally[event] = (turn.tally[event] ?? 0) + 1
    if (world.round % ROUNDS_PER_CLEANUP === 0) await cleanUp(world, summary)
    onRound?.(summary, history, event)
  }
  return summary
}

function describeStep({
  type,
  means,
  time,
  code,
  message,
  start,
  end,
  instance,
  call,
  request = call?.join(' '),
  status,
  body,
}) {
  if (type === 'repeat')
    return [`${start.toFixed(1)}–${end.toFixed(1)}`, `pid ${instance}`, `repeat by ${means}`].join('  ')
  if (!request) return [time.toFixed(1), `pid ${instance}`, type, code, message].join('  ')
  return [`${start.toFixed(1)}–${end.toFixed(1)}`, `pid ${instance}`, request, status, JSON.stringify(body)].join('  ')
}

function describeViolation({ rule, what, seed, round, event = 'calm', steps }) {
  return [`Rule ${rule} broke: ${what} (seed ${seed}, round ${round}, ${event})`, ...steps.map(describeStep)].join(
    '\n  ',
  )
}

module.exports = { describeViolation, soak }
