// ioredis opens sockets and emits events in `process.nextTick`, and reconnects after a `setTimeout`. Under a test's fake
// timers it would wait for those for ever.
import { isClosed } from '../redis/connect/ioredis-fixes'
import { openClient } from '../redis/connect/open'
import type { Client } from '../redis/topology'
import { nextTick, setTimeout } from '../shared/timers'

type Methods = Record<string, (...args: unknown[]) => unknown>

/** Lets every ioredis client of this process connect and reconnect while fake timers are on. */
export function letClientsIgnoreFakeTimers(): void {
  // This client never connects. It only leads to the classes.
  const sample = openClient({ server: { lazyConnect: true } })
  const client: Methods = Object.getPrototypeOf(sample)
  const connector: Methods = Object.getPrototypeOf(Reflect.get(sample, 'connector'))
  const [setStatus, connect] = [client.setStatus, connector.connect]

  connector.connect = function (...args) {
    return withRealNextTick(() => connect?.apply(this, args))
  }
  client.setStatus = function (status, delayMs) {
    withRealNextTick(() => setStatus?.call(this, status, delayMs))
    if (status === 'reconnecting' && globalThis.setTimeout !== setTimeout)
      nextTick(() => reconnectInRealTime(this as unknown as Client, Number(delayMs)))
  }
}

function reconnectInRealTime(client: Client, delayMs: number): void {
  globalThis.clearTimeout(Reflect.get(client, 'reconnectTimeout'))
  setTimeout(() => isClosed(client) || client.connect().catch(() => {}), delayMs)
}

function withRealNextTick(work: () => unknown): unknown {
  const current = process.nextTick
  process.nextTick = nextTick
  try {
    return work()
  } finally {
    process.nextTick = current
  }
}
