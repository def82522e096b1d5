import type { Socket } from 'node:net'
import type { Redis } from 'ioredis'
import { getOrAdd } from '../shared/maps'
import { sleep } from '../shared/timers'
import { Batch, type Operation } from './batch'
import { createSend } from './command'
import { duplicate } from './connect/duplicate'
import { pulseWhileConnecting } from './connect/lookups'
import { type Deadline, withDeadline } from './deadline'
import type { Deletions } from './deletions'
import { DeletionDue, isReply, LostReply, SlotMoving, unwrapRedirects } from './errors'
import { type Client, isCluster, masterOf, mastersOf, shardOf } from './topology'

/** Arguments of this size take long enough to send that other calls should not queue behind them. */
export const LARGE_BYTES = 16_384

/** An attempt fails if the client cannot connect, or if the connection drops under a batch that may be sent again. */
const MAX_ATTEMPTS = 3
const RETRY_DELAY_MS = 20

/**
 * Deletes a key that never exists, since no key of the kit's ends in `#`. A server that refuses all writes refuses that,
 * and a full one does not.
 */
const probeOf = (key: string): Operation => ({
  idempotent: true,
  bulk: false,
  execute: async (_calls, send) => [await send('del', [`${key}:probe#`])],
})

/**
 * One of the kit's own ioredis clients. It sends batches under a deadline, and sends one again only if that is safe.
 * The app's commands never use it, so a BLPOP or SUBSCRIBE of the app's cannot hold up the kit.
 */
export class Connection {
  readonly client: Client
  /** Why connecting last failed. ioredis tells a command only "max retries", and gives the reason as an event. */
  connectError: Error | undefined
  /** The clients of the single servers that commands go to. */
  masters: Redis[] = []
  readonly #deletions: Deletions
  readonly #main: Connection | undefined
  /** How often the server answered on the main connection while a large value was being written to this one. */
  #heartbeats = 0
  /** For each shard, the probe that has tested its socket since the process was last paused. */
  #probesSincePause: Map<string, Promise<unknown> | 'done'> | undefined

  /** `main` is given to the connection for large values. */
  constructor(parent: Client, deletions: Deletions, main?: Connection) {
    const client = duplicate(parent)
    this.client = client
    this.#deletions = deletions
    this.#main = main
    const onError = (error: Error & { lastNodeError?: Error }) => {
      if (error.name !== 'MaxRetriesPerRequestError') this.connectError = error.lastNodeError ?? error
    }
    client.on('error', onError).on('node error', onError)
    client.on('ready', () => {
      // ioredis 5 reports "ready" even when its database was refused and the kit has destroyed the socket.
      if (isCluster(client) || !client.stream.destroyed) this.connectError = undefined
    })
    if (isCluster(client)) {
      client.on('+node', (node: Redis) => this.#watchSocket(node)).on('refresh', () => this.#followMasters())
    } else {
      this.masters = [client]
      this.#watchSocket(client)
    }
  }

  /** Resolves with one reply or error for each call. */
  execute(batch: Batch, timeout: number): Promise<unknown[]> {
    const probing = this.#probeIfPaused(batch.key, timeout)
    return probing ? probing.then(() => this.#execute(batch, timeout)) : this.#execute(batch, timeout)
  }

  /** Resolves if the server that holds `key` answers and accepts writes. */
  probe(key: string, timeout: number): Promise<unknown> {
    return this.#execute(new Batch(probeOf(key), key), timeout)
  }

  /**
   * A paused process, as on a serverless platform, misses that its idle sockets were closed or forgotten. A write that is
   * lost on such a socket cannot be sent again, but a probe can, so after a pause a probe goes first.
   */
  notePause(): void {
    this.#probesSincePause = new Map()
  }

  #execute(batch: Batch, timeout: number): Promise<unknown[]> {
    return withDeadline(timeout, (deadline) => this.#attempt(batch, deadline))
  }

  async #attempt(batch: Batch, deadline: Deadline): Promise<unknown[]> {
    let writtenTo: Socket | undefined
    let isDeletionDue = false
    const send = createSend(this.client, batch.key, (socket) => {
      // A second write follows a redirect, which may be the first news of a failover.
      if (writtenTo && isCluster(this.client)) this.#followMasters()
      isDeletionDue ||= this.#deletions.holdsUp(batch.calls)
      if (deadline.isOver || isDeletionDue) return false
      writtenTo = socket
      deadline.restart(() => socket.bytesRead + this.#heartbeats)
      return true
    })
    if (this.#main && batch.bytes >= LARGE_BYTES) this.#heartbeat(this.#main, batch.key, deadline).catch(() => {})

    for (let failedAttempts = 0; ; await sleep(RETRY_DELAY_MS)) {
      writtenTo = undefined
      const replying = batch.operation.execute(batch.calls, send)
      if (!writtenTo) deadline.restart(() => pulseWhileConnecting(this.client, batch.key))
      const outcome = await replying.catch(unwrapRedirects)
      // In both of these cases a PING may have gone out in the command's place.
      if (deadline.isOver) return []
      if (isDeletionDue) throw new DeletionDue()
      if (Array.isArray(outcome)) return outcome
      if (this.#isSlotMoving(outcome)) {
        // Cluster refuses only commands with several keys, so the pipeline first tries the keys apart.
        if (batch.isDivisible || deadline.elapsedMs >= deadline.timeout) throw new SlotMoving()
      } else if (isReply(outcome)) throw outcome
      else if (writtenTo && !batch.operation.idempotent) throw new LostReply()
      else if (++failedAttempts === MAX_ATTEMPTS) throw outcome
    }
  }

  /** A client for one server gets MOVED or ASK only if that server is really a Cluster node, which waiting cannot fix. */
  #isSlotMoving({ message }: Error): boolean {
    return message.startsWith('TRYAGAIN') || (isCluster(this.client) && /^(MOVED|ASK) /.test(message))
  }

  /**
   * Node cannot see how far a large write has got once the kernel has taken it. So this connection's calls keep waiting
   * for as long as the server answers on the main one.
   */
  async #heartbeat(main: Connection, key: string, deadline: Deadline): Promise<void> {
    for (;;) {
      await sleep(deadline.timeout / 4, undefined, { ref: false })
      if (deadline.isOver) return
      await main.probe(key, deadline.timeout)
      this.#heartbeats++
    }
  }

  /** The next socket may lead to a server that lacks what this one acknowledged. */
  #watchSocket(server: Redis): void {
    server.on('ready', () => server.once('close', () => this.#deletions.doubt()))
  }

  /** A Cluster promotes a replica without closing the old master's sockets. */
  #followMasters(): void {
    const known = this.masters
    this.masters = mastersOf(this.client)
    if (known.length > 0 && this.masters.some((master) => !known.includes(master))) this.#deletions.doubt()
  }

  #probeIfPaused(key: string, timeout: number): Promise<unknown> | undefined {
    const probes = this.#probesSincePause
    if (!probes) return undefined
    const name = `${timeout} ${shardOf(this.client, key)}`
    const probe = getOrAdd(probes, name, () => this.#testSocket(key, timeout).finally(() => probes.set(name, 'done')))
    return probe === 'done' ? undefined : probe
  }

  /** An idle socket that is silent for half a timeout is dropped, and the probe goes on with a new one. */
  #testSocket(key: string, timeout: number): Promise<unknown> {
    const master = masterOf(this.client, key)
    const isIdle = master?.status === 'ready' && master.commandQueue.length === 0
    const suspect = isIdle ? master.stream : undefined
    const probe = this.probe(key, timeout).catch((error: Error) => {
      if (!isReply(error)) throw error
    })
    if (suspect) withDeadline(timeout / 2, () => probe.catch(() => {})).catch(() => suspect.destroy())
    return probe
  }
}
