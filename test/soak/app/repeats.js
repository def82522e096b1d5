// After a reconnect, an outage or a new master, a process repeats its invalidations of the last minute. No public event
// tells of that, so this listens inside the kit.
const { Deletions } = require('../../../dist/redis/deletions')
const { clock } = require('../../support/kit-app')

/** By the first key of a deletion, the means of the invalidation that it repeats. */
const MEANS = [
  ['key', /:c2:\{value (?<kind>\w+):(?<key>.+)\}$/],
  ['key', /:ck2:\{calls "(?<kind>wrapped)"\("(?<key>[^"]+)"/],
  ['key', /:cp2:\{\/cached\/(?<kind>\w+)\/(?<key>.+)\}$/],
  ['tag', /:ct2:\{tag(?::|%3A)(?<key>.+)\}$/],
  ['clear', /:ca2:\{/],
]

/** Returns the function that takes the repeats so far, each in the form of the invalidation that it repeats. */
function watchForRepeats() {
  const { run, doubt } = Deletions.prototype
  const repeats = new Map()
  let era = 0

  /** The 64 deletions of one `clear()` are one repeat. */
  const note = (redisKey) => {
    const [means, pattern] = MEANS.find(([, one]) => one.test(redisKey)) ?? []
    if (!means) return {}
    const id = `${era} ${means === 'clear' ? means : redisKey}`
    const { kind, key } = pattern.exec(redisKey).groups ?? {}
    if (!repeats.has(id)) repeats.set(id, { type: 'repeat', means, kind, key, start: clock() })
    return repeats.get(id)
  }
  // The kit compares these functions, so each must always get the same stand-in.
  const standIns = new WeakMap()
  const watched = (repeat) => (evalScript, keys) => {
    const noted = note(keys[0])
    return repeat(evalScript, keys).finally(() => Object.assign(noted, { end: clock() }))
  }
  Object.assign(Deletions.prototype, {
    run(deleter, keys, deletion, repeat) {
      if (!standIns.has(repeat)) standIns.set(repeat, watched(repeat))
      return run.call(this, deleter, keys, deletion, standIns.get(repeat))
    },
    doubt() {
      era++
      doubt.call(this)
    },
  })

  return () => {
    const taken = [...repeats.values()].map((repeat) => ({ end: clock(), ...repeat }))
    for (const [id, { end }] of repeats) if (end) repeats.delete(id)
    return taken
  }
}

module.exports = { watchForRepeats }
