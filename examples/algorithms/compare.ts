// Offers the same traffic to each algorithm, on real Redis and in real time. The argument names the picture's file.
import { writeFileSync } from 'node:fs'
import { createLimiter, createRedis, type Limiter, type LimiterOptions } from 'express-redis-kit'
import { draw } from './picture'
import { admitted, arrivals, burst, peak, play } from './traffic'

const ALGORITHMS = ['sliding-log', 'token-bucket', 'fixed-window', 'sliding-counter'] as const
const [LIMIT, WINDOW] = [20, 2000]
const redis = createRedis()

function limiterOf(name: string, algorithm: LimiterOptions['algorithm']) {
  return createLimiter({ redis, name, algorithm, limit: LIMIT, window: WINDOW, timeout: '5s' })
}

async function drawBursts(file: string) {
  const length = 7 * WINDOW
  const times = [
    0,
    ...burst(1700, 30, 200),
    ...burst(2100, 30, 200),
    ...burst(3200, 16, 100),
    ...burst(7000, 150, 5000),
    ...burst(13_200, 20, 100),
  ]
  console.log(`Offering ${times.length} requests in ${length / 1000} s to each algorithm…`)
  const rows = await Promise.all(
    ALGORITHMS.map(async (name) => ({ name, attempts: await play(limiterOf('picture', name), 'client', times) })),
  )
  console.table(
    rows.map(({ name, attempts }) => ({ name, admitted: admitted(attempts).length, peak: peak(attempts, WINDOW) })),
  )
  writeFileSync(file, draw(rows, `The same traffic under a limit of ${LIMIT} in ${WINDOW / 1000} s`, WINDOW, length))
  console.log(`Drew ${file}`)
}

async function measureError() {
  const [length, clients] = [15 * WINDOW, 20]
  const patterns = {
    'random, at half the limit': () => arrivals((2 * WINDOW) / LIMIT, length),
    'random, at the limit': () => arrivals(WINDOW / LIMIT, length),
    'random, at 3 times the limit': () => arrivals(WINDOW / LIMIT / 3, length),
    'random bursts of 10, at the limit': () =>
      arrivals((10 * WINDOW) / LIMIT, length).flatMap((at) => burst(at, 10, 50)),
    'the worst case': () => [0, ...burst(WINDOW - 50, LIMIT, 10), ...burst(WINDOW, 5 * LIMIT, WINDOW)],
  }
  console.log(`Comparing the sliding counter with the log for ${length / 1000} s…`)
  const rows = Object.entries(patterns).map(async ([traffic, pattern]) => {
    const schedules = Array.from({ length: clients }, pattern)
    const run = (limiter: Limiter) => Promise.all(schedules.map((times, client) => play(limiter, `${client}`, times)))
    const [log, counter] = await Promise.all([
      run(limiterOf(traffic, 'sliding-log')),
      run(limiterOf(traffic, 'sliding-counter')),
    ])
    const [exact, estimated] = [admitted(log.flat()).length, admitted(counter.flat()).length]
    return {
      traffic,
      offered: log.flat().length,
      log: exact,
      counter: estimated,
      error: `${((estimated / exact - 1) * 100).toFixed(1)}%`,
      'log peak': Math.max(...log.map((attempts) => peak(attempts, WINDOW))),
      peak: Math.max(...counter.map((attempts) => peak(attempts, WINDOW))),
    }
  })
  console.table(await Promise.all(rows))
}

async function measureMemory() {
  const rows = ALGORITHMS.map(async (algorithm) => {
    const limiter = createLimiter({ redis, algorithm, name: algorithm, limit: 1000, window: WINDOW, timeout: '5s' })
    // Hits that are spread over the whole window give the log all its runs.
    await play(limiter, '192.0.2.1', burst(0, 1000, WINDOW))
    const [key = ''] = await redis.keys(`*192.0.2.1*${algorithm}*`)
    return { algorithm, 'bytes for 1,000 hits': await redis.call('MEMORY', 'USAGE', key, 'SAMPLES', 0) }
  })
  console.table(await Promise.all(rows))
}

async function main() {
  await measureMemory()
  await drawBursts(process.argv[2] ?? 'build/algorithms.svg')
  await measureError()
}

void main().finally(() => redis.quit())
