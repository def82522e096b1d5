import { getOrAdd } from '../shared/maps'

/** Redis does nothing else while a command runs, so these bounds keep each command short. */
export const MAX_BATCH_CALLS = 128
const MAX_BATCH_BYTES = 1 << 20
/** ElastiCache Serverless refuses a command with more than 3,999 arguments. */
const MAX_BATCH_ARGUMENTS = 3900
/** The numbers that a script's batch may add for each call. */
const EXTRA_ARGUMENTS = 3

export type Argument = string | number | Buffer
export type Keys = [string, ...string[]]

/** Sends one command. With `binary`, strings in the reply arrive as Buffers. */
export type Send = (name: string, args: Argument[], binary?: boolean) => Promise<unknown>

/** What one caller asks of Redis. */
export interface Call {
  keys: Keys
  args: Argument[]
}

/**
 * A call that waits for its reply. It is a class because V8 may come to allocate an object literal in its old generation,
 * where this one would keep its whole request in memory until a full garbage collection.
 */
export class PendingCall implements Call {
  constructor(
    readonly keys: Keys,
    readonly args: Argument[],
    /** Whether it waits while a deletion of one of its keys is due. The deletions themselves do not. */
    readonly awaitsDeletions: boolean,
    readonly resolve: (reply: unknown) => void,
    readonly reject: (error: Error) => void,
  ) {}
}

/** A way to serve many calls with one command: a script, or MGET. */
export interface Operation {
  /** Whether running a call twice does no harm. */
  readonly idempotent: boolean
  /** Whether calls use the connection for large values. */
  readonly bulk: boolean
  /** Whether a call gets one reply for each of its keys, so that the keys can be sent apart. */
  readonly readsEachKey?: boolean
  /** Resolves with one reply or error for each call. */
  execute(calls: Call[], send: Send): Promise<unknown[]>
}

/** Calls that will share one command. */
export class Batch {
  readonly calls: PendingCall[] = []
  /** The size of the calls' arguments. */
  bytes = 0
  #argumentCount = 0

  constructor(
    readonly operation: Operation,
    /** One of the batch's keys. They all lie on the same server. */
    readonly key: string,
  ) {}

  /** Adds a call, or returns false if the batch is full. */
  add(call: PendingCall, bytes: number): boolean {
    const argumentCount = this.#argumentCount + call.keys.length + call.args.length + EXTRA_ARGUMENTS
    const isFull =
      this.calls.length >= MAX_BATCH_CALLS || this.bytes >= MAX_BATCH_BYTES || argumentCount > MAX_BATCH_ARGUMENTS
    if (isFull && this.calls.length > 0) return false
    this.calls.push(call)
    this.bytes += bytes
    this.#argumentCount = argumentCount
    return true
  }

  /** Whether the batch could be sent as several commands with fewer keys each. */
  get isDivisible(): boolean {
    return this.calls.length > 1 || Boolean(this.operation.readsEachKey && this.calls[0]?.keys[1])
  }
}

/** Reads strings, and asks for each key once. A script would be slower, since Lua hashes and copies every value. */
function defineMget(binary: boolean): Operation {
  return {
    idempotent: true,
    bulk: binary,
    readsEachKey: true,
    async execute(calls, send) {
      const positions = new Map<string, number>()
      const nextPosition = () => positions.size
      const wanted = calls.map(({ keys }) => keys.map((key) => getOrAdd(positions, key, nextPosition)))
      const values = (await send('mget', [...positions.keys()], binary)) as unknown[]
      return wanted.map((own) => own.map((position) => values[position]))
    },
  }
}

export const MGET_BUFFERS = defineMget(true)
export const MGET_TEXT = defineMget(false)

export function sizeOf(args: Argument[]): number {
  let bytes = 0
  for (const arg of args) bytes += typeof arg === 'number' ? 8 : arg.length
  return bytes
}
