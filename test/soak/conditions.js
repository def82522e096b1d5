// What production does to an app while Redis is healthy. None of it excuses a failure. The entries have the form of
// those in faults.js.
const { setTimeout: sleep } = require('node:timers/promises')
const slotOf = require('cluster-key-slot')
const { moveSlot, ownerOf } = require('../support')
const { clock } = require('../support/kit-app')
const { call } = require('./client')
const { findMasters, liveKeys, TIMEOUT_MS } = require('./deployment')
const { plan } = require('./plan')
const { WATCH_PATIENCE_MS } = require('./rules/sessions')

const times = (count, work) => Promise.all(Array.from({ length: count }, (_, index) => work(index)))

async function withLink({ nodes }, settings, work) {
  for (const { proxy } of nodes) Object.assign(proxy, settings)
  await work()
  for (const { proxy } of nodes) proxy.restore()
}

const withLatency = (world, work) => withLink(world, { latency: 5 + world.random.below(16) }, work)

/** Every instance fetches one large value or page, cold and then warm, while a large session is written and read. */
async function useLargeValues({ instances, random, round, send }, bytes) {
  const name = `${round}-large`
  const kind = random.pick(['value', 'local', 'page'])
  const fetchTwice = async (instance) => {
    for (let turn = 0; turn < 2; turn++) await send(instance, plan.get(kind, name, `bytes=${bytes}`))
  }
  const useSession = async () => {
    const signIn = await send(instances[0], plan.signIn(name))
    if (signIn.status !== 200) return
    await send(instances[1], plan.read(signIn, `POST /note?bytes=${bytes / 10}`))
    await send(instances[2], plan.read(signIn))
  }
  await Promise.all([...instances.map(fetchTwice), useSession()])
}

/** A value takes longer than the timeout to cross this link. */
const useSlowLink = (world) => withLink(world, { bytesPerSecond: 2_000_000 }, () => useLargeValues(world, 800_000))

const stall = (instance, milliseconds) => call(instance, 'POST', `/stall/${milliseconds}`)

/** Three visitors keep one instance rendering pages of 25 to 45 ms each. */
function keepBusy({ instances, random }) {
  const instance = random.pick(instances)
  return times(3, async () => {
    for (let page = 0; page < 4; page++) await stall(instance, 25 + random.below(21))
  })
}

/** The next run of each script takes two round trips, and the stall falls between them. */
async function stallDuringFirstRuns({ instances, nodes, random }) {
  await Promise.all(nodes.map(({ admin }) => admin.script('FLUSH')))
  await stall(random.pick(instances), 1.5 * TIMEOUT_MS)
}

/** Moves a slot to another master. `halfway` runs while its keys lie on both. */
async function move({ nodes, random, slowMoves }, slot, halfway) {
  const masters = await findMasters(nodes)
  const from = await ownerOf(slot, [...masters, ...nodes])
  const to = random.pick(masters.filter((master) => master !== from))
  const start = clock()
  await moveSlot(slot, from, to, halfway)
  if (clock() - start > TIMEOUT_MS / 2) slowMoves.push({ slot, start, end: clock() })
  // As redis-cli does, so that the next move finds the masters agreed.
  await Promise.all(masters.map(({ admin }) => admin.cluster('SETSLOT', slot, 'NODE', to.id)))
}

/** Moves slots that the traffic is using, one after the other. */
async function reshard(world) {
  const { nodes, random } = world
  for (let count = 0; count < 8; count++) {
    const keys = nodes.flatMap((node) => liveKeys(node))
    await move(world, slotOf(random.pick(keys)), () => sleep(10))
  }
}

/** One slot stays halfway for longer than a timeout, and every instance asks for a cold cache key in it. */
async function reshardSlowly(world) {
  const name = `${world.round}-moving`
  const get = (instance) => world.send(instance, plan.get('value', name, 'wait=5'))
  await get(world.instances[0])
  const key = world.nodes.flatMap((node) => liveKeys(node, Infinity)).find((one) => one.includes(`value:${name}`))
  await world.send(world.instances[0], plan.invalidate('value', name, 'key'))
  let gets
  await move(world, slotOf(key), () => {
    gets = world.instances.map(get)
    return sleep(2 * TIMEOUT_MS)
  })
  await Promise.all(gets)
}

/** Every instance watches a session that then ends. The round lasts until their callbacks are overdue. */
async function watchLogout({ instances, random, round, send }) {
  const user = `${round}-watched`
  const signIn = await send(instances[0], plan.signIn(user))
  if (signIn.status !== 200) return
  await Promise.all(instances.map((instance) => send(instance, plan.watch(signIn, user))))
  await send(random.pick(instances), random.pick([plan.logout(signIn), plan.logoutAll(user)]))
  await sleep(WATCH_PATIENCE_MS + 100)
}

/** The caches are offered more than Redis has room for. Sessions and limits must not notice. */
async function fillCache({ instances, nodes, random, round, send }) {
  const bytes = 200_000
  const masters = await findMasters(nodes)
  let room = 0
  for (const { admin } of masters) {
    const used = Number((await admin.info('memory')).match(/used_memory:(\d+)/)[1])
    const maxmemory = Math.round(1.5 * used) + 12_000_000
    await admin.config('SET', 'maxmemory', maxmemory)
    room += maxmemory - used
  }
  let offered = 0
  await times(instances.length, async (index) => {
    while (offered++ < (1.5 * room) / bytes)
      await send(
        instances[index],
        plan.get(random.pick(['value', 'page']), `${round}-filler-${offered}`, `bytes=${bytes}`),
      )
  })
  await send(instances[0], plan.signIn(`${round}-latecomer`))
  for (const { admin } of masters) await admin.config('SET', 'maxmemory', 0)
}

const ANYWHERE = {
  'greedy cache': { weight: 1, fillsCache: true, run: fillCache },
  'watched logout': { weight: 2, run: watchLogout },
  latency: { weight: 8, run: (world) => withLatency(world, () => world.trafficSent) },
  'large values': { weight: 4, run: (world) => useLargeValues(world, 3_000_000) },
  'limited bandwidth': { weight: 1, run: useSlowLink },
  'busy event loop': { weight: 2, run: (world) => withLatency(world, () => keepBusy(world)) },
  'stalled instance': { weight: 2, run: (world) => withLatency(world, () => stallDuringFirstRuns(world)) },
}

const CONDITIONS = {
  server: ANYWHERE,
  sentinel: ANYWHERE,
  cluster: {
    ...ANYWHERE,
    resharding: { weight: 5, run: reshard },
    'resharding with latency': { weight: 2, run: (world) => withLatency(world, () => reshard(world)) },
    'slow resharding': { weight: 2, run: reshardSlowly },
  },
}

module.exports = { CONDITIONS }
