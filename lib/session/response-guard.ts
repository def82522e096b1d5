import type { Request, Response } from 'express'
import { addHooks, type Gate, type Hooks, type Wait } from '../http/gate'
import { makePrivate } from '../http/headers'
import type { StoreAdapter } from './adapter'
import { isSecureCookie } from './cookie/protocol'
import { withStatus } from './errors'
import { refuseSuccess } from './request'

const guarded = new WeakSet<Response>()

/**
 * For a response of express-session, which would send its head before the session is saved. This saves first, makes the
 * cookie secure over HTTPS, and keeps a response that carries it out of shared caches.
 */
export function guardResponse(adapter: StoreAdapter, req: Request, res: Response): void {
  if (guarded.has(res) || res.headersSent || typeof res.flushHeaders !== 'function') return
  guarded.add(res)
  addHooks(res, new ResponseGuard(adapter, req))
}

class ResponseGuard implements Hooks {
  #hasCookie = false
  /** Whether the id opens nothing any more. Its cookie could take the place of a newer one in the browser. */
  #isOutdated = false

  constructor(
    private readonly adapter: StoreAdapter,
    private readonly req: Request,
  ) {}

  beforeHead({ status }: Gate): Wait {
    const { session, sessionID } = this.req
    const tracked = this.adapter.trackedOf(session)
    if (tracked?.id !== sessionID) return undefined
    const conclude = () => {
      this.#isOutdated = tracked.ended || tracked.stored?.header.marker !== undefined
      return tracked.isDropped ? refuseSuccess(this.req, status) : undefined
    }
    const fail = (error: unknown) => {
      // express-session would try again, and store what the client is told has failed.
      tracked.revert()
      throw withStatus(error)
    }
    return tracked.saveChanges(false)?.then(conclude, fail) ?? conclude()
  }

  onHead(gate: Gate): void {
    gate.watchHeaders()
  }

  onHeader(name: string, { res }: Gate): void {
    if (name === 'set-cookie')
      res.setHeader(
        'Set-Cookie',
        [res.getHeader(name) ?? []].flat().flatMap((line) => this.#guard(String(line)) ?? []),
      )
    if (this.#hasCookie) makePrivate(res)
  }

  onError(error: unknown): void {
    if (!this.#isOutdated) this.adapter.report(error)
  }

  #guard(line: string): string | undefined {
    const { session, sessionID } = this.req
    if (!session || !line.includes(encodeURIComponent(`s:${sessionID}.`))) return line
    if (this.#isOutdated) return undefined
    this.#hasCookie = true
    const isSecure = isSecureCookie(session.cookie, this.req, undefined)
    return isSecure && !/; Secure(;|$)/.test(line) ? `${line}; Secure` : line
  }
}
