import type { Redis } from 'ioredis'
import { KitError } from '../shared/errors'
import { createSend } from './command'
import { pulseWhileConnecting } from './connect/lookups'
import { withDeadline } from './deadline'
import { isReply, withoutData } from './errors'
import { firstHashTag } from './keys'
import type { Pipeline } from './pipeline'
import type { Script } from './script'
import { readInfo, writeMarker } from './sharding'
import { destroySocket, masterOf } from './topology'

const ADVICE = 'Leave waitForReplicas off on this deployment'

interface WaitRequest {
  key: string
  replicas: number
  timeout: number
  isShardedBehindAddress: () => Promise<boolean>
}

/**
 * Resolves once `replicas` replicas hold all that the master of `key` has acknowledged. WAIT only covers the writes of
 * its own connection, so it follows a scratch write, which a replica gets after all the earlier ones.
 */
export async function waitForReplicas(pipeline: Pipeline, request: WaitRequest): Promise<void> {
  const { key, replicas, timeout } = request
  const master = masterOf(pipeline.main.client, key)
  const connection = master && pipeline.blockingConnectionTo(master)
  try {
    if (connection && (await wait(connection, request)) >= replicas) return
  } catch (error) {
    if (error instanceof KitError && error.code === 'ERK_NOT_REPLICATED') throw error
    // The connection may still be blocked by this WAIT.
    destroySocket(connection)
  }
  throw notReplicated(`${replicas} replica(s) did not confirm it within ${timeout} ms`)
}

/** Resolves with the number of replicas that confirmed. */
function wait(connection: Redis, { key, replicas, timeout, isShardedBehindAddress }: WaitRequest): Promise<number> {
  // The marker must lie on the key's shard, also if the key is another package's and has no hash tag.
  const marker = firstHashTag(key) ? `${key}:wait` : `${key}:wait{${key}}`
  return withDeadline(timeout, async (deadline) => {
    deadline.restart(() => pulseWhileConnecting(connection, key))
    const send = createSend(connection, key, () => {
      deadline.restart()
      return !deadline.isOver
    })
    const run = async (script: Script<string>, ...args: string[]) =>
      String((await script.execute([{ keys: [marker], args }], send))[0])

    const infoBefore = (await isShardedBehindAddress()) ? await run(readInfo, 'replication') : undefined
    if ((await run(writeMarker)) !== 'OK') return 0
    const confirmed = Number(await send('wait', [replicas, timeout]).catch(explainRefusal))
    if (infoBefore === undefined || confirmed < replicas) return confirmed

    // WAIT names no key, so a proxy may have sent it to another shard. The key's own shard has to agree.
    const offset = Number(/master_repl_offset:(\d+)/.exec(infoBefore)?.[1])
    if (countReplicasAt(offset, await run(readInfo, 'replication')) >= replicas) return confirmed
    throw notReplicated(`its shard does not confirm what WAIT said: the address leads to several shards. ${ADVICE}`)
  })
}

function explainRefusal(error: Error): never {
  const cause = withoutData(error)
  if (isReply(cause)) throw notReplicated(`the server lacks or forbids WAIT (${cause.message}). ${ADVICE}`, cause)
  throw notReplicated(
    'the connection dropped on WAIT. A proxy that lacks WAIT, such as twemproxy, always drops it: leave waitForReplicas off there',
    cause,
  )
}

function notReplicated(reason: string, cause?: Error): KitError {
  return new KitError('ERK_NOT_REPLICATED', `The master has the change, but ${reason}`, { cause })
}

/** How many of the replicas in a reply to INFO have acknowledged the master's writes up to `offset`. */
function countReplicasAt(offset: number, info: string): number {
  return [...info.matchAll(/state=online,offset=(\d+)/g)].filter((replica) => Number(replica[1]) >= offset).length
}
