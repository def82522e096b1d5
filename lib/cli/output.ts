const BAR_WIDTH = 20
const MAX_CELL_LENGTH = 80
/** Control characters, and those that break a line or turn its direction. */
const UNSAFE = /[\p{Cc}\p{Bidi_Control}\p{Zl}\p{Zp}]/gu

/** Writes each character that a terminal would obey as JSON's escape for it. */
export function escapeControls(line: string): string {
  return line.replace(UNSAFE, (character) => `\\u${character.charCodeAt(0).toString(16).padStart(4, '0')}`)
}

/** Aligns the rows under their headings. A heading that ends in `>` has its column aligned to the right. */
export function table(headings: string[], rows: string[][]): string[] {
  const cut = (cell: string) => (cell.length > MAX_CELL_LENGTH ? `${cell.slice(0, MAX_CELL_LENGTH - 1)}…` : cell)
  const cells = [headings.map((heading) => heading.replace('>', '')), ...rows].map((row) =>
    row.map((cell) => escapeControls(cut(cell))),
  )
  const widths = headings.map((_, column) => cells.reduce((most, row) => Math.max(most, row[column]?.length ?? 0), 0))
  const pad = (cell: string, column: number) =>
    headings[column]?.endsWith('>') ? cell.padStart(widths[column] ?? 0) : cell.padEnd(widths[column] ?? 0)
  return cells.map((row) => row.map(pad).join('  ').trimEnd())
}

/** A share of a whole, as a bar and a percentage. Empty if there is no whole. */
export function bar(part: number | undefined, whole: number | undefined): string {
  if (part === undefined || !whole || whole === Infinity) return ''
  const filled = Math.min(BAR_WIDTH, Math.round((BAR_WIDTH * part) / whole))
  return `${'█'.repeat(filled).padEnd(BAR_WIDTH, '░')} ${`${Math.round((100 * part) / whole)}%`.padStart(4)}`
}

export function formatNumber(number: number | undefined): string {
  return number === undefined ? '?' : number.toLocaleString('en')
}

/** Such as `1 session` or `1,200 sessions`. */
export function formatCount(count: number, noun: string): string {
  return `${formatNumber(count)} ${noun}${count === 1 ? '' : 's'}`
}

export function formatBytes(bytes: number | undefined): string {
  if (bytes === undefined) return '?'
  const power = Math.min(3, Math.floor(Math.log10(Math.max(1, bytes)) / 3))
  return `${(bytes / 1000 ** power).toFixed(power ? 1 : 0)} ${['B', 'kB', 'MB', 'GB'][power]}`
}

const UNITS = Object.entries({ d: 86_400_000, h: 3_600_000, m: 60_000, s: 1000 })

/** A setting, exactly: `90s`, and never `2m`. */
export function formatDuration(milliseconds: number): string {
  return inUnit(milliseconds, (count) => Number.isInteger(count))
}

/** A time that is running out, to two digits at least. */
export function formatTimeLeft(milliseconds: number): string {
  return inUnit(milliseconds, (count, unit) => count >= (unit === 's' ? 1 : 10))
}

function inUnit(milliseconds: number, fits: (count: number, unit: string) => boolean): string {
  const [unit, size] = UNITS.find(([unit, size]) => fits(milliseconds / size, unit)) ?? ['ms', 1]
  return milliseconds > 0 ? `${Math.round(milliseconds / size)}${unit}` : '-'
}
