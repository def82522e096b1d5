export type Undo = () => void

const unchanged = (actual: unknown) => actual

/** Makes reads of `target[name]` return what `read` makes of the actual value. Writes still change the actual value. */
export function override(target: object, name: string, read: (actual: unknown) => unknown): Undo {
  let own = Object.getOwnPropertyDescriptor(target, name)
  const get = () => {
    const actual = own ? (own.get?.call(target) ?? own.value) : Reflect.get(Object.getPrototypeOf(target), name, target)
    return read(actual)
  }
  const set = (value: unknown) => {
    if (own?.set) own.set.call(target, value)
    else own = { value, writable: true, enumerable: true, configurable: true }
  }
  Object.defineProperty(target, name, { get, set, configurable: true })
  return () => {
    read = unchanged
    // A later override reads through this one, and has to stay.
    if (Object.getOwnPropertyDescriptor(target, name)?.get !== get) return
    if (own) Object.defineProperty(target, name, own)
    else Reflect.deleteProperty(target, name)
    // V8 keeps an accessor in the old generation, where it would hold the whole request until a full garbage collection.
    target = {}
    own = undefined
  }
}
