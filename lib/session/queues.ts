/** Runs the tasks of each name one after another. */
export class Queues {
  readonly #last = new Map<string, Promise<unknown>>()

  run<Result>(name: string, task: () => Promise<Result>): Promise<Result> {
    const result = this.#last.get(name)?.then(task) ?? task()
    const leave = () => {
      if (this.#last.get(name) === last) this.#last.delete(name)
    }
    const last = result.then(leave, leave)
    this.#last.set(name, last)
    return result
  }
}
