// The levers behind the demo's page. None of this belongs in a real app.
import { subscribe } from 'node:diagnostics_channel'
import express, { type Request, type RequestHandler, type Router } from 'express'
import { createCache, rateLimit, session } from 'express-redis-kit'
import type { Redis } from 'ioredis'
import type { Pool } from 'pg'

const ALGORITHMS = ['fixed-window', 'sliding-log', 'sliding-counter', 'token-bucket'] as const
const CHANNELS = [
  'response-cache:hit',
  'response-cache:miss',
  'rate-limit:denied',
  'session:revoked',
  'redis:outage',
  'redis:recovery',
]
const PHONE = 'Mozilla/5.0 (iPhone) Mobile'

const ok: RequestHandler = (_req, res) => void res.json({})
const origin = (req: Request) => `http://127.0.0.1:${req.socket.localPort}`

function liveFigures(): RequestHandler {
  const counts = new Map(CHANNELS.map((name) => [name, 0]))
  for (const name of CHANNELS)
    subscribe(`express-redis-kit:${name}`, () => counts.set(name, Number(counts.get(name)) + 1))
  return (_req, res) => void res.json(Object.fromEntries(counts))
}

/** A second device. The page keeps its cookie, which a browser would mix up with its own. */
const phone: RequestHandler = async (req, res) => {
  const { path, cookie = '' } = req.body
  if (!/^\/(me|magic-link\/[\w-]+)$/.test(path)) return void res.sendStatus(400)
  const answer = await fetch(origin(req) + path, { headers: { cookie, 'user-agent': PHONE }, redirect: 'manual' })
  const body = answer.status === 302 ? {} : await answer.json()
  res.json({ status: answer.status, body, cookie: answer.headers.get('set-cookie')?.split(';')[0] ?? cookie })
}

function stampede(redis: Redis, pool: Pool): RequestHandler {
  const cache = createCache({ redis })
  let queries = 0
  pool.query = new Proxy(pool.query, {
    apply(query, self, args) {
      if (/^SELECT .* WHERE id/.test(args[0]) && args[1][0] === '2') queries++
      return Reflect.apply(query, self, args)
    },
  })
  return async (req, res) => {
    // With the link cut this fails, and the crowd meets the outage policy.
    await cache.invalidateTags(['lesson:2']).catch(() => {})
    const before = queries
    const visit = async () => (await (await fetch(`${origin(req)}/lessons/2`)).text()).includes('title')
    const answers = await Promise.all(Array.from({ length: 200 }, visit))
    res.json({ answered: answers.filter(Boolean).length, queries: queries - before })
  }
}

function linkSwitch(redis: Redis): RequestHandler {
  let cut = false
  const enforce = () => cut && redis.stream.destroy(new Error('the demo cut its link'))
  redis.on('connect', enforce)
  return (req, res) => {
    cut = req.body.cut ?? cut
    enforce()
    res.json({ cut })
  }
}

export function tour(redis: Redis, pool: Pool): Router {
  const controls = express.Router().use(express.json())
  controls.get('/figures', liveFigures())
  controls.post('/phone', phone)
  controls.post('/stampede', stampede(redis, pool))
  controls.post('/link', linkSwitch(redis))

  controls.post('/title', async (req, res) => {
    await pool.query('UPDATE school.lessons SET title = $1 WHERE id = 1', [req.body.title])
    res.json({})
  })

  for (const algorithm of ALGORITHMS) {
    const keyGenerator = (req: Request) => `${req.params.burst}`
    controls.get(`/${algorithm}/:burst`, rateLimit({ redis, algorithm, limit: 10, window: '2s', keyGenerator }), ok)
  }

  for (const onOutage of ['local', 'deny'] as const) {
    controls.get(`/probe/${onOutage}`, rateLimit({ redis, name: onOutage, limit: 100, window: '1s', onOutage }), ok)
  }
  const sessions = session({ redis, name: 'tour.sid', secret: crypto.randomUUID(), saveUninitialized: true })
  controls.get('/probe/session', sessions, ok)
  controls.use(((error, _req, res, _next) => {
    res.status(error.status ?? 500).json({ error: error.message })
  }) satisfies express.ErrorRequestHandler)

  return express.Router().use(express.static('examples/school/tour/page')).use('/tour', controls)
}
