const cleanups = []

/** Runs `cleanup` when the test file ends, the last one first, before its servers stop. */
function atEnd(cleanup) {
  cleanups.push(cleanup)
}

async function runCleanups() {
  while (cleanups.length) await cleanups.pop()()
}

module.exports = { atEnd, runCleanups }
