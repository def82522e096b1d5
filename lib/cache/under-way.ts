/** Values by name, each kept until some work has settled. */
export class UnderWay<Value> {
  /** Not a Map: the tables that one discards as it churns stay linked, and would keep finished loads in memory. */
  readonly #values: Record<string, Value> = Object.create(null)

  get(name: string): Value | undefined {
    return this.#values[name]
  }

  keep(name: string, value: Value, work: Promise<unknown>): void {
    const remove = () => this.#values[name] === value && delete this.#values[name]
    this.#values[name] = value
    work.then(remove, remove)
  }
}
