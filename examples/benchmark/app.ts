// The process under load: one route behind one stack of middleware.
import type { AddressInfo } from 'node:net'
import express, { type RequestHandler } from 'express'
import type { Entrant } from './line-up'
import { CACHES, type Context, LIMITS, peer, SESSIONS } from './parts'
import { createProbes, type Probes } from './probes'
import type { Scenario } from './scenarios'

export interface AppSettings extends Pick<Context, 'redis' | 'postgres'> {
  entrant: Entrant
  scenario: Scenario
}

declare module 'express-redis-kit' {
  interface SessionData {
    userId: number
    visits: number
    profile: object
  }
}

/** Deleting an early field makes V8 keep an object as a dictionary, which needs no new hidden class for a new field. */
const dictionaryMode: RequestHandler = (req, res, next) => {
  const { httpVersionMajor } = req
  const { sendDate } = res
  delete (req as Partial<typeof req>).httpVersionMajor
  delete (res as Partial<typeof res>).sendDate
  req.httpVersionMajor = httpVersionMajor
  res.sendDate = sendDate
  next()
}

function waste(microseconds: number): RequestHandler {
  return (_req, _res, next) => {
    const end = performance.now() + microseconds / 1000
    while (performance.now() < end);
    next()
  }
}

async function serve({ entrant, scenario, redis, postgres }: AppSettings): Promise<void> {
  const rows = Array.from({ length: Math.round(scenario.bodyBytes / 66) }, (_, row) => ({
    row,
    title: `Lesson number ${row}`,
    minutes: 45,
    free: true,
  }))
  let loads = 0
  const load = (id: string) => {
    loads++
    return { id, rows }
  }
  const kit = entrant.build && require(entrant.build)
  const context: Context = { kit, redis, postgres, load, idleMs: scenario.idleMs, notes: [] }

  const route: RequestHandler[] = []
  if (entrant.deferred) route.push((_req, _res, next) => void setImmediate(next))
  if (entrant.inject !== undefined) route.push(waste(entrant.inject))
  const sessions = entrant.session && (await SESSIONS[entrant.session](context))
  if (sessions) {
    route.push(sessions, (req, res, next) => {
      if (req.session.userId !== Number(req.headers['x-user'])) return void res.sendStatus(401)
      if (scenario.writes) req.session.visits = (req.session.visits ?? 0) + 1
      next()
    })
  }
  if (entrant.limit) route.push(await LIMITS[entrant.limit](context))
  if (entrant.cache) route.push(await CACHES[entrant.cache](context))

  const app = express()
  if (entrant.dictionary) app.use(dictionaryMode)
  if (scenario.compression) app.use(peer('compression')())
  app.get('/lessons/:id', ...route, (req, res) => void res.json(load(String(req.params.id))))
  if (sessions) {
    app.get('/sign-in', sessions, (req, res) => {
      req.session.userId = Number(req.headers['x-user'])
      req.session.profile = { name: 'Ada Lovelace', email: 'ada@example.com', roles: ['student'], locale: 'en-GB' }
      res.end()
    })
    app.get('/visits', sessions, (req, res) => void res.json(req.session.visits))
  }

  const probes = createProbes(() => loads)
  process.on('message', (name: keyof Probes) => process.send?.(probes[name]()))
  process.on('disconnect', () => process.exit())
  const server = app.listen(0, '127.0.0.1', () => {
    process.send?.({ port: (server.address() as AddressInfo).port, notes: context.notes })
  })
  // The connections wait while the other apps start and take their turns.
  server.keepAliveTimeout = 3_600_000
  server.headersTimeout = server.requestTimeout = 0
}

void serve(JSON.parse(process.argv[2] as string))
