export const sum = (values: number[]) => values.reduce((total, value) => total + value, 0)

export const mean = (values: number[]) => sum(values) / values.length

/** The mean without the `count` lowest and the `count` highest values. */
function trimmedMean(values: number[], count: number): number {
  return mean(values.toSorted((a, b) => a - b).slice(count, values.length - count))
}

export const median = (values: number[]) => trimmedMean(values, Math.floor((values.length - 1) / 2))

/** The mean of the middle half. Like the median it ignores outliers, but it scatters less. */
export const interquartileMean = (values: number[]) => trimmedMean(values, Math.floor(values.length / 4))

/** Divides round by round, which cancels whatever slowed the machine in a round. */
export const pairedRatios = (values: number[], others: number[]) =>
  values.map((value, round) => value / Number(others[round]))

/** Every order is as likely as any other. */
export function shuffled<Item>(items: Item[]): Item[] {
  const lots = items.map((item) => ({ item, lot: Math.random() }))
  return lots.sort((a, b) => a.lot - b.lot).map(({ item }) => item)
}
