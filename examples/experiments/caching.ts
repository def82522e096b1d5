import { setTimeout as sleep } from 'node:timers/promises'
import { seededRandom, views } from './data'
import { concurrently, count, type Experiment, pool, repeat } from './lab'
import { kit, loadPrice, naive, type Pattern, raisePrice } from './patterns'

const distinct = new Set(views.map(({ product }) => product)).size

async function replayViews(pattern: Pattern, ttl?: number) {
  const { rows } = await pool.query<[number, number]>({ text: 'SELECT id, price FROM products', rowMode: 'array' })
  const prices = new Map(rows)
  let loads = 0
  let wrong = 0
  const load = (id: number) => {
    loads++
    return loadPrice(id)
  }
  await concurrently(views, async ({ product }) => {
    if ((await pattern.read(product, load, ttl)) !== prices.get(product)) wrong++
  })
  return { loads, wrong, summary: `${count(loads)} loads, hit rate ${(1 - loads / views.length).toFixed(3)}` }
}

export const cacheAside: Experiment = {
  name: `cache-aside, ${count(distinct)} products viewed`,
  async run() {
    const [usual, ours] = [await replayViews(naive), await replayViews(kit)]
    return { naive: usual.summary, kit: ours.summary, holds: ours.loads === distinct && ours.wrong === 0 }
  },
}

export const shortLifetime: Experiment = {
  name: 'cache-aside, 100 ms lifetime',
  async run() {
    const [usual, ours] = [await replayViews(naive, 100), await replayViews(kit, 100)]
    const holds = ours.loads > distinct && ours.loads < views.length && ours.wrong === 0
    return { naive: usual.summary, kit: ours.summary, holds }
  },
}

const ROUNDS = 100

/** In each round the writers of one product are held up for 0 to 10 ms, before their UPDATE and after it. */
async function raceWriters(pattern: Pattern, writers: number) {
  const random = seededRandom('writers')
  const write = async (id: number) => {
    const [before, after] = [random() * 10, random() * 10]
    await sleep(before)
    return sleep(after, await raisePrice(id))
  }
  const outcomes = { equal: 0, absent: 0, stale: 0 }
  await repeat(ROUNDS, async (id) => {
    await Promise.all(Array.from({ length: writers }, () => pattern.writeThrough(id, write)))
    const entry = await pattern.read(id, () => Promise.resolve(-1))
    if (entry === -1) outcomes.absent++
    else outcomes[entry === (await loadPrice(id)) ? 'equal' : 'stale']++
  })
  return { ...outcomes, summary: `${outcomes.equal} equal, ${outcomes.absent} absent, ${outcomes.stale} stale` }
}

export const writeThrough: Experiment = {
  name: 'write-through, one writer',
  async run() {
    const [usual, ours] = [await raceWriters(naive, 1), await raceWriters(kit, 1)]
    return { naive: usual.summary, kit: ours.summary, holds: ours.equal === ROUNDS }
  },
}

export const racingWriters: Experiment = {
  name: 'write-through, four racing writers',
  async run() {
    const [usual, ours] = [await raceWriters(naive, 4), await raceWriters(kit, 4)]
    return { naive: usual.summary, kit: ours.summary, holds: usual.stale > 0 && ours.stale === 0 }
  },
}
