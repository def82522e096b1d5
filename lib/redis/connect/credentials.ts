import { performance } from '../../shared/timers'
import { withDeadline } from '../deadline'
import { type Client, isCluster } from '../topology'

export interface Credentials {
  /** @default the user in the URL or the options */
  username?: string | undefined
  password: string
}

export type CredentialsFunction = () => Credentials | PromiseLike<Credentials>

type Login = { username?: string | null | undefined; password?: string | null | undefined }

/** Where a connection gets its user and password, each time that it connects. */
export interface CredentialsSource {
  /** Gives undefined if the connection should keep to its own options. */
  get(): Login | undefined | Promise<Login>
  /** Why connecting failed, if this source is the cause. `timeout` is that of the call that waited for the connection. */
  connectError?(timeout: number): Error | undefined
}

const DEFAULT_TIMEOUT_MS = 2000
/** A function that has been running for this long is the likely cause of a call's timeout. */
const SLOW_MS = 250

/** Calls the app's function. Connections that open together share one call, and one that hangs is given up. */
export class CredentialsProvider implements CredentialsSource {
  #pending: Promise<Login> | undefined
  #askedAt = 0
  #error: Error | undefined

  constructor(
    readonly ask: CredentialsFunction,
    readonly timeout: number | undefined,
  ) {}

  get(): Promise<Login> {
    this.#pending ??= this.#ask().finally(() => {
      this.#pending = undefined
    })
    return this.#pending
  }

  connectError(timeout: number): Error | undefined {
    const isSlow = this.#pending && performance.now() - this.#askedAt > Math.min(timeout / 2, SLOW_MS)
    return this.#error ?? (isSlow ? new Error('the credentials function has not answered') : undefined)
  }

  async #ask(): Promise<Login> {
    this.#askedAt = performance.now()
    try {
      const given = await withDeadline(this.timeout || DEFAULT_TIMEOUT_MS, async () => this.ask())
      if (typeof given?.password !== 'string') throw new Error('it must return { username, password }')
      this.#error = undefined
      return given
    } catch (error) {
      this.#error = new Error(`the credentials function failed: ${(error as Error | undefined)?.message ?? error}`)
      throw this.#error
    }
  }
}

/** Reads a client's options, where an app puts a renewed token. */
export function followOptions(parent: Client): CredentialsSource {
  if (!isCluster(parent)) return { get: () => parent.options }
  const first = { ...parent.options.redisOptions }
  return {
    get() {
      // An app renews a Cluster's token in the options that all nodes share, or in each node's own.
      const shared = parent.options.redisOptions
      if (shared?.password !== first.password || shared?.username !== first.username) return shared
      return parent.nodes().find(({ options }) => options.password)?.options
    },
  }
}
