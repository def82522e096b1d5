const { setTimeout: sleep } = require('node:timers/promises')

/** Resolves with the first truthy result of `condition`. One that throws counts as false. */
async function until(condition, limit = 20_000) {
  const due = performance.now() + limit
  for (;;) {
    let cause
    try {
      const result = await condition()
      if (result) return result
    } catch (error) {
      cause = error
    }
    if (performance.now() > due) throw new Error(`Never came true: ${condition}`, { cause })
    await sleep(10)
  }
}

/** Holds code at a point: it calls `pass()`, and the test awaits `reached`, does its part and calls `open()`. */
function gate() {
  let open
  let reach
  const opened = new Promise((resolve) => {
    open = resolve
  })
  const reached = new Promise((resolve) => {
    reach = resolve
  })
  const pass = () => {
    reach()
    return opened
  }
  return { open, reached, pass }
}

/** Blocks the event loop, as a busy process does. */
const stall = (milliseconds) => Atomics.wait(new Int32Array(new SharedArrayBuffer(4)), 0, 0, milliseconds)

module.exports = { gate, stall, until }
