// Each fault resolves when it is over. It may say that Redis lost data, which excuses more than an outage does.
const { setTimeout: sleep } = require('node:timers/promises')
const slotOf = require('cluster-key-slot')
const { moveSlot, ownerOf, startRedis, until } = require('../support')
const { call } = require('./traffic')

const roleOf = async ({ admin }) => (await admin.role())[0]

async function anyMaster({ nodes, random }) {
  const roles = await Promise.all(nodes.map(roleOf))
  return random.pick(nodes.filter((_, index) => roles[index] === 'master'))
}

async function freeze(world, milliseconds) {
  const { child } = await anyMaster(world)
  child.kill('SIGSTOP')
  await sleep(milliseconds)
  child.kill('SIGCONT')
}

async function recentKeys(world, { admin }) {
  const keys = await admin.keys(`*{${world.round}-*`)
  return [...keys, ...(await Promise.all(Array.from({ length: 20 }, () => admin.randomkey())))].filter(Boolean)
}

const ANYWHERE = {
  'short freeze': (world) => freeze(world, 100 + world.random.below(900)),
  'long freeze': (world) => freeze(world, 3500),
  'dropped connections': async (world) => {
    const { admin } = await anyMaster(world)
    for (const type of ['normal', 'pubsub']) await admin.client('KILL', 'TYPE', type)
  },
  'flushed scripts': async (world) => {
    await (await anyMaster(world)).admin.script('FLUSH')
  },
  'out of memory': async (world) => {
    const { admin } = await anyMaster(world)
    await admin.config('SET', 'maxmemory', 1)
    await sleep(150)
    await admin.config('SET', 'maxmemory', 0)
  },
  eviction: async (world) => {
    const master = await anyMaster(world)
    for (const key of await recentKeys(world, master)) if (world.random.below(3) === 0) await master.admin.del(key)
    return { lostData: true }
  },
  'stalled instance': async ({ random, instances }) => {
    await call(random.pick(instances), 'POST', '/stall')
  },
  // The first instance lives through the whole run, so that its heap can be watched.
  'killed instance': async ({ random, instances, startApp }) => {
    const index = 1 + random.below(instances.length - 1)
    const [victim] = instances.splice(index, 1)
    await victim.kill()
    instances.push(await startApp())
  },
}

const FAULTS = {
  server: {
    ...ANYWHERE,
    'restart, empty': async ({ nodes: [node] }) => {
      await node.stop()
      await sleep(300)
      Object.assign(node, await startRedis({ port: node.port }))
      return { lostData: true }
    },
  },
  cluster: {
    ...ANYWHERE,
    resharding: async (world) => {
      const from = await anyMaster(world)
      const slots = new Set((await recentKeys(world, from)).map((key) => slotOf(key)))
      let to = from
      while (to === from) to = await anyMaster(world)
      for (const slot of [...slots].slice(0, 8)) {
        await moveSlot(slot, from, to, () => sleep(10))
        for (const node of world.nodes) await until(async () => (await ownerOf(slot, [node, ...world.nodes])) === to)
      }
    },
    // An operator's failover waits for the replica to catch up, so it loses nothing.
    failover: async (world) => {
      const master = await anyMaster(world)
      const [, , [[, port]]] = await until(async () => {
        const role = await master.admin.role()
        return role[2].length && role
      })
      const replica = world.nodes.find((node) => node.port === Number(port))
      // For four node timeouts Redis counts a replica's old votes again: it wins with an old epoch, and is deposed.
      const [, nodeTimeout] = await replica.admin.config('GET', 'cluster-node-timeout')
      await sleep(Math.max(0, (replica.electedAt ?? 0) + 4 * nodeTimeout + 1000 - Date.now()))
      await replica.admin.cluster('FAILOVER')
      await until(async () => (await roleOf(replica)) === 'master' && (await master.admin.role())[3] === 'connected')
      replica.electedAt = Date.now()
    },
  },
}

module.exports = { FAULTS }
