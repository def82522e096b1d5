// The gate stands between a handler and its client. It calls the kit's hooks before the head, each chunk and the end, and
// queues the handler's calls while a hook waits for Redis. To the handler, a held response looks like a sent one.
import type { ServerResponse } from 'node:http'
import { clearTimeout, nextTick, setImmediate, setTimeout } from '../shared/timers'
import { applyHead, assertValidChunk, type Call, copyChunk, findCallback } from './arguments'
import { addContentLength, setErrorHead } from './headers'
import { getHttp2Stream, getStatusMessage, isDisconnected, setStatus } from './runtime'
import { SentState } from './sent-state'

/**
 * A promise holds the response until it settles. The response looks sent meanwhile, so a promise that has more to do to
 * the head resolves with a function, which is called on release. If it rejects, the client gets a plain error.
 */
export type Wait = Promise<unknown> | undefined

/** What one part of the kit does to one response. The part that is nearest to the handler has its turn first. */
export interface Hooks {
  /** The handler's status and headers are on the response, and may be changed. */
  beforeHead?(gate: Gate): Wait
  /** The part's last word on the head, once its `beforeHead` has finished or failed. */
  onHead?(gate: Gate): void
  /** After `watchHeaders`, hears of each header that the handler or other middleware sets. `name` is in lower case. */
  onHeader?(name: string, gate: Gate): void
  /** While true, `onBody` is called, after the head has passed earlier middleware, and writes do not wait for the client. */
  recording?: boolean
  /** Gets a copy of each chunk before it is passed on. The last one may be empty. */
  onBody?(chunk: Buffer, isEnd: boolean, gate: Gate): Wait
  /** Called when the handler ends the response, even if the client has left or gets another response. */
  beforeEnd?(gate: Gate): Wait
  /** Hears that this part's wait has rejected, or that a call which it held has thrown. */
  onError?(error: unknown): void
}

/**
 * While this many bytes are held, `write` returns false. That is enough to fill any stream's own buffer on release, which
 * causes a real 'drain'. A 'drain' that is emitted by hand does not reach the listeners behind `compression`.
 */
const HIGH_WATER_MARK = 1 << 16
/** How long a client gets to take a released response, before a `destroy` that was put off runs all the same. */
const MAX_FINISH_WAIT_MS = 1000

const GATE = Symbol('gate')
type GatedResponse = ServerResponse & { [GATE]?: Gate }
type Method = (this: ServerResponse, ...args: unknown[]) => unknown
type Methods = Record<Call['method'] | 'setHeader' | 'appendHeader', Method>
type Stage = 'beforeHead' | 'afterHead' | 'onBody' | 'beforeEnd' | 'done'

/** The response whose hooks are running. What they set is not news to `onHeader`. */
let inHooksOf: ServerResponse | undefined

/**
 * Adds a part's hooks at the place where its middleware is mounted. Parts share a gate unless other middleware, such as
 * `compression`, has wrapped the response between them. Then a second gate stands above the first.
 */
export function addHooks(res: GatedResponse, hooks: Hooks): Gate {
  const gate = res[GATE]
  if (gate?.join(hooks)) return gate
  res[GATE] = new Gate(res, hooks, gate)
  return res[GATE]
}

export class Gate {
  /** The handler's own status, whatever a hook has made of `res.statusCode`. */
  status = 0
  /** Whether the head came before the end. */
  streamed = false
  /** Whether the handler has called `end`. */
  ended = false

  readonly #hooks: Hooks[]
  readonly #below: Gate | undefined
  readonly #depth: number
  readonly #own: Methods
  /** The methods that lead on to the client. */
  readonly #earlier: Pick<Methods, Call['method']> & Partial<Methods>
  readonly #calls: Call[] = []
  #stage: Stage = 'beforeHead'
  /** How many parts have yet to have their turn in this stage. */
  #turnsLeft: number | undefined
  #replacement: { body: Buffer | undefined; isSent: boolean } | undefined
  #failed = false
  #isCollectingHead = false
  #isSendingEnd = false
  /** What the last `write` returned. */
  #acceptsMore: unknown = true
  /** The status as the gate left it. Any other is one that the handler set too late. */
  #settledStatus = 0

  /** Defined while the response is held. */
  #released: Promise<void> | undefined
  #holder: Hooks | undefined
  #sentState: SentState | undefined
  #heldBytes = 0
  #isPastTickOfEnd = false
  #wroteAfterEnd = false
  /** A `destroy`, or a call in a later tick than the end. Without the hold, Node would have sent the response by then. */
  #lateCalls: (() => unknown)[] | undefined

  constructor(
    readonly res: ServerResponse,
    hooks: Hooks,
    below: Gate | undefined,
  ) {
    this.#hooks = [hooks]
    this.#below = below
    this.#depth = below ? below.#depth + 1 : 0
    this.#own = Gate.#methodsAt(this.#depth)
    const methods = res as unknown as Methods
    const { writeHead, flushHeaders, write, end } = methods
    this.#earlier = { writeHead, flushHeaders, write, end, setHeader: undefined, appendHeader: undefined }
    methods.writeHead = this.#own.writeHead
    methods.flushHeaders = this.#own.flushHeaders
    methods.write = this.#own.write
    methods.end = this.#own.end
    if (!res.headersSent) return
    this.status = res.statusCode
    this.streamed = true
    this.#stage = 'onBody'
  }

  /** Whether the client gets an error or a closed connection in place of the handler's response. */
  get failed(): boolean {
    return this.#failed || Boolean(this.#below?.failed)
  }

  /** For `beforeHead` and `onHead`: the handler's whole body, unless it is streamed. */
  get body(): Buffer | undefined {
    const call = this.#calls[0]
    return call && !this.streamed ? copyChunk(call) : undefined
  }

  /** Sends `body` in place of the handler's: with the handler's end while a part is recording, and otherwise at once. */
  replace(body?: Buffer): void {
    this.#replacement ??= { body, isSent: false }
    this.#replacement.body = body
  }

  watchHeaders(): void {
    if (this.#earlier.setHeader) return
    const methods = this.res as unknown as Methods
    this.#earlier.setHeader = methods.setHeader
    this.#earlier.appendHeader = methods.appendHeader
    methods.setHeader = this.#own.setHeader
    methods.appendHeader = this.#own.appendHeader
  }

  /** Takes the hooks, unless other middleware has wrapped the response since the gate did. */
  join(hooks: Hooks): boolean {
    const { writeHead, write, end } = this.res as unknown as Methods
    const isOnTop = writeHead === this.#own.writeHead && write === this.#own.write && end === this.#own.end
    if (isOnTop) this.#hooks.push(hooks)
    return isOnTop
  }

  static readonly #methodsByDepth: Methods[] = []

  /** All responses share these. V8 would put a closure in the old generation, and the whole request with it. */
  static #methodsAt(depth: number): Methods {
    const known = Gate.#methodsByDepth[depth]
    if (known) return known
    const gateOf = (res: GatedResponse) => {
      let gate = res[GATE] as Gate
      while (gate.#depth > depth) gate = gate.#below as Gate
      return gate
    }
    Gate.#methodsByDepth[depth] = {
      writeHead(...args) {
        gateOf(this).#onWriteHead(args)
        return this
      },
      flushHeaders() {
        gateOf(this).#onCall({ method: 'flushHeaders', args: [], copy: undefined })
      },
      write(...args) {
        return gateOf(this).#onCall({ method: 'write', args, copy: undefined })
      },
      end(...args) {
        gateOf(this).#onCall({ method: 'end', args, copy: undefined })
        return this
      },
      setHeader(name, value) {
        return gateOf(this).#onSetHeader('setHeader', name as string, value)
      },
      appendHeader(name, value) {
        return gateOf(this).#onSetHeader('appendHeader', name as string, value)
      },
    }
    return Gate.#methodsByDepth[depth]
  }

  #onWriteHead(args: unknown[]): void {
    const { res } = this
    if (this.#released) {
      // Node throws its own error for a second head, except on an HTTP/2 stream that a write after the end has reset.
      if (!(this.#wroteAfterEnd && getHttp2Stream(res))) Object.getPrototypeOf(res).writeHead.apply(res, args)
    } else if (this.#isHeadPassed) this.#earlier.writeHead.apply(res, args)
    else {
      applyHead(res, args)
      if (!this.#isCollectingHead) this.#accept({ method: 'writeHead', args, copy: undefined })
    }
  }

  #onCall(call: Call): unknown {
    const { res } = this
    const isOpen = this.#stage === 'done' && !this.#released && !this.#lateCalls
    if (isOpen || this.#isSendingEnd) return this.#earlier[call.method].apply(res, call.args)
    assertValidChunk(res, call, this.ended)
    if (this.ended && call.method === 'write') this.#wroteAfterEnd = true
    if (this.#lateCalls || this.#isPastTickOfEnd) {
      this.#putOff(() => this.#onCall(call))
      return false
    }
    if (!this.#released && !this.#isHeadPassed) this.#collectHead()
    this.#accept(call)
    return this.#released ? !this.ended && this.#heldBytes < HIGH_WATER_MARK : this.#acceptsMore
  }

  #onSetHeader(method: 'setHeader' | 'appendHeader', name: string, value: unknown): unknown {
    const { res } = this
    const result = this.#earlier[method]?.call(res, name, value)
    if (inHooksOf !== res)
      this.#asHook(() => {
        for (const hooks of this.#hooks.toReversed()) hooks.onHeader?.(name.toLowerCase(), this)
      })
    return result
  }

  /** Lets later middleware add its headers, which it does in `writeHead`. */
  #collectHead(): void {
    const { res } = this
    if (res.writeHead !== this.#own.writeHead) {
      this.#isCollectingHead = true
      try {
        res.writeHead(res.statusCode)
      } finally {
        this.#isCollectingHead = false
      }
    } else if (res.statusCode !== 200 || getStatusMessage(res)) applyHead(res, [res.statusCode])
  }

  #accept(call: Call): void {
    const isEnd = call.method === 'end' && !this.ended
    const { statusCode } = this.res
    if (!this.status) {
      this.status = statusCode
      this.streamed = !isEnd
    } else if (isEnd && statusCode !== this.#settledStatus) this.status = statusCode
    if (isEnd) this.ended = true
    this.#calls.push(call)
    try {
      if (!this.#released) this.#run()
    } catch (error) {
      // The app gets the error, as it would without the gate, and its error handler may answer.
      this.#calls.length = 0
      this.#replacement = undefined
      this.#failed = true
      this.ended = false
      throw error
    }
    if (!this.#released) return
    const [chunk] = call.args
    // Node would have sent a small buffer by now, so the app may reuse it.
    if (ArrayBuffer.isView(chunk) && chunk.byteLength < HIGH_WATER_MARK) copyChunk(call)
    if (call.method === 'write') this.#heldBytes += (chunk as Buffer | undefined)?.length ?? 0
    if (isEnd) {
      this.#sentState?.showEnded()
      nextTick(Gate.#leaveTickOfEnd, this)
    }
  }

  static #leaveTickOfEnd(gate: Gate): void {
    gate.#isPastTickOfEnd = Boolean(gate.#released)
  }

  /** Passes the queued calls on, until a hook has to wait. */
  #run(): void {
    for (let call = this.#calls[0]; call && !this.#released; call = this.#calls[0]) {
      const wait = this.#advance(call)
      if (wait) this.#hold(wait)
      else this.#send(this.#calls.shift() as Call)
    }
    if (this.#replacement && !this.#released && (this.#failed || !this.#isRecording)) this.#sendReplacement()
    this.#settledStatus = this.res.statusCode
  }

  /** Goes through the stages that come before `call`. After a wait, it goes on where it stopped. */
  #advance(call: Call): Wait {
    let wait: Wait
    if (this.#stage === 'beforeHead') {
      wait = this.#takeTurns(call, 'afterHead')
      if (wait) return wait
      if (call.method === 'writeHead' || this.#isRecording) this.#sendHead(call)
    }
    if (this.#stage === 'afterHead') {
      // Earlier middleware has not seen a head that a lower gate still holds.
      wait = this.#isRecording ? this.#heldBelow : undefined
      if (!wait) this.#stage = 'onBody'
    }
    if (this.#stage === 'onBody' && call.method === 'write') wait = this.#takeTurns(call, 'onBody')
    if (this.#stage === 'onBody' && call.method === 'end') wait = this.#takeTurns(call, 'beforeEnd')
    if (this.#stage === 'beforeEnd') wait = this.#takeTurns(call, 'done')
    return wait
  }

  /** Calls each part's hook for this stage, and moves on to `next` unless one has to wait. */
  #takeTurns(call: Call, next: Stage): Wait {
    const stage = this.#stage
    const outer = inHooksOf
    inHooksOf = this.res
    try {
      if (stage === 'beforeHead' && this.#turnsLeft !== undefined) this.#hooks[this.#turnsLeft]?.onHead?.(this)
      this.#turnsLeft ??= this.#hooks.length
      while (this.#turnsLeft > 0) {
        const hooks = this.#hooks[--this.#turnsLeft] as Hooks
        let wait: Wait
        if (stage === 'beforeHead') wait = hooks.beforeHead?.(this)
        else if (stage === 'beforeEnd') wait = hooks.beforeEnd?.(this)
        else if (hooks.recording) wait = hooks.onBody?.(copyChunk(call), call.method === 'end', this)
        if (!wait && stage === 'beforeHead') hooks.onHead?.(this)
        if (!wait) continue
        this.#holder = hooks
        return wait
      }
    } finally {
      inHooksOf = outer
    }
    this.#turnsLeft = undefined
    this.#stage = next
    return undefined
  }

  #asHook(action: () => void): void {
    const outer = inHooksOf
    inHooksOf = this.res
    try {
      action()
    } finally {
      inHooksOf = outer
    }
  }

  get #isHeadPassed(): boolean {
    return this.#stage !== 'beforeHead'
  }

  get #isRecording(): boolean {
    return this.#hooks.some((hooks) => hooks.recording)
  }

  get #heldBelow(): Wait {
    const below = this.#below
    return below && (below.#released ?? below.#heldBelow)
  }

  #sendHead(call: Call): void {
    const { res } = this
    if (call.method === 'end') addContentLength(res, this.#replacement ? this.#replacement.body : copyChunk(call))
    this.#earlier.writeHead.call(res, res.statusCode)
  }

  #send(call: Call): void {
    const { method, args } = call
    const isWrite = method === 'write'
    if (method === 'writeHead') return
    if (this.#replacement && method === 'end' && !this.#replacement.isSent) this.#sendReplacement(findCallback(args))
    else if (this.#stage === 'done' && !this.#replacement) this.#pass(method, args)
    else if (this.#replacement ? method !== 'flushHeaders' : isWrite && this.#isRecording) {
      // Other requests wait for a recorded body, so its handler does not wait for a slow client.
      if (!this.#replacement) this.#pass('write', [copyChunk(call)])
      // When nobody needs the body, false pauses its source.
      this.#acceptsMore = this.#isRecording
      const callback = findCallback(args)
      if (callback) nextTick(callback)
    } else this.#pass(method, args)
  }

  #sendReplacement(callback?: () => void): void {
    const replacement = this.#replacement
    if (!replacement || replacement.isSent) return
    replacement.isSent = true
    this.#pass('end', [replacement.body, undefined, callback])
  }

  #pass(method: Call['method'], args: unknown[]): void {
    const methods = this.res as unknown as Methods
    const { writeHead } = methods
    // Node writes an implicit head through `res`, and later middleware has seen it already.
    methods.writeHead = this.#earlier.writeHead
    this.#isSendingEnd = method === 'end'
    try {
      this.#acceptsMore = this.#earlier[method].apply(this.res, args)
    } finally {
      methods.writeHead = writeHead
      this.#isSendingEnd = false
    }
  }

  #hold(wait: Promise<unknown>): void {
    const { res } = this
    const message = getStatusMessage(res)
    this.#sentState ??= new SentState(res, this.#earlier.write, (destroy) => this.#putOff(destroy))
    this.#sentState.show()
    this.#released = wait.then(
      (resume) => this.#release(message, resume),
      (error) =>
        this.#release(message, () => {
          throw error
        }),
    )
  }

  #release(message: string | undefined, resume: unknown): void {
    const { res } = this
    const lateStatus = res.statusCode === this.#settledStatus ? undefined : res.statusCode
    this.#sentState?.hide()
    this.#released = undefined
    setStatus(res, this.#settledStatus, message)
    this.#resume(resume)
    // A status that was set too late is not sent, but it stays on the response.
    if (lateStatus) res.statusCode = lateStatus
    if (this.#released) return void (this.ended && this.#sentState?.showEnded())
    const owesDrain = this.#heldBytes >= HIGH_WATER_MARK && !this.ended && this.#acceptsMore
    this.#heldBytes = 0
    this.#isPastTickOfEnd = false
    if (this.#lateCalls) this.#afterSending(() => this.#runLateCalls())
    else if (owesDrain) nextTick(() => res.emit('drain'))
  }

  /** The app is no longer on the stack, so the gate has to answer for any error. */
  #resume(action?: unknown): void {
    try {
      if (typeof action === 'function') this.#asHook(action as () => void)
      this.#run()
    } catch (error) {
      this.#holder?.onError?.(error)
      const canAnswer = !this.#failed && !this.res.headersSent
      this.#failed = true
      this.#replacement = { body: undefined, isSent: !canAnswer }
      if (canAnswer) this.#asHook(() => this.replace(setErrorHead(this.res, error)))
      else this.res.destroy()
      this.#resume()
    }
  }

  #putOff(call: () => unknown): void {
    this.#lateCalls ??= []
    this.#lateCalls.push(call)
  }

  #afterSending(action: () => void): void {
    if (!this.ended || isDisconnected(this.res)) return void setImmediate(action)
    const timer = setTimeout(action, MAX_FINISH_WAIT_MS).unref()
    this.res.once('finish', () => {
      clearTimeout(timer)
      action()
    })
  }

  #runLateCalls(): void {
    const calls = this.#lateCalls ?? []
    this.#lateCalls = undefined
    try {
      for (const call of calls) call()
    } catch (error) {
      this.#holder?.onError?.(error)
    }
  }
}
