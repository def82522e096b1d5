// A limiter without a name is named after its settings, so that every process gives it the same one.
import { KitError } from '../shared/errors'
import { getOrAdd } from '../shared/maps'

/** The unnamed limiters that have one prefix and equal settings. */
export class Namesakes {
  /** Whether one of them has been used. Start-up is over then, and later ones are taken to come from a handler. */
  isInUse = false
  readonly reserved = new Set<number>()
  #first: number | undefined
  #last = 0

  /**
   * The limiters of start-up are numbered, so that each has its own counts. Only equal ones are numbered together, so a
   * deploy that adds another limiter renames none. One that is created later shares the counts of the first.
   */
  get nextNumber(): number {
    if (this.isInUse && this.#first) return this.#first
    let number = this.#last + 1
    while (this.reserved.has(number)) number++
    return number
  }

  takeNumber(): number {
    const number = this.nextNumber
    this.#first ??= number
    this.#last = Math.max(this.#last, number)
    return number
  }

  restart(): void {
    this.isInUse = false
    this.#first = undefined
  }
}

const GENERATED_NAME = /^(r[a-z]1\/.+)\/(\d+)$/

const groups = new Map<string, Namesakes>()

export function getNamesakes(prefix: string, description: string): Namesakes {
  return getOrAdd(groups, prefix + description, () => new Namesakes())
}

/** A limiter that was given its generated name keeps its number, so that its namesakes keep theirs. */
export function reserveName(prefix: string, name: string): void {
  const [, description, number] = GENERATED_NAME.exec(name) ?? []
  if (description) getNamesakes(prefix, description).reserved.add(Number(number))
}

/** Lets a test start its app again: the limiters that are created next are those of a start-up. */
export function restartNumbering(): void {
  for (const namesakes of groups.values()) namesakes.restart()
}

export function unnamedQuota(apiName: string, generatedName: string): KitError {
  const message = `${apiName} needs a name for a limit or block of a day or more, or else a change to its limits would start all counts again. To keep the present counts, use name: '${generatedName}'`
  return new KitError('ERK_UNNAMED_QUOTA', message)
}
