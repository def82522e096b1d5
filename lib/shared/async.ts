import { clearTimeout, setTimeout } from './timers'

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
