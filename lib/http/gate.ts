// The gate stands between a handler and its client. It calls the kit's hooks before the head, each chunk and the end, and
// queues the handler's calls while a hook waits for Redis.
import type { ServerResponse } from 'node:http'
import { nextTick } from '../shared/timers'
import { applyHead, assertValidChunk, assertValidStatus, Call } from './arguments'
import { addContentLength, setErrorHead } from './headers'
import type { Gate, Hooks, Wait } from './hooks'
import { SentState } from './sent-state'

export type { Gate, Hooks, Wait }

const GATE = Symbol('gate')
type Method = (this: GatedResponse, ...args: unknown[]) => unknown
type Methods = Record<Call['method'] | 'setHeader' | 'appendHeader', Method>
type GatedResponse = ServerResponse & Methods & { [GATE]?: ResponseGate }

/** The response whose hook is running. What a hook sets is not news to `onHeader`. */
let inHookOf: ServerResponse | undefined

/**
 * Adds a part's hooks at the place where its middleware is mounted. Parts share a gate unless other middleware, such as
 * `compression`, has wrapped the response between them. Then a second gate stands above the first.
 */
export function addHooks(res: ServerResponse, hooks: Hooks): Gate {
  const gated = res as GatedResponse
  const gate = gated[GATE]
  if (!gate?.isOnTop) return new ResponseGate(gated, hooks, gate)
  gate.parts = gate.parts.toSpliced(0, 0, hooks)
  return gate
}

/** The methods that lead on to the client. */
class EarlierMethods {
  readonly writeHead: Method
  readonly flushHeaders: Method
  readonly write: Method
  readonly end: Method
  setHeader: Method | undefined
  appendHeader: Method | undefined

  constructor(res: Methods) {
    this.writeHead = res.writeHead
    this.flushHeaders = res.flushHeaders
    this.write = res.write
    this.end = res.end
  }
}

/**
 * Its parts and calls are not kept in object or array literals. V8 may come to allocate a literal in the old generation,
 * where it would keep a request or a body in memory until a full garbage collection.
 */
class ResponseGate implements Gate {
  status = 0
  streamed = false
  ended = false
  /** In the order of their turns. */
  parts: Hooks[]
  readonly depth: number
  readonly #own: Methods
  readonly #earlier: EarlierMethods

  readonly #calls: Call[] = []
  /** Where the hooks have got to with the first of the calls. */
  #steps: Iterator<Promise<unknown>> | undefined
  #passed: 'nothing' | 'head' | 'end' = 'nothing'
  #isCollectingHead = false
  #letsCallsThrough = false
  #replacement: { body: Buffer | undefined; isSent: boolean } | undefined
  #failed = false
  /** What the last `write` returned. */
  #acceptsMore: unknown = true
  /** The status as the gate left it. Any other is one that the handler has set since. */
  #settledStatus = 0

  /** Defined while the response is held. */
  #released: Wait
  /** The part that held the response last. */
  #holder: Hooks
  #sentState: SentState | undefined

  constructor(
    readonly res: GatedResponse,
    hooks: Hooks,
    readonly below: ResponseGate | undefined,
  ) {
    this.depth = below ? below.depth + 1 : 0
    this.parts = Array.of(hooks)
    this.#holder = hooks
    const own = methodsAt(this.depth)
    this.#own = own
    this.#earlier = new EarlierMethods(res)
    res[GATE] = this
    const methods: Methods = res
    methods.writeHead = own.writeHead
    methods.flushHeaders = own.flushHeaders
    methods.write = own.write
    methods.end = own.end
    if (!res.headersSent) return
    this.status = res.statusCode
    this.streamed = true
    this.#passed = 'head'
  }

  get isOnTop(): boolean {
    const { writeHead, write, end } = this.res as Methods
    return writeHead === this.#own.writeHead && write === this.#own.write && end === this.#own.end
  }

  get failed(): boolean {
    return this.#failed || Boolean(this.below?.failed)
  }

  get body(): Buffer | undefined {
    const call = this.#calls[0]
    return call && !this.streamed ? call.copyChunk() : undefined
  }

  replace(body?: Buffer): void {
    // Nothing replaces the gate's own error.
    if (!this.#failed) this.#replacement = { body, isSent: this.#replacement?.isSent ?? false }
  }

  watchHeaders(): void {
    if (this.#earlier.setHeader) return
    const methods: Methods = this.res
    this.#earlier.setHeader = methods.setHeader
    this.#earlier.appendHeader = methods.appendHeader
    methods.setHeader = this.#own.setHeader
    methods.appendHeader = this.#own.appendHeader
  }

  onSetHeader(method: 'setHeader' | 'appendHeader', name: unknown, value: unknown): unknown {
    const result = this.#earlier[method]?.call(this.res, name, value)
    if (inHookOf === this.res) return result
    const spelling = String(name)
    for (const part of this.parts) void this.#callHook(part, part.onHeader, spelling.toLowerCase(), this, spelling)
    return result
  }

  onWriteHead(args: unknown[]): void {
    if (this.#released) this.#sentState?.refuseSecondHead(args)
    else if (this.#passed !== 'nothing') this.#earlier.writeHead.apply(this.res, args)
    else {
      applyHead(this.res, args)
      if (!this.#isCollectingHead) this.#accept(new Call('writeHead', args))
    }
  }

  onCall(method: Call['method'], args: unknown[]): unknown {
    const isOpen = this.#passed === 'end' && !this.#sentState?.putsOffCalls
    if (isOpen || this.#letsCallsThrough) return this.#earlier[method].apply(this.res, args)
    const call = new Call(method, args)
    assertValidChunk(this.res, call, this.ended)
    if (method === 'end' && !this.status && this.isOnTop && this.parts.length === 1 && this.#holder.letsPass?.()) {
      this.#passed = 'end'
      this.ended = true
      return this.#pass(method, args)
    }
    if (this.#sentState?.putsOffCalls) return this.#sentState.putOff(() => this.onCall(method, args), method)
    if (this.#passed === 'nothing' && !this.#released) this.#collectHead()
    return this.#accept(call)
  }

  /** For an implicit head. Lets later middleware add its headers, which it does in `writeHead`. */
  #collectHead(): void {
    const { res } = this
    if (res.writeHead === this.#own.writeHead) return void assertValidStatus(res, res.statusCode)
    this.#isCollectingHead = true
    try {
      res.writeHead(res.statusCode)
    } finally {
      this.#isCollectingHead = false
    }
  }

  /** Returns what `write` should. */
  #accept(call: Call): unknown {
    const { statusCode } = this.res
    if (!this.status) this.streamed = call.method !== 'end'
    if (!this.ended && statusCode !== this.#settledStatus) this.status = statusCode
    if (call.method === 'end') this.ended = true
    this.#calls.push(call)
    try {
      if (!this.#released) this.#run()
    } catch (error) {
      // Node or earlier middleware threw. The app gets the error, as it would without the gate, and may answer again.
      this.#calls.length = 0
      this.#steps = this.#replacement = undefined
      this.#failed = true
      this.ended = false
      throw error
    }
    return this.#released ? this.#sentState?.noteCall(call) : this.#acceptsMore
  }

  /** Passes the queued calls on, until a hook has to wait. */
  #run(): void {
    for (let call = this.#calls[0]; call && !this.#released; call = this.#calls[0]) {
      this.#steps ??= this.#runHooks(call)
      const { value: wait } = this.#steps.next()
      if (wait) this.#hold(wait)
      else {
        this.#steps = undefined
        this.#calls.shift()
        this.#send(call)
      }
    }
    if (!this.#released && (this.#failed || !this.#isRecording)) this.#sendReplacement()
    this.#settledStatus = this.res.statusCode
  }

  /** Does all that comes before `call` is passed on, and yields each promise that it has to wait for. */
  *#runHooks(call: Call): Iterator<Promise<unknown>> {
    const { method } = call
    if (this.#passed === 'nothing') {
      for (const part of this.parts) {
        const wait = this.#callHook(part, part.beforeHead, this)
        if (wait) yield wait
        void this.#callHook(part, part.onHead, this)
      }
      this.#passed = 'head'
      if (method === 'writeHead' || this.#isRecording) this.#sendHead(call)
      // Earlier middleware has not seen a head that a lower gate still holds.
      while (this.#heldBelow && this.#isRecording) yield this.#heldBelow
    }
    if (this.#passed === 'end' || (method !== 'write' && method !== 'end')) return
    for (const part of this.parts) {
      const wait = part.recording && this.#callHook(part, part.onBody, call.copyChunk(), method === 'end', this)
      if (wait) yield wait
    }
    if (method !== 'end') return
    for (const part of this.parts) {
      const wait = this.#callHook(part, part.beforeEnd, this)
      if (wait) yield wait
    }
    this.#passed = 'end'
  }

  #callHook<Args extends unknown[]>(part: Hooks, hook: ((...args: Args) => unknown) | undefined, ...args: Args): Wait {
    if (!hook) return undefined
    const outer = inHookOf
    inHookOf = this.res
    try {
      const wait = hook.apply(part, args) as Wait
      if (wait) this.#holder = part
      return wait
    } catch (error) {
      return void this.#fail(part, error)
    } finally {
      inHookOf = outer
    }
  }

  get #isRecording(): boolean {
    return this.parts.some(isRecording)
  }

  get #heldBelow(): Wait {
    const { below } = this
    return below && (below.#released ?? below.#heldBelow)
  }

  #sendHead(call: Call): void {
    const { res } = this
    if (call.method === 'end') addContentLength(res, this.#replacement ? this.#replacement.body : call.copyChunk())
    this.#pass('writeHead', [res.statusCode])
  }

  #send(call: Call): void {
    const { method, args } = call
    if (method === 'writeHead') return
    if (method === 'end' && this.#replacement?.isSent === false) return void this.#sendReplacement(call.callback)
    const isRecorded = method === 'write' && this.#passed === 'head' && this.#isRecording
    if (!this.#replacement) this.#pass(method, isRecorded ? [call.copyChunk()] : args)
    if (!this.#replacement && !isRecorded) return
    // Other requests wait for a recorded body, so its handler does not wait for a slow client. When nobody needs the
    // body, false pauses its source.
    this.#acceptsMore = isRecorded
    const callback = call.callback
    if (callback) nextTick(callback)
  }

  #sendReplacement(callback?: () => void): void {
    if (this.#replacement?.isSent !== false) return
    this.#replacement.isSent = true
    this.#pass('end', [this.#replacement.body, undefined, callback])
  }

  #pass(method: Call['method'], args: unknown[]): void {
    const methods: Methods = this.res
    const { writeHead } = methods
    // Node writes an implicit head through `res`, and later middleware has seen it already.
    const isWrapped = writeHead !== this.#own.writeHead
    if (isWrapped) methods.writeHead = this.#earlier.writeHead
    // HTTP/2 and earlier middleware call `res.write` from `end`. A call from within `write` is the handler's, in a callback.
    this.#letsCallsThrough = method !== 'write'
    try {
      const result = this.#earlier[method].apply(this.res, args)
      if (method === 'write') this.#acceptsMore = result
    } finally {
      if (isWrapped) methods.writeHead = writeHead
      this.#letsCallsThrough = false
    }
  }

  #hold(wait: Promise<unknown>): void {
    const holder = this.#holder
    this.#sentState ??= new SentState(this.res, this.#earlier.write)
    this.#sentState.show()
    this.#released = wait.then(
      (resume) => this.#release(holder, resume),
      (error) => this.#release(holder, () => this.#fail(holder, error)),
    )
  }

  #release(holder: Hooks, resume: unknown): void {
    const { res } = this
    const { statusCode } = res
    const isLateStatus = statusCode !== this.#settledStatus
    this.#sentState?.hide()
    this.#released = undefined
    if (typeof resume === 'function') void this.#callHook(holder, resume as () => void)
    this.#runWithoutApp(holder)
    // A status that was set too late is not sent, but it stays on the response.
    if (isLateStatus) res.statusCode = statusCode
    if (!this.#released) this.#sentState?.catchUp(this.#acceptsMore)
  }

  /** The app is no longer on the stack, so the gate has to answer for any error. */
  #runWithoutApp(holder: Hooks): void {
    try {
      this.#run()
    } catch (error) {
      this.#steps = undefined
      void this.#callHook(holder, () => this.#fail(holder, error))
      this.#runWithoutApp(holder)
    }
  }

  #fail(part: Hooks, error: unknown): void {
    const canAnswer = !this.#failed && !this.res.headersSent
    this.#failed = true
    this.#replacement = { body: canAnswer ? setErrorHead(this.res, error) : undefined, isSent: !canAnswer }
    if (!canAnswer) this.res.destroy()
    if (part.onError) part.onError(error)
    else process.emitWarning(error instanceof Error ? error : String(error))
  }
}

const isRecording = (part: Hooks) => part.recording

const methodsByDepth: Methods[] = []

/** All responses share these functions. V8 would put a closure in the old generation, and its whole request with it. */
function methodsAt(depth: number): Methods {
  methodsByDepth[depth] ??= createMethods(depth)
  return methodsByDepth[depth]
}

function createMethods(depth: number): Methods {
  function gateOf(res: GatedResponse): ResponseGate {
    let gate = res[GATE] as ResponseGate
    while (gate.depth > depth) gate = gate.below as ResponseGate
    return gate
  }
  return {
    writeHead(...args) {
      gateOf(this).onWriteHead(args)
      return this
    },
    flushHeaders() {
      gateOf(this).onCall('flushHeaders', [])
    },
    write(...args) {
      return gateOf(this).onCall('write', args)
    },
    end(...args) {
      gateOf(this).onCall('end', args)
      return this
    },
    setHeader(name, value) {
      return gateOf(this).onSetHeader('setHeader', name, value)
    },
    appendHeader(name, value) {
      return gateOf(this).onSetHeader('appendHeader', name, value)
    },
  }
}
