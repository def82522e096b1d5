// What the parts of the kit and the gate know of each other.
import type { ServerResponse } from 'node:http'

/**
 * A promise holds the response until it settles. The response looks sent meanwhile, so a promise that has more to do to
 * the head resolves with a function, which is called on release. If it rejects, or a hook throws, the
 * client gets a plain error, and the other hooks still run.
 */
export type Wait = Promise<unknown> | undefined

/** What one part of the kit does to one response. The part that is nearest to the handler has its turn first. */
export interface Hooks {
  /** May be asked at an `end` that comes before any head. True says that the part has finished without waiting, and no hook runs. */
  letsPass?(): boolean
  /** The handler's status and headers are on the response, and may be changed. */
  beforeHead?(gate: Gate): Wait
  /** The part's last word on the head, once its `beforeHead` has finished or failed. */
  onHead?(gate: Gate): void
  /** After `watchHeaders`, hears of each header that the handler or other middleware sets. `name` is `spelling` in lower case. */
  onHeader?(name: string, gate: Gate, spelling: string): void
  /** While true, `onBody` is called, after the head has passed earlier middleware, and writes do not wait for the client. */
  recording?: boolean
  /** Gets a copy of each chunk before it is passed on. The last one may be empty. */
  onBody?(chunk: Buffer, isEnd: boolean, gate: Gate): Wait
  /** Called when the handler ends the response, even if the client has left or gets another response. */
  beforeEnd?(gate: Gate): Wait
  /** Hears that one of these hooks has failed, or that a call which it held has thrown. */
  onError?(error: unknown): void
}

export interface Gate {
  readonly res: ServerResponse
  /** The handler's own latest status, whatever a hook has made of `res.statusCode`. */
  readonly status: number
  /** Whether the head came before the end. */
  readonly streamed: boolean
  /** Whether the handler has called `end`. */
  readonly ended: boolean
  /** Whether the client gets an error or a closed connection in place of the handler's response. */
  readonly failed: boolean
  /** For `beforeHead` and `onHead`: the handler's whole body, unless it is streamed. */
  readonly body: Buffer | undefined
  /** Sends `body` in place of the handler's: with the handler's end while a part is recording, and otherwise at once. */
  replace(body?: Buffer): void
  /** Starts the calls of `onHeader`. */
  watchHeaders(): void
}
