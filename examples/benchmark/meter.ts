// Measures CPU time, with the apps' turns so short that whatever disturbs one disturbs all. It needs Linux.
import { execFileSync } from 'node:child_process'
import { readdirSync, readFileSync } from 'node:fs'
import { setTimeout as sleep } from 'node:timers/promises'
import { redisCounts } from './deployment'
import type { Instance, Mode } from './instance'
import type { Result } from './report'
import type { Scenario } from './scenarios'
import { interquartileMean, marginOfError, mean, shuffled, sum } from './statistics'

/** Requests that an app gets in a round: two waves of 64. */
const TURN = 128
const WARM_UP_ROUNDS = 250
const ROUNDS = 300
const COUNTING_ROUNDS = 10

export function cpuMeter(): Mode {
  if (process.platform !== 'linux') throw new Error('--cpu needs Linux, which tells the CPU time of any process.')
  // The apps and servers inherit both settings. On one core, and with no process preempting another as it wakes, an app
  // finds a whole wave waiting, so its batches are the same size on a busy machine as on an idle one.
  const currentCore = readFileSync('/proc/self/stat', 'utf8').split(') ')[1]?.split(' ')[36]
  execFileSync('taskset', ['--all-tasks', '--pid', '--cpu-list', `${currentCore}`, `${process.pid}`])
  execFileSync('chrt', ['--all-tasks', '--batch', '--pid', '0', `${process.pid}`])
  return {
    nodeFlags: ['--single-threaded', '--no-memory-reducer'],
    measure,
    ratio: (ratios) => `${interquartileMean(ratios).toFixed(3)} ±${marginOfError(ratios).toFixed(3)}`,
  }
}

/** Adds up all threads, since zlib works on Node's thread pool. */
function cpuMicroseconds(pid: number | undefined): number {
  const read = (thread: string) => Number.parseInt(readFileSync(`/proc/${pid}/task/${thread}/schedstat`, 'latin1'), 10)
  return sum(readdirSync(`/proc/${pid}/task`).map(read)) / 1000
}

/** A lap is the microseconds that some processes have spent on a request since the last lap. */
function stopwatch(pids: (number | undefined)[]) {
  const laps: number[] = []
  let last = sum(pids.map(cpuMicroseconds))
  const lap = () => {
    const now = sum(pids.map(cpuMicroseconds))
    laps.push((now - last) / TURN)
    last = now
  }
  return { laps, lap }
}

async function measure(instances: Instance[], scenario: Scenario, rounds?: number): Promise<Result[]> {
  const { users, restMs, weight = 1 } = scenario
  const play = async (count: number, afterRound?: () => void) => {
    for (let round = 0; round < count; round++) {
      if (restMs && Number(instances[0]?.position) % users < TURN) await sleep(restMs)
      for (const instance of shuffled(instances)) await instance.send(TURN)
      afterRound?.()
    }
  }
  /** How much each app's counter grows for a request. */
  const growth = async (read: (instance: Instance) => Promise<number>, count: number, afterRound?: () => void) => {
    const before = await Promise.all(instances.map(read))
    await play(count, afterRound)
    const after = await Promise.all(instances.map(read))
    return after.map((value, index) => (value - Number(before[index])) / (count * TURN))
  }

  // Redis's housekeeping would count for more, the longer the other apps' turns take.
  for (const client of instances.flatMap(({ deployment }) => deployment.clients)) await client.config('SET', 'hz', 1)
  await play(WARM_UP_ROUNDS / weight)

  const checks = await Promise.all(instances.map((instance) => instance.watch()))
  const runs = instances.map(({ name, entrant, app, deployment }) => ({
    name,
    entrant,
    app: stopwatch([app.pid]),
    redis: stopwatch(deployment.pids),
  }))
  const timedRounds = rounds ?? ROUNDS / weight
  const commands = await growth(
    async ({ deployment }) => (await redisCounts(deployment)).commands,
    timedRounds,
    () => {
      for (const { app, redis } of runs) {
        app.lap()
        redis.lap()
      }
    },
  )
  await Promise.all(checks.map((check) => check(timedRounds * TURN)))
  const bytes = await growth((instance) => instance.probe('allocatedBytes'), COUNTING_ROUNDS)
  const promises = await growth((instance) => instance.probe('promises'), COUNTING_ROUNDS)

  return runs.map(({ name, entrant, app, redis }, index) => ({
    name,
    entrant,
    costs: app.laps,
    redisCosts: redis.laps,
    figures: {
      'app µs': interquartileMean(app.laps),
      'mean µs': mean(app.laps),
      'Redis µs': interquartileMean(redis.laps),
      kB: Number(bytes[index]) / 1000,
      promises: Number(promises[index]),
      commands: Number(commands[index]),
    },
  }))
}
