// Lets a load outlive its client, and tells a response that was cut short from a complete one.

import type { EventEmitter } from 'node:events'
import type { ServerResponse } from 'node:http'
import type { Duplex, Readable } from 'node:stream'
import { getHttp2Stream, getTransport, isDisconnected } from '../../http/runtime'
import { clearTimeout, setImmediate, setTimeout } from '../../shared/timers'
import type { CacheConfig } from '../options'
import { override } from './override'

/** A handler that knows that its client has left may never answer. After this much silence, a waiting request takes over. */
const MAX_SILENCE_MS = 2000

/** The caches with a handler that did answer after such a silence. They wait for `loadTimeout` from then on. */
const cachesWithSlowHandler = new WeakSet<CacheConfig>()

type Listener = [emitter: EventEmitter, event: string, listener: () => void]

/** Watches the connection of the request that runs a load. Create it before the handler runs. */
export class DisconnectWatch {
  clientLeft = false
  /** Whether the handler can have learned that the client left, from an event or from a flag such as `req.destroyed`. */
  #handlerKnows = false
  #watchesFlags = false
  /** The stream that is piped to the response. */
  #source: Readable | undefined
  /** The listeners of `pipe` and `pipeline`, which are taken off the response until the load has ended. */
  #withheld: Listener[] = []
  #silenceTimer: NodeJS.Timeout | undefined
  #loadTimer: NodeJS.Timeout | undefined
  #wasSilent = false
  #stopped = false
  readonly #transport: Duplex | undefined
  readonly #earlierListeners: unknown[]
  readonly #http2Session: { destroyed: boolean } | undefined

  /** `giveUp` is called when no complete response can be expected any more. */
  constructor(
    private readonly res: ServerResponse,
    private readonly config: CacheConfig,
    private readonly giveUp: () => void,
  ) {
    this.#transport = getTransport(res)
    this.#http2Session = getHttp2Stream(res)?.session
    res.on('pipe', (source: Readable) => {
      this.#source = source.once('close', () => this.clientLeft && !source.readableEnded && giveUp())
    })
    res.req.prependListener('aborted', this.#onDisconnect)
    this.#transport?.prependListener('close', this.#onClose)
    this.#earlierListeners = this.#getListeners().map((each) => each[2])
  }

  noteWrite(): void {
    this.#silenceTimer?.refresh()
  }

  /** Call this when the body ends. A body whose length was announced, and reached, is complete whatever has happened. */
  isCutShort(hasKnownLength: boolean): boolean {
    const sourceFailed = this.#source?.destroyed && this.#source.readableEnded === false
    const mayHaveStopped = this.#watchesFlags ? this.#handlerKnows : this.clientLeft || isDisconnected(this.res)
    const cutShort = !hasKnownLength && (sourceFailed || mayHaveStopped)
    if (!cutShort && this.#wasSilent) cachesWithSlowHandler.add(this.config)
    return cutShort
  }

  stop(): void {
    this.#stopped = true
    this.#transport?.off('close', this.#onClose)
    clearTimeout(this.#silenceTimer)
    clearTimeout(this.#loadTimer)
    for (const [emitter, event, listener] of this.#withheld.splice(0))
      if (event === 'close') setImmediate(() => listener.call(emitter))
  }

  readonly #onDisconnect = (): void => {
    if (this.clientLeft || this.#stopped) return
    if (this.#wasClosedByClient()) this.#continueWithoutClient()
    else this.giveUp()
  }

  #continueWithoutClient(): void {
    this.clientLeft = true
    this.#loadTimer = setTimeout(this.giveUp, this.config.loadTimeout).unref()
    const listeners = this.#getListeners().filter(([, , listener]) => !this.#earlierListeners.includes(listener))
    // `pipe` and `pipeline` stop when the response closes, so they hear of that only once the load has ended.
    if (this.#source) this.#withheld = listeners.filter(([emitter]) => emitter === this.res)
    for (const [emitter, event, listener] of this.#withheld) emitter.off(event, listener)
    this.#handlerKnows = listeners.some((each) => each[1] !== 'finish' && !this.#withheld.includes(each))
    if (this.#handlerKnows || this.#source) this.#limitSilence()
    // `pipe` reads this, and Node's getter reads `destroyed`, which would count as a read by the handler.
    Object.defineProperty(this.res, 'writableNeedDrain', { value: false, configurable: true })
  }

  readonly #onClose = (): void => {
    this.#onDisconnect()
    // Node reads the flags itself while it closes the connection, and that is over before the next microtask.
    if (this.clientLeft) queueMicrotask(() => this.#watchFlags())
  }

  /** False if the app closed the connection, as Express does when a handler throws halfway through a body. */
  #wasClosedByClient(): boolean {
    const stream = getHttp2Stream(this.res)
    if (stream) return !stream.destroyed || !stream.aborted || Boolean(this.#http2Session?.destroyed)
    return !this.res.destroyed && Boolean(this.#transport?.readableEnded || this.#transport?.errored)
  }

  /** From now on, a read of a flag such as `req.destroyed` means that the handler knows that its client has left. */
  #watchFlags(): void {
    const { res } = this
    this.#watchesFlags = true
    const noteRead = (actual: unknown) => {
      this.#handlerKnows = true
      this.#limitSilence()
      return actual
    }
    for (const target of [res, res.req, this.#transport as Duplex]) {
      for (const flag of ['destroyed', 'closed', 'aborted', 'writable']) override(target, flag, noteRead)
      override(target, 'destroy', (destroy) => (error?: Error) => {
        this.giveUp()
        return (destroy as Duplex['destroy']).call(target, error)
      })
    }
  }

  #limitSilence(): void {
    if (this.#stopped || cachesWithSlowHandler.has(this.config)) return
    this.#silenceTimer ??= setTimeout(() => {
      this.#wasSilent = true
      this.giveUp()
    }, MAX_SILENCE_MS).unref()
  }

  /** The listeners that would hear of a disconnect. An HTTP/2 response emits 'finish' for it. */
  #getListeners(): Listener[] {
    const { res } = this
    const listeners: Listener[] = []
    const add = (emitter: EventEmitter, event: string) => {
      for (const listener of emitter.rawListeners(event)) listeners.push([emitter, event, listener as () => void])
    }
    add(res, 'finish')
    add(res, 'close')
    add(res.req, 'aborted')
    add(res.req, 'close')
    if (this.#transport) add(this.#transport, 'close')
    return listeners
  }
}
