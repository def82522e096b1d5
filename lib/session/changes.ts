// The data before and after a request does not tell what the request assigned and what it changed in place, nor that it
// assigned a field its old value. So each field of a session is an accessor, and new fields pass a Proxy among its
// prototypes. The session itself is no Proxy, because structuredClone refuses those.
import { MAX_DEPTH } from '../shared/serializer'
import { type Data, fieldsOf, hasFields, kindOf, type Path, pathTo, ROOT } from './data'
import { isSame, type Origin } from './merge'

const CHANGES = Symbol('changes')
type Watched = Data & { [CHANGES]?: Changes }

/** A stored field must not replace these members of a session, or its prototype. */
const RESERVED = new Set('id cookie save reload destroy regenerate touch resetMaxAge constructor __proto__'.split(' '))
/** How far into an assigned value the search for empty lists goes. */
const MAX_ASSIGNED_DEPTH = 8
const MAX_SHARED_ACCESSORS = 1000

/** Sessions with the same fields share their accessors, and so their hidden class. */
const accessors = new Map<string, PropertyDescriptor>()

function accessorOf(name: string): PropertyDescriptor {
  let accessor = accessors.get(name)
  if (accessor) return accessor
  if (accessors.size === MAX_SHARED_ACCESSORS) accessors.clear()
  accessor = {
    configurable: true,
    enumerable: true,
    get(this: Watched) {
      return this[CHANGES]?.read(name)
    },
    set(this: Watched, value: unknown) {
      this[CHANGES]?.assign(name, value)
    },
  }
  accessors.set(name, accessor)
  return accessor
}

/** Returns a stand-in for `prototype` that tells a session's Changes of the fields that the session lacks. */
export function watchNewFields(prototype: object): object {
  return new Proxy(Object.create(prototype), {
    get(target, name, session: Watched) {
      if (typeof name === 'string' && !(name in target)) session[CHANGES]?.readMissing(name)
      return Reflect.get(target, name, session)
    },
    set(target, name, value, session: Watched) {
      const changes = typeof name === 'string' && !RESERVED.has(name) && session[CHANGES]
      if (!changes) return Reflect.set(target, name, value, session)
      changes.assign(name, value)
      return Reflect.defineProperty(session, name, accessorOf(name))
    },
  })
}

/** What is known of the fields once a request has done more than read text and numbers. */
class Usage {
  /** The fields that were read or assigned. */
  readonly seen = new Set<string>()
  /** The assigned fields, each with whether it had been read before. */
  readonly assigned = new Map<string, boolean>()
  /** The fields that were assigned since the last save. */
  unsaved = new Set<string>()
  /** The objects and lists of the seen fields, as they were last loaded or saved. */
  readonly loaded = new Map<Path, unknown>()
  /** The objects and lists that were in a value when it was assigned, each with whether it was an empty list. */
  readonly given = new Map<unknown, boolean>()
}

/** Follows what is done to the fields of one session object. */
export class Changes {
  readonly #values: Data
  #fieldCount = 0
  #usage: Usage | undefined
  #missingReads: Set<string> | undefined
  #isWatching = true
  /** The field that was read last, unless any has been assigned since. */
  #lastRead: string | undefined

  /** Gives `session` the fields of `data`. If the two are one object, it stays plain, and every field counts as read. */
  constructor(
    readonly session: Data,
    data: Data,
  ) {
    this.#values = data
    if (session === data) {
      this.#usage = new Usage()
      for (const name of Object.keys(data)) if (name !== 'cookie') this.#see(name)
      return
    }
    Object.defineProperty(session, CHANGES, { value: this })
    for (const name in data) {
      if (RESERVED.has(name)) continue
      if (Reflect.defineProperty(session, name, accessorOf(name))) this.#fieldCount++
    }
  }

  /** True only if it is certain that the fields are as they were loaded. */
  get isUntouched(): boolean {
    // The one other key is the cookie.
    return !this.#usage && Object.keys(this.session).length === this.#fieldCount + 1
  }

  read(name: string): unknown {
    const value = this.#values[name]
    if (!this.#isWatching) return value
    this.#lastRead = name
    if (typeof value === 'object' && value !== null) this.#see(name)
    return value
  }

  readMissing(name: string): void {
    this.#missingReads ??= new Set()
    this.#missingReads.add(name)
  }

  assign(name: string, value: unknown): void {
    // `session.cart = session.cart || []` neither changes the field nor makes it this request's own.
    const isPutBack = name === this.#lastRead && value === this.#values[name]
    this.#lastRead = undefined
    if (isPutBack && typeof value === 'object' && value !== null) return
    const wasRead = Boolean(this.#usage?.seen.has(name) || this.#missingReads?.has(name))
    const { assigned, unsaved, given } = this.#see(name)
    // An equal text or number may have come from elsewhere, so a new user keeps it.
    assigned.set(name, wasRead)
    if (!isPutBack) unsaved.add(name)
    noteGiven(value, given, MAX_ASSIGNED_DEPTH)
    this.#values[name] = value
  }

  wasAssigned(name: string): boolean {
    return this.#usage?.assigned.has(name) ?? false
  }

  /** The fields that were assigned since the last call, even to the value that they had. */
  takeUnsaved(): Set<string> {
    const unsaved = this.#usage?.unsaved ?? new Set()
    if (this.#usage) this.#usage.unsaved = new Set()
    return unsaved
  }

  /** The app's fields. This does not count as reading them. */
  fields(): Data {
    const fields: Data = {}
    this.#isWatching = false
    try {
      for (const name of Object.keys(this.session)) {
        const value = name === 'cookie' || name === '__proto__' ? undefined : this.session[name]
        if (value !== undefined) fields[name] = value
      }
    } finally {
      this.#isWatching = true
    }
    return fields
  }

  /**
   * Finds where the objects and lists in `fields` came from, which must have passed `encode`. Once they are saved, `commit`
   * makes them count as loaded.
   */
  findOrigins(fields: Data): { origins: Map<Path, Origin>; commit(): void } {
    this.#usage ??= new Usage()
    const { seen, assigned, loaded, given } = this.#usage
    const origins = new Map<Path, Origin>()
    const found: [Path, unknown][] = []
    const visit = (value: unknown, path: Path, listOrigin: Origin) => {
      if (typeof value !== 'object' || value === null) return
      const isInPlace = loaded.get(path) === value
      found.push([path, value])
      if (!hasFields(value)) {
        if (!isInPlace) origins.set(path, !kindOf(value) ? 'assigned' : given.get(value) ? 'started' : listOrigin)
        return
      }
      if (!isInPlace) origins.set(path, 'assigned')
      // A list that was added to a known object may have started empty. In any other, it came with the object.
      const isKnown = isInPlace || given.has(value)
      for (const [name, item] of fieldsOf(value))
        visit(item, pathTo(path, name), isKnown && !given.has(item) ? 'derived' : 'assigned')
    }
    for (const name in fields) {
      const isUnused = !seen.has(name) && fields[name] === this.#values[name] && this.#values !== this.session
      if (!isUnused) visit(fields[name], pathTo(ROOT, name), assigned.get(name) === false ? 'assigned' : 'derived')
    }
    const commit = () => {
      for (const [path, value] of found) loaded.set(path, value)
    }
    return { origins, commit }
  }

  /** Makes the session hold `data`, as if it had been loaded. A field that stays the same keeps its objects. */
  replace(data: Data): void {
    const { session } = this
    const before = this.fields()
    for (const name of Object.keys(session)) if (name !== 'cookie' && !Object.hasOwn(data, name)) delete session[name]
    for (const name in data) {
      if (RESERVED.has(name) || (Object.hasOwn(before, name) && isSame(data[name], before[name]))) continue
      this.#values[name] = data[name]
      if (session !== this.#values) Reflect.defineProperty(session, name, accessorOf(name))
      this.#usage?.seen.delete(name)
      this.#see(name)
    }
  }

  /** After a reload, nothing in the session is the request's own. */
  forgetAssignments(): void {
    this.#usage?.assigned.clear()
    this.#usage?.unsaved.clear()
    this.findOrigins(this.fields()).commit()
  }

  #see(name: string): Usage {
    this.#usage ??= new Usage()
    const { seen, loaded } = this.#usage
    if (!seen.has(name) && Object.hasOwn(this.#values, name))
      noteLoaded(this.#values[name], pathTo(ROOT, name), loaded, MAX_DEPTH)
    seen.add(name)
    return this.#usage
  }
}

function noteLoaded(value: unknown, path: Path, loaded: Map<Path, unknown>, depth: number): void {
  if (typeof value !== 'object' || value === null) return
  loaded.set(path, value)
  if (depth && hasFields(value))
    for (const [name, item] of fieldsOf(value))
      if (typeof item === 'object') noteLoaded(item, pathTo(path, name), loaded, depth - 1)
}

/** The value has not been checked yet, so it may have cycles. */
function noteGiven(value: unknown, given: Map<unknown, boolean>, depth: number): void {
  const kind = kindOf(value)
  if (!kind || !depth || given.has(value)) return
  const isList = kind === 'array' || kind === 'set'
  given.set(value, isList && !((value as unknown[]).length ?? (value as Set<unknown>).size))
  if (isList) return
  const items = kind === 'map' ? (value as Map<unknown, unknown>).values() : Object.values(value as Data)
  for (const item of items) noteGiven(item, given, depth - 1)
}
