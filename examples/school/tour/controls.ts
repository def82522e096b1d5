// The levers behind the demo's page. None of this belongs in a real app.
import { execFile } from 'node:child_process'
import { subscribe } from 'node:diagnostics_channel'
import express, { type Request, type RequestHandler, type Router } from 'express'
import { createCache, rateLimit, session } from 'express-redis-kit'
import type { Redis } from 'ioredis'
import type { Pool } from 'pg'
import { transaction } from '../database'
import { answerError, httpError } from '../errors'

const ALGORITHMS = ['fixed-window', 'sliding-log', 'sliding-counter', 'token-bucket'] as const
const CHANNELS = [
  'response-cache:hit',
  'response-cache:miss',
  'rate-limit:denied',
  'session:revoked',
  'redis:outage',
  'redis:recovery',
]
const CROWD = 200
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
  const { path, cookie = '' } = req.body ?? {}
  if (!/^\/(me|logout|logout-everywhere|magic-link\/[\w-]+)$/.test(path))
    throw httpError(400, 'The phone has no such page.')
  const method = path.startsWith('/logout') ? 'POST' : 'GET'
  const answer = await fetch(origin(req) + path, {
    method,
    headers: { cookie, 'user-agent': PHONE },
    redirect: 'manual',
  })
  if (answer.status === 302) return void res.json({ cookie: answer.headers.get('set-cookie')?.split(';')[0] })
  for (const name of ['content-type', 'retry-after']) {
    const value = answer.headers.get(name)
    if (value) res.set(name, value)
  }
  res.status(answer.status).send(await answer.text())
}

/** Each of the crowd has an address of its own, so the crowd does not use up the limit of whoever sent it. */
async function visitLesson(req: Request, visitor: number): Promise<number | 'no answer'> {
  try {
    const answer = await fetch(`${origin(req)}/lessons/2`, { headers: { 'x-forwarded-for': `192.0.2.${visitor}` } })
    await answer.text()
    return answer.status
  } catch {
    return 'no answer'
  }
}

function stampede(redis: Redis, pool: Pool): RequestHandler {
  const cache = createCache({ redis })
  let queries = 0
  pool.query = new Proxy(pool.query, {
    apply(query, self, args) {
      if (/^SELECT .* WHERE id/.test(args[0]) && args[1][0] === 2) queries++
      return Reflect.apply(query, self, args)
    },
  })
  return async (req, res) => {
    // The page has no tag of its own, and goes with the row. With the link cut this fails, and takes effect later.
    const [invalidation] = await Promise.allSettled([cache.invalidateTags(['lesson:2'])])
    const before = queries
    const statuses = await Promise.all(Array.from({ length: CROWD }, (_, visitor) => visitLesson(req, visitor)))
    const failed = statuses.filter((status) => status !== 200)
    const failures: Record<string, number> = {}
    for (const status of failed) failures[status] = (failures[status] ?? 0) + 1
    const invalidated = invalidation.status === 'fulfilled'
    res.json({ invalidated, answered: CROWD - failed.length, failures, queries: queries - before })
  }
}

/** The kit opens its connections with `redis.duplicate()`, so the switch follows that call to find them. */
function linkSwitch(redis: Redis): RequestHandler {
  let cut = false
  const clients: Redis[] = []
  const enforce = (client: Redis) => {
    if (!cut) return
    client.emit('error', new Error('the demo cut its link'))
    client.stream?.destroy()
  }
  redis.duplicate = new Proxy(redis.duplicate, {
    apply(duplicate, self, args) {
      const client: Redis = Reflect.apply(duplicate, self, args)
      clients.push(client)
      return client.on('connect', () => enforce(client))
    },
  })
  return (req, res) => {
    cut = req.body?.cut ?? cut
    for (const client of clients) enforce(client)
    res.json({ cut })
  }
}

function retitle(pool: Pool): RequestHandler {
  return async (req, res) => {
    const title = typeof req.body?.title === 'string' ? req.body.title.trim() : ''
    const isVisible = /[^\s\p{Default_Ignorable_Code_Point}]/u.test(title)
    if (!isVisible || title.length > 80 || /\p{Cc}/u.test(title)) {
      throw httpError(400, 'Give a title of 1 to 80 characters, on one line, that is not blank.')
    }
    const update = 'UPDATE school.lessons SET title = $1 WHERE id = 1 RETURNING title'
    const { rows } = await transaction(pool, (client) => client.query(update, [title]))
    if (!rows[0]) throw httpError(404, 'Lesson 1 has been deleted.')
    res.json(rows[0])
  }
}

/** Runs the kit's command as an operator would: in a process of its own, which knows only Redis's address. */
function operate(redisUrl: string | undefined): RequestHandler {
  return (req, res) => {
    const command = String(req.body?.command)
    if (!/^(status|limits top school --rows 5|sessions list \d{1,10})$/.test(command)) {
      throw httpError(400, 'The page does not run that command.')
    }
    const options = { env: { ...process.env, REDIS_URL: redisUrl }, timeout: 12_000 }
    execFile(process.execPath, ['dist/cli/main.js', ...command.split(' ')], options, (error, stdout, stderr) => {
      res.json({ output: stdout + stderr, succeeded: !error })
    })
  }
}

/** Call this before anything else uses `redis`, or the switch misses the connections that are open by then. */
export function tour(redis: Redis, pool: Pool, redisUrl: string | undefined): Router {
  const controls = express.Router().use(express.json())
  controls.post('/link', linkSwitch(redis))
  controls.get('/figures', liveFigures())
  controls.post('/phone', phone)
  controls.post('/stampede', stampede(redis, pool))
  controls.post('/title', retitle(pool))
  controls.post('/command', operate(redisUrl))

  const decision = (passed: boolean) => ({ passed, time: performance.now() })
  for (const algorithm of ALGORITHMS) {
    const limit = rateLimit({
      redis,
      name: `tour-${algorithm}`,
      algorithm,
      limit: 10,
      window: '2s',
      keyGenerator: (req) => `${req.params.burst}`,
      message: () => decision(false),
      // The default, 'local', counts in this process during an outage, so the chart would not show `algorithm`.
      onOutage: 'deny',
    })
    controls.get(`/${algorithm}/:burst`, limit, (_req, res) => void res.json(decision(true)))
  }

  for (const onOutage of ['local', 'deny'] as const) {
    const limit = rateLimit({ redis, name: `tour-${onOutage}`, limit: 100, window: '1s', onOutage })
    controls.get(`/probe/${onOutage}`, limit, ok)
  }
  // Only a request with a session asks Redis, so the probes get one.
  const probe = { redis, name: 'tour.sid', secret: crypto.randomUUID(), idleTimeout: '1m', saveUninitialized: true }
  controls.get('/probe/session', session(probe), ok)
  controls.get('/probe/anonymous', session({ ...probe, name: 'tour.guest', onOutage: 'anonymous' }), ok)
  controls.use(answerError)

  return express.Router().use(express.static('examples/school/tour/page')).use('/tour', controls)
}
