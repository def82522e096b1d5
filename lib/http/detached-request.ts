// Sends a copy of a request through the whole app, over a connection in memory, while no client waits for the answer.
import { createServer, type IncomingMessage, type RequestListener, request } from 'node:http'
import type { Server, Socket } from 'node:net'
import { Duplex, finished } from 'node:stream'
import type { TLSSocket } from 'node:tls'
import type { Request } from 'express'
import { getOrAdd } from '../shared/maps'
import { clearTimeout, setImmediate, setTimeout } from '../shared/timers'

/** These describe the client's connection or its request's body. HTTP/2's pseudo-headers begin with a colon. */
const NOT_COPIED = /^(:|(connection|keep-alive|upgrade|http2-settings|te|expect|content-length|transfer-encoding)$)/
/** The real server has applied its own limit, which may be above Node's default. */
const maxHeaderSize = 1 << 20

/** One end of a connection in memory. Both ends read all that comes, so it needs no backpressure. */
class MemorySocket extends Duplex {
  peer!: MemorySocket

  override _read(): void {}

  /** Each write takes a turn of the event loop, so that a long body cannot keep timers and other requests waiting. */
  override _writev(writes: { chunk: Buffer }[], done: () => void): void {
    for (const { chunk } of writes) this.peer.push(chunk)
    setImmediate(done)
  }

  override _final(done: () => void): void {
    this.peer.push(null)
    done()
  }

  override _destroy(error: Error | null, done: (error: Error | null) => void): void {
    if (!this.writableFinished) this.peer.push(null)
    done(error)
  }

  // Handlers that stream call these on `req.socket`.
  setTimeout(): this {
    return this
  }
  setNoDelay(): this {
    return this
  }
  setKeepAlive(): this {
    return this
  }
}

export function isDetached(req: IncomingMessage): boolean {
  return req.socket instanceof MemorySocket
}

/** What each client's socket said while it was open. A closed one forgets its addresses. */
const connections = new WeakMap<Socket, object>()

function describeConnection(socket: Socket): object {
  const { remoteAddress, remotePort, remoteFamily, localAddress, localPort, encrypted, authorized } =
    socket as TLSSocket
  return { remoteAddress, remotePort, remoteFamily, localAddress, localPort, encrypted, authorized }
}

export class DetachedRequest {
  readonly #socket: Socket & { server?: Server }
  readonly #server: Server | undefined
  readonly #connection: object
  readonly #app: RequestListener

  constructor(private readonly req: Request) {
    const { socket } = req
    this.#socket = socket
    this.#server = this.#socket.server
    this.#connection = getOrAdd(connections, socket, () => describeConnection(socket))
    this.#app = findRootApp(req)
  }

  /**
   * Sends a GET without a body, and discards the response's body. Resolves with the status when the response has ended.
   * Rejects if it is cut short, or after `timeout` milliseconds, when the handler sees its client hang up.
   * `headers` replace the client's own. Their names are in lower case, and `undefined` removes one.
   */
  send({ headers = {}, timeout }: { headers?: Record<string, string | undefined>; timeout: number }): Promise<number> {
    return new Promise((resolve, reject) => {
      const client = this.#connect()
      const options = { path: this.req.originalUrl, headers: copyHeaders(this.req, headers), maxHeaderSize }
      const outgoing = request({ ...options, createConnection: () => client })
      const settle = (error: unknown, status = 0) => {
        clearTimeout(timer)
        client.destroy()
        if (error) reject(error)
        else resolve(status)
      }
      const giveUp = () => settle(new Error(`The response did not end within ${timeout} ms`))
      const timer = setTimeout(giveUp, timeout).unref()
      outgoing.on('response', (res) => finished(res.resume(), (error) => settle(error, res.statusCode)))
      outgoing.on('error', settle).end()
    })
  }

  /** Returns the client's end of a new connection to the app. */
  #connect(): MemorySocket {
    const [req, socket, server] = [this.req, this.#socket as TLSSocket, this.#server]
    const [client, served] = [new MemorySocket(), new MemorySocket()]
    const getPeerCertificate = socket.getPeerCertificate?.bind(socket)
    client.peer = Object.assign(served, this.#connection, { getPeerCertificate })
    served.peer = client
    // An app that is mounted on a router does not know its parent, so the server's own listeners are the surer way in.
    const listeners = (server?.listeners('request') ?? []) as RequestListener[]
    createServer({ maxHeaderSize, requireHostHeader: false }, (copy, res) => {
      // Serverless adapters set the address on the request itself.
      if (Object.keys(req).includes('ip')) Object.assign(copy, { ip: req.ip })
      for (const listener of listeners.length ? listeners : [this.#app]) listener.call(server, copy, res)
    }).emit('connection', served)
    return client
  }
}

/** Call this while the client is still connected. */
export function copyRequest(req: Request): DetachedRequest {
  return new DetachedRequest(req)
}

function findRootApp(req: Request): RequestListener {
  let app = req.app as RequestListener & { parent?: typeof app }
  while (app.parent) app = app.parent
  return app
}

/** Takes the headers as the client sent them, since middleware may have changed `req.headers` and will do so again. */
function copyHeaders(req: IncomingMessage, changes: Record<string, string | undefined>): string[] {
  // Some serverless adapters fill in only `headers`.
  const raw = req.rawHeaders.length ? req.rawHeaders : Object.entries(req.headers).flat()
  const hasHost = raw.some((name, index) => index % 2 === 0 && name === 'host')
  const headers: string[] = []
  for (let index = 0; index < raw.length; index += 2) {
    const name = raw[index] === ':authority' && !hasHost ? 'host' : String(raw[index])
    const lowerName = name.toLowerCase()
    if (!NOT_COPIED.test(lowerName) && !Object.hasOwn(changes, lowerName)) headers.push(name, String(raw[index + 1]))
  }
  for (const [name, value] of Object.entries(changes)) if (value !== undefined) headers.push(name, value)
  return headers
}
