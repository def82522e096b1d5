// Where Node's versions, HTTP/1.1, HTTP/2 and the adapters for serverless platforms differ.
import type { IncomingMessage, ServerResponse } from 'node:http'
import type { ServerHttp2Stream } from 'node:http2'
import { Duplex } from 'node:stream'

const MAKES_CLASS_PER_REQUEST = Number.parseInt(process.versions.node, 10) < 24
const PREPARED = Symbol('prepared')

/**
 * Every middleware calls this first. Before Node 24, once Express has set the prototypes of `req` and `res`, V8 makes a new
 * hidden class for each field that is added to them. No two requests share one, so every access misses its inline cache.
 * Deleting a field turns the objects into hash tables, which do share a class.
 */
export function prepareRequest(req: IncomingMessage & { [PREPARED]?: true }, res: object): void {
  if (!MAKES_CLASS_PER_REQUEST || req[PREPARED]) return
  deleteAndRestore(req, 'httpVersionMajor')
  deleteAndRestore(res, 'sendDate')
  req[PREPARED] = true
}

function deleteAndRestore(target: object, name: string): void {
  if (!Object.hasOwn(target, name)) return
  const fields = target as Record<string, unknown>
  const value = fields[name]
  delete fields[name]
  fields[name] = value
}

export function getHttp2Stream(res: ServerResponse): ServerHttp2Stream | undefined {
  const { stream } = res as { stream?: ServerHttp2Stream }
  return typeof stream?.respond === 'function' ? stream : undefined
}

/** The stream that carries a response. A serverless adapter has none: its socket is a plain object that never closes. */
export function getTransport(res: ServerResponse): Duplex | undefined {
  const transport: unknown = getHttp2Stream(res) ?? res.req.socket
  return transport instanceof Duplex ? transport : undefined
}

/** Whether the response can no longer reach its client. An HTTP/2 response has no `destroyed`. */
export function isDisconnected(res: ServerResponse): boolean {
  return Boolean(res.destroyed || getTransport(res)?.destroyed)
}

/** HTTP/2 has no status message, and Node prints a warning when one is read or set. */
export function getStatusMessage(res: ServerResponse): string | undefined {
  return getHttp2Stream(res) ? undefined : res.statusMessage
}

export function setStatus(res: ServerResponse, status: number, message = ''): void {
  res.statusCode = status
  if (!getHttp2Stream(res)) res.statusMessage = message
}

/**
 * A serverless adapter looks at the response once, just after it has called the app. If the response has ended, the adapter
 * returns it as it is, so a held one would go out empty. Otherwise it waits, with one listener for both 'end' and 'error'.
 */
export function adapterWouldReturnEarly(res: ServerResponse): boolean {
  if (getTransport(res)) return false
  const isWaiting = res.listeners('end').some((listener) => res.listeners('error').includes(listener))
  // serverless-express also tells when it is not yet looking: it marks the request as unreadable first.
  return !isWaiting && !(res.req.socket?.readable && res.req.readable)
}

/**
 * Appends to a header after `writeHead`, if the head has not gone out yet. Over HTTP/1, Node keeps the head as text until
 * the first chunk of the body. After that, and over HTTP/2, which sends it at once, this has no effect.
 */
export function appendToUnsentHeader(res: ServerResponse, name: string, suffix: string): void {
  const state = res as { _header?: unknown }
  const head = state._header
  if (typeof head !== 'string') return
  const start = head.lastIndexOf(`\r\n${name}: `)
  const end = head.indexOf('\r', start + 1)
  if (start >= 0) state._header = head.slice(0, end) + suffix + head.slice(end)
}
