const { execFileSync } = require('node:child_process')
const { randomUUID } = require('node:crypto')
const fs = require('node:fs')
const path = require('node:path')
const { Redis } = require('ioredis')
const main = require('express-redis-kit')
const testing = require('express-redis-kit/testing')
const { find } = require('../../scripts/binaries')
const { freePort, startRedis } = require('../../scripts/servers')
const { atEnd } = require('./cleanup')
const { until } = require('./waiting')

/** An ordinary Redis, as an app's tests get it. `startRedis` is for other settings, and for signals to the process. */
async function startTestRedis(options) {
  const server = await testing.startTestRedis(options)
  atEnd(server.stop)
  return { ...server, port: Number(new URL(server.url).port) }
}

/** A connected client from `createRedis`, with a connection of its own, as another instance would have. */
async function connect(place, options, { createRedis } = main) {
  const own = { connectionName: randomUUID(), ...options }
  const redis = typeof place === 'string' ? createRedis(place, own) : createRedis({ ...place, ...own })
  atEnd(() => redis.quit())
  await until(() => redis.status === 'ready')
  // ioredis 5 is ready before its last greeting has been answered.
  await redis.ping()
  return redis
}

/** A plain ioredis client with ioredis's defaults. */
function plainClient(...settings) {
  const redis = new Redis(...settings).on('error', () => {})
  atEnd(() => redis.status === 'end' || redis.disconnect())
  return redis
}

/** How often each command ran during `work`, by Redis's own count. Commands inside scripts count too. */
async function countCommands(redis, work) {
  await redis.config('RESETSTAT')
  await work()
  const lines = (await redis.info('commandstats')).matchAll(/cmdstat_(.+):calls=(\d+)/g)
  const counts = [...lines].filter(([, name]) => !name.startsWith('config'))
  return Object.fromEntries(counts.map(([, name, calls]) => [name, Number(calls)]))
}

/** Makes Redis answer MISCONF to every write, until `acceptWrites`. A snapshot cannot replace a folder. */
async function refuseWrites(admin) {
  fs.mkdirSync(path.join((await admin.config('GET', 'dir'))[1], 'dump.rdb'), { recursive: true })
  await admin.config('SET', 'save', '3600 1')
  await admin.bgsave()
  await until(async () => /bgsave_in_progress:0.*bgsave_status:err/s.test(await admin.info('persistence')))
}

const acceptWrites = (admin) => admin.config('SET', 'save', '')

/** Redis 6.2 does not hold scripts to `min-replicas-to-write`, so there the kit's writes never meet NOREPLICAS. */
const scriptsMeetNoReplicas = !/v=6\./.test(
  `${execFileSync(process.env.REDIS_SERVER ?? find('redis-server'), ['--version'])}`,
)

/** Masters with `replicas` replicas each. `args` gives more settings for a port. Connect with `connect(cluster.place)`. */
async function startCluster({
  masters: count = 3,
  replicas = 0,
  nodeTimeout = replicas ? 1500 : 15_000,
  args = () => [],
  tls,
} = {}) {
  const settings = `--cluster-enabled yes --cluster-node-timeout ${nodeTimeout}
    --cluster-require-full-coverage no --repl-diskless-sync-delay 0`.split(/\s+/)
  const start = async () => {
    // The nodes talk to each other on a port 10,000 above their own.
    let port = await freePort()
    while (port > 55_535) port = await freePort()
    const server = await startRedis({ port, args: [...settings, ...args(port)] }).catch((error) => {
      if (!/already in use/.test(error.message)) throw error
    })
    return server ? { ...server, admin: plainClient(server.url, { tls }) } : start()
  }
  const nodes = await Promise.all(Array.from({ length: count * (1 + replicas) }, start))
  const masters = nodes.slice(0, count)
  const slots = Array.from({ length: 16_384 }, (_, slot) => slot)
  const share = Math.ceil(slots.length / count)
  for (const [index, node] of nodes.entries()) {
    node.id = await node.admin.cluster('MYID')
    await node.admin.cluster('SET-CONFIG-EPOCH', index + 1)
    if (index < count) await node.admin.cluster('ADDSLOTS', ...slots.slice(index * share, (index + 1) * share))
  }
  for (const node of nodes) for (const other of nodes) await node.admin.cluster('MEET', other.host, other.port)
  // Until the nodes agree, a late message can turn one of Valkey's replicas back into a master.
  await untilAllSee(nodes, nodes.length, 'master')
  for (const [index, node] of nodes.slice(count).entries()) {
    node.master = masters[index % count]
    await until(() => node.admin.cluster('REPLICATE', node.master.id))
  }
  for (const node of nodes.slice(count))
    await until(async () => /link_status:up/.test(await node.admin.info('replication')))
  await untilAllSee(nodes, count * replicas, 'slave')
  return { nodes, masters, place: { cluster: masters.map(({ host, port }) => ({ host, port })) } }
}

/** Waits until each node finds every slot served, and knows of exactly `count` nodes in `role`. */
async function untilAllSee(nodes, count, role) {
  const flags = new RegExp(` (?:myself,)?${role} `)
  for (const { admin } of nodes) {
    await until(async () => /state:ok.*slots_ok:16384/s.test(await admin.cluster('INFO')))
    await until(async () => (await admin.cluster('NODES')).split(flags).length === 1 + count)
  }
}

/** Moves a slot between two masters as a resharding does. `halfway` runs while its keys lie on both. */
async function moveSlot(slot, from, to, halfway) {
  await to.admin.cluster('SETSLOT', slot, 'IMPORTING', from.id)
  await from.admin.cluster('SETSLOT', slot, 'MIGRATING', to.id)
  const moveKeys = async (count) => {
    const keys = await from.admin.cluster('GETKEYSINSLOT', slot, count)
    if (keys.length) await from.admin.call('MIGRATE', to.host, to.port, '', 0, 5000, 'REPLACE', 'KEYS', ...keys)
    return keys.length
  }
  await moveKeys(1)
  await halfway?.()
  while (await moveKeys(100));
  for (const { admin } of [to, from]) await admin.cluster('SETSLOT', slot, 'NODE', to.id)
}

/** The node that serves a slot, in the view of the first node. */
async function ownerOf(slot, nodes) {
  const [, , [, port]] = (await nodes[0].admin.cluster('SLOTS')).find(([first, last]) => first <= slot && slot <= last)
  return nodes.find((node) => node.port === port)
}

module.exports = {
  acceptWrites,
  connect,
  countCommands,
  moveSlot,
  ownerOf,
  plainClient,
  refuseWrites,
  scriptsMeetNoReplicas,
  startCluster,
  startRedis,
  startTestRedis,
}
