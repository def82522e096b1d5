import type { Entrant } from './line-up'
import { mean, median, pairedRatios } from './statistics'

export interface Result {
  name: string
  entrant: Entrant
  /** For each round, the microseconds that a request took, and those that it took in Redis. */
  costs: number[]
  redisCosts: number[]
  /** The mode's own columns, by their titles. */
  figures: Record<string, number>
}

export interface Section {
  title: string
  results: Result[]
  /** Sums up the rounds' ratios. */
  ratio(ratios: number[]): string
}

/** Joins the results of one entrant's runs. */
export function pool(runs: Result[]): Result {
  const first = runs[0] as Result
  const average = (title: string) => [title, mean(runs.flatMap(({ figures }) => figures[title] ?? []))]
  return {
    ...first,
    costs: runs.flatMap(({ costs }) => costs),
    redisCosts: runs.flatMap(({ redisCosts }) => redisCosts),
    figures: Object.fromEntries(Object.keys(first.figures).map(average)),
  }
}

/** For each round, the speed of one as a multiple of the other's. */
const speeds = (result: Result, other: Result) => pairedRatios(other.costs, result.costs)

function fastest(results: Result[], side: Entrant['side']): Result | undefined {
  return results.filter(({ entrant }) => entrant.side === side).sort((a, b) => median(a.costs) - median(b.costs))[0]
}

/** A row's cells, by their titles. */
function cells(result: Result, { results, ratio }: Section): Record<string, string> {
  const row: Record<string, string> = { '': result.name }
  for (const [title, figure] of Object.entries(result.figures)) {
    row[title] = figure.toFixed(figure < 10 ? 2 : figure < 1000 ? 1 : 0)
  }
  const compare = (title: string, other: Result | undefined, withRedis = true) => {
    if (!other || other === result) return
    row[`× ${title}`] = ratio(speeds(result, other))
    if (withRedis) row[`Redis ÷ ${title}`] = median(pairedRatios(result.redisCosts, other.redisCosts)).toFixed(2)
  }
  for (const [title, baseline] of Object.entries(result.entrant.baselines ?? {})) {
    compare(
      title,
      results.find(({ entrant }) => entrant === baseline),
    )
  }
  if (result.entrant.build) {
    compare('peer', fastest(results, 'peer'))
    compare('dictionary peer', fastest(results, 'dictionary peer'), false)
  }
  compare('bare', fastest(results, 'bare'), false)
  return row
}

/** A Markdown table that also reads well in a terminal. */
export function table(section: Section): string {
  const rows = section.results.map((result) => cells(result, section))
  const columns = [...new Set(rows.flatMap(Object.keys))].map((title) => {
    const texts = rows.map((row) => row[title] ?? '')
    const width = Math.max(title.length, ...texts.map(({ length }) => length))
    return [title, '-'.repeat(width), ...texts].map((text) => text.padEnd(width))
  })
  const line = (_: unknown, index: number) => `| ${columns.map((texts) => texts[index]).join(' | ')} |`
  return Array.from({ length: rows.length + 2 }, line).join('\n')
}

/** Bars of each contender's speed as a multiple of bare Express, with the range of the rounds. */
export function chart(caption: string, sections: Section[]): string {
  const [LEFT, WIDTH, ROW] = [345, 380, 20]
  const toBare = (result: Result, results: Result[]) => speeds(result, fastest(results, 'bare') as Result)
  const longest = Math.max(...sections.flatMap(({ results }) => results.flatMap((each) => toBare(each, results))))
  const x = (multiple: number) => Math.round(LEFT + (multiple / longest) * WIDTH)
  const shapes: string[] = []
  let y = 44
  for (const { title, results } of sections) {
    y += ROW + 6
    shapes.push(`<text x="16" y="${y}" font-weight="bold">${title}</text>`)
    for (const result of results.filter(({ entrant }) => entrant.side !== 'bare')) {
      const ratios = toBare(result, results)
      const [least, middle, most] = [Math.min(...ratios), median(ratios), Math.max(...ratios)]
      y += ROW
      const colour = result.entrant.side === 'kit' ? '#1f6feb' : '#a8b1bb'
      shapes.push(
        `<text x="${LEFT - 8}" y="${y}" text-anchor="end">${result.name}</text>`,
        `<rect x="${LEFT}" y="${y - 12}" width="${x(middle) - LEFT}" height="15" fill="${colour}"/>`,
        `<path d="M${x(least)} ${y - 4.5}H${x(most)}" stroke="#1f2328"/>`,
        `<text x="${x(most) + 6}" y="${y}">${middle.toFixed(2)}×</text>`,
      )
    }
  }
  return `<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 780 ${y + 18}" font-family="sans-serif" font-size="12" fill="#1f2328" role="img">
<title>${caption}</title>
<rect width="100%" height="100%" fill="#fff"/>
<text x="16" y="24" font-size="14">${caption}</text>
<path d="M${x(1)} 54V${y + 8}" stroke="#57606a" stroke-dasharray="3 3"/>
<text x="${x(1)}" y="48" text-anchor="middle">bare Express</text>
${shapes.join('\n')}
</svg>
`
}
