import { setTimeout as sleep } from 'node:timers/promises'
import type { Limiter } from 'express-redis-kit'

/** Times are milliseconds from the start of the run. Redis decided between `sent` and `answered`. */
export interface Attempt {
  due: number
  sent: number
  answered: number
  allowed: boolean
}

export function burst(start: number, requests: number, length: number): number[] {
  return Array.from({ length: requests }, (_, index) => start + (index * length) / requests)
}

let seed = 123_456_789

/** Lehmer's generator, so that every run offers the same traffic. */
function random(): number {
  seed = (seed * 48_271) % 2_147_483_647
  return seed / 2_147_483_647
}

/** Independent arrivals, `gap` milliseconds apart on average. */
export function arrivals(gap: number, length: number): number[] {
  const next = (time: number) => time - gap * Math.log(random())
  const times = []
  for (let time = next(0); time < length; time = next(time)) times.push(time)
  return times
}

export function play(limiter: Limiter, key: string, times: number[]): Promise<Attempt[]> {
  const start = performance.now()
  return Promise.all(
    times.map(async (due) => {
      await sleep(due)
      const sent = performance.now() - start
      const { allowed } = await limiter.consume(key)
      return { due, sent, answered: performance.now() - start, allowed }
    }),
  )
}

export function admitted(attempts: Attempt[]): Attempt[] {
  return attempts.filter(({ allowed }) => allowed)
}

/** The most requests that were certainly admitted within one window's length. Redis counts whole milliseconds. */
export function peak(attempts: Attempt[], window: number): number {
  const passed = admitted(attempts)
  const from = (start: number) => passed.filter(({ sent, answered }) => sent >= start && answered < start + window - 1)
  return Math.max(...passed.map(({ sent }) => from(sent).length))
}
