import { type Attempt, admitted, peak } from './traffic'

const [WIDTH, LEFT, RIGHT, TOP, ROW] = [880, 190, 20, 56, 104]
const [ADMITTED, DENIED] = ['#0b62c4', '#c4c9d0']
/** The milliseconds in one bar, and the pixels for one request. */
const [BAR, UNIT] = [100, 4]

/** A row for each algorithm, with a bar for each tenth of a second: the admitted requests below the denied. */
export function draw(
  rows: { name: string; attempts: Attempt[] }[],
  title: string,
  window: number,
  length: number,
): string {
  const x = (time: number) => (LEFT + (time / length) * (WIDTH - LEFT - RIGHT)).toFixed(1)
  const bottom = TOP + rows.length * ROW
  const barWidth = ((BAR / length) * (WIDTH - LEFT - RIGHT) - 1).toFixed(1)
  const shapes = [
    `<rect width="100%" height="100%" fill="#fff"/>`,
    `<text x="16" y="28" font-size="15" font-weight="bold">${title}</text>`,
    `<rect x="700" y="17" width="12" height="12" fill="${ADMITTED}"/><text x="717" y="28">admitted</text>`,
    `<rect x="795" y="17" width="12" height="12" fill="${DENIED}"/><text x="812" y="28">denied</text>`,
  ]

  for (let time = 0; time <= length; time += window) {
    shapes.push(`<path d="M${x(time)} ${TOP}V${bottom + 5}" stroke="#8c959f" stroke-dasharray="2 4"/>`)
    shapes.push(`<text x="${x(time)}" y="${bottom + 20}" text-anchor="middle">${time / 1000} s</text>`)
  }

  for (const [index, { name, attempts }] of rows.entries()) {
    const base = TOP + (index + 1) * ROW
    const bar = (time: number, requests: number, fill: string) =>
      requests &&
      shapes.push(
        `<rect x="${x(time)}" y="${base - requests * UNIT}" width="${barWidth}" height="${requests * UNIT}" fill="${fill}"/>`,
      )
    for (let time = 0; time < length; time += BAR) {
      const within = attempts.filter(({ due }) => due >= time && due < time + BAR)
      bar(time, within.length, DENIED)
      bar(time, admitted(within).length, ADMITTED)
    }
    shapes.push(
      `<path d="M16 ${base}H${x(length)}" stroke="#8c959f"/>`,
      `<text x="16" y="${base - 56}" font-size="14" font-weight="bold">${name}</text>`,
      `<text x="16" y="${base - 36}">${admitted(attempts).length} of ${attempts.length} admitted</text>`,
      `<text x="16" y="${base - 18}">up to ${peak(attempts, window)} within ${window / 1000} s</text>`,
    )
  }

  const frame = `viewBox="0 0 ${WIDTH} ${bottom + 34}" font-family="sans-serif" font-size="13" fill="#1f2328"`
  return `<svg xmlns="http://www.w3.org/2000/svg" ${frame}>\n${shapes.join('\n')}\n</svg>\n`
}
