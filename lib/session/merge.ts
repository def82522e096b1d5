// Three-way merges of session data. Each takes time in proportion to the size of the data, whatever its depth.
import { types } from 'node:util'
import { type Data, encode, fieldsOf, fromFields, hasFields, kindOf, type Path, pathTo, ROOT } from './data'

/**
 * How an object or list came to its place, unless it was loaded there and has only been changed in place.
 * - `'assigned'`: it was put there whole.
 * - `'started'`: a list that was put there empty, as by `(session.cart ??= []).push(item)`.
 * - `'derived'`: a list that may have been made from the one before, as by `session.cart = [...session.cart, item]`.
 */
export type Origin = 'assigned' | 'started' | 'derived'

/** What one request did: it turned `base` into `mine`. */
export class Edit {
  /** The parts of `mine` that have been compared with `base`. Without it, each level would compare all below it again. */
  readonly #isUnchanged = new Map<unknown, boolean>()

  constructor(
    readonly base: Data,
    readonly mine: Data,
    private readonly origins: Map<Path, Origin>,
  ) {}

  /**
   * Applies the edit to what other requests have stored since. `reassignedByThem` are the results of their `findReassigned`.
   * The `assigned` fields of the session are written even if they have their old value.
   */
  applyTo(theirs: Data, reassignedByThem = new Set<Path>(), assigned = new Set<string>()): Data {
    const mergeFields = (base: unknown, mine: unknown, theirs: unknown, path: Path, isAgreed: boolean): unknown => {
      const [baseFields, myFields, merged] = [fieldsOf(base), fieldsOf(mine), fieldsOf(theirs)]
      for (const name of baseFields.keys()) if (!myFields.has(name)) merged.delete(name)
      for (const [name, myValue] of myFields) {
        const [baseValue, theirValue] = [baseFields.get(name), merged.get(name)]
        const isAssigned = path === ROOT && assigned.has(name)
        if (!isAssigned && baseFields.has(name) && isSame(myValue, baseValue, this.#isUnchanged)) continue
        const value = mergeValue(baseValue, myValue, theirValue, pathTo(path, name), isAgreed)
        if (value !== undefined || myValue === undefined) merged.set(name, value)
      }
      return fromFields(mine, merged)
    }

    const mergeValue = (base: unknown, mine: unknown, theirs: unknown, path: Path, isAgreed: boolean): unknown => {
      const kind = kindOf(mine)
      const origin = this.origins.get(path)
      if (!kind) return mine
      if (kind === 'array' || (kind === 'set' && origin)) return mergeLists(base, mine, theirs, origin)
      if (origin) {
        const merges = kind === kindOf(theirs) && (isAgreed || this.#agree(mine, theirs, path))
        return merges ? mergeFields(kind === kindOf(base) ? base : undefined, mine, theirs, path, true) : mine
      }
      // A change that was meant for one object must not land in the object that took its place, or bring it back.
      const isGone = kind === kindOf(base) && (kind !== kindOf(theirs) || reassignedByThem.has(path))
      if (isGone) return theirs
      return kind === kindOf(theirs) ? mergeFields(base, mine, theirs, path, false) : mine
    }

    return mergeFields(this.base, this.mine, theirs, ROOT, false) as Data
  }

  /** The places at which the edit put another object in the place of one that it disagrees with. */
  findReassigned(base: unknown = this.base, mine: unknown = this.mine, path = ROOT, found: Path[] = []): Path[] {
    const baseFields = fieldsOf(base)
    for (const [name, myValue] of fieldsOf(mine)) {
      const [baseValue, place] = [baseFields.get(name), pathTo(path, name)]
      if (!hasFields(myValue) || !hasFields(baseValue)) continue
      if (!this.origins.has(place)) this.findReassigned(baseValue, myValue, place, found)
      else if (!this.#agree(myValue, baseValue, place)) found.push(place)
    }
    return found
  }

  /** `mine` without what it only inherited from `base`. The fields that `isOwn` names stay whole. */
  withoutInherited(isOwn: (name: string) => boolean): Data {
    const ownPart = (base: unknown, mine: unknown, path: Path): unknown => {
      const baseFields = fieldsOf(base)
      const own = new Map<string, unknown>()
      for (const [name, value] of fieldsOf(mine)) {
        const [baseValue, place, kind] = [baseFields.get(name), pathTo(path, name), kindOf(value)]
        if ((path === ROOT && isOwn(name)) || !baseFields.has(name) || this.origins.has(place)) own.set(name, value)
        else if (isSame(value, baseValue, this.#isUnchanged)) continue
        else if (!kind || kind !== kindOf(baseValue)) own.set(name, value)
        else if (kind === 'array') own.set(name, appendedTo(baseValue as unknown[], value as unknown[]) ?? [])
        else own.set(name, ownPart(baseValue, value, place))
      }
      return fromFields(mine, own)
    }
    return ownPart(this.base, this.mine, ROOT) as Data
  }

  /** Whether two objects have the same value in every field that both have. A list that is only added to may differ. */
  #agree(mine: unknown, other: unknown, path: Path): boolean {
    const otherFields = fieldsOf(other)
    for (const [name, value] of fieldsOf(mine)) {
      if (!otherFields.has(name)) continue
      const [otherValue, place] = [otherFields.get(name), pathTo(path, name)]
      if (kindOf(value) !== kindOf(otherValue)) return false
      const origin = this.origins.get(place)
      if (origin === 'started' || origin === 'derived') continue
      if (!(hasFields(value) ? this.#agree(value, otherValue, place) : isSame(value, otherValue))) return false
    }
    return true
  }
}

/** Keeps the items that either side has appended, and changes to different items. Of two other changes, `mine` wins. */
function mergeLists(base: unknown, mine: unknown, theirs: unknown, origin: Origin | undefined): unknown {
  if (origin === 'assigned' || (origin === 'derived' && isSame(mine, theirs))) return mine
  const kind = kindOf(mine)
  const itemsOf = (list: unknown) => (kindOf(list) === kind ? [...(list as Iterable<unknown>)] : [])
  const [baseItems, myItems, theirItems] = [itemsOf(base), itemsOf(mine), itemsOf(theirs)]
  const myTail = appendedTo(baseItems, myItems)
  if (!myTail && origin) return mine
  const items = myTail ? theirItems.concat(myTail) : mergeItems(baseItems, myItems, theirItems)
  return kind === 'set' ? new Set(items) : items
}

/** For a list that was changed in place. Items have no names, so one that both sides changed may be two different ones. */
function mergeItems(base: unknown[], mine: unknown[], theirs: unknown[]): unknown[] {
  const theirTail = appendedTo(base, theirs)
  if (theirTail) return mine.concat(theirTail)
  if (mine.length < base.length || theirs.length < base.length) return mine
  const isMine = base.map((item, index) => !isSame(mine[index], item))
  if (base.some((item, index) => isMine[index] && !isSame(theirs[index], item))) return mine
  return theirs.map((item, index) => (isMine[index] ? mine[index] : item)).concat(mine.slice(base.length))
}

/** The items that `list` has after those of `base`, or undefined if it does not start with those. */
function appendedTo(base: unknown[], list: unknown[]): unknown[] | undefined {
  const startsWithBase = list.length >= base.length && base.every((item, index) => isSame(list[index], item))
  return startsWithBase ? list.slice(base.length) : undefined
}

/** Whether two values hold the same data, in whatever order of fields. `known` keeps the results by the first value. */
export function isSame(one: unknown, other: unknown, known?: Map<unknown, boolean>): boolean {
  const kind = kindOf(one)
  if (kind !== kindOf(other)) return false
  if (!kind) return Object.is(one, other) || (isValue(one) && isValue(other) && encode(one) === encode(other))
  let result = known?.get(one)
  if (result !== undefined) return result
  if (kind === 'array') {
    const [items, otherItems] = [one as unknown[], other as unknown[]]
    result = items.length === otherItems.length && items.every((item, index) => isSame(item, otherItems[index]))
  } else {
    const [fields, otherFields] = [fieldsOf(one), fieldsOf(other)]
    result = fields.size === otherFields.size
    for (const [name, value] of fields) result &&= otherFields.has(name) && isSame(value, otherFields.get(name), known)
  }
  known?.set(one, result)
  return result
}

function isValue(value: unknown): boolean {
  return typeof value === 'object' && (types.isDate(value) || types.isRegExp(value) || types.isUint8Array(value))
}
