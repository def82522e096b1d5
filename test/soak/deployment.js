// What the soak runs on: Redis, a proxy in front of each of its nodes, and the app's processes.
const { setTimeout: sleep } = require('node:timers/promises')
const { atEnd, plainClient, startCluster, startInstance, startProxy, startRedis } = require('../support')
const { clock } = require('../support/kit-app')
const { startSentinel } = require('../topologies/stand-ins')
const { call } = require('./client')

const INSTANCES = 3
/** The `timeout` of every part. */
const TIMEOUT_MS = 300
const PING_INTERVAL_MS = 40
const RECENT_WRITES = 100

async function startNodes(topology) {
  if (topology === 'cluster') return startCluster({ replicas: 1, nodeTimeout: 15_000 })
  const withAdmin = (server) => ({ ...server, admin: plainClient(server.url, { retryStrategy: () => 50 }) })
  if (topology === 'server') return { nodes: [withAdmin(await startRedis())] }
  const { master, replica, sentinel, place } = await startSentinel()
  // A freeze must not start a failover that the round does not know of.
  await sentinel.sentinel('SET', 'main', 'down-after-milliseconds', 15_000, 'failover-timeout', 15_000)
  return { nodes: [master, replica].map(withAdmin), sentinel, place }
}

const addressOf = ({ host, port }) => ({ host, port })

function placeBehindProxies({ nodes, sentinel, place }) {
  if (nodes.length === 1) return addressOf(nodes[0].proxy)
  const natMap = Object.fromEntries(nodes.map(({ host, port, proxy }) => [`${host}:${port}`, addressOf(proxy)]))
  return sentinel ? { ...place, natMap } : { cluster: Object.values(natMap), natMap }
}

/**
 * Finds the times when Redis or a proxy could not answer, without asking the kit. It pings every node from this
 * process, which also runs the proxies, so a pause of either delays the answer. A call may need several round trips, so
 * half a timeout without an answer counts.
 */
function watchForSilence(nodes) {
  const silences = []
  let answeredAt = clock()
  let stopped = false
  const ping = async () => {
    await Promise.allSettled(nodes.map(({ admin }) => admin.ping()))
    const now = clock()
    if (now - answeredAt > TIMEOUT_MS / 2) silences.push({ start: answeredAt, end: now })
    answeredAt = now
  }
  const watch = async () => {
    while (!stopped) await ping().then(() => sleep(PING_INTERVAL_MS))
  }
  atEnd(() => {
    stopped = true
  })
  void watch()
  /** Resolves with the silences since the last call. */
  return () => ping().then(() => silences.splice(0))
}

async function deploy(topology, clients, bug) {
  const servers = await startNodes(topology)
  const { nodes, sentinel } = servers
  for (const node of nodes) node.proxy = await startProxy(node)
  const settings = { place: placeBehindProxies(servers), timeout: TIMEOUT_MS, bug }
  const startApp = async () => {
    const instance = await startInstance((given) => require('../soak/app').soakApp(given), settings)
    // Node accepts one connection in each turn of its event loop, which under load would look like a hang.
    await Promise.all(Array.from({ length: clients / 2 }, () => call(instance, 'GET', '/breakers')))
    return instance
  }
  const takeSilences = watchForSilence(nodes)
  const instances = await Promise.all(Array.from({ length: INSTANCES }, startApp))
  return { topology, nodes, sentinel, instances, startApp, takeSilences }
}

const roleOf = async ({ admin }) => (await admin.role())[0]

async function findMasters(nodes) {
  const roles = await Promise.all(nodes.map(roleOf))
  return nodes.filter((_, index) => roles[index] === 'master')
}

/** The keys that the instances have named in their last `writes` to a node. */
function liveKeys({ proxy }, writes = RECENT_WRITES) {
  const commands = proxy.sent.slice(-writes).join('')
  return [...new Set(commands.match(/(?<=\r\n)erk:\w+:\{.*(?=\r\n)/g))]
}

module.exports = { deploy, findMasters, liveKeys, roleOf, TIMEOUT_MS }
