// Measures requests a second under wrk. It sees waits and pauses that the meter cannot, and scatters far more.
import assert from 'node:assert/strict'
import { execFile, spawnSync } from 'node:child_process'
import path from 'node:path'
import { setTimeout as sleep } from 'node:timers/promises'
import { promisify } from 'node:util'
import { keyBytes, redisCounts } from './deployment'
import type { Instance, Mode } from './instance'
import type { Result } from './report'
import type { Scenario } from './scenarios'
import { mean, median, sum } from './statistics'

/** On one core V8 takes about six seconds to finish compiling. */
const WARM_UP_SECONDS = 8

const { find }: { find(program: string): string } = require(path.resolve('scripts/binaries.js'))

interface Burst {
  requests: number
  microseconds: number
  p99Ms: number
  errors: number
  redisMicroseconds: number
}

export function wallClock(): Mode {
  const ratio = (ratios: number[]) =>
    `${median(ratios).toFixed(2)} (${Math.min(...ratios).toFixed(2)}–${Math.max(...ratios).toFixed(2)})`
  return { nodeFlags: ['--expose-gc'], measure, ratio }
}

/** Without taskset, nothing is pinned. */
function pin(pid: number | undefined, core: number): void {
  spawnSync('taskset', ['--all-tasks', '--pid', '--cpu-list', `${core}`, `${pid}`])
}

async function burst(instance: Instance, seconds: number): Promise<Burst> {
  const { connections, users, urls } = instance.scenario
  const before = await redisCounts(instance.deployment)
  const load = `-t1 -c${connections} -d${seconds}s -T30s -s examples/benchmark/load.lua http://127.0.0.1:${instance.port}`
  const wrk = promisify(execFile)(find('wrk'), [...load.split(' '), '--', `${instance.position}`])
  const requests = Array.from({ length: users }, (_, user) => instance.request(user, urls === 'new' ? '#' : undefined))
  wrk.child.stdin?.end(requests.join(''))
  const { stdout } = await wrk
  const summary: Burst = JSON.parse(stdout.slice(stdout.lastIndexOf('{')))
  assert.equal(summary.errors, 0, `${instance.name} failed ${summary.errors} requests`)
  // wrk does not count the requests that are in flight when it stops, nor one that it makes to try the script.
  instance.position += summary.requests + connections + 1
  const after = await redisCounts(instance.deployment)
  return { ...summary, redisMicroseconds: (after.seconds - before.seconds) * 1e6 }
}

/** Gives each app one second in turn, round after round, so that a noisy moment touches one round's ratios. */
async function measure(instances: Instance[], { restMs }: Scenario, rounds = 7): Promise<Result[]> {
  // The app gets one core. Redis and wrk share another.
  pin(process.pid, 1)
  const runs = []
  for (const instance of instances) {
    pin(instance.app.pid, 0)
    for (const pid of instance.deployment.pids) pin(pid, 1)
    const keys = await keyBytes(instance.deployment)
    await burst(instance, WARM_UP_SECONDS)
    runs.push({ instance, keys, check: await instance.watch(), bursts: [] as Burst[] })
  }

  for (let round = 0; round < rounds; round++) {
    await sleep(restMs ?? 0)
    for (const { instance, bursts } of round % 2 ? runs.toReversed() : runs) bursts.push(await burst(instance, 1))
  }

  const results: Result[] = []
  for (const { instance, keys, check, bursts } of runs) {
    await check(sum(bursts.map(({ requests }) => requests)))
    const costs = bursts.map(({ microseconds, requests }) => microseconds / requests)
    const redisCosts = bursts.map(({ redisMicroseconds, requests }) => redisMicroseconds / requests)
    const figures = {
      'req/s': 1e6 / median(costs),
      'p99 ms': median(bursts.map(({ p99Ms }) => p99Ms)),
      'Redis µs': median(redisCosts),
      'heap MB': (await instance.probe('heapBytes')) / 1e6,
      ...Object.fromEntries([...keys].map(([kind, sizes]) => [`${kind} bytes`, mean(sizes)])),
    }
    results.push({ name: instance.name, entrant: instance.entrant, costs, redisCosts, figures })
  }
  return results
}
