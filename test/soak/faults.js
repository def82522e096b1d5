// Each fault's `run` resolves when it is over. `outage` says that calls to Redis may fail meanwhile, and `losesData`
// that Redis forgets keys. After one that `isAudited`, all that was deleted is read again. Faults that leave the CPU idle for long have a low `weight`, and so are picked less often.
const { setTimeout: sleep } = require('node:timers/promises')
const { startRedis, until } = require('../support')
const { clock } = require('../support/kit-app')
const { SLOTS } = require('./app/limit-calls')
const { prepareDeletions } = require('./deletions')
const { findMasters, liveKeys, roleOf } = require('./deployment')
const { planCall } = require('./plan')

const anyMaster = async ({ nodes, random }) => random.pick(await findMasters(nodes))

async function freeze(world, milliseconds) {
  const { child } = await anyMaster(world)
  child.kill('SIGSTOP')
  await sleep(milliseconds)
  child.kill('SIGCONT')
}

async function dropConnections(world) {
  const { admin } = await anyMaster(world)
  for (const type of ['normal', 'pubsub']) await admin.client('KILL', 'TYPE', type)
}

async function flushScripts(world) {
  await (await anyMaster(world)).admin.script('FLUSH')
}

async function fillMemory(world) {
  const { admin } = await anyMaster(world)
  await admin.config('SET', 'maxmemory', 1)
  await sleep(150)
  await admin.config('SET', 'maxmemory', 0)
}

async function evict(world) {
  const master = await anyMaster(world)
  const keys = liveKeys(master).filter(() => world.random.below(3) === 0)
  // A key may have been sent to a node that no longer has its slot.
  await Promise.allSettled(keys.map((key) => master.admin.del(key)))
}

/** The victim dies with all the slots of one key. The first instance is spared, so that its heap can be watched. */
async function killInstance({ random, instances, round, send, startApp }) {
  const [victim] = instances.splice(1 + random.below(instances.length - 1), 1)
  const key = `${round}-killed`
  const kept = await Promise.all(Array.from({ length: SLOTS }, () => send(victim, planCall.keepSlot(key))))
  const waiting = send(instances[0], planCall.useSlot(key, 'long', 0))
  await sleep(50)
  for (const { body } of kept) if (body?.enteredAt) body.leftAt = clock()
  await victim.kill()
  instances.push(await startApp())
  await waiting
}

async function restartEmpty({ nodes: [node] }) {
  await node.stop()
  await sleep(300)
  Object.assign(node, await startRedis({ port: node.port }))
}

/** An operator's failover waits for the replica to catch up, so it loses nothing. */
async function failOver({ nodes }) {
  const masters = await findMasters(nodes)
  const replicas = nodes.filter((node) => !masters.includes(node))
  const [replica] = replicas.sort((a, b) => (a.electedAt ?? 0) - (b.electedAt ?? 0))
  const [, , masterPort] = await replica.admin.role()
  const master = nodes.find(({ port }) => port === masterPort)
  // For four node timeouts Redis counts a replica's old votes again: it wins with an old epoch, and is deposed.
  const [, nodeTimeout] = await replica.admin.config('GET', 'cluster-node-timeout')
  await sleep(Math.max(0, (replica.electedAt ?? 0) + 4 * nodeTimeout + 1000 - Date.now()))
  await replica.admin.cluster('FAILOVER')
  await until(async () => (await roleOf(replica)) === 'master' && (await master.admin.role())[3] === 'connected')
  replica.electedAt = Date.now()
}

/** No instance reaches Redis, so every logout and invalidation is rejected. */
async function cutOff(world) {
  const runDeletions = await prepareDeletions(world)
  for (const { proxy } of world.nodes) proxy.cut()
  await Promise.all([runDeletions(), sleep(500)])
  for (const { proxy } of world.nodes) proxy.restore()
}

/** Sentinel promotes the replica at once, and tells the clients a second later. What they write meanwhile is lost. */
async function failOverBySentinel(world) {
  const { nodes, sentinel } = world
  const [master] = await findMasters(nodes)
  const replica = nodes.find((node) => node !== master)
  const runDeletions = await prepareDeletions(world)
  world.atRiskFrom = clock()
  await master.admin.set('replicated', 1)
  await until(() => master.admin.wait(1, 100))
  await until(() => sentinel.sentinel('FAILOVER', 'main'))
  await until(async () => (await roleOf(replica)) === 'master')
  await runDeletions()
  await until(async () => (await sentinel.sentinel('MASTER', 'main')).includes(`${replica.port}`))
}

/** Sentinel takes some ten seconds to make a replica of the old master. */
async function untilOldMasterFollows({ nodes }) {
  const follows = async ({ admin }) => (await admin.role())[3] === 'connected'
  await until(async () => (await Promise.all(nodes.map(follows))).includes(true), 60_000)
}

const ANYWHERE = {
  'cut off': { weight: 2, outage: true, isAudited: true, run: cutOff },
  'short freeze': { weight: 6, outage: true, run: (world) => freeze(world, 100 + world.random.below(900)) },
  'long freeze': { weight: 1, outage: true, run: (world) => freeze(world, 3500) },
  'dropped connections': { weight: 10, outage: true, run: dropConnections },
  'flushed scripts': { weight: 5, run: flushScripts },
  'out of memory': { weight: 6, outage: true, run: fillMemory },
  eviction: { weight: 8, losesData: true, run: evict },
  'killed instance': { weight: 1, killsInstance: true, run: killInstance },
}

const FAULTS = {
  server: { ...ANYWHERE, 'restart, empty': { weight: 3, outage: true, losesData: true, run: restartEmpty } },
  sentinel: {
    ...ANYWHERE,
    failover: {
      weight: 2,
      outage: true,
      losesData: true,
      isAudited: true,
      run: failOverBySentinel,
      cleanUp: untilOldMasterFollows,
    },
  },
  cluster: { ...ANYWHERE, failover: { weight: 2, outage: true, run: failOver } },
}

module.exports = { FAULTS }
