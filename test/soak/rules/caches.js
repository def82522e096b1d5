const { before, bindsIn, groupBy, isUndisturbed, ofType, overlap, succeeded } = require('./history')

const PAGES = ['page', 'tenant', 'language', 'streamed']

/** The answered gets. A call for many keys is one get of each, and a page that was made from a value is a get of that. */
const findGets = (operations) =>
  ofType(operations, 'get')
    .filter((get) => succeeded(get) && !(get.mayMiss && !get.body.key))
    .map((get) => (get.kind === 'made' ? { ...get, kind: 'value', body: get.body.source } : get))
    .flatMap((get) => get.keys?.map((key, index) => ({ ...get, key, body: get.body.values[index] ?? {} })) ?? get)

/** For each entry, its gets and the invalidations that cover it. */
function* entries(operations, repeats = []) {
  const all = [...ofType(operations, 'invalidate'), ...repeats]
  const invalidations = groupBy(all, ({ means, key }) => (means === 'clear' ? means : key))
  for (const gets of groupBy(findGets(operations), ({ kind, key, viewer }) => kind + key + viewer).values()) {
    const [{ kind, key }] = gets
    const own = (invalidations.get(key) ?? []).filter((one) => one.means === 'tag' || one.kind === kind)
    yield { gets, invalidations: [...own, ...(invalidations.get('clear') ?? [])] }
  }
}

/** A value is older than an invalidation if its load began before that did, or if its `set` had ended by then. */
function isOlder({ began, set }, invalidation, invalidations) {
  if (set === undefined) return began < invalidation.start
  return invalidations.some((one) => one.id === set && before(one, invalidation))
}

function* invalidationsAreFinal(history) {
  const binds = bindsIn(history)
  for (const { gets, invalidations } of entries(history.operations)) {
    for (const get of gets) {
      const { body } = get
      // The local tier hears of others' invalidations one message later.
      const isHeard = ({ kind, instance }) => get.kind !== 'local' || (kind === 'local' && instance === get.instance)
      const missed = invalidations.find((one) => isHeard(one) && binds(one, get) && isOlder(body, one, invalidations))
      if (missed) yield ['a value outlived its invalidation', missed, get]
      const loader = body.ttlMs === 0 && gets.find((one) => one.body.isOwnLoad && one.body.load === body.load)
      if (loader && before(loader, get)) yield ['a value outlived its ttl', loader, get]
    }
  }
}

/**
 * An invalidation by tag has two steps. Its record in the log discards a running load. If the next load
 * starts before the second step has deleted the tag, the invalidation ends that one too.
 */
function endsTwoLoads(invalidation, gets) {
  const running = gets.filter((get) => get.start <= get.body.began && overlap(get, invalidation))
  const isByTag = invalidation.means !== 'key' || [...PAGES, 'wrapped'].includes(gets[0]?.kind)
  return isByTag && new Set(running.map(({ body }) => body.load)).size > 1
}

/**
 * `clear()` deletes its 64 tags one by one. An entry whose slot has moved is loaded again with the tag of its new shard,
 * so a `clear()` that has deleted the old tag can go on to end that load too.
 */
function endsEntryAndLoad(invalidation, gets) {
  const isOwnLoad = (get) => Math.max(get.start, invalidation.start) <= get.body.began
  return invalidation.means === 'clear' && gets.some((get) => isOwnLoad(get) && overlap(get, invalidation))
}

/** A page counts from the start of its request, so an invalidation between that and the handler's run keeps it out. */
function wasTooLate(load, gets, invalidations) {
  const { began } = load.body
  const isBetween = (get, one) => get.start < one.end && one.start < began
  const requests = gets.filter(({ kind, body }) => PAGES.includes(kind) && body.load === load.body.load)
  return requests.some((get) => invalidations.some((one) => isBetween(get, one)))
}

function* oneLoadPerColdKey(history) {
  if (!isUndisturbed(history)) return
  // A repeat is one more invalidation. With no fault to cause it, it excuses nothing.
  const repeats = history.mayRepeat ? history.repeats : []
  for (const { gets, invalidations } of entries(history.operations, repeats)) {
    // Which variant lies under the page's own name can change with each invalidation, at the price of a load.
    if (gets[0].kind === 'language') continue
    const inUse = { start: Math.min(...gets.map(({ start }) => start)), end: Math.max(...gets.map(({ end }) => end)) }
    const reasons = invalidations.filter((one) => overlap(one, inUse))
    const loaded = gets.filter(({ body }) => body.load && body.ttlMs !== 0)
    const loads = [...new Map(loaded.map((get) => [get.body.load, get])).values()]
    const twice = reasons.filter(
      (one) => endsTwoLoads(one, loaded) || (history.isCluster && endsEntryAndLoad(one, loaded)),
    )
    const tooLate = loads.filter((load) => wasTooLate(load, loaded, reasons))
    if (loads.length - tooLate.length > 1 + reasons.length + twice.length)
      yield [`${loads.length} loads of one key`, ...reasons, ...loads]
  }
}

module.exports = { findGets, invalidationsAreFinal, oneLoadPerColdKey }
