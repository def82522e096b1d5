import { getOrAdd } from '../../shared/maps'
import { clearInterval, performance, setInterval, sleep } from '../../shared/timers'
import { Batch, type Operation, type Send } from '../batch'
import { duplicate } from '../client/duplicate'
import { whenClosed } from '../client/ioredis-fixes'
import { DeadlineCommand } from '../command'
import { isReply, LostReply, SlotMoving, unwrapRedirects } from '../errors'
import { type Client, isCluster, isFindingMaster, masterOf, shardOf } from '../shards/topology'
import { type Deadline, withDeadline } from './deadline'
import { ProgressMonitor, trafficOf } from './progress'

/** Arguments of this size take long enough to send that other calls should not queue behind them. */
export const LARGE_BYTES = 16_384

/** An attempt fails if the client cannot connect, or if the connection drops under a batch that may be sent again. */
const MAX_ATTEMPTS = 3
const RETRY_DELAY_MS = 20
/**
 * ioredis shows no progress while it looks for the masters of a Cluster or Sentinel. So that gets a fixed time, when
 * the client first connects and after a pause of the process.
 */
const DISCOVERY_MS = 2000
const PAUSE_CHECK_INTERVAL_MS = 250
/** Redis closes no connection that has been idle for less than a second. */
const MIN_PAUSE_MS = 1000
/** A NAT or load balancer may forget a connection that has been idle for this long, and tell neither end. */
const LONG_PAUSE_MS = 60_000

/**
 * Deletes a key that never exists, since no key of the kit's ends in `#`. A read-only server refuses that, and a full
 * one does not.
 */
const PROBE: Operation = {
  idempotent: true,
  bulk: false,
  execute: async ([call], send) => [await send('del', [`${call?.keys[0]}:probe#`])],
}

/**
 * One of the kit's own ioredis clients. It sends batches under a deadline, and sends one again only if that is safe.
 * The app's commands never use it, so a BLPOP or SUBSCRIBE of the app's cannot hold up the kit.
 */
export class Connection {
  readonly client: Client
  /** Why connecting last failed. ioredis tells a command only "max retries", and gives the reason as an event. */
  connectError: Error | undefined
  readonly #main: Connection | undefined
  #discoveryEndsAt = 0
  #awakeAt = Date.now()
  #lastPauseMs = 0
  /** For each shard, the probe that has tested its socket since the process was last paused. */
  #probesSincePause: Map<string, Promise<unknown> | 'done'> | undefined

  /** `main` is given to the connection for large values, which asks there whether the server still answers. */
  constructor(parent: Client, main?: Connection) {
    const client = duplicate(parent)
    this.client = client
    this.#main = main
    const onError = (error: Error & { lastNodeError?: Error }) => {
      if (error.name === 'MaxRetriesPerRequestError') return
      this.connectError = error.lastNodeError ?? error
      // An error on a ready client is only a dropped socket. Any other means that looking for the masters has failed.
      if (client.status !== 'ready') this.#discoveryEndsAt = 0
    }
    client.on('error', onError).on('node error', onError)
    client.on('ready', () => {
      // ioredis 5 reports "ready" even when its database was refused and the kit has destroyed the socket.
      if (isCluster(client) || !client.stream.destroyed) this.connectError = undefined
    })
    // With `lazyConnect` this happens at the first call, however late that is.
    client.once('connecting', () => this.#allowDiscovery())
    const timer = setInterval(() => this.#noticePause(), PAUSE_CHECK_INTERVAL_MS).unref()
    whenClosed(client, () => clearInterval(timer))
  }

  /** Resolves with one reply or error for each call. */
  execute(batch: Batch, timeout: number): Promise<unknown[]> {
    const probing = this.#probeIfPaused(batch.key, timeout)
    return probing ? probing.then(() => this.#execute(batch, timeout)) : this.#execute(batch, timeout)
  }

  /** Resolves if the server that holds `key` answers in time and accepts writes. */
  probe(key: string, timeout: number): Promise<unknown> {
    return this.#execute(Batch.single(PROBE, [key]), timeout)
  }

  #execute(batch: Batch, timeout: number): Promise<unknown[]> {
    return withDeadline(timeout, async (deadline) => {
      let command: DeadlineCommand | undefined
      const send: Send = (name, args, binary = false) => {
        command = new DeadlineCommand(name, args, binary, deadline)
        this.client.sendCommand(command)
        return command.promise
      }
      let monitor: ProgressMonitor | undefined
      deadline.watch(() => {
        monitor ??= new ProgressMonitor(this.client, batch.key)
        return monitor.check(command?.socket) || this.#isDiscovering()
      })
      if (batch.bytes >= LARGE_BYTES) this.#heartbeat(batch.key, deadline, () => command).catch(() => {})

      for (let failedAttempts = 0; ; await sleep(RETRY_DELAY_MS)) {
        try {
          const replies = await batch.operation.execute(batch.calls, send)
          if (command?.socket) {
            const traffic = trafficOf(command.socket)
            traffic.answeredCalls += batch.calls.length
            traffic.uploadedBytes += batch.bytes
          }
          return replies
        } catch (thrown) {
          const error = unwrapRedirects(thrown as Error)
          if (deadline.isOver) throw error
          if (this.#isSlotMoving(error)) {
            // Cluster refuses only commands with several keys, so the caller first tries the keys apart.
            const callerSplits = batch.operation.callerSplitsKeys && batch.calls.some(({ keys }) => keys.length > 1)
            if (batch.isDivisible || callerSplits || deadline.elapsedMs >= timeout)
              throw new SlotMoving('its slot is being moved')
          } else if (isReply(error)) throw error
          else if (command?.socket && !batch.operation.idempotent) throw new LostReply('the connection dropped')
          else if (++failedAttempts === MAX_ATTEMPTS) throw error
        }
      }
    })
  }

  /** A client for one server gets MOVED or ASK only if that server is really a Cluster node, which waiting cannot fix. */
  #isSlotMoving({ message }: Error): boolean {
    return message.startsWith('TRYAGAIN') || (isCluster(this.client) && /^(MOVED|ASK) /.test(message))
  }

  #allowDiscovery(): void {
    this.#discoveryEndsAt = performance.now() + DISCOVERY_MS
  }

  #isDiscovering(): boolean {
    return performance.now() < this.#discoveryEndsAt && isFindingMaster(this.client)
  }

  /**
   * Node cannot see how far a large write has got once the kernel has taken it. So the calls on its socket keep waiting
   * for as long as the server answers on the main connection.
   */
  async #heartbeat(key: string, deadline: Deadline, command: () => DeadlineCommand | undefined): Promise<void> {
    while (this.#main) {
      await sleep(deadline.timeout / 4, undefined, { ref: false })
      if (deadline.isOver) return
      await this.#main.probe(key, deadline.timeout)
      const socket = command()?.socket
      if (socket) trafficOf(socket).heartbeats++
    }
  }

  /** The wall clock is used because the monotonic one stops while a virtual machine is suspended. */
  #noticePause(): void {
    const now = Date.now()
    if (now - this.#awakeAt > MIN_PAUSE_MS) {
      this.#lastPauseMs = now - this.#awakeAt
      this.#probesSincePause = new Map()
      this.#allowDiscovery()
    }
    this.#awakeAt = now
  }

  /**
   * A paused process, as on a serverless platform, misses that Redis closed its idle socket. A write that is lost on
   * such a socket cannot be sent again, but a probe can, so a probe goes first.
   */
  #probeIfPaused(key: string, timeout: number): Promise<unknown> | undefined {
    this.#noticePause()
    const probes = this.#probesSincePause
    if (!probes) return undefined
    const name = `${timeout} ${shardOf(this.client, key)}`
    const probe = getOrAdd(probes, name, () => this.#testSocket(key, timeout).finally(() => probes.set(name, 'done')))
    return probe === 'done' ? undefined : probe
  }

  /** After a long pause, a socket that is silent for half a timeout is dropped, and the probe goes on with a new one. */
  #testSocket(key: string, timeout: number): Promise<unknown> {
    const master = masterOf(this.client, key)
    const suspect = this.#lastPauseMs > LONG_PAUSE_MS && master?.status === 'ready' ? master.stream : undefined
    const probe = this.probe(key, timeout).catch((error: Error) => {
      if (!isReply(error)) throw error
    })
    if (suspect) withDeadline(timeout / 2, () => probe.catch(() => {})).catch(() => suspect.destroy())
    return probe
  }
}
