// A limiter without a name is named after its settings, so that every process gives it the same one.
import { KitError } from '../shared/errors'
import { getOrAdd } from '../shared/maps'

const GENERATED_NAME = /^(r[a-z]1\/.+)\/(\d+)$/

/**
 * The unnamed limiters that have one prefix and equal settings. Those of start-up are numbered, so that each has its own
 * counts. Only equal ones are numbered together, so a deploy that adds another limiter renames none.
 */
class Namesakes {
  /** Whether one of them has been used. Later ones are taken to come from a handler, and get the first one's number. */
  isInUse = false
  first: number | undefined
  last = 0
  /** A limiter that was given its generated name keeps its number, so that its namesakes keep theirs. */
  readonly reserved = new Set<number>()
}

const groups = new Map<string, Namesakes>()
const getNamesakes = (key: string) => getOrAdd(groups, key, () => new Namesakes())

/** The name of a limiter or a semaphore: the one that it was given, or else `<description>/<number>`. */
export class Name {
  readonly text: string
  readonly #namesakes: Namesakes | undefined

  /** `check` sees a generated name first. If it throws, the number stays free. */
  constructor(prefix: string, given: string | undefined, description: string, check?: (generated: string) => void) {
    if (given) {
      this.text = given
      const [, described, number] = GENERATED_NAME.exec(given) ?? []
      if (described) getNamesakes(prefix + described).reserved.add(Number(number))
      return
    }
    const namesakes = getNamesakes(prefix + description)
    let number = namesakes.last + 1
    while (namesakes.reserved.has(number)) number++
    if (namesakes.isInUse) number = namesakes.first ?? number
    this.text = `${description}/${number}`
    check?.(this.text)
    namesakes.first ??= number
    namesakes.last = Math.max(namesakes.last, number)
    this.#namesakes = namesakes
  }

  noteUse(): void {
    if (this.#namesakes) this.#namesakes.isInUse = true
  }
}

/** Lets a test start its app again: the limiters that are created next are those of a start-up. */
export function restartNumbering(): void {
  for (const namesakes of groups.values()) {
    namesakes.isInUse = false
    namesakes.first = undefined
  }
}

export function unnamedQuota(apiName: string, generatedName: string): KitError {
  const message = `${apiName} needs a name for a limit or block of a day or more, or else a change to its limits would start all counts again. To keep the present counts, use name: '${generatedName}'`
  return new KitError('ERK_UNNAMED_QUOTA', message)
}
