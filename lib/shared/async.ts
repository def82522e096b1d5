import { clearTimeout, setTimeout } from './timers'

/** Runs tasks with the same name one after another, whether or not the earlier ones fail. */
export class TaskQueues {
  readonly #last = new Map<string, Promise<unknown>>()

  run<Result>(name: string, task: () => Promise<Result>): Promise<Result> {
    const result = this.#last.get(name)?.then(task) ?? task()
    const remove = () => {
      if (this.#last.get(name) === last) this.#last.delete(name)
    }
    const last = result.then(remove, remove)
    this.#last.set(name, last)
    return result
  }
}

/** Settles like `work`, or with the result of `onTimeout` if `work` takes too long. `onTimeout` must not fail. */
export function withTimeout<Result>(
  work: Promise<Result>,
  timeoutMs: number,
  onTimeout: () => Result | Promise<Result>,
): Promise<Result> {
  return new Promise((resolve, reject) => {
    const timer = setTimeout(async () => resolve(await onTimeout()), timeoutMs).unref()
    const stopTimer = () => clearTimeout(timer)
    work.then(stopTimer, stopTimer)
    work.then(resolve, reject)
  })
}
