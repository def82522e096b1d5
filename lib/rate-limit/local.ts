import { createLru, getOrAdd } from '../shared/maps'
import { performance } from '../shared/timers'
import { DefinitionRecord } from './definitions'
import { Denials } from './denials'
import { Memory } from './memory'
import { restartNumbering } from './names'

const MAX_NAMES = 10_000

/** What the limiters of one name and one Redis client share in this process. A handler may create one for each request. */
export interface Local {
  memory: Memory
  record: DefinitionRecord
  /** Undefined once the limiter makes refunds, since a refund by any process can end a denial at any moment. */
  denials: Denials | undefined
  /** When a count was last changed other than by a check, through any client. */
  changes: { madeAt: number }
}

type Name = Local['changes'] & { byClient: WeakMap<object, Local> }

const byName = createLru<Name>(MAX_NAMES)

export function getLocal(client: object, prefixedName: string): Local {
  const changes = getOrAdd<string, Name>(byName, prefixedName, () => ({ madeAt: 0, byClient: new WeakMap() }))
  const create = () => ({
    memory: new Memory(),
    record: new DefinitionRecord(),
    denials: new Denials(changes),
    changes,
  })
  return getOrAdd<object, Local>(changes.byClient, client, create)
}

/** Drops what this process knows of a Redis that has been emptied. */
export function forgetLocalUsage(client: object): void {
  restartNumbering()
  for (const changes of byName.values()) {
    changes.madeAt = performance.now()
    const local = changes.byClient.get(client)
    local?.memory.clear()
    local?.record.forget()
  }
}
