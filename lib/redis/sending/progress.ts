import type { Socket } from 'node:net'
import type { Redis } from 'ioredis'
import { getOrAdd } from '../../shared/maps'
import { type Client, masterOf } from '../shards/topology'
import { withDeadline } from './deadline'

/** When answered calls average this many bytes, the network is what makes the next call wait, and not Redis. */
const LARGE_BYTES_PER_CALL = 4096

/** Running totals for one socket. */
interface Traffic {
  answeredCalls: number
  /** The size of the answered calls' arguments. */
  uploadedBytes: number
  /** How often the server answered on another connection while a large value was being written to this one. */
  heartbeats: number
}

const traffic = new WeakMap<Socket, Traffic>()

export function trafficOf(socket: Socket): Traffic {
  return getOrAdd(traffic, socket, () => ({ answeredCalls: 0, uploadedBytes: 0, heartbeats: 0 }))
}

/**
 * Finds out whether a call that has no reply yet is still making progress. It is while its connection is being set up,
 * and while large values are in transit on that connection.
 */
export class ProgressMonitor {
  #setUpStep: string | undefined
  #last: { socket: Socket; bytes: number; answeredCalls: number; heartbeats: number } | undefined

  constructor(
    readonly client: Client,
    readonly key: string,
  ) {}

  /** Whether there was progress since the last check. `socket` is the one that the call was written to, if any. */
  check(socket: Socket | undefined): boolean {
    return this.#setUpAdvanced() || (socket !== undefined && this.#isTransferring(socket))
  }

  /** TCP, TLS, AUTH and the ready check each take a round trip, so each gets a timeout of its own. */
  #setUpAdvanced(): boolean {
    const master = masterOf(this.client, this.key)
    const isSettingUp = master?.status === 'connecting' || master?.status === 'connect'
    const previous = this.#setUpStep
    this.#setUpStep = isSettingUp ? describeState(master) : ''
    return isSettingUp && previous !== undefined && previous !== this.#setUpStep
  }

  #isTransferring(socket: Socket): boolean {
    const { answeredCalls, uploadedBytes, heartbeats } = trafficOf(socket)
    const bytes = socket.bytesRead + uploadedBytes
    const last = this.#last
    this.#last = { socket, bytes, answeredCalls, heartbeats }
    if (last?.socket !== socket) return false
    return (
      heartbeats > last.heartbeats || bytes - last.bytes > (answeredCalls - last.answeredCalls) * LARGE_BYTES_PER_CALL
    )
  }
}

/** Fails the commands of a connection that serves one lookup, once its server has been silent for `timeout`. */
export function dropWhenSilent(connection: Redis, timeout: number): Redis {
  withDeadline(timeout, (deadline) => {
    let state = ''
    deadline.watch(() => {
      const previous = state
      state = describeState(connection)
      // A connection without a socket is waiting for its credentials, which have a timeout of their own.
      return state !== previous || !connection.stream
    })
    return new Promise((resolve) => connection.once('end', resolve))
  }).catch((error: Error) => connection.stream?.destroy(error))
  return connection
}

/** A text that changes with each step of connecting, and with each reply. */
function describeState({ status, stream }: Redis): string {
  return `${status} ${stream?.connecting} ${stream?.bytesRead}`
}
