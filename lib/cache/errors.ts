import { KitError } from '../shared/errors'

export function corruptEntryError(): KitError {
  return new KitError('ERK_CORRUPT_ENTRY', 'A cache entry could not be read, and counts as a miss')
}

export function tooLargeError(size: number, maxSize: number): KitError {
  const message = `A value of ${size} bytes was not cached, since maxSize is ${maxSize}. Raise it, or cache less`
  return new KitError('ERK_VALUE_TOO_LARGE', message)
}

/** Closed is not an outage, so no call goes on without Redis then. Any other failure is reported. */
export function reportUnlessClosed(error: unknown, report: (error: KitError) => void): void {
  if ((error as KitError).code === 'ERK_REDIS_CLOSED') throw error
  report(error as KitError)
}
