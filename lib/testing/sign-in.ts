import { randomUUID } from 'node:crypto'
import { DEFAULT_COOKIE } from '../session/cookie/cookie'
import { CookieHeader, formatToken } from '../session/cookie/header'
import type { SessionMiddleware } from '../session/middleware'
import { getCookieName, type SessionSettings } from '../session/options'
import { stores } from '../session/store/store'
import { TrackedSession } from '../session/tracked-session'
import { badOption, record } from '../shared/validate'

/**
 * Stores a session with `data`, as a sign-in would. Resolves with the request header that opens it: `Cookie`, or
 * `Authorization` if the app has `cookie: false`.
 * @example
 * await request(app).get('/me').set(await signIn(sessions, { userId: 42 }))
 */
export async function signIn(sessions: SessionMiddleware, data: object): Promise<Record<string, string>> {
  const store = stores.get(sessions)
  const settings = store?.settings as SessionSettings | undefined
  const secret = settings?.secret?.[0]
  if (!store || !settings || !secret)
    throw badOption("signIn()'s first argument", 'what session() returns, with a secret among its options')

  const fields = { ...record(data, "signIn()'s second argument") }
  const holder = { appCookie: { ...DEFAULT_COOKIE, originalMaxAge: store.appMaxAge }, req: undefined, passive: false }
  const id = randomUUID()
  await new TrackedSession(store, holder, id, fields, undefined, fields).save()
  if (settings.cookie === false) return { Authorization: `Bearer ${formatToken(id, secret)}` }
  return { Cookie: new CookieHeader(getCookieName(settings), false).issue(id, secret).pair }
}
