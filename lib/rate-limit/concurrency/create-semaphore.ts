import { KitError } from '../../shared/errors'
import { callable } from '../../shared/validate'
import { parseKey } from '../client-key'
import { CREATE_SEMAPHORE, parseSemaphoreOptions } from '../options'
import { Slots } from './slots'
import type { Semaphore, SemaphoreOptions } from './types'

/**
 * Limits how much work runs at once for a key, across all processes.
 *
 * @example
 * const exports = createSemaphore({ redis, name: 'exports', limit: 2, wait: '1m' })
 * await exports.run(tenantId, (signal) => buildExport({ signal }))
 */
export function createSemaphore(options: SemaphoreOptions): Semaphore {
  const settings = parseSemaphoreOptions(options)
  const slots = new Slots(CREATE_SEMAPHORE, settings)

  return {
    async run(key, work) {
      callable(work, `${CREATE_SEMAPHORE} work`)
      const slot = await slots.acquire(parseKey(key, `${CREATE_SEMAPHORE} key`), settings.limit)
      if (slot.status === 'outage') throw slot.error
      if (slot.status === 'refused') {
        const message = `${CREATE_SEMAPHORE} has no free slot for this key. Try again later, or raise wait or maxQueue`
        throw new KitError('ERK_NO_SLOT', message, { status: 429 })
      }
      try {
        return await work(slot.lost.signal)
      } finally {
        await slot.release()
      }
    },
  }
}
