import { type ServerResponse, STATUS_CODES } from 'node:http'

/** While this many bytes wait, `write` asks the writer to pause. No smaller than any stream's default buffer. */
const MOST_HELD = 1 << 16
/** Without these a browser would hide the failure from the page's script. */
const KEPT_ON_FAILURE = /^(access-control-|vary$)/

type Method = (this: ServerResponse, ...args: unknown[]) => unknown
type Methods = Record<'writeHead' | 'flushHeaders' | 'write' | 'end', Method>
type Name = keyof Methods

/** Each hook returns a promise if there is something to wait for. */
export interface Hooks {
  /** If it rejects, the response is replaced by a plain one with the error's status. */
  beforeFirstByte(): Promise<void> | undefined
  /** For a response that began earlier. It must not reject. */
  beforeEnd(): Promise<void> | undefined
  report(error: unknown): void
}

/** Keeps back what the app sends until the hooks are done, and then sends it in order. */
export function holdResponse(res: ServerResponse, hooks: Hooks): void {
  const methods = res as unknown as Methods
  const { writeHead, flushHeaders, write, end } = methods
  const holder = new Holder(res, { writeHead, flushHeaders, write, end }, hooks)
  // V8 puts a function literal that is assigned to a property in the old generation, where it would keep every request.
  const via =
    (name: Name): Method =>
    (...args) =>
      holder.call(name, args)
  methods.writeHead = via('writeHead')
  methods.flushHeaders = via('flushHeaders')
  methods.write = via('write')
  methods.end = via('end')
}

class Holder {
  #begun = false
  #replaced = false
  #held: [Name, unknown[]][] | undefined
  #heldBytes = 0

  constructor(
    private readonly res: ServerResponse,
    private readonly real: Methods,
    private readonly hooks: Hooks,
  ) {}

  call(name: Name, args: unknown[]): unknown {
    if (this.#replaced) return this.#discard(name, args)
    if (!this.#held) this.#consultHooks(name)
    if (!this.#held) return this.real[name].apply(this.res, args)
    this.#held.push([name, args])
    if (name !== 'write') return this.res
    this.#heldBytes += (args[0] as { length?: number } | undefined)?.length ?? 0
    return this.#heldBytes < MOST_HELD
  }

  #consultHooks(name: Name): void {
    const first = !this.#begun
    this.#begun = true
    const work = first ? this.hooks.beforeFirstByte() : name === 'end' ? this.hooks.beforeEnd() : undefined
    if (!work) return
    this.#held = []
    const thaw = this.res.headersSent ? undefined : freezeHead(this.res)
    void work
      .finally(thaw)
      .then(() => this.#release(first))
      .catch((error) => this.#replace(error))
  }

  #release(first: boolean): void {
    const held = this.#held ?? []
    const paused = this.#heldBytes >= MOST_HELD
    this.#held = undefined
    this.#heldBytes = 0
    let flowing: unknown = true
    for (const [name, args] of held) {
      // An end that came after the first byte may have later changes to wait for.
      const late = first && args !== held[0]?.[1]
      const result = late ? this.call(name, args) : this.real[name].apply(this.res, args)
      if (name === 'write') flowing = result
      if (name === 'end') return
    }
    if (paused && flowing) this.res.emit('drain')
  }

  #replace(error: unknown): void {
    const { res, real } = this
    this.hooks.report(error)
    this.#replaced = true
    for (const [name, args] of this.#held ?? []) this.#discard(name, args)
    this.#held = undefined
    if (res.headersSent) {
      res.destroy()
      return
    }
    const status = (error as { status?: number } | undefined)?.status === 503 ? 503 : 500
    const body = `${STATUS_CODES[status]}\n`
    for (const header of res.getHeaderNames()) if (!KEPT_ON_FAILURE.test(header)) res.removeHeader(header)
    res.setHeader('Content-Type', 'text/plain; charset=utf-8')
    res.setHeader('Content-Length', body.length)
    res.setHeader('Cache-Control', 'no-store')
    try {
      real.writeHead.call(res, status, STATUS_CODES[status])
      real.end.call(res, body)
    } catch {
      // Another middleware's hook threw, and nobody is left to catch it.
      res.destroy()
    }
  }

  #discard(name: Name, args: unknown[]): unknown {
    const callback = args.at(-1)
    if (typeof callback === 'function') process.nextTick(callback)
    return name === 'write' ? false : this.res
  }
}

/** To the app the head has gone out. Returns the function that undoes that, and whatever was done to the head since. */
function freezeHead(res: ServerResponse): () => void {
  const { statusCode } = res
  const headers = res.getHeaders()
  Object.defineProperty(res, 'headersSent', { value: true, configurable: true })
  return () => {
    Reflect.deleteProperty(res, 'headersSent')
    res.statusCode = statusCode
    for (const name of res.getHeaderNames()) if (!(name in headers)) res.removeHeader(name)
    for (const [name, value] of Object.entries(headers)) {
      if (value !== undefined && res.getHeader(name) !== value) res.setHeader(name, value)
    }
  }
}
