const { parseArgs } = require('node:util')
const { stopServers } = require('../../scripts/servers')
const { runCleanups } = require('../support')
const { BUGS } = require('./app/bugs')
const { CONDITIONS } = require('./conditions')
const { FAULTS } = require('./faults')
const { RECOVERY_MS } = require('./round')
const { describeViolation, soak } = require('./soak')

const PROGRESS_INTERVAL_MS = 30_000

const { values } = parseArgs({
  options: {
    operations: { type: 'string', default: '1000000' },
    seed: { type: 'string', default: `${Date.now() % 1_000_000}` },
    topology: { type: 'string', multiple: true, default: ['server', 'sentinel', 'cluster'] },
    groups: { type: 'string', default: '6' },
    only: { type: 'string', multiple: true },
    plant: { type: 'string' },
    // scripts/soak.js has acted on this one.
    node: { type: 'string' },
  },
})

async function stopAll() {
  await runCleanups()
  await stopServers()
}

function complaintAbout({ violation, slowestRecoveryMs, heapBytes }) {
  if (violation) return describeViolation(violation)
  if (slowestRecoveryMs > RECOVERY_MS) return `Service took ${slowestRecoveryMs} ms to come back`
  // The first half fills the bounded in-process tables.
  const [middle, last] = [heapBytes[heapBytes.length >> 1], heapBytes.at(-1)]
  if (heapBytes.length > 10 && last > middle * 1.15) return `The heap grew from ${middle} to ${last} bytes`
}

/** Rewrites one line on a terminal, and elsewhere adds a line now and then. */
function showProgress(startedAt) {
  let shownAt = startedAt
  return ({ operations, faults }) => {
    const now = performance.now()
    const faultCount = Object.values(faults).reduce((sum, count) => sum + count, 0)
    const seconds = Math.round((now - startedAt) / 1000)
    const line = `${operations.toLocaleString('en')} operations and ${faultCount} faults in ${seconds} s`
    if (process.stderr.isTTY) process.stderr.write(`\r${line}`)
    else if (now - shownAt > PROGRESS_INTERVAL_MS) {
      shownAt = now
      console.error(line)
    }
  }
}

/** A mistyped option would otherwise give a run that passes because it tests nothing. */
function refuseBadOptions() {
  const refuse = (name, expected) => {
    throw new Error(`--${name} must be ${expected}`)
  }
  for (const name of ['operations', 'seed', 'groups'])
    if (!/^[1-9]\d*$/.test(values[name])) refuse(name, 'a whole number above 0')
  const events = [CONDITIONS, FAULTS].flatMap((all) => Object.values(all).flatMap(Object.keys))
  const choices = { topology: Object.keys(FAULTS), only: [...new Set(events)], plant: Object.keys(BUGS) }
  for (const [name, known] of Object.entries(choices)) {
    if (![values[name] ?? []].flat().every((value) => known.includes(value)))
      refuse(name, `one of: ${known.join('; ')}`)
  }
}

async function main() {
  refuseBadOptions()
  const [operations, seed, groups] = [values.operations, values.seed, values.groups].map(Number)
  for (const topology of values.topology) {
    console.log(`${topology}, seed ${seed}, Node.js ${process.versions.node}`)
    const startedAt = performance.now()
    const settings = { topology, operations, seed, groups, only: values.only, bug: values.plant }
    const result = await soak({ ...settings, onRound: showProgress(startedAt) }).finally(stopAll)
    const { violation, heapBytes, ...summary } = result
    summary.seconds = Math.round((performance.now() - startedAt) / 1000)
    console.log('\n', summary, '\nheap, MB:', heapBytes.map((bytes) => (bytes / 1e6).toFixed(1)).join(' '))
    const complaint = complaintAbout(result)
    if (complaint) throw new Error(complaint)
    console.log('Every rule held.\n')
  }
}

for (const signal of ['SIGINT', 'SIGTERM']) process.on(signal, () => void stopAll().then(() => process.exit(130)))
main().catch((error) => {
  console.error(error.message)
  process.exitCode = 1
})
