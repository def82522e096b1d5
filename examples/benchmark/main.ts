// Started by `npm run bench`, which builds what is measured and passes its options in BENCHMARK.
import { execFileSync } from 'node:child_process'
import { writeFileSync } from 'node:fs'
import { cpus } from 'node:os'
import { redisVersion, stopServers } from './deployment'
import { Instance, type Mode } from './instance'
import { type Choices, lineUp } from './line-up'
import { cpuMeter } from './meter'
import { chart, type Section, table } from './report'
import { SCENARIOS, type Scenario } from './scenarios'
import { wallClock } from './wall-clock'

interface Options extends Choices {
  scenarios: string[]
  rounds?: number
  /** The program that runs the apps. */
  node: string
  chart: string
}

/** The chart shows the usual traffic. The tables have the rest. */
const CHARTED = ['all', 'session', 'limit', 'hit']

async function measure(scenario: Scenario, mode: Mode, options: Options): Promise<Section> {
  const instances: Instance[] = []
  try {
    for (const entrant of lineUp(scenario, options)) {
      instances.push(await Instance.start(entrant, scenario, [options.node, ...mode.nodeFlags]))
    }
    await Promise.all(instances.map((instance) => instance.prepare()))
    const results = await mode.measure(instances, scenario, options.rounds)
    return { title: scenario.title, results, ratio: mode.ratio }
  } finally {
    await Promise.all(instances.map((instance) => instance.stop()))
    await stopServers()
  }
}

async function main(options: Options): Promise<void> {
  const known = SCENARIOS.map(({ name }) => name)
  const unknown = options.scenarios.find((name) => !known.includes(name))
  if (unknown) throw new Error(`No scenario is named ${unknown}. There are ${known.join(', ')}.`)
  const chosen = SCENARIOS.filter(({ name }) => options.scenarios.length === 0 || options.scenarios.includes(name))

  const mode = options.cpu ? cpuMeter() : wallClock()
  const node = `Node.js ${execFileSync(options.node, ['--version'], { encoding: 'utf8' }).trim()}`
  console.log(`${node}, Redis ${await redisVersion()}, ${cpus().length} × ${cpus()[0]?.model}`)

  const charted: Section[] = []
  for (const scenario of chosen) {
    console.log(`\n${scenario.name}: ${scenario.title}`)
    try {
      const section = await measure(scenario, mode, options)
      console.log(table(section))
      if (CHARTED.includes(scenario.name)) charted.push(section)
    } catch (error) {
      console.error(`Failed: ${(error as Error).message}`)
      process.exitCode = 1
    }
  }
  if (options.cpu || !charted[0]?.results.some(({ entrant }) => entrant.side === 'bare')) return
  writeFileSync(options.chart, chart(`Requests per second as a multiple of bare Express, ${node}`, charted))
  console.log(`\nThe chart is in ${options.chart}`)
}

// The apps end when their parent does.
for (const signal of ['SIGINT', 'SIGTERM']) process.on(signal, () => stopServers().then(() => process.exit(130)))

main(JSON.parse(process.env.BENCHMARK as string)).catch((error: Error) => {
  console.error(error.message)
  process.exit(1)
})
