// Runs the experiments whose names hold the words on the command line, or all, and fails if a claim does not hold.
import { cacheAside, racingWriters, shortLifetime, writeThrough } from './caching'
import { topTen, uniqueVisitors } from './counting'
import { coldKey, longLoad, slidingLog } from './crowds'
import { createData, PRODUCTS, views } from './data'
import { crashedWriter, delBeforeUpdate, slowReader } from './invalidation'
import { count, pool, redis } from './lab'
import { largeUpdate, millionKeys } from './scale'

const EXPERIMENTS = [
  cacheAside,
  shortLifetime,
  writeThrough,
  racingWriters,
  delBeforeUpdate,
  slowReader,
  crashedWriter,
  coldKey,
  longLoad,
  topTen,
  uniqueVisitors,
  slidingLog,
  largeUpdate,
  millionKeys,
]

function printTable(rows: string[][]): void {
  const width = (column: number) => Math.max(...rows.map((row) => row[column]?.length ?? 0))
  for (const row of rows) console.log(row.map((cell, column) => cell.padEnd(width(column))).join('  '))
}

async function main(): Promise<void> {
  const wanted = process.argv.slice(2).join(' ').toLowerCase()
  const chosen = EXPERIMENTS.filter(({ name }) => name.toLowerCase().includes(wanted))
  if (chosen.length === 0) throw new Error(`Choose from:\n${EXPERIMENTS.map(({ name }) => name).join('\n')}`)

  console.log(`Creating ${count(PRODUCTS)} products and ${count(views.length)} views…`)
  await createData()
  const rows = [['experiment', 'naive', 'express-redis-kit', 'claim']]
  for (const [index, { name, run }] of chosen.entries()) {
    console.log(`[${index + 1}/${chosen.length}] ${name}…`)
    await redis.flushall()
    const { naive, kit, holds } = await run()
    rows.push([name, naive, kit, holds ? 'holds' : 'FAILS'])
    if (!holds) process.exitCode = 1
  }
  console.log()
  printTable(rows)
}

void main().finally(() => Promise.all([redis.quit(), pool.end()]))
