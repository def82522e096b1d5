// When a session gets a new id, the browser may have sent more requests with the old one, as it does on a double click. So
// the old id keeps a marker for a few seconds, which tells those requests what became of their session.
import { performance, sleep } from '../../shared/timers'
import { EMPTY_TEXT } from '../data'
import {
  type Content,
  type Device,
  type Header,
  type Loaded,
  type Marker,
  NO_RECORD,
  type Records,
  userOf,
} from './records'

const MARKER_MS = 10_000
/** How long a request waits to learn whether another request's `regenerate()` leads to a sign-in. */
const MAX_WAIT_MS = 1000
const RETRY_MS = 20
/** A marker changes at most three times: from none to pending, to anonymous and to a sign-in. */
const MAX_MARKER_ATTEMPTS = 5

/** What a marker that is not readable keeps for a second click of the same change. */
export interface Move {
  /** The handle that the session had, or an empty text. */
  previous?: string
  /** Only after `rotate()`. */
  newId?: string
}

/** Whether this is the marker of a sign-in that goes on under another id, as after `rotate()`. */
export function isRotated({ header: { marker }, data }: Loaded): boolean {
  return marker?.status === 'closed' && data.previous === marker.successor.handle
}

export class OldIds {
  readonly #markerMs: number

  constructor(private readonly records: Records) {
    this.#markerMs = Math.min(MARKER_MS, records.appTimeouts.idle)
  }

  /** Whether a marker may have come and gone since an id was seen to be live. A tenth allows for that reply's delay. */
  mayHaveMissedMarker(seenAt: number): boolean {
    return performance.now() - seenAt > this.#markerMs * 0.9
  }

  /** `from` is the header of an anonymous session whose data the marker keeps. */
  header(marker: Marker, from?: Header): Header {
    const timeouts = { idle: this.#markerMs, absolute: this.#markerMs }
    return { createdAt: 0, timeouts, unsigned: from?.unsigned, left: from?.left, marker }
  }

  /**
   * The marker for a session that has been copied to `newId`, with the header `next`. Only the data from before a first
   * sign-in stays readable. Otherwise the marker holds a Move.
   */
  markerFor(old: Content, next: Header, newId: string): Content {
    const { device } = old.header
    const successor = next.device?.user ? next.device : undefined
    if (successor && !device?.user)
      return { ...old, header: this.header({ status: 'readable', successor }, old.header) }
    const header = this.header(successor ? { status: 'closed', successor } : { status: 'anonymous' })
    const move: Move = { previous: device?.handle ?? '' }
    if (userOf(old.header) === userOf(next)) move.newId = newId
    return { header, text: JSON.stringify(move), stamps: '' }
  }

  /**
   * Notes under the id that a client sent that it has been given a new session: that of `successor`, or an anonymous one.
   * Resolves with the device of an earlier sign-in that has replaced the id, whose marker then stays.
   */
  async leaveMarker(id: string, successor: Device | undefined): Promise<Device | undefined> {
    let current: Loaded | undefined
    for (let attempt = 0; attempt < MAX_MARKER_ATTEMPTS && !current?.header.marker?.successor; attempt++) {
      const pending = current?.header.marker?.status === 'pending' && current.text !== EMPTY_TEXT ? current : undefined
      const header = this.header(successor ? { status: 'closed', successor } : { status: 'anonymous' })
      const marker =
        pending && successor
          ? { ...pending, header: this.header({ status: 'readable', successor }, pending.header) }
          : { header, text: EMPTY_TEXT, stamps: '' }
      const result = await this.records.write(id, current?.revision ?? NO_RECORD, marker)
      if (result.stored) return undefined
      current = result.current
    }
    return current?.header.marker?.successor
  }

  /** Follows a `regenerate()` after which no session was stored. */
  async deletePending(id: string): Promise<void> {
    const current = await this.records.read(id, false)
    if (current?.header.marker?.status === 'pending') await this.records.expire(id, current.revision, 0)
  }

  /** Resolves with the record once it is no longer pending, or as it is when the wait is over. */
  async settle<Found extends Content>(id: string, found: Found | undefined): Promise<Found | Loaded | undefined> {
    const deadline = performance.now() + MAX_WAIT_MS
    let current: Found | Loaded | undefined = found
    while (current?.header.marker?.status === 'pending' && performance.now() < deadline) {
      await sleep(RETRY_MS)
      current = await this.records.read(id, false)
    }
    return current
  }

  /** Resolves with undefined if a logout has deleted the marker. One that has only expired since is as it was `found`. */
  async reread<Found extends Content>(id: string, found: Found): Promise<Found | Loaded | undefined> {
    const { createdAt, timeouts } = found.header
    const current = await this.settle(id, await this.records.read(id, false))
    return current ?? (Date.now() >= createdAt + timeouts.absolute ? found : undefined)
  }
}
