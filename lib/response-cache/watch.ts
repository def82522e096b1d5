import type { Socket } from 'node:net'
import type { Request } from 'express'
import { describeValue, findFieldsToWatch } from './traits'

const WATCHED = Symbol('watched')
/** A connection may serve several requests at once, so it has a watch for each. */
type WatchedSocket = Socket & { [WATCHED]?: { address: string | undefined; watches: Watch[] } }

/** All sockets share this getter. With one each they would differ in shape, which slows all that Node does with them. */
const ADDRESS_FIELD = {
  configurable: true,
  get(this: Required<Pick<WatchedSocket, typeof WATCHED>>) {
    const { address, watches } = this[WATCHED]
    for (const watch of watches) watch.noteField('req.socket', address)
    return address
  },
}

/** Returns a stand-in for `target` that tells `onRead` of each field that is looked for. */
export function observe(target: object, onRead: (name: string) => void): object {
  const noted = (name: string | symbol) => {
    if (typeof name === 'string') onRead(name)
    return name
  }
  return new Proxy(target, {
    get: (_, name, receiver) => Reflect.get(target, noted(name), receiver),
    has: (_, name) => Reflect.has(target, noted(name)),
  })
}

/** Notes which traits of a request are read, from its creation until `stop`. */
export class Watch {
  /** The names of the headers that were read, absent ones too. */
  readonly headers = new Set<string>()
  /** The other traits, with the value that each had when it was first read. */
  readonly fields = new Map<string, string>()
  /** The traits that the handler has no part in from now on. */
  ignored: string[] = []
  #isWatching = true
  readonly #peers: Watch[] = []

  /** `more` names other fields of `req` that count. */
  constructor(req: Request, more: string[]) {
    const { headers, res, socket } = req
    const noteAll = () => {
      for (const name of Object.keys(headers)) this.#noteHeader(name)
    }
    for (const name of findFieldsToWatch(req, true)) this.#watchField(req, name, `req.${name}`)
    const locals = res?.locals ?? {}
    for (const name of findFieldsToWatch(locals, false)) this.#watchField(locals, name, `res.locals.${name}`)
    for (const name of ['ip', 'ips', ...more]) this.#watchField(req, name, `req.${name}`)
    // These look at the client's address only to see whether it is a proxy, and their results are in the key.
    for (const name of ['protocol', 'host', 'hostname']) this.#intercept(req, name, () => {})
    for (const name of ['rawHeaders', 'headersDistinct']) this.#intercept(req, name, noteAll)
    for (const name of Object.keys(headers)) this.#intercept(headers, name, () => this.#noteHeader(name))

    // A Proxy in place of the headers themselves would break `structuredClone`.
    const absent = observe(Object.create(Object.getPrototypeOf(headers)), (name) => this.#noteHeader(name))
    Object.setPrototypeOf(headers, absent)

    // HTTP/2 gives a stand-in for the socket, which takes no getter.
    if (req.httpVersionMajor === 2)
      for (const name of ['socket', 'connection'])
        this.#intercept(req, name, () => this.noteField('req.socket', socket.remoteAddress))
    else this.#peers = watchAddress(socket)
    this.#peers.push(this)
  }

  stop(): void {
    this.#isWatching = false
    if (this.#peers.includes(this)) this.#peers.splice(this.#peers.indexOf(this), 1)
  }

  #noteHeader(name: string): void {
    if (this.#isWatching && !this.ignored.includes(name)) this.headers.add(name)
  }

  noteField(trait: string, value: unknown): void {
    if (!this.#isWatching || this.fields.has(trait) || this.ignored.includes(trait)) return
    const description = this.#unwatched(() => describeValue(value))
    if (typeof value !== 'function') this.fields.set(trait, description)
  }

  #watchField(target: object, name: string, trait: string): void {
    // A field that cannot be watched counts as read.
    if (!this.#intercept(target, name, (value) => this.noteField(trait, value)))
      this.noteField(trait, Reflect.get(target, name))
  }

  /** Calls `onRead` for each read of a field, until the field is given a new value. What its own getter reads does not count. */
  #intercept(target: object, name: string, onRead: (value: unknown) => void): boolean {
    const own = Object.getOwnPropertyDescriptor(target, name)
    const read = () => {
      if (!own) return Reflect.get(Object.getPrototypeOf(target), name, target)
      return own.get ? own.get.call(target) : own.value
    }
    return Reflect.defineProperty(target, name, {
      configurable: true,
      enumerable: own?.enumerable ?? false,
      get: () => {
        const value = this.#unwatched(read)
        onRead(value)
        return value
      },
      set(value) {
        if (own?.set) own.set.call(target, value)
        else Object.defineProperty(target, name, { value, configurable: true, enumerable: true, writable: true })
      },
    })
  }

  #unwatched<Result>(work: () => Result): Result {
    const wasWatching = this.#isWatching
    this.#isWatching = false
    try {
      return work()
    } finally {
      this.#isWatching = wasWatching
    }
  }
}

/** Returns the list of the watches that hear of each read of the socket's address. */
function watchAddress(socket: WatchedSocket): Watch[] {
  socket[WATCHED] ??= { address: socket.remoteAddress, watches: [] }
  Object.defineProperty(socket, 'remoteAddress', ADDRESS_FIELD)
  return socket[WATCHED].watches
}
