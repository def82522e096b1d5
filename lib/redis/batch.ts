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

/** A call that waits for its reply. */
export interface PendingCall extends Call {
  /** The size of `args`. */
  bytes: number
  resolve(reply: unknown): void
  reject(error: Error): void
}

/** A way to serve many calls with one command: a script, or MGET. */
export interface Operation {
  /** Whether running a call twice does no harm. */
  readonly idempotent: boolean
  /** Whether calls use the connection for large values. */
  readonly bulk: boolean
  /**
   * Whether the caller can do its work one key at a time. A call with several keys then does not wait for a moving slot:
   * it fails at once, with an error whose cause is named `SlotMoving`.
   */
  readonly callerSplitsKeys?: boolean
  /** Resolves with one reply or error for each call. */
  execute(calls: Call[], send: Send): Promise<unknown[]>
}

/** Calls that will share one command. */
export class Batch {
  readonly calls: PendingCall[] = []
  /** One of the batch's keys. They all lie on the same server. */
  readonly key: string
  bytes = 0
  #argumentCount = 0

  constructor(
    readonly operation: Operation,
    first: PendingCall,
  ) {
    this.key = first.keys[0]
    this.add(first)
  }

  /** A batch of one call that has no arguments. */
  static single(operation: Operation, keys: Keys, resolve = (_: unknown) => {}, reject = (_: Error) => {}): Batch {
    return new Batch(operation, { keys, args: [], bytes: 0, resolve, reject })
  }

  /** Adds a call, or returns false if the batch is full. */
  add(call: PendingCall): boolean {
    const argumentCount = this.#argumentCount + call.keys.length + call.args.length + EXTRA_ARGUMENTS
    const isFull =
      this.calls.length >= MAX_BATCH_CALLS || this.bytes >= MAX_BATCH_BYTES || argumentCount > MAX_BATCH_ARGUMENTS
    if (isFull && this.calls.length > 0) return false
    this.calls.push(call)
    this.bytes += call.bytes
    this.#argumentCount = argumentCount
    return true
  }

  /** Whether the batch could be sent as several commands with fewer keys each. */
  get isDivisible(): boolean {
    return this.calls.length > 1 || (this.operation === MGET && this.calls.some(({ keys }) => keys.length > 1))
  }
}

/** Reads strings, and asks for each key once. A script would be slower, since Lua hashes and copies every value. */
export const MGET: Operation = {
  idempotent: true,
  bulk: true,
  async execute(calls, send) {
    const positions = new Map<string, number>()
    const wanted = calls.map(({ keys }) => keys.map((key) => getOrAdd(positions, key, () => positions.size)))
    const values = (await send('mget', [...positions.keys()], true)) as unknown[]
    return wanted.map((own) => own.map((position) => values[position]))
  },
}

export function sizeOf(args: Argument[]): number {
  let bytes = 0
  for (const arg of args) bytes += typeof arg === 'number' ? 8 : arg.length
  return bytes
}
