// Reads and checks the arguments of the calls that send a response, as Node would, so that the calls can be put off.
import { ServerResponse } from 'node:http'
import { Writable } from 'node:stream'
import { isUint8Array } from 'node:util/types'
import onHeaders from 'on-headers'
import { getHttp2Stream, getStatusMessage } from './runtime'

/** One of the handler's calls. */
export class Call {
  #copy: Buffer | undefined

  constructor(
    readonly method: 'writeHead' | 'flushHeaders' | 'write' | 'end',
    readonly args: unknown[],
  ) {}

  get callback(): (() => void) | undefined {
    return this.args.find((arg) => typeof arg === 'function') as (() => void) | undefined
  }

  /** Returns the bytes of a `write` or an `end`. From then on, the call does not depend on the app's own buffer. */
  copyChunk(): Buffer {
    if (this.#copy) return this.#copy
    const [chunk, encoding] = this.args
    if (isUint8Array(chunk)) this.args[0] = this.#copy = Buffer.from(chunk)
    else if (typeof chunk !== 'string') this.#copy = Buffer.alloc(0)
    else this.#copy = Buffer.from(chunk, typeof encoding === 'string' ? (encoding as BufferEncoding) : undefined)
    return this.#copy
  }
}

/** on-headers wraps a `writeHead` in one that first moves its arguments onto `this`. Here it wraps an empty one. */
const headMover = { writeHead(..._args: unknown[]) {} }
onHeaders(headMover as never, () => {})

/** Does all that `writeHead(...args)` does to a response, and throws what it throws, but sends nothing. */
export function applyHead(res: ServerResponse, args: unknown[]): void {
  const [status, message] = args as [number, unknown]
  const hasMessage = typeof message === 'string' && !getHttp2Stream(res)
  assertValidStatus(res, status, hasMessage ? message : undefined)
  if (hasMessage) res.statusMessage = message
  headMover.writeHead.apply(res, args)
}

/** Throws what Node throws for a bad status line. Over HTTP/2, Node checks the status when it is set. */
export function assertValidStatus(res: ServerResponse, status: number, message = getStatusMessage(res)): void {
  const isPlain = !message && status >= 100 && status <= 999
  if (!isPlain && !getHttp2Stream(res)) new ServerResponse({} as never).writeHead(status, message)
}

/** Throws what Node throws for a bad chunk or encoding, so that the error reaches the caller of a call that is put off. */
export function assertValidChunk(res: ServerResponse, { method, args }: Call, ended: boolean): void {
  const [chunk, encoding] = args
  const isPlainText = typeof chunk === 'string' && (typeof encoding !== 'string' || Buffer.isEncoding(encoding))
  if (isPlainText || ArrayBuffer.isView(chunk)) return
  const isHttp2 = Boolean(getHttp2Stream(res))
  if (method === 'flushHeaders' || (ended && (method === 'end' || isHttp2))) return
  if (method === 'end' && (typeof chunk === 'function' || (isHttp2 ? chunk == null : !chunk))) return
  try {
    new Writable({ write() {} }).write(chunk, encoding as BufferEncoding)
  } catch (error) {
    // Over HTTP/2, Node sends the head before it looks at the chunk.
    if (isHttp2) res.flushHeaders()
    throw error
  }
}
