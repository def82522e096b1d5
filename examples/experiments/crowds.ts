import { type Experiment, repeat, sum } from './lab'
import { NAIVE_LOCK_MS } from './patterns'
import { withWorkers } from './workers'

const RUNS = 20
const PROCESSES = 4
const CALLERS_EACH = 50
const LIMIT = 50

function span(numbers: number[]): string {
  const [least, most] = [Math.min(...numbers), Math.max(...numbers)]
  return least === most ? `${least} in ${numbers.length} runs of ${RUNS}` : `${least} to ${most}`
}

export const coldKey: Experiment = {
  name: '200 readers of a cold key',
  run: () =>
    withWorkers(PROCESSES, async (ask) => {
      const usual = await repeat(RUNS, async (id) => sum(await ask('read', 'naive', id, CALLERS_EACH, 50)))
      const ours = await repeat(RUNS, async (id) => sum(await ask('read', 'kit', id, CALLERS_EACH, 50)))
      const holds = usual.every((loads) => loads > 1) && ours.every((loads) => loads === 1)
      return { naive: `loads: ${span(usual)}`, kit: `loads: ${span(ours)}`, holds }
    }),
}

export const longLoad: Experiment = {
  name: 'a load that outlives its lock',
  run: () =>
    withWorkers(2, async (ask) => {
      // The kit's lease is no longer than this lock, so the load outlives both.
      const usual = sum(await ask('read', 'naiveWithLock', 1, 1, NAIVE_LOCK_MS + 1500))
      const ours = sum(await ask('read', 'kit', 1, 1, NAIVE_LOCK_MS + 1500))
      return { naive: `loads: ${usual}`, kit: `loads: ${ours}`, holds: usual === 2 && ours === 1 }
    }),
}

export const slidingLog: Experiment = {
  name: `sliding log, 200 requests, limit ${LIMIT}`,
  run: () =>
    withWorkers(PROCESSES, async (ask) => {
      const admit = (pattern: 'naive' | 'kit') =>
        repeat(RUNS, async (run) => sum(await ask('request', pattern, `client:${run}`, CALLERS_EACH, LIMIT)))
      const [usual, ours] = [await admit('naive'), await admit('kit')]
      const holds = usual.some((admitted) => admitted > LIMIT) && ours.every((admitted) => admitted === LIMIT)
      return { naive: `admits ${span(usual)}`, kit: `admits ${span(ours)}`, holds }
    }),
}
