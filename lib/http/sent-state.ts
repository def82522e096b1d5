// Makes a held response look as if Node had got the handler's calls.
import type { ServerResponse } from 'node:http'
import { adapterWouldReturnEarly, getHttp2Stream, getTransport } from './runtime'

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
  #headerBefore: unknown
  #fakesHeader = false
  #fakesFinished = false
  #transport: Destroyable | undefined
  #masks: [target: object, name: string, own: PropertyDescriptor | undefined][] | undefined

  /** `write` leads on to the client. `putOff` gets the calls that would close the connection before the response is on it. */
  constructor(
    readonly res: ServerResponse,
    private readonly write: unknown,
    readonly putOff: (destroy: () => void) => void,
  ) {}

  show(): void {
    const { res } = this
    // Express destroys the socket if a handler throws after it has sent, and `server.close()` does if the response has
    // ended. A pipelined response has no socket until its turn comes.
    this.#transport = res.socket ? getTransport(res) : undefined
    guard(res, this)
    if (this.#transport) guard(this.#transport, this)
    if (res.headersSent) return
    const stream = getHttp2Stream(res)
    if (stream) return void this.#mask(stream, 'headersSent', yes)
    const fields = res as unknown as Fields
    this.#fakesHeader = true
    this.#headerBefore = fields._header
    fields._header = true
  }

  showEnded(): void {
    const { res } = this
    if (res.writableEnded) return
    const isPlainHttp1 = !getHttp2Stream(res) && getTransport(res)
    // Earlier middleware such as `compression` may still be writing chunks, and Node refuses those if `finished` is true.
    const mayGetWrites = !getHttp2Stream(res) && !this.#fakesHeader && this.write !== Object.getPrototypeOf(res).write
    if (isPlainHttp1 && !mayGetWrites) {
      this.#fakesFinished = true
      ;(res as unknown as Fields).finished = true
      return
    }
    const get = getTransport(res) ? yes : unlessAdapterLooks
    if (!mayGetWrites) this.#mask(res, 'finished', get)
    this.#mask(res, 'writableEnded', get)
  }

  hide(): void {
    const fields = this.res as unknown as Fields
    if (this.#fakesHeader) fields._header = this.#headerBefore
    if (this.#fakesFinished) fields.finished = false
    this.#fakesHeader = this.#fakesFinished = false
    for (const [target, name, own] of this.#masks ?? []) {
      if (own) Object.defineProperty(target, name, own)
      else Reflect.deleteProperty(target, name)
    }
    this.#masks = undefined
    unguard(this.res, this)
    if (this.#transport) unguard(this.#transport, this)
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
