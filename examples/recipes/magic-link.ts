// Sign-in links that nobody can use to flood a mailbox, or to mail a list of strangers.
import express, { type Express, type Request } from 'express'
import { rateLimit } from 'express-redis-kit'
import type { Redis } from 'ioredis'

/** One spelling for each mailbox. Otherwise ' Ada@example.com' would get an allowance of its own. */
function emailOf(req: Request): string | undefined {
  const email: unknown = req.body?.email
  if (typeof email !== 'string') return undefined
  const plain = email.normalize('NFKC').trim().toLowerCase()
  // One bare address: a mailer would also accept 'Ada <ada@example.com>', or a list.
  return /^[^\s@<>(),;:"]+@[^\s@<>(),;:"]+$/.test(plain) ? plain : undefined
}

interface Options {
  redis: Redis
  /** Your mailer, which makes the link and sends it. */
  sendLink?: (email: string) => unknown
}

export function createApp({ redis, sendLink = (email) => console.log(`A link for ${email}`) }: Options): Express {
  const limiter = rateLimit({
    redis,
    name: 'magic-link',
    algorithm: 'sliding-log',
    // Mail cannot be taken back, so none is sent while it cannot be counted.
    onOutage: 'deny',
    limits: [
      { name: 'email', limit: 10, window: '1h', keyGenerator: emailOf },
      { name: 'ip', limit: 30, window: '1h', blockFor: '2h' },
    ],
    // A request without a valid email counts for the client's address, which is no mistake here.
    validate: { missingKey: false },
    message: { error: 'Too many links were asked for. Try again later.' },
  })

  const app = express()
  // Behind a proxy, add app.set('trust proxy', 1), with the number of your proxies.
  app.post('/magic-link', express.json(), limiter, async (req, res) => {
    // The mail goes to the very spelling that was counted.
    const email = emailOf(req)
    if (!email) return res.status(400).json({ error: 'Give one email address.' })
    await sendLink(email)
    return res.status(202).json({ sent: true })
  })
  return app
}
