// A stamp tells the requests in flight that the object at a path is no longer the one that they loaded. A record keeps its
// latest stamps as one text: `path:random`, with commas between them.
import { randomBytes } from 'node:crypto'
import type { Path } from './data'

const MAX_STAMPS = 16

export function stamp(paths: Path[]): string {
  const suffix = paths.length ? `:${randomBytes(3).toString('base64url')}` : ''
  return paths.map((path) => path + suffix).join()
}

export function addStamps(stamps: string, added: string): string {
  if (!added) return stamps
  const byPath = new Map<number, string>()
  for (const entry of stamps ? `${stamps},${added}`.split(',') : added.split(',')) {
    byPath.delete(Number.parseInt(entry, 10))
    byPath.set(Number.parseInt(entry, 10), entry)
  }
  return [...byPath.values()].slice(-MAX_STAMPS).join()
}

export function pathsStampedSince(before: string, after: string): Set<Path> {
  const known = before.split(',')
  return new Set(
    after.split(',').flatMap((entry) => (entry && !known.includes(entry) ? Number.parseInt(entry, 10) : [])),
  )
}
