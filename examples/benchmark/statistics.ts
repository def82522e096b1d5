export const sum = (values: number[]) => values.reduce((total, value) => total + value, 0)

export const mean = (values: number[]) => sum(values) / values.length

/** The mean without the `count` lowest and the `count` highest values. */
function trimmedMean(values: number[], count: number): number {
  return mean(values.toSorted((a, b) => a - b).slice(count, values.length - count))
}

export const median = (values: number[]) => trimmedMean(values, Math.floor((values.length - 1) / 2))

/** The mean of the middle half. Like the median it ignores outliers, but it scatters less. */
export const interquartileMean = (values: number[]) => trimmedMean(values, Math.floor(values.length / 4))

/** How far from the true value `interquartileMean` falls in 19 samples of 20, by Tukey and McLaughlin's estimate. */
export function marginOfError(values: number[]): number {
  const sorted = values.toSorted((a, b) => a - b)
  const trimmed = Math.floor(values.length / 4)
  const [low, high] = [Number(sorted[trimmed]), Number(sorted.at(-1 - trimmed))]
  const winsorized = values.map((value) => Math.min(Math.max(value, low), high))
  const centre = mean(winsorized)
  return (1.96 * Math.sqrt(sum(winsorized.map((value) => (value - centre) ** 2)))) / (values.length - 2 * trimmed)
}

/** Divides round by round, which cancels whatever slowed the machine in a round. */
export const pairedRatios = (values: number[], others: number[]) =>
  values.map((value, round) => value / Number(others[round]))

/** Every order is as likely as any other. */
export function shuffled<Item>(items: Item[]): Item[] {
  const lots = items.map((item) => ({ item, lot: Math.random() }))
  return lots.sort((a, b) => a.lot - b.lot).map(({ item }) => item)
}
