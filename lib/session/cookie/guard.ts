import type { Request, Response } from 'express'
import { addHooks, type Gate, type Hooks } from '../../http/gate'
import { makePrivate } from '../../http/headers'
import { needsSecure } from './cookie'
import { seemsHttps } from './protocol'

const guarded = new WeakSet<Response>()

/** For a cookie that express-session sends: makes it secure over HTTPS, and keeps its response out of shared caches. */
export function guardCookie(req: Request, res: Response): void {
  if (guarded.has(res) || res.headersSent || typeof res.flushHeaders !== 'function') return
  guarded.add(res)
  addHooks(res, new CookieGuard(req))
}

class CookieGuard implements Hooks {
  #hasCookie = false

  constructor(private readonly req: Request) {}

  onHead(gate: Gate): void {
    gate.watchHeaders()
  }

  onHeader(name: string, { res }: Gate): void {
    if (name === 'set-cookie')
      res.setHeader(
        'Set-Cookie',
        [res.getHeader(name) ?? []].flat().map((line) => this.#guard(String(line))),
      )
    if (this.#hasCookie) makePrivate(res)
  }

  #guard(line: string): string {
    const { session, sessionID } = this.req
    if (!session || !line.includes(encodeURIComponent(`s:${sessionID}.`))) return line
    this.#hasCookie = true
    const isSecure = needsSecure(session.cookie) || (session.cookie.secure ?? seemsHttps(this.req, undefined))
    return isSecure && !/; Secure(;|$)/.test(line) ? `${line}; Secure` : line
  }
}
