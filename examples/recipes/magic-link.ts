// Sign-in links that nobody can use to flood a mailbox, or to mail a list of strangers.
import express, { type ErrorRequestHandler, type Express, type Request, type Response } from 'express'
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

function explainDenial(req: Request, res: Response): { error: string } {
  const whose = req.rateLimit?.name === 'email' ? 'for this email' : 'from this IP address'
  const minutes = Math.ceil(Number(res.get('Retry-After')) / 60)
  return { error: `Too many links were requested ${whose}. Try again in ${minutes} min.` }
}

const answerError: ErrorRequestHandler = (error, _req, res, _next) => {
  if (!error.status) console.error(error)
  res.status(error.status ?? 500).json({ error: 'The link could not be sent.' })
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
    // Mail cannot be taken back, so none is sent while it cannot be counted.
    onOutage: 'deny',
    limits: [
      { name: 'email', limit: 10, window: '1h', keyGenerator: emailOf },
      { name: 'ip', limit: 30, window: '1h', blockFor: '2h' },
    ],
    // A request without a valid email counts for the client's address, which is no mistake here.
    validate: { missingKey: false },
    message: explainDenial,
  })

  const app = express()
  // Behind a proxy, add app.set('trust proxy', 1), with the number of your proxies.
  app.post('/magic-link', express.json(), limiter, async (req, res) => {
    // The mail goes to the very spelling that was counted.
    const email = emailOf(req)
    if (!email) return res.status(400).json({ error: 'Give one email address.' })
    try {
      await sendLink(email)
    } catch (error) {
      // A broken mailer must not lock the mailbox out. The address stays charged, which limits the retries.
      await req.rateLimit?.settle({ email: 0 })
      console.error(error)
      return res.status(502).json({ error: 'The link could not be sent.' })
    }
    return res.status(202).json({ sent: true })
  })
  return app.use(answerError)
}
