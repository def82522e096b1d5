const { parseArgs } = require('node:util')
const { stopServers } = require('../../scripts/servers')
const { runCleanups } = require('../support')
const { describeViolation, soak } = require('./soak')

const { values } = parseArgs({
  options: {
    operations: { type: 'string', default: '1000000' },
    seed: { type: 'string', default: `${Date.now() % 1_000_000}` },
    topology: { type: 'string', multiple: true, default: ['server', 'cluster'] },
    plant: { type: 'string' },
  },
})

async function stopAll() {
  await runCleanups()
  await stopServers()
}

function complaintAbout({ violation, slowestRecoveryMs, heapBytes }) {
  if (violation) return describeViolation(violation)
  if (slowestRecoveryMs > 2000) return `Service took ${slowestRecoveryMs} ms to come back`
  // The first half fills the bounded in-process tables.
  const [middle, last] = [heapBytes[heapBytes.length >> 1], heapBytes.at(-1)]
  if (heapBytes.length > 10 && last > middle * 1.15) return `The heap grew from ${middle} to ${last} bytes`
}

async function main() {
  for (const topology of values.topology) {
    console.log(`${topology}, seed ${values.seed}`)
    const onRound = ({ operations }) => process.stderr.write(`\r${operations.toLocaleString('en')} operations`)
    const settings = { operations: Number(values.operations), seed: Number(values.seed), bug: values.plant }
    const { violation, heapBytes, ...summary } = await soak({ topology, onRound, ...settings }).finally(stopAll)
    console.log('\n', summary, '\nheap, MB:', heapBytes.map((bytes) => (bytes / 1e6).toFixed(1)).join(' '))
    const complaint = complaintAbout({ violation, heapBytes, ...summary })
    if (complaint) throw new Error(complaint)
    console.log('The five promises held.\n')
  }
}

for (const signal of ['SIGINT', 'SIGTERM']) process.on(signal, () => void stopAll().then(() => process.exit(130)))
main().catch((error) => {
  console.error(error.message)
  process.exitCode = 1
})
