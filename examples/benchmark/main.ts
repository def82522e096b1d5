// Started by `npm run bench`, which builds what is measured and passes its options in BENCHMARK.
import { execFileSync } from 'node:child_process'
import { writeFileSync } from 'node:fs'
import { cpus } from 'node:os'
import { redisVersion, stopServers } from './deployment'
import { Instance, type Mode } from './instance'
import { type Choices, type Entrant, lineUp } from './line-up'
import { cpuMeter } from './meter'
import { chart, pool, type Result, type Section, table } from './report'
import { SCENARIOS, type Scenario } from './scenarios'
import { shuffled } from './statistics'
import { wallClock } from './wall-clock'

interface Options extends Choices {
  scenarios: string[]
  rounds?: number
  /** How many times each app is started and measured. */
  repeat: number
  /** The program that runs the apps. */
  node: string
  chart: string
}

/** The chart shows the usual traffic. The tables have the rest. */
const CHARTED = ['all', 'session', 'limit', 'hit']

/** Starts the apps, measures them and stops them. */
async function race(entrants: Entrant[], scenario: Scenario, mode: Mode, options: Options): Promise<Result[]> {
  const instances: Instance[] = []
  try {
    // In any order, so that no app always has the luck of starting first or last.
    for (const entrant of shuffled(entrants)) {
      instances.push(await Instance.start(entrant, scenario, [options.node, ...mode.nodeFlags]))
    }
    await Promise.all(instances.map((instance) => instance.prepare()))
    return await mode.measure(instances, scenario, options.rounds)
  } finally {
    await Promise.all(instances.map((instance) => instance.stop()))
    await stopServers()
  }
}

async function measure(scenario: Scenario, mode: Mode, options: Options): Promise<Section> {
  const entrants = lineUp(scenario, options)
  const all: Result[] = []
  for (let run = 0; run < options.repeat; run++) all.push(...(await race(entrants, scenario, mode, options)))
  const results = entrants.map((entrant) => pool(all.filter((result) => result.entrant === entrant)))
  return { title: scenario.title, results, ratio: mode.ratio }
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
