import type { Send } from './deadline'
import type { Argument, Script } from './script'
import type { Client } from './topology'

/** Redis does nothing else while a script runs, so a run is kept short. */
const MOST_CALLS = 128
const MOST_BYTES = 1 << 20

interface Caller {
  resolve(reply: unknown): void
  reject(error: Error): void
}

/** Calls that share one run of a script, laid out as `defineScript` expects them. */
export class Batch {
  readonly keys: string[] = []
  readonly args: Argument[] = []
  readonly callers: Caller[] = []
  lastCall: Promise<unknown> = Promise.resolve()
  #bytes = 0

  constructor(
    readonly script: Script,
    /** Any key of the batch: they all lead to the same server. */
    readonly key: string,
  ) {}

  get full(): boolean {
    return this.callers.length >= MOST_CALLS || this.#bytes >= MOST_BYTES
  }

  add(keys: string[], args: Argument[]): Promise<unknown> {
    this.keys.push(...keys)
    this.args.push(keys.length, args.length, ...args)
    for (const arg of args) this.#bytes += typeof arg === 'number' ? 8 : arg.length
    this.lastCall = new Promise((resolve, reject) => this.callers.push({ resolve, reject }))
    return this.lastCall
  }

  /** Resolves with one reply or error per call. NOSCRIPT proves that nothing ran, so sending again is safe. */
  evaluate(send: Send, client: Client): Promise<unknown[]> {
    const { sha, source, binary } = this.script
    const rest = [this.keys.length, ...this.keys, ...this.args]
    return send(client, 'evalsha', [sha, ...rest], binary).catch((error: Error) => {
      if (!error.message.startsWith('NOSCRIPT')) throw error
      return send(client, 'eval', [source, ...rest], binary)
    }) as Promise<unknown[]>
  }
}
