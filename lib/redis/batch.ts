import type { Send } from './deadline'
import { type Argument, MGET, type Script } from './script'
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
  readonly callers: Caller[] = []
  readonly #keys: string[] = []
  readonly #args: Argument[] = []
  /** Where the last series of calls begins in `#args`. */
  #series = 0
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
    for (const key of keys) this.#keys.push(key)
    if (this.#continuesSeries(keys, args)) {
      this.#args[this.#series] = Number(this.#args[this.#series]) + 1
    } else {
      this.#series = this.#args.length
      this.#args.push(1, keys.length, args.length, ...args)
      for (const arg of args) this.#bytes += typeof arg === 'number' ? 8 : arg.length
    }
    return new Promise((resolve, reject) => this.callers.push({ resolve, reject }))
  }

  /** Resolves with one reply or error per call. NOSCRIPT proves that nothing ran, so sending again is safe. */
  evaluate(send: Send, client: Client): Promise<unknown[]> {
    const { sha, source, binary } = this.script
    if (this.script === MGET) return send(client, 'mget', this.#keys, binary) as Promise<unknown[]>
    const rest = [this.#keys.length, ...this.#keys, ...this.#args]
    return send(client, 'evalsha', [sha, ...rest], binary).catch((error: Error) => {
      if (!error.message.startsWith('NOSCRIPT')) throw error
      return send(client, 'eval', [source, ...rest], binary)
    }) as Promise<unknown[]>
  }

  #continuesSeries(keys: string[], args: Argument[]): boolean {
    const [all, at] = [this.#args, this.#series]
    if (all[at + 1] !== keys.length || all[at + 2] !== args.length) return false
    for (let index = 0; index < args.length; index++) if (all[at + 3 + index] !== args[index]) return false
    return true
  }
}
