import type { Redis } from 'ioredis'
import { clearInterval, performance, setInterval } from '../../shared/timers'
import { isClosed } from '../client/ioredis-fixes'
import { type Client, mastersOf, refreshSlots } from '../shards/topology'
import {
  HEARTBEAT_MS,
  InvalidationSubscriber,
  type TrackingListener,
  type TrackingScope,
} from './invalidation-subscriber'

/** A Cluster client that sends no commands never learns of a failover, so it is made to ask. */
const HEARTBEATS_PER_SLOT_REFRESH = 10

/** Redis's invalidation messages for some key prefixes, from every master. */
export class Tracking {
  readonly #subscribers = new Map<Redis, InvalidationSubscriber>()
  #heartbeats = 0

  constructor(
    readonly client: Client,
    readonly prefixes: string[],
    readonly listener: TrackingListener,
    readonly scope: TrackingScope,
  ) {
    const follow = () => this.#followMasters()
    // Each local tier listens to the client and its masters, and an app may have many.
    client.setMaxListeners(0)
    // A new node must be known before the first reply that it gives.
    client.on('+node', follow).on('ready', follow)
    follow()
    const timer = setInterval(() => {
      if (!isClosed(client)) return this.#heartbeat()
      clearInterval(timer)
      client.off('+node', follow).off('ready', follow)
      follow()
      listener.closed()
    }, HEARTBEAT_MS).unref()
  }

  /** Whether every master's messages are known to arrive. */
  get trusted(): boolean {
    const now = performance.now()
    for (const subscriber of this.#subscribers.values()) if (subscriber.trustedUntil < now) return false
    return this.#subscribers.size > 0 && this.client.status === 'ready'
  }

  #heartbeat(): void {
    if (++this.#heartbeats % HEARTBEATS_PER_SLOT_REFRESH === 0) refreshSlots(this.client)
    this.#followMasters()
    for (const subscriber of this.#subscribers.values()) subscriber.heartbeat()
  }

  #followMasters(): void {
    const masters = isClosed(this.client) ? [] : mastersOf(this.client)
    for (const [master, subscriber] of this.#subscribers) {
      if (masters.includes(master)) continue
      subscriber.stop()
      this.#subscribers.delete(master)
    }
    for (const master of masters)
      if (!this.#subscribers.has(master))
        this.#subscribers.set(master, new InvalidationSubscriber(master, this.prefixes, this.listener, this.scope))
  }
}
