// What an app tells about itself. A count that is started slows the app, so it comes after the timing.
import { GCProfiler, promiseHooks } from 'node:v8'

export type Probes = ReturnType<typeof createProbes>

export function createProbes(loads: () => number) {
  const collections = new GCProfiler()
  let promises = 0
  return {
    loads,
    heapBytes: () => {
      global.gc?.()
      return process.memoryUsage().heapUsed
    },
    /** The bytes that were allocated between this probe and the next are the difference of their answers. */
    startBytes: () => {
      collections.start()
      return process.memoryUsage().heapUsed
    },
    stopBytes: () =>
      collections
        .stop()
        .statistics.reduce(
          (sum, { beforeGC, afterGC }) =>
            sum + beforeGC.heapStatistics.usedHeapSize - afterGC.heapStatistics.usedHeapSize,
          process.memoryUsage().heapUsed,
        ),
    startPromises: () => {
      promiseHooks.onInit(() => promises++)
      return promises
    },
    stopPromises: () => promises,
  }
}
