// Holds a response back, while to the app it behaves like one that has been sent.

import type { ServerResponse } from 'node:http'
import { clearTimeout, nextTick, setImmediate, setTimeout } from '../shared/timers'
import { getHttp2Stream, getStatusMessage, isDisconnected, setStatus } from './runtime'
import { SentState } from './sent-state'
import { applyHead, assertValidChunk, discard, type Method, type Sink } from './sink'

/**
 * While this many bytes are buffered, `write` returns false. That is enough to fill any stream's own buffer on release,
 * which causes a real 'drain'. A 'drain' that is emitted by hand does not reach the listeners behind `compression`.
 */
const HIGH_WATER_MARK = 1 << 16
/** How long a client gets to take a released response, before a `destroy` that was put off runs all the same. */
const MAX_FINISH_WAIT_MS = 1000

type Call = [Method, unknown[]] | [method: 'destroy', run: () => void]

/** Each response's holds, oldest first. A call stops at the first hold that it meets, so a newer hold is nearer to the app. */
const holdsByResponse = new WeakMap<ServerResponse, Hold[]>()

let releasing = false

/** Whether the running code is passing on held calls, and so is not the app's. */
export function isReleasing(): boolean {
  return releasing
}

/**
 * Buffers the calls until `destination` resolves, and then passes them to it in order. If it rejects, or a buffered call
 * throws, `onError` has to finish the response, and the app's calls are discarded.
 */
export function bufferUntil<Args extends unknown[]>(
  res: ServerResponse,
  destination: Promise<Sink<Args>>,
  onError: (error: Error) => unknown = (error) => res.destroy(error),
): Sink<Args> {
  const hold = new Hold(res, destination as Promise<Sink>, onError)
  return (method, args) => hold.sink(method, args)
}

/** Settles when the hold that is nearest to the client has ended. Undefined if nothing holds the response. */
export function whenReleased(res: ServerResponse): Promise<void> | undefined {
  return holdsByResponse.get(res)?.[0]?.released
}

/** Lets Node throw its own error for a second head. Over HTTP/2, a write after the end closes the stream, and Node then throws none. */
export function refuseSecondHead(res: ServerResponse, args: unknown[]): void {
  const isReset = getHttp2Stream(res) && holdsByResponse.get(res)?.some((hold) => hold.wroteAfterEnd)
  if (!isReset) Object.getPrototypeOf(res).writeHead.apply(res, args)
}

class Hold {
  sink: Sink = (method, args) => this.#buffer(method, args)
  readonly released: Promise<void>
  wroteAfterEnd = false
  readonly #holds: Hold[]
  readonly #state: SentState
  #statusMessage: string | undefined
  #bytes = 0
  readonly #calls: Call[] = []
  /**
   * Calls that may close the connection (a `destroy`, or a write after the end) and that came in a later tick. Without the hold,
   * Node would have sent the earlier calls by then, so on release these wait until it has.
   */
  readonly #lateCalls: Call[] = []
  #inTickOfLastCall = false

  constructor(
    private readonly res: ServerResponse,
    destination: Promise<Sink>,
    private readonly onError: (error: Error) => unknown,
  ) {
    this.#state = new SentState(res, (destroy) => this.#add(['destroy', destroy]))
    this.#statusMessage = getStatusMessage(res)
    this.#holds = holdsByResponse.get(res) ?? []
    this.#holds.push(this)
    holdsByResponse.set(res, this.#holds)
    this.#state.show()
    this.released = destination.then(
      (next) => this.#end(() => this.#release(next)),
      (error) => this.#end(() => this.#fail(error)),
    )
  }

  #buffer(method: Method, args: unknown[]): unknown {
    const { res } = this
    const state = this.#state
    if (method === 'writeHead') {
      if (state.status) return refuseSecondHead(res, args)
      applyHead(res, args)
      this.#markHeadSent()
      this.#add([method, [res.statusCode]])
      return true
    }
    assertValidChunk(res, method, args, state.ended)
    if (method === 'write' && state.ended) this.wroteAfterEnd = true
    if (!state.status) {
      // The call goes through `res` for later middleware's hooks. `end` keeps its implicit head, which has a Content-Length.
      if (method === 'end') applyHead(res, [res.statusCode])
      else res.writeHead(res.statusCode)
      this.#markHeadSent()
    }
    // The app may reuse its buffer once Node would have sent it.
    if (Buffer.isBuffer(args[0])) args[0] = Buffer.from(args[0])
    this.#add([method, args])
    if (method === 'write') this.#bytes += (args[0] as { length?: number } | undefined)?.length ?? 0
    if (method === 'end') state.markEnded()
    return !state.ended && this.#bytes < HIGH_WATER_MARK
  }

  #markHeadSent(): void {
    if (this.#state.status) return
    this.#statusMessage = getStatusMessage(this.res)
    this.#state.markHeadSent()
  }

  #add(call: Call): void {
    const canClose = call[0] === 'destroy' || this.#state.ended
    if (this.#lateCalls.length || (canClose && !this.#inTickOfLastCall)) return void this.#lateCalls.push(call)
    this.#calls.push(call)
    if (this.#inTickOfLastCall) return
    this.#inTickOfLastCall = true
    nextTick(() => {
      this.#inTickOfLastCall = false
    })
  }

  /** Ends the hold. During `action`, this hold and the newer ones stop pretending, so earlier middleware sees the true state. */
  #end(action: () => void): void {
    const fromHere = this.#holds.splice(this.#holds.indexOf(this))
    for (const hold of fromHere.toReversed()) hold.#state.hide()
    releasing = true
    try {
      action()
    } finally {
      releasing = false
    }
    for (const hold of fromHere.slice(1)) {
      this.#holds.push(hold)
      hold.#state.show()
    }
  }

  #release(next: Sink): void {
    const { res } = this
    const { status = res.statusCode, ended } = this.#state
    const lateStatus = res.statusCode === status ? undefined : res.statusCode
    setStatus(res, status, this.#statusMessage)
    this.sink = next
    let acceptsMore: unknown = true
    try {
      for (let call = this.#calls.shift(); call; call = this.#calls.shift()) {
        const result = call[0] === 'destroy' ? call[1]() : next(...call)
        if (call[0] === 'write') acceptsMore = result
      }
    } catch (error) {
      this.#fail(error as Error)
      return
    }
    // A status that was set too late is not sent, but it stays on the response.
    if (lateStatus) res.statusCode = lateStatus
    if (this.#lateCalls.length) this.#afterSending(() => this.#runLateCalls(next))
    else if (!ended && this.#bytes >= HIGH_WATER_MARK && acceptsMore) nextTick(() => res.emit('drain'))
  }

  #afterSending(action: () => void): void {
    if (!this.#state.ended || isDisconnected(this.res)) return void setImmediate(action)
    const timer = setTimeout(action, MAX_FINISH_WAIT_MS).unref()
    this.res.once('finish', () => {
      clearTimeout(timer)
      action()
    })
  }

  #runLateCalls(next: Sink): void {
    try {
      for (const call of this.#lateCalls.splice(0)) call[0] === 'destroy' ? call[1]() : next(...call)
    } catch {
      // These calls follow an `end` or a `destroy`, so the client loses nothing, and the app is no longer on the stack.
    }
  }

  #fail(error: Error): void {
    // Returning false pauses a stream that is piped to the response, which would otherwise be read to its end.
    this.sink = (method, args) => !discard(method, args)
    for (const call of [...this.#calls, ...this.#lateCalls]) if (call[0] !== 'destroy') discard(...call)
    this.onError(error)
  }
}
