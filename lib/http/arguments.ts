// Reads and checks the arguments of the calls that send a response, as Node would, so that the calls can be put off.
import { ServerResponse } from 'node:http'
import { Writable } from 'node:stream'
import { isUint8Array } from 'node:util/types'
import onHeaders from 'on-headers'
import { getHttp2Stream } from './runtime'

export interface Call {
  method: 'writeHead' | 'flushHeaders' | 'write' | 'end'
  args: unknown[]
  copy: Buffer | undefined
}

/** Returns the bytes of a `write` or an `end`. From then on, the call does not depend on the app's own buffer. */
export function copyChunk(call: Call): Buffer {
  if (call.copy) return call.copy
  const [chunk, encoding] = call.args
  if (isUint8Array(chunk)) call.args[0] = call.copy = Buffer.from(chunk)
  else if (typeof chunk !== 'string') call.copy = Buffer.alloc(0)
  else call.copy = Buffer.from(chunk, typeof encoding === 'string' ? (encoding as BufferEncoding) : undefined)
  return call.copy
}

export function findCallback(args: unknown[]): (() => void) | undefined {
  return args.find((arg) => typeof arg === 'function') as (() => void) | undefined
}

/** on-headers wraps a `writeHead` in one that first moves its arguments onto `this`. Here it wraps an empty one. */
const headMover = { writeHead(..._args: unknown[]) {} }
onHeaders(headMover as never, () => {})

/** Does all that `writeHead(...args)` does to a response, and throws what it throws, but sends nothing. */
export function applyHead(res: ServerResponse, args: unknown[]): void {
  const [status, message] = args as [number, unknown]
  if (!getHttp2Stream(res)) {
    const hasMessage = typeof message === 'string'
    if (hasMessage || res.statusMessage || !(status >= 100 && status <= 999))
      new ServerResponse({} as never).writeHead(status, hasMessage ? message : res.statusMessage)
    if (hasMessage) res.statusMessage = message
  }
  headMover.writeHead.apply(res, args)
}

/** Throws what Node throws for a bad chunk or encoding, so that the error reaches the caller of a call that is put off. */
export function assertValidChunk(res: ServerResponse, { method, args }: Call, ended: boolean): void {
  const [chunk, encoding] = args
  const isHttp2 = Boolean(getHttp2Stream(res))
  if (method === 'flushHeaders' || (ended && (method === 'end' || isHttp2))) return
  if (method === 'end' && (typeof chunk === 'function' || (isHttp2 ? chunk == null : !chunk))) return
  const isPlainText = typeof chunk === 'string' && (typeof encoding !== 'string' || Buffer.isEncoding(encoding))
  if (isPlainText || ArrayBuffer.isView(chunk)) return
  try {
    new Writable({ write() {} }).write(chunk, encoding as BufferEncoding)
  } catch (error) {
    // Over HTTP/2, Node sends the head before it looks at the chunk.
    if (isHttp2) res.flushHeaders()
    throw error
  }
}
