import type { Redis } from 'ioredis'
import type { KitError } from '../shared/errors'
import { getOrAdd } from '../shared/maps'
import { clearInterval, performance, setInterval } from '../shared/timers'
import { isClosed } from './connect/ioredis-fixes'
import { HEARTBEAT_MS, InvalidationSubscriber, type TrackingScope } from './subscriber'
import { type Client, mastersOf, refreshSlots } from './topology'

/** A Cluster client that sends no commands never learns of a failover, so it is made to ask. */
const HEARTBEATS_PER_SLOT_REFRESH = 10

export interface TrackingListener {
  changed(key: string): void
  /** Any key may have changed. */
  reset(): void
  closed(): void
}

const trackings = new WeakMap<Client, Tracking>()

/** Redis's invalidation messages from every master, on one connection to each for all listeners. */
export class Tracking {
  readonly #scopes = new Map<TrackingListener, TrackingScope>()
  readonly #listenersByPrefix = new Map<string, TrackingListener[]>()
  readonly #subscribers = new Map<Redis, InvalidationSubscriber>()
  #heartbeats = 0

  /** Tells `listener` of the changes to all keys that start with one of `prefixes`, until the client is closed. */
  static follow(client: Client, prefixes: string[], listener: TrackingListener, scope: TrackingScope): Tracking {
    const tracking = getOrAdd(trackings, client, () => new Tracking(client, scope))
    const isNew = prefixes.some((prefix) => !tracking.#listenersByPrefix.has(prefix))
    tracking.#scopes.set(listener, scope)
    for (const prefix of prefixes) getOrAdd(tracking.#listenersByPrefix, prefix, () => []).push(listener)
    // A connection that has subscribed takes no further CLIENT TRACKING.
    if (isNew) for (const subscriber of tracking.#subscribers.values()) subscriber.restart()
    return tracking
  }

  private constructor(
    readonly client: Client,
    /** The first listener's. It serves for the questions about the deployment. */
    readonly scope: TrackingScope,
  ) {
    const follow = () => this.#followMasters()
    // A new node must be known before the first reply that it gives.
    client.on('+node', follow).on('ready', follow)
    follow()
    const timer = setInterval(() => {
      if (!isClosed(client)) return this.#heartbeat()
      clearInterval(timer)
      follow()
      for (const listener of this.#scopes.keys()) listener.closed()
    }, HEARTBEAT_MS).unref()
  }

  /** Whether every master's messages are known to arrive. */
  get trusted(): boolean {
    const now = performance.now()
    for (const subscriber of this.#subscribers.values()) if (subscriber.trustedUntil < now) return false
    return this.#subscribers.size > 0 && this.client.status === 'ready'
  }

  // The subscribers use the members from here to the private ones.

  /** Redis refuses a prefix that starts with another. */
  get prefixes(): string[] {
    const all = [...this.#listenersByPrefix.keys()]
    return all.filter((prefix) => !all.some((other) => other !== prefix && prefix.startsWith(other)))
  }

  changed(key: string): void {
    for (const [prefix, listeners] of this.#listenersByPrefix)
      if (key.startsWith(prefix)) for (const listener of listeners) listener.changed(key)
  }

  reset(): void {
    for (const listener of this.#scopes.keys()) listener.reset()
  }

  report(error: KitError): void {
    for (const scope of this.#scopes.values()) scope.report(error)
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
    for (const master of masters) getOrAdd(this.#subscribers, master, () => new InvalidationSubscriber(master, this))
  }
}
