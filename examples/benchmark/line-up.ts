// Which apps run side by side in a scenario.
import path from 'node:path'
import type { Contender, Scenario } from './scenarios'

export interface Choices {
  cpu: boolean
  /** The folder of this checkout's build. */
  checkout: string
  /** The folders of other commits' builds, each named after its hash. */
  commits: string[]
  peers: boolean
  dictionary: boolean
  copies?: number
  inject?: number
}

export interface Entrant extends Contender {
  side: 'bare' | 'kit' | 'baseline' | 'peer' | 'dictionary peer'
  /** The folder to load the kit from. */
  build?: string
  /** Microseconds that the app wastes on each request, to try the meter. */
  inject?: number
  /** Whether the app puts `req` and `res` in dictionary mode itself. */
  dictionary?: boolean
  /** Whether the app answers in the event loop's next phase, as one that waits for Redis does. */
  deferred?: boolean
  /** The builds or copies that this one is compared with, by their column's title. */
  baselines?: Record<string, Entrant>
}

export function lineUp(scenario: Scenario, choices: Choices): Entrant[] {
  const kit = scenario.kit.map((contender): Entrant => ({ ...contender, side: 'kit', build: choices.checkout }))
  if (choices.copies || choices.inject) return copiesOf(kit[0] as Entrant, choices)

  const builds = kit.flatMap((entrant) => withCommits(entrant, choices.commits))
  if (!choices.peers) return builds
  const bare: Entrant = { name: 'bare Express', side: 'bare' }
  // An app that reads a whole wave and then answers it makes better use of the CPU's caches than bare Express does.
  const deferred: Entrant[] = choices.cpu ? [{ ...bare, name: 'bare Express, deferred', deferred: true }] : []
  const peers = scenario.peers
    // The meter does not count Postgres's processes.
    .filter(({ session }) => !(choices.cpu && session === 'connect-pg-simple'))
    .map((contender): Entrant => ({ ...contender, side: 'peer' }))
  const others = [...peers, bare, ...deferred]
  return [...builds, ...others, ...(choices.dictionary ? others.map(inDictionaryMode) : [])]
}

function withCommits(entrant: Entrant, commits: string[]): Entrant[] {
  const baselines: Record<string, Entrant> = {}
  for (const build of commits) {
    const hash = path.basename(build).slice(0, 7)
    baselines[hash] = { ...entrant, name: `${entrant.name} at ${hash}`, side: 'baseline', build }
  }
  return [{ ...entrant, baselines }, ...Object.values(baselines)]
}

function copiesOf(entrant: Entrant, { copies = 1, inject }: Choices): Entrant[] {
  // Every copy has the middleware that wastes time, so that they differ by that time alone.
  const first: Entrant = { ...entrant, name: 'copy 1', side: 'baseline', inject: inject && 0 }
  const copy: Entrant = { ...first, side: 'kit', baselines: { 'copy 1': first } }
  const others = Array.from({ length: copies - 1 }, (_, index) => ({ ...copy, name: `copy ${index + 2}` }))
  return [first, ...others, ...(inject ? [{ ...copy, name: `with ${inject} µs more`, inject }] : [])]
}

function inDictionaryMode(entrant: Entrant): Entrant {
  const side = entrant.side === 'peer' ? 'dictionary peer' : 'baseline'
  return { ...entrant, name: `${entrant.name}, dictionary mode`, side, dictionary: true }
}
