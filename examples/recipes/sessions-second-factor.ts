// A second factor: a few tries at a code, and then a new id, so that a cookie which was stolen before gains nothing.
import express, { type Request } from 'express'
import { session } from 'express-redis-kit'
import type { Redis } from 'ioredis'

const MAX_TRIES = 5

declare module 'express-redis-kit' {
  interface SessionData {
    userId: number
    secondFactor: { tries: number; passedAt?: Date }
  }
}

interface Options {
  redis: Redis
  secret: string
  /** Your own checks. Limit both by user too, since each sign-in brings new tries. */
  checkPassword(req: Request): Promise<{ id: number } | undefined>
  checkCode(userId: number, code: unknown): Promise<boolean>
}

export function createApp({ redis, secret, checkPassword, checkCode }: Options) {
  const app = express()
  app.use(express.json(), session({ redis, secret }))

  app.post('/login', async (req, res) => {
    const user = await checkPassword(req)
    if (!user) return res.sendStatus(401)
    req.session.userId = user.id
    req.session.secondFactor = { tries: 0 }
    return res.sendStatus(204)
  })

  app.post('/code', async (req, res) => {
    const { userId } = req.session
    if (userId === undefined) return res.sendStatus(401)
    // `update` is atomic, so parallel guesses cannot share a try.
    const tries = await req.session.update((data) => {
      data.secondFactor ??= { tries: 0 }
      return ++data.secondFactor.tries
    })
    if (tries > MAX_TRIES) return res.sendStatus(429)
    if (!(await checkCode(userId, req.body?.code))) return res.sendStatus(401)
    // `rotate` stores this under the new id only. The device stays, so every logout still reaches the session.
    req.session.secondFactor = { tries: 0, passedAt: new Date() }
    await req.session.rotate()
    return res.sendStatus(204)
  })

  app.get('/account', (req, res) => {
    if (req.session.secondFactor?.passedAt) res.json({ userId: req.session.userId })
    else res.sendStatus(401)
  })
  return app
}
