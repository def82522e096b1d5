import { performance, setImmediate } from '../shared/timers'

/** A turn that a handler blocks for longer no longer counts as the present. */
const MAX_TURN_MS = 50

/** One turn of the event loop. What Redis said in this turn is as good as what it would say if it were asked again. */
export interface Turn {
  startedAt: number
}

let current: Turn | undefined

function endTurn(): void {
  current = undefined
}

export function currentTurn(): Turn {
  if (!current) setImmediate(endTurn)
  current ??= { startedAt: performance.now() }
  return current
}

export function isCurrent(turn: Turn | undefined): boolean {
  return turn !== undefined && turn === current && performance.now() - turn.startedAt < MAX_TURN_MS
}
