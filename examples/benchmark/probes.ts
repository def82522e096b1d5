// What an app tells about itself. Counting slows the app, so each count starts when it is first asked for.
import { GCProfiler, promiseHooks } from 'node:v8'

export type Probes = ReturnType<typeof createProbes>

export function createProbes(loads: () => number) {
  let profiler: GCProfiler | undefined
  let collected = 0
  let promises = 0
  let isHooked = false
  return {
    loads,
    heapBytes: () => {
      global.gc?.()
      return process.memoryUsage().heapUsed
    },
    allocatedBytes: () => {
      const { heapUsed } = process.memoryUsage()
      for (const { beforeGC, afterGC } of profiler?.stop().statistics ?? []) {
        collected += beforeGC.heapStatistics.usedHeapSize - afterGC.heapStatistics.usedHeapSize
      }
      profiler = new GCProfiler()
      profiler.start()
      return heapUsed + collected
    },
    promises: () => {
      if (!isHooked) promiseHooks.onInit(() => promises++)
      isHooked = true
      return promises
    },
  }
}
