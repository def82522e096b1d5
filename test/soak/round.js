const { setTimeout: sleep } = require('node:timers/promises')
const { gate, until } = require('../support')
const { clock } = require('../support/kit-app')
const { call, perform } = require('./client')
const { readAgain } = require('./deletions')
const { opening } = require('./opening')
const { seeded } = require('./random')
const { traffic } = require('./traffic')

const CLIENTS_PER_GROUP = 32
/** How long the kit may take to serve again once Redis answers. */
const RECOVERY_MS = 2000
/** Each has a key of its own, so together they reach every shard of a Cluster. */
const PROBES = 8

let probes = 0

/** Resolves when every instance reaches every shard, and has closed all its circuit breakers. */
async function inService({ instances }, probeCount = PROBES) {
  const answers = async (instance) => (await call(instance, 'GET', `/outage/deny/probe-${probes++}`)).status === 200
  const isServing = async (instance) =>
    (await Promise.all(Array.from({ length: probeCount }, () => answers(instance)))).every(Boolean) &&
    (await call(instance, 'GET', '/breakers')).body.open === 0
  await until(async () => (await Promise.all(instances.map(isServing))).every(Boolean))
}

/** What the instances have told `onError` and the outage channel since the last call, their pauses and repeats. */
async function takeReports({ instances }) {
  const taken = { reports: [], pauses: [], repeats: [] }
  for (const instance of instances) {
    const { status, body } = await call(instance, 'GET', '/reports')
    if (status !== 200) throw new Error('An instance died by itself')
    for (const name in taken) for (const item of body[name]) taken[name].push({ ...item, instance: instance.child.pid })
  }
  return taken
}

/** Stops the round's watchers, and adds to each one's operation when its callback ran and when it was stopped. */
async function stopWatchers({ instances }, operations) {
  for (const instance of instances) {
    const { endedAt, stoppedAt } = (await call(instance, 'POST', '/unwatch')).body ?? {}
    for (const { watcher, instance: pid, body } of operations) {
      if (watcher && pid === instance.child.pid && body?.user)
        Object.assign(body, { endedAt: endedAt?.[watcher] ?? [], stoppedAt })
    }
  }
}

/** Runs traffic on names of its own, with at most one fault or condition in it, and resolves with its history. */
async function runRound(deployment, event) {
  const { groups, instances, nodes, round, roundSize, seed } = deployment
  const operations = []
  const [warm, sent] = [gate(), gate()]
  const send = async (instance, operation) => {
    operations.push(await perform(instance, operation))
    if (operations.length > roundSize / 5) warm.open()
    if (operations.length >= roundSize) sent.open()
    return operation
  }
  const world = { ...deployment, send, trafficSent: sent.pass(), slowMoves: [] }
  await opening(world)

  let isEventOver = !event
  let outageStart = Number.POSITIVE_INFINITY
  let recoveryMs = 0
  const runEvent = async () => {
    await warm.pass()
    if (event.outage) outageStart = clock()
    await event.run(world)
    const end = clock()
    await inService(world)
    recoveryMs = clock() - end
  }
  const runGroup = (_, group) => {
    const random = seeded(seed + round * groups + group)
    const { next, answered } = traffic(random, `${round}-${group}`)
    return Array.from({ length: CLIENTS_PER_GROUP }, async () => {
      while (operations.length < roundSize || !isEventOver) {
        const operation = await send(random.pick(instances), next())
        answered(operation)
        // Failures come at once, and would otherwise make up most of the history.
        if (operation.status >= 500) await sleep(100)
      }
    })
  }
  const eventOver = event && runEvent().finally(() => (isEventOver = true))
  await Promise.all([eventOver, ...Array.from({ length: groups }, runGroup).flat()])

  const settledAt = event?.isAudited ? await readAgain(world, operations) : undefined
  await event?.cleanUp?.(world)
  await stopWatchers(world, operations)
  await inService(world, 0)
  const { reports, pauses, repeats } = await takeReports(world)
  for (const { proxy } of nodes) proxy.sent.length = 0

  // A silence that no fault explains means that the machine gave Redis or a proxy no CPU.
  const starved = (await deployment.takeSilences()).filter(({ end }) => end < outageStart)
  const outages = starved.map(({ start, end }) => ({ start, end: end + RECOVERY_MS }))
  if (event?.outage) outages.push({ start: outageStart, end: clock() })
  const { losesData, killsInstance, fillsCache } = event ?? {}
  const { slowMoves, atRiskFrom } = world
  const survivors = instances.map(({ child }) => child.pid)
  // An idle connection may learn of a fault only in the next round.
  const mayRepeat = outages.length > 0 || deployment.hadOutage
  deployment.hadOutage = outages.length > 0
  const facts = {
    mayRepeat,
    isCluster: world.topology === 'cluster',
    fillsCache,
    atRiskFrom,
    settledAt,
    losesData,
    killsInstance,
    survivors,
    recoveryMs,
  }
  return { operations, reports, pauses, repeats, outages, starved, slowMoves, ...facts }
}

module.exports = { CLIENTS_PER_GROUP, inService, RECOVERY_MS, runRound, takeReports }
