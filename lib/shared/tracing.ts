/** What is reported of an operation. It never holds a key, an id or a value. */
export interface TracedOperation<Result = never> {
  /** Such as `session.load`. */
  name: string
  /** A word for how the operation ended. By default that is `ok`, or what a cache's events say. */
  outcome?: ((result: Result) => string) | undefined
}

type Observer = <Result>(operation: TracedOperation<Result>, work: () => Promise<Result>) => Promise<Result>

let observer: Observer | undefined

/** Has `next` run every traced operation from now on. `express-redis-kit/opentelemetry` calls this. */
export function setObserver(next: Observer | undefined): void {
  observer = next
}

/** Marks an async method as an operation to trace. It is a decorator, and can also wrap a plain function. */
export function traced<Result>(name: string, outcome?: TracedOperation<Result>['outcome']) {
  const operation = { name, outcome }
  return <This, Args extends unknown[], Own extends Result>(
    method: (this: This, ...args: Args) => Promise<Own>,
    _context?: unknown,
  ) =>
    function (this: This, ...args: Args): Promise<Own> {
      return observer ? observer<Own>(operation, () => method.apply(this, args)) : method.apply(this, args)
    }
}
