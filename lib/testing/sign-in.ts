import { randomUUID } from 'node:crypto'
import { DEFAULT_COOKIE } from '../session/cookie/cookie'
import { CookieHeader, formatToken } from '../session/cookie/header'
import type { SessionMiddleware } from '../session/middleware'
import { getCookieName, type SessionSettings } from '../session/options'
import { repositories } from '../session/store/repository'
import { serialize, TrackedSession } from '../session/store/tracked-session'
import { badOption, record } from '../shared/validate'

/**
 * Stores a session with `data`, as a sign-in would. Resolves with the request header that opens it: `Cookie`, or
 * `Authorization` if the app has `cookie: false`.
 * @example
 * await request(app).get('/me').set(await signIn(sessions, { userId: 42 }))
 */
export async function signIn(sessions: SessionMiddleware, data: object): Promise<Record<string, string>> {
  const repository = repositories.get(sessions)
  const settings = repository?.settings as SessionSettings | undefined
  const secret = settings?.secret?.[0]
  if (!repository || !settings || !secret)
    throw badOption("signIn()'s first argument", 'what session() returns, with a secret among its options')

  const fields = record(data, "signIn()'s second argument")
  const cookie = { ...DEFAULT_COOKIE, originalMaxAge: repository.appMaxAge }
  const id = randomUUID()
  await new TrackedSession(repository, id).save(fields, serialize(fields, cookie), cookie)
  if (settings.cookie === false) return { Authorization: `Bearer ${formatToken(id, secret)}` }
  const [pair = ''] = new CookieHeader(getCookieName(settings), false).format({ id, secret }, cookie).split(';')
  return { Cookie: pair }
}
