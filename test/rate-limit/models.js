// Each algorithm as plainly as it can be said. `used` may ask about the future; `advance` makes a time the present.
const range = (length) => Array.from({ length }, (_, index) => index)

function fixedWindow({ window }) {
  let start = -Infinity
  let count = 0
  const used = (time) => (time < start + window ? count : 0)
  return {
    used,
    advance(time) {
      if (time >= start + window) [start, count] = [-Infinity, 0]
    },
    consume(time, cost) {
      if (start === -Infinity) start = time
      count += cost
    },
    refund(cost, spentAt) {
      if (spentAt >= start) count = Math.max(0, count - cost)
    },
  }
}

/** A unit counts for a window after the last charge in its sixtieth of the window, unless the log was empty in between. */
function slidingLog({ window }) {
  let log = []
  const sixtieth = (time) => Math.floor((time * 60) / window)
  const used = (time) => log.filter(({ countsFrom }) => countsFrom > time - window).length
  return {
    used,
    advance(time) {
      if (used(time) === 0) log = []
    },
    consume(time, cost) {
      log.push(...range(cost).map(() => ({ spentAt: time })))
      for (const unit of log) if (sixtieth(unit.spentAt) === sixtieth(time)) unit.countsFrom = time
    },
    refund(cost, spentAt, time) {
      const index = log.findIndex((unit) => unit.spentAt === spentAt)
      if (spentAt > time - window) log.splice(index, cost)
    },
  }
}

function slidingCounter({ window }) {
  let windows = []
  const stillCounting = ({ start, count }, time) =>
    range(count).filter((hit) => (time - start - window) * count < hit * window).length
  const used = (time) => windows.reduce((sum, each) => sum + stillCounting(each, time), 0)
  const windowAt = (time) => windows.find(({ start }) => start <= time && time < start + window)
  return {
    used,
    advance() {},
    consume(time, cost) {
      if (used(time) === 0) windows = [{ start: time, count: 0 }]
      if (!windowAt(time)) windows.push({ start: windows.at(-1).start + window, count: 0 })
      windowAt(time).count += cost
    },
    refund(cost, spentAt, time) {
      if (windowAt(spentAt) && used(time) > 0) windowAt(spentAt).count -= cost
    },
  }
}

/** Counts in parts of a token, `window` to the token. */
function tokenBucket({ limit, window, burst }) {
  const full = burst * window
  let [parts, present, lastFull] = [full, 0, 0]
  const partsAt = (time) => Math.min(full, parts + (time - present) * limit)
  return {
    used: (time) => burst - Math.floor(partsAt(time) / window),
    advance(time) {
      ;[parts, present] = [partsAt(time), time]
      if (parts === full) lastFull = time
    },
    consume(_time, cost) {
      parts -= cost * window
    },
    refund(cost, spentAt) {
      if (spentAt >= lastFull) parts = Math.min(full, parts + cost * window)
    },
  }
}

module.exports = {
  'fixed-window': fixedWindow,
  'sliding-log': slidingLog,
  'sliding-counter': slidingCounter,
  'token-bucket': tokenBucket,
}
