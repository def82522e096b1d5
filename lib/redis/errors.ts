import { KitError } from '../shared/errors'
import { TransferTimeout } from './deadline'

/** Replies by which a server says that it can serve nobody. */
const OUTAGE_REPLY = /^(LOADING|BUSY|CLUSTERDOWN|MASTERDOWN|NOAUTH|WRONGPASS)\b|READONLY/
/** Replies by which a server refuses every write: a snapshot has failed, or it has too few replicas. */
const REFUSES_WRITES = /\b(MISCONF|NOREPLICAS)\b/
/** ioredis puts this before whatever error ends a command's last Cluster redirect. */
const REDIRECTS_USED_UP = /^Too many Cluster redirections\. Last error: (\w+): (.*)/s

/** Redis 6.2 puts this before the error of a script's command, and a line break after it. */
const SCRIPT_POSITION = /^(ERR )?(@user_script|=\[C\]): -?\d+: -?/

/** A script gets this error for a key that an earlier call in its batch deleted, if the key's slot is moving. */
export const KEY_LEFT_SLOT = /non local key/

const HASH_TAG_ADVICE =
  'The keys of one call lie on different shards. If the server hashes the last {...} of a key, as Redis Software does, ' +
  'set the option hashTag to \'last\'. Behind twemproxy, set hash_tag: "{}" for the pool'

/** What to change, for refusals that come from the kind of deployment. */
const ADVICE: [RegExp, string][] = [
  [/CROSSSLOT/, HASH_TAG_ADVICE],
  [/^(MOVED|ASK) /, 'The server is a node of a Cluster. Connect with createRedis({ cluster: [address] })'],
  [/unknown (Redis )?command/i, 'The server is too old, or lacks the command. The kit needs Redis 6.2 or later'],
]

/** The connection dropped after a command was sent, so nobody knows whether the command ran. */
export class LostReply extends Error {
  override readonly name = 'LostReply'
  override readonly message = 'the connection dropped'
}

/** Cluster did not finish moving the call's slot in time. The call did not run. */
export class SlotMoving extends Error {
  override readonly name = 'SlotMoving'
  override readonly message = 'its slot is being moved'
}

/** The batch was not sent, because a deletion of one of its keys has to be repeated first. */
export class DeletionDue extends Error {}

export function isReply(error: Error): boolean {
  return error.name === 'ReplyError'
}

/** Whether the server has stopped serving everybody, as opposed to one call having failed. */
export function isOutage(error: Error): boolean {
  if (isReply(error)) return OUTAGE_REPLY.test(error.message)
  return !(error instanceof LostReply || error instanceof SlotMoving || error instanceof TransferTimeout)
}

export function refusesWrites({ message }: Error): boolean {
  return REFUSES_WRITES.test(message)
}

/** Returns the error that ioredis wrapped when a command ran out of redirects, or else `error` itself. */
export function unwrapRedirects(error: Error): Error {
  const [, name, message] = REDIRECTS_USED_UP.exec(error.message) ?? []
  return name ? Object.assign(new Error(message), { name }) : error
}

export function unavailableError(address: string, error: Error): KitError {
  const cause = withoutData(error)
  const message = isOutage(error)
    ? `Redis at ${address} is unavailable (${cause.message}). Check that it runs, and its address, password and TLS (rediss://)`
    : `One call to Redis at ${address} failed: ${cause.message}`
  return new KitError('ERK_REDIS_UNAVAILABLE', message, { cause })
}

export function refusedError(error: Error): KitError {
  const cause = withoutData(error)
  const advice = ADVICE.find(([pattern]) => pattern.test(cause.message))?.[1]
  return new KitError('ERK_REDIS_REFUSED', `Redis refused a call: ${cause.message}${advice ? `. ${advice}` : ''}`, {
    cause,
  })
}

export function crossShardError(): KitError {
  return new KitError('ERK_REDIS_REFUSED', HASH_TAG_ADVICE)
}

export function closedError(): KitError {
  return new KitError(
    'ERK_REDIS_CLOSED',
    'The Redis client was closed. Close it after the last request has ended, and let its retryStrategy never give up',
  )
}

/** Copies an error without the keys and arguments that Redis may quote in its message. */
export function withoutData({ name, message, code }: NodeJS.ErrnoException): Error {
  const safe = message.replace(/(, with args beginning with| \(context=).*/s, '').replace(/'[^']*' key/, 'key')
  return Object.assign(new Error(safe.replace(SCRIPT_POSITION, '').trimEnd() || code), { name, code })
}
