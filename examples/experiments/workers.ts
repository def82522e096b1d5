import { type ChildProcess, fork } from 'node:child_process'
import { once } from 'node:events'
import type { Tasks } from './worker'

/** Gives one task to every worker at once. A worker that dies answers NaN. */
type Ask = <Name extends keyof Tasks>(name: Name, ...args: Parameters<Tasks[Name]>) => Promise<number[]>

export async function withWorkers<Result>(length: number, work: (ask: Ask) => Promise<Result>): Promise<Result> {
  const workers = Array.from({ length }, () => fork(require.resolve('./worker')))
  const deaths = workers.map((worker) => once(worker, 'exit').then(() => [Number.NaN]))
  const answerOf = async (worker: ChildProcess, index: number) =>
    (await Promise.race([once(worker, 'message'), deaths[index]]))?.[0]
  try {
    await Promise.all(workers.map(answerOf))
    return await work((name, ...args) => {
      for (const worker of workers) worker.send([name, args])
      return Promise.all(workers.map(answerOf))
    })
  } finally {
    for (const worker of workers) worker.kill()
  }
}
