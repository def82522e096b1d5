import type { Redis } from 'ioredis'
import { KitError } from '../shared/errors'
import { performance, setTimeout, sleep } from '../shared/timers'
import type { Keys } from './batch'
import { duplicate } from './connect/duplicate'
import { close } from './connect/ioredis-fixes'
import { withDeadline } from './deadline'
import { isOutage, refusesWrites, withoutData } from './errors'
import type { Script } from './script'
import { sampleKeys, writeMarker } from './sharding'
import { destroySocket } from './topology'

export const HEARTBEAT_MS = 500
/**
 * Redis sends in order, so the reply to a PING proves that every earlier message has arrived. Local copies are used for
 * this long after such a PING was sent.
 */
const TRUST_MS = 1500
/** A server that answers PING and then hangs up on CLIENT this many times in a row lacks the command. */
const MAX_HANG_UPS = 3
const MARKER_CHECK_INTERVAL_MS = 10

/** Whom a subscriber serves. */
interface Audience {
  readonly prefixes: string[]
  readonly scope: TrackingScope
  changed(key: string): void
  reset(): void
  report(error: KitError): void
}

/** What tracking needs from its part's `ScopedClient`. */
export interface TrackingScope {
  isShardedBehindAddress(): Promise<boolean>
  evalScript(script: Script, keys: Keys): Promise<unknown>
  report(error: KitError): void
}

/** The messages of one master. ioredis drops RESP3's pushes, so they come by RESP2, on a connection of their own. */
export class InvalidationSubscriber {
  trustedUntil = 0
  readonly #connection: Redis
  #subscribed = false
  #heartbeatsInHandshake = 0
  #hangUps = 0
  #unheardMarkers = new Set<string>()

  constructor(
    readonly master: Redis,
    readonly audience: Audience,
  ) {
    // Tracking ends with its connection, so an automatic resubscription would succeed and then receive nothing.
    this.#connection = duplicate(master, { protocol: 2, autoResubscribe: false, lazyConnect: false })
      .on('ready', () => void this.#start())
      .on('close', () => this.#distrust())
      .on('messageBuffer', (_channel, keys: unknown) => {
        if (!Array.isArray(keys)) return audience.reset()
        for (const key of keys.map(String)) if (!this.#unheardMarkers.delete(key)) audience.changed(key)
      })
    master.on('close', this.restart)
  }

  heartbeat(): void {
    // ioredis waits for ever for a handshake that is never answered.
    this.#heartbeatsInHandshake = this.#connection.status === 'connect' ? this.#heartbeatsInHandshake + 1 : 0
    if (this.#heartbeatsInHandshake * HEARTBEAT_MS > TRUST_MS) this.restart()
    if (!this.#subscribed) return
    const sent = performance.now()
    withDeadline(TRUST_MS, () => this.#ping()).then(
      () => {
        if (this.#subscribed) this.trustedUntil = sent + TRUST_MS
      },
      () => this.#subscribed && this.restart(),
    )
  }

  stop(): void {
    this.master.off('close', this.restart)
    close(this.#connection)
    this.#distrust()
  }

  async #start(): Promise<void> {
    if (this.#hangUps >= MAX_HANG_UPS) {
      return this.#refuse('the server lacks CLIENT TRACKING: it hangs up on the command, as twemproxy does')
    }
    const { stream } = this.#connection
    try {
      await this.#subscribe()
      const hearsAll = await this.#hearsEveryShard()
      // The next connection has a start of its own.
      if (stream.destroyed) return
      if (!hearsAll) return this.#refuse('the address leads to several shards, and CLIENT TRACKING misses some of them')
      this.audience.reset()
      this.#subscribed = true
      this.heartbeat()
    } catch (thrown) {
      if (stream.destroyed) return
      const error = withoutData(thrown as Error)
      // An outage, a full Redis and one that refuses writes all pass, so a new connection tries again a moment later.
      if (isOutage(error) || refusesWrites(error) || /\bOOM\b/.test(error.message))
        return void setTimeout(() => stream.destroy(), HEARTBEAT_MS).unref()
      this.#refuse(
        `the server lacks or forbids CLIENT TRACKING with REDIRECT, or its channel (${error.message})`,
        error,
      )
    }
  }

  /** A server that refuses writes refuses PING too, and that reply proves as much as a PONG. */
  async #ping(): Promise<void> {
    await this.#connection.ping().catch((error: Error) => {
      if (!refusesWrites(error)) throw error
    })
  }

  #subscribe(): Promise<unknown> {
    const connection = this.#connection
    const prefixes = this.audience.prefixes.flatMap((prefix) => ['PREFIX', prefix])
    return withDeadline(TRUST_MS, async (deadline) => {
      await this.#ping()
      deadline.restart()
      this.#hangUps++
      const id = await connection.client('ID')
      deadline.restart()
      await connection.call('client', 'TRACKING', 'ON', 'REDIRECT', id, 'BCAST', ...prefixes)
      this.#hangUps = 0
      deadline.restart()
      await connection.subscribe('__redis__:invalidate')
    })
  }

  /** CLIENT TRACKING names no key, so a proxy may pass it to only one of its shards. Writes to all of them show that. */
  async #hearsEveryShard(): Promise<boolean> {
    if (!(await this.audience.scope.isShardedBehindAddress())) return true
    const unheard = new Set(sampleKeys((random) => `${this.audience.prefixes[0]}{${random}}:marker`))
    this.#unheardMarkers = unheard
    await Promise.all([...unheard].map((marker) => this.audience.scope.evalScript(writeMarker, [marker])))
    for (let waitedMs = 0; unheard.size > 0 && waitedMs < TRUST_MS; waitedMs += MARKER_CHECK_INTERVAL_MS)
      await sleep(MARKER_CHECK_INTERVAL_MS, undefined, { ref: false })
    return unheard.size === 0
  }

  #refuse(reason: string, cause?: Error): void {
    this.#hangUps = 0
    const message = `The local tier is bypassed, since ${reason}. Allow tracking, or leave the option local off`
    this.audience.report(new KitError('ERK_TRACKING_REFUSED', message, { cause }))
  }

  /** Reconnects. It also runs when the main connection drops, since a failover may take that one to another server. */
  readonly restart = (): void => {
    this.#distrust()
    destroySocket(this.#connection)
  }

  #distrust(): void {
    if (this.#subscribed) this.audience.reset()
    this.#subscribed = false
    this.trustedUntil = 0
  }
}
