import { type ServerResponse, STATUS_CODES } from 'node:http'
import { override, overrideWithValue, type Undo } from './override'
import { adapterWouldReturnEarly, getHttp2Stream, getTransport } from './runtime'

/** The responses whose `write` other middleware had wrapped before the kit did. */
export const hasEarlierWriteWrapper = new WeakSet<ServerResponse>()

/** What the app has done to a held response. While this is shown, the response looks as if Node had got those calls. */
export class SentState {
  /** The status that the head was sent with, once it has been. */
  status: number | undefined
  ended = false
  #destroyed = false
  #isShown = false
  /** Earlier middleware such as `compression` may still be writing chunks, and Node refuses those if `finished` is true. */
  #mayStillGetWrites = false
  readonly #undos: Undo[] = []

  /** `putOff` gets the calls that would close the connection before the held response is on it. */
  constructor(
    private readonly res: ServerResponse,
    private readonly putOff: (destroy: () => void) => void,
  ) {
    if (res.headersSent) this.status = res.statusCode
  }

  markHeadSent(): void {
    this.status = this.res.statusCode
    if (this.#isShown) this.#showHeadSent()
  }

  markEnded(): void {
    this.ended = true
    if (this.#isShown) this.#showEnded()
  }

  show(): void {
    const { res } = this
    this.#isShown = true
    this.#mayStillGetWrites = !getHttp2Stream(res) && res.headersSent && hasEarlierWriteWrapper.has(res)
    if (this.status) this.#showHeadSent()
    if (this.ended) this.#showEnded()
    if (this.#destroyed) this.#showDestroyed()
    this.#putOffDestroy()
  }

  hide(): void {
    this.#isShown = false
    while (this.#undos.length) this.#undos.pop()?.()
  }

  #showHeadSent(): void {
    const { res } = this
    const stream = getHttp2Stream(res)
    // Node's `headersSent`, `setHeader` and the rest all read this one field, so they answer and throw as usual.
    if (!res.headersSent) this.#undos.push(overrideWithValue(stream ?? res, stream ? 'headersSent' : '_header', true))
    if (!stream && !res.statusMessage)
      this.#undos.push(overrideWithValue(res, 'statusMessage', STATUS_CODES[`${this.status}`]))
  }

  #showEnded(): void {
    if (!this.#mayStillGetWrites) this.#setEndFlag('finished')
    this.#setEndFlag('writableEnded')
  }

  #setEndFlag(name: 'finished' | 'writableEnded'): void {
    const { res } = this
    if (res[name]) return
    this.#undos.push(
      getTransport(res) ? overrideWithValue(res, name, true) : override(res, name, () => !adapterWouldReturnEarly(res)),
    )
  }

  /** Node may set `destroyed` itself in the meantime, so `overrideWithValue` would put back a wrong value. */
  #showDestroyed(): void {
    if (!getHttp2Stream(this.res)) this.#undos.push(override(this.res, 'destroyed', () => true))
  }

  /**
   * Express destroys the socket if a handler throws after it has sent, and `server.close()` does if the response has ended.
   * Other code may keep these replacements, so they pass the call on once the state is hidden.
   */
  #putOffDestroy(): void {
    const { res } = this
    const { destroy } = res
    const destroyResponse = (error?: Error) => {
      if (!this.#isShown) return destroy.call(res, error)
      this.#destroyed = true
      this.#showDestroyed()
      this.putOff(() => res.destroy(error))
      return res
    }
    this.#undos.push(overrideWithValue(res, 'destroy', destroyResponse))

    // A pipelined response has no socket until its turn comes.
    const transport = res.socket && getTransport(res)
    if (!transport) return
    const { destroy: destroyNow } = transport
    const destroyTransport = (error?: Error) => {
      const isBroken = error || !transport.writable
      if (isBroken || !this.#isShown) return destroyNow.call(transport, error)
      this.putOff(() => transport.destroy())
      return transport
    }
    this.#undos.push(overrideWithValue(transport, 'destroy', destroyTransport))
  }
}
