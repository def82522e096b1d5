import { inspect } from 'node:util'
import { callable } from '../shared/validate'
import { watchNewFields } from './changes'
import { Cookie } from './cookie/cookie'
import type { Data } from './data'
import { rethrowKitError, rethrowWithStatus } from './errors'
import type { PendingOperations } from './pending-operations'
import type { Loaded } from './store/records'
import type { SessionStore } from './store/store'
import { type Holder, TrackedSession } from './tracked-session'
import type { Callback } from './types'

/** What the methods of `req.session` need from their request. */
export interface SessionHolder extends Holder {
  readonly operations: PendingOperations
  idOf(tracked: TrackedSession): string
  destroy(tracked: TrackedSession): Promise<void>
  regenerate(): Promise<void>
  rotate(tracked: TrackedSession): Promise<void>
}

/** `req.session`. Its only enumerable fields are the cookie and the app's data, so it can be serialized as it is. */
export class SessionObject {
  [field: string]: unknown
  readonly cookie: Cookie
  readonly #request: SessionHolder
  readonly #tracked: TrackedSession

  constructor(store: SessionStore, request: SessionHolder, id: string, loaded: Loaded | undefined) {
    this.cookie = new Cookie(request.appCookie, loaded?.data.cookie)
    this.#request = request
    this.#tracked = new TrackedSession(store, request, id, this, loaded)
  }

  static trackedOf(session: SessionObject): TrackedSession {
    return session.#tracked
  }

  get id(): string {
    return this.#request.idOf(this.#tracked)
  }

  save(callback?: Callback): Promise<void> | this {
    return this.#run(this.#tracked.save(), 'write', callback)
  }

  /** An error of the app's function is passed on as it is. */
  update<Result>(change: (data: Data) => Result): Promise<Result> | undefined {
    callable(change, "update()'s argument")
    return this.#request.operations.add(this.#tracked.update(change).catch(rethrowKitError), 'write')
  }

  reload(callback?: Callback): Promise<void> | this {
    return this.#run(this.#tracked.reload(), 'read', callback)
  }

  rotate(callback?: Callback): Promise<void> | this {
    return this.#run(this.#request.rotate(this.#tracked), 'write', callback)
  }

  destroy(callback?: Callback): Promise<void> | this {
    return this.#run(this.#request.destroy(this.#tracked), 'write', callback)
  }

  regenerate(callback?: Callback): Promise<void> | this {
    return this.#run(this.#request.regenerate(), 'write', callback)
  }

  touch(): this {
    return this.resetMaxAge()
  }

  resetMaxAge(): this {
    this.cookie.restart?.()
    return this
  }

  [inspect.custom](): object {
    return { ...this }
  }

  #run(operation: Promise<void>, kind: 'read' | 'write', callback: Callback | undefined): Promise<void> | this {
    return this.#request.operations.add(operation.catch(rethrowWithStatus), kind, callback) ?? this
  }
}

Object.setPrototypeOf(SessionObject.prototype, watchNewFields(Object.prototype))
