// ioredis begins each connection with HELLO, CLIENT and INFO. A proxy such as twemproxy hangs up on those commands.
import type { Redis } from 'ioredis'
import { withDeadline } from '../deadline'
import { isReply } from '../errors'
import { close } from './ioredis-fixes'

/** The options that turn the handshake off. */
export const NO_HANDSHAKE = { protocol: 2, enableReadyCheck: false, disableClientInfo: true } as const

export const NO_HANDSHAKE_ADVICE =
  'Give the client protocol: 2, enableReadyCheck: false and disableClientInfo: true, and no connectionName or database'

const PING_TIMEOUT_MS = 2000

/**
 * Emits an error when the server hangs up during the handshake, which ioredis does not. Any proxy does that while the
 * Redis behind it is down, so the handshake is blamed only if a connection without one gets an answer.
 */
export function explainDroppedHandshakes(client: Redis): void {
  let handshake: 'unknown' | 'being tested' | 'refused' | 'accepted' = client.options.sentinels ? 'accepted' : 'unknown'
  const onHangUp = async () => {
    const message =
      handshake === 'refused'
        ? `it hangs up on the handshake, as twemproxy does. ${NO_HANDSHAKE_ADVICE}`
        : 'it closed the connection without an answer'
    client.emit('error', new Error(message))
    if (handshake !== 'unknown') return
    handshake = 'being tested'
    const answers = await answersWithoutHandshake(client)
    if (handshake === 'being tested') handshake = answers ? 'refused' : 'unknown'
  }
  client.once('ready', () => {
    handshake = 'accepted'
  })
  client.on('connect', () => {
    const { stream } = client
    stream.prependOnceListener('close', () => {
      const hungUp = stream.bytesRead === 0 && (stream.readableEnded || stream.errored)
      if (hungUp && client.status === 'connect') void onHangUp()
    })
  })
}

async function answersWithoutHandshake(client: Redis): Promise<boolean> {
  const plain = client.duplicate({ ...NO_HANDSHAKE, connectionName: '', db: 0, retryStrategy: null })
  plain.on('error', () => {})
  const answers = await withDeadline(PING_TIMEOUT_MS, () => plain.ping()).then(() => true, isReply)
  close(plain)
  return answers
}
