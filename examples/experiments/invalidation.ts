import { type Experiment, median, outboxIsEmpty, repeat, timeUntil, withOutbox, withRelay } from './lab'
import { isStale, kit, loadPrice, naive, type Pattern, raisePrice } from './patterns'
import { withWorkers } from './workers'

const TRIALS = 12

/** The claim of all three: the naive pattern is stale in every trial, and the kit in none. */
function compare(usual: boolean[], ours: boolean[]) {
  const describe = (stale: boolean[]) => `stale ${stale.filter(Boolean).length} of ${stale.length}`
  return { naive: describe(usual), kit: describe(ours), holds: !usual.includes(false) && !ours.includes(true) }
}

async function readBetweenDelAndUpdate(pattern: Pattern, id: number): Promise<void> {
  await pattern.invalidate(id)
  await pattern.read(id)
  await raisePrice(id)
}

export const delBeforeUpdate: Experiment = {
  name: 'DEL before UPDATE, forced race',
  async run() {
    const usual = await repeat(TRIALS, async (id) => {
      await readBetweenDelAndUpdate(naive, id)
      return isStale(naive, id)
    })
    const trial = async (id: number) => {
      await readBetweenDelAndUpdate(kit, id)
      await timeUntil(outboxIsEmpty, 10_000)
      return isStale(kit, id)
    }
    return compare(usual, await withOutbox(() => withRelay(() => repeat(TRIALS, trial))))
  },
}

/** The whole write happens between the reader's SELECT and its store. */
async function overtakeReader(pattern: Pattern, id: number): Promise<boolean> {
  await pattern.read(id, async () => {
    const price = await loadPrice(id)
    await raisePrice(id)
    await pattern.invalidate(id)
    return price
  })
  return isStale(pattern, id)
}

export const slowReader: Experiment = {
  name: 'UPDATE then DEL, slow reader',
  async run() {
    const usual = await repeat(TRIALS, (id) => overtakeReader(naive, id))
    return compare(usual, await repeat(TRIALS, (id) => overtakeReader(kit, id)))
  },
}

/** The milliseconds from telling a writer to update until a read gives the new price. */
function crashWriter(pattern: Pattern, id: number, patience: number): Promise<number> {
  return withWorkers(1, async (ask) => {
    const old = await pattern.read(id)
    const crash = ask('updateAndCrash', id)
    const delay = await timeUntil(async () => (await pattern.read(id)) !== old, patience)
    await crash
    if ((await loadPrice(id)) === old) throw new Error('The writer died before its UPDATE')
    return delay
  })
}

export const crashedWriter: Experiment = {
  name: 'crash between UPDATE and DEL',
  async run() {
    const usual = await repeat(TRIALS, (id) => crashWriter(naive, id, 500))
    const delays = await withOutbox(() => withRelay(() => repeat(TRIALS, (id) => crashWriter(kit, id, 10_000))))
    const never = (delay: number) => delay === Infinity
    const result = compare(usual.map(never), delays.map(never))
    const repair = `fresh in ${median(delays).toFixed(0)} ms (worst ${Math.max(...delays).toFixed(0)})`
    return { ...result, kit: `${result.kit}, ${repair}` }
  },
}
