// node compare.mjs <older package> <newer package> ...
// Prints, as JSON, a list for each newer package: what would break a program that follows the older one's docs, and each
// `any`.
//
// The compiler's own assignability is too lenient for this: it lets an optional property vanish, and lets a method
// narrow its parameters.
import { isDocumented } from './documented.js'
import { readApi } from './read.mjs'

const documented = (exports) => [...exports].filter(([name]) => isDocumented(name))
const describe = (shape) => shape.name ?? (shape.calls.length ? 'a function' : 'an object')

/** The declarations of the members of what the package's functions return. No program implements those. */
function membersMadeBy({ values }) {
  const results = [...values.values()].flat().flatMap(({ calls = [] }) => calls.flatMap(({ result }) => result))
  const members = results.flatMap(({ properties = new Map() }) => [...properties.values()])
  return new Set(members.map(({ declaration }) => declaration).filter(Boolean))
}

/** Each method returns a list of breaks. `given` says that the program gives the value, and does not receive it. */
class Comparison {
  #underWay = []

  constructor(newer) {
    this.madeByPackage = membersMadeBy(newer)
  }

  /** What a program gave must still be accepted, and it must receive nothing that it did not expect. */
  types(before, after, given, at) {
    const [sent, accepted] = given ? [before, after] : [after, before]
    return sent.flatMap((shape) => {
      const candidates = accepted.filter(
        ({ name }) => name === shape.name || name === 'unknown' || (name && name === shape.widened),
      )
      if (!candidates.length) return [`${at} ${given ? 'no longer accepts' : 'may now be'} ${describe(shape)}`]
      const attempts = candidates.map((other) =>
        given ? this.#shapes(shape, other, given, at) : this.#shapes(other, shape, given, at),
      )
      return attempts.sort((a, b) => a.length - b.length)[0]
    })
  }

  #shapes(before, after, given, at) {
    if (before.name !== after.name) return []
    if (before.name) return before.args.flatMap((type, index) => this.types(type, after.args[index] ?? [], given, at))
    if (this.#underWay.some((pair) => pair.before === before && pair.after === after)) return []
    this.#underWay.push({ before, after })
    const breaks = [...this.#properties(before, after, given, at), ...this.#calls(before, after, given, at)]
    this.#underWay.pop()
    return breaks
  }

  *#properties(before, after, given, at) {
    for (const name of before.properties.keys())
      if (isDocumented(name) && !after.properties.has(name)) yield `${at}.${name} is gone`
    for (const [name, property] of after.properties) {
      const old = before.properties.get(name)
      const byProgram = given && !this.madeByPackage.has(property.declaration)
      if (byProgram && !property.optional && (old?.optional ?? true)) yield `${at}.${name} is now required`
      if (!old || !isDocumented(name)) continue
      if (!byProgram && property.readonly && !old.readonly) yield `${at}.${name} is now read-only`
      yield* this.types(old.type, property.type, byProgram, `${at}.${name}`)
    }
  }

  /** Each overload needs a successor. */
  *#calls(before, after, given, at) {
    for (const old of before.calls) {
      const successors = after.calls.filter(({ kind }) => kind === old.kind)
      const attempts = successors.map((call) => [...this.#call(old, call, given, at)])
      yield* attempts.sort((a, b) => a.length - b.length)[0] ?? [`${at} can no longer be called`]
    }
  }

  *#call(before, after, given, at) {
    if (after.parameters.length < before.parameters.length) yield `${at} has lost a parameter`
    if (!given && after.required > before.required) yield `${at} requires another argument`
    for (const [index, type] of after.parameters.slice(0, before.parameters.length).entries())
      yield* this.types(before.parameters[index], type, !given, `${at}(#${index + 1})`)
    yield* this.types(before.result, after.result, given, `${at}()`)
  }
}

function* findBreaks(older, newer) {
  const comparison = new Comparison(newer)
  for (const [name, type] of documented(older.values)) {
    if (newer.values.has(name)) yield* comparison.types(type, newer.values.get(name), false, name)
    else yield `${name} is gone`
  }
  // A type's name does not say who makes its values. The functions that mention it have been held to the right side.
  for (const [name, type] of documented(older.types)) {
    if (!newer.types.has(name)) yield `type ${name} is gone`
    else {
      const sides = [true, false].map((given) => comparison.types(type, newer.types.get(name), given, `type ${name}`))
      if (sides.every(({ length }) => length)) yield* sides[0]
    }
  }
}

function* findAny(type, at, seen) {
  for (const shape of type) {
    if (shape.name === 'any') yield `${at} is any`
    if (seen.has(shape)) continue
    seen.add(shape)
    for (const argument of shape.args ?? []) yield* findAny(argument, at, seen)
    for (const [name, property] of shape.properties ?? []) yield* findAny(property.type, `${at}.${name}`, seen)
    for (const { parameters, result } of shape.calls ?? [])
      for (const part of [...parameters, result]) yield* findAny(part, `${at}()`, seen)
  }
}

const [older, ...newer] = process.argv.slice(2).map(readApi)
const findings = newer.map((api) => {
  const seen = new Set()
  const anys = [...api.values, ...api.types].flatMap(([name, type]) => [...findAny(type, name, seen)])
  return [...new Set(findBreaks(older, api)), ...anys]
})
console.log(JSON.stringify(findings))
