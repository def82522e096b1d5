// Makes a held response behave, to its handler, as if Node had got the handler's calls.
import type { ServerResponse } from 'node:http'
import { clearTimeout, nextTick, setImmediate, setTimeout } from '../shared/timers'
import type { Call } from './arguments'
import {
  adapterWouldReturnEarly,
  getHttp2Stream,
  getStatusMessage,
  getTransport,
  isDisconnected,
  setStatus,
} from './runtime'

/**
 * While this many bytes are held, `write` returns false. That is enough to fill any stream's own buffer on release, which
 * causes a real 'drain'. A 'drain' that is emitted by hand does not reach the listeners behind `compression`.
 */
const HIGH_WATER_MARK = 1 << 16
/** How long a client gets to take a released response, before a `destroy` that was put off runs all the same. */
const MAX_FINISH_WAIT_MS = 1000

const GUARD = Symbol('guard')

interface Destroyable {
  destroy(error?: Error): unknown
  writable: boolean
  /** The real `destroy`, and the held responses that need it put off, oldest first. */
  [GUARD]?: { destroy: Destroyable['destroy']; holds: SentState[] }
}

/** Node's `headersSent`, `setHeader` and the rest all read `_header`, so with it set they answer and throw as usual. */
type Fields = { _header: unknown; finished: boolean }

export class SentState {
  #status = 0
  #statusMessage: string | undefined
  #ended = false
  #wroteAfterEnd = false
  #heldBytes = 0
  #isPastTickOfEnd = false
  /** A `destroy` and what follows it, and calls in a later tick than the end. They run once the response has been sent. */
  #lateCalls: (() => unknown)[] | undefined

  #isShown = false
  #headerBefore: unknown
  #fakesHeader = false
  #fakesFinished = false
  #transport: Destroyable | undefined
  #masks: [target: object, name: string, own: PropertyDescriptor | undefined][] | undefined

  /** `write` is the method that leads on to the client. */
  constructor(
    readonly res: ServerResponse,
    private readonly write: unknown,
  ) {}

  /** Whether a call has to go to `putOff`, because without the hold Node would have sent or closed the response by now. */
  get putsOffCalls(): boolean {
    return this.#isPastTickOfEnd || this.#lateCalls !== undefined
  }

  show(): void {
    const { res } = this
    this.#isShown = true
    this.#status = res.statusCode
    this.#statusMessage = getStatusMessage(res)
    // Express destroys the socket if a handler throws after it has sent, and `server.close()` does if the response has
    // ended. A pipelined response has no socket until its turn comes.
    this.#transport = res.socket ? getTransport(res) : undefined
    guard(res, this)
    if (this.#transport) guard(this.#transport, this)
    if (!res.headersSent) this.#showHeadSent()
    if (this.#ended) this.#showEnded()
  }

  hide(): void {
    const fields = this.res as unknown as Fields
    setStatus(this.res, this.#status, this.#statusMessage)
    if (this.#fakesHeader) fields._header = this.#headerBefore
    if (this.#fakesFinished) fields.finished = false
    this.#isShown = this.#fakesHeader = this.#fakesFinished = false
    if (this.#masks) this.#unmask()
    unguard(this.res, this)
    if (this.#transport) unguard(this.#transport, this)
  }

  /** Takes note of a call that is held. Returns what `write` should. */
  noteCall(call: Call): boolean {
    const chunk = call.args[0] as Buffer | string | undefined
    // Node would have sent a small buffer by now, so the app may reuse it.
    if (ArrayBuffer.isView(chunk) && chunk.length < HIGH_WATER_MARK) call.copyChunk()
    if (call.method === 'write') {
      this.#heldBytes += chunk?.length ?? 0
      this.#wroteAfterEnd = this.#ended
    } else if (call.method === 'end' && !this.#ended) {
      this.#ended = true
      this.#showEnded()
      nextTick(SentState.#leaveTickOfEnd, this)
    }
    return !this.#ended && this.#heldBytes < HIGH_WATER_MARK
  }

  /** Returns what `write` should. */
  putOff(call: () => unknown, method?: Call['method']): false {
    if (method === 'write') this.#wroteAfterEnd = this.#ended
    this.#lateCalls ??= []
    this.#lateCalls.push(call)
    return false
  }

  /** Lets Node throw its own error. It throws none on an HTTP/2 stream that a write after the end has reset. */
  refuseSecondHead(args: unknown[]): void {
    const { res } = this
    if (!(this.#wroteAfterEnd && getHttp2Stream(res))) Object.getPrototypeOf(res).writeHead.apply(res, args)
  }

  /** Call this when the held calls have been passed on. `acceptsMore` is what the last `write` returned. */
  catchUp(acceptsMore: unknown): void {
    const { res } = this
    const owesDrain = this.#heldBytes >= HIGH_WATER_MARK && acceptsMore && !this.#ended
    this.#heldBytes = 0
    this.#isPastTickOfEnd = false
    if (!this.#lateCalls) return void (owesDrain && nextTick(() => res.emit('drain')))
    const runLateCalls = () => {
      const calls = this.#lateCalls ?? []
      this.#lateCalls = undefined
      try {
        for (const call of calls) call()
      } catch {
        // These calls follow an `end` or a `destroy`, so the client loses nothing, and the app is no longer on the stack.
      }
    }
    if (!this.#ended || isDisconnected(res)) return void setImmediate(runLateCalls)
    const timer = setTimeout(runLateCalls, MAX_FINISH_WAIT_MS).unref()
    res.once('finish', () => {
      clearTimeout(timer)
      runLateCalls()
    })
  }

  static #leaveTickOfEnd(state: SentState): void {
    state.#isPastTickOfEnd = state.#isShown
  }

  #showHeadSent(): void {
    const stream = getHttp2Stream(this.res)
    if (stream) return void this.#mask(stream, 'headersSent', yes)
    const fields = this.res as unknown as Fields
    this.#fakesHeader = true
    this.#headerBefore = fields._header
    fields._header = true
  }

  #showEnded(): void {
    const { res } = this
    if (res.writableEnded) return
    const isHttp1 = !getHttp2Stream(res)
    const get = getTransport(res) ? yes : unlessAdapterLooks
    // Earlier middleware such as `compression` may still be writing chunks, and Node refuses those if `finished` is true.
    const mayGetWrites = isHttp1 && !this.#fakesHeader && this.write !== Object.getPrototypeOf(res).write
    if (mayGetWrites) this.#mask(res, 'writableEnded', get)
    else if (isHttp1 && get === yes) this.#fakesFinished = (res as unknown as Fields).finished = true
    else for (const name of ['finished', 'writableEnded']) this.#mask(res, name, get)
  }

  #unmask(): void {
    for (const [target, name, own] of this.#masks ?? []) {
      if (own) Object.defineProperty(target, name, own)
      else Reflect.deleteProperty(target, name)
    }
    this.#masks = undefined
  }

  /** For a flag that cannot be assigned. This is much slower than an assignment. */
  #mask(target: object, name: string, get: () => boolean): void {
    this.#masks ??= []
    this.#masks.push([target, name, Object.getOwnPropertyDescriptor(target, name)])
    Object.defineProperty(target, name, { get, configurable: true })
  }
}

const yes = () => true

function unlessAdapterLooks(this: ServerResponse): boolean {
  return !adapterWouldReturnEarly(this)
}

/** The guard stays on its target, so a connection pays for it once. */
function guard(target: Destroyable, state: SentState): void {
  if (target[GUARD]) return void target[GUARD].holds.push(state)
  target[GUARD] = { destroy: target.destroy, holds: [state] }
  target.destroy = destroyUnlessHeld
}

function unguard(target: Destroyable, state: SentState): void {
  const holds = target[GUARD]?.holds ?? []
  if (holds.at(-1) === state) holds.pop()
  else holds.splice(holds.indexOf(state), 1)
}

function destroyUnlessHeld(this: Destroyable, error?: Error): unknown {
  const { destroy, holds } = this[GUARD] as NonNullable<Destroyable[typeof GUARD]>
  const state = holds.at(-1)
  const isBrokenConnection = this !== state?.res && (error || !this.writable)
  if (!state || isBrokenConnection) return destroy.call(this, error)
  state.putOff(() => this.destroy(error))
  return this
}
