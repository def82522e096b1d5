import { Router } from 'express'
import { type Cache, type SessionMiddleware, uniqueCounter, writeBehind } from 'express-redis-kit'
import type { Redis } from 'ioredis'
import type { Pool } from 'pg'
import { httpError } from './errors'
import type { Catalogue } from './lessons'

declare module 'express-redis-kit' {
  interface SessionData {
    /** The ids of the last three lessons that were studied, newest first. */
    recent: number[]
  }
}

interface Parts {
  redis: Redis
  pool: Pool
  cache: Cache
  catalogue: Catalogue
  sessions: SessionMiddleware
}

/** Who studies what, and for how long. No request here writes to Postgres. */
export function study({ redis, pool, cache, catalogue, sessions }: Parts): { router: Router; stop(): Promise<void> } {
  const visitors = uniqueCounter({ redis, name: 'visitors' })

  // A batch can be offered twice. Its id goes in with its counts, so the second time adds nothing.
  const time = writeBehind({
    redis,
    name: 'study-time',
    every: '2s',
    flush: async ({ id, counts }) => {
      await pool.query(
        `WITH batch AS (INSERT INTO school.study_batches VALUES ($1) ON CONFLICT DO NOTHING RETURNING id)
         INSERT INTO school.study_time AS total
         SELECT lesson_id, seconds FROM batch, unnest($2::integer[], $3::bigint[]) AS counts (lesson_id, seconds)
         ON CONFLICT (lesson_id) DO UPDATE SET seconds = total.seconds + excluded.seconds`,
        [id, [...counts.keys()], [...counts.values()]],
      )
    },
  })

  const loadTopTen = async () => {
    const { rows } = await pool.query<{ id: number; title: string; seconds: number }>(
      `SELECT id, title, seconds::float FROM school.lessons JOIN school.study_time ON lesson_id = id
       ORDER BY seconds DESC, id LIMIT 10`,
    )
    return Promise.all(rows.map(async (row) => ({ ...row, visitors: await visitors.count(row.id) })))
  }
  const refresher = cache.keepFresh('top-ten', loadTopTen, { every: '2s' })

  const router = Router()

  router.post('/study', sessions, async (req, res) => {
    const { lesson, seconds } = req.body ?? {}
    if (!Number.isInteger(lesson) || !Number.isInteger(seconds) || seconds < 1 || seconds > 3600) {
      throw httpError(400, "Give a lesson's id, and from 1 to 3600 seconds.")
    }
    const { id } = await catalogue.get(lesson)
    // A 503 tells the client that it can send the time again. So the calls that are safe to repeat go first, and a
    // failure of the last, which may have counted, answers 500.
    await visitors.add(id, req.session.user?.email ?? `${req.ip}`)
    // The new list depends on the old one. With a plain assignment, one of two parallel requests would lose its lesson.
    await req.session.update((data) => {
      data.recent = [...new Set([id, ...(data.recent ?? [])])].slice(0, 3)
    })
    await time.add(id, seconds).catch((cause: unknown) => {
      throw new Error('Redis did not confirm the study time', { cause })
    })
    res.sendStatus(204)
  })

  router.get('/recent', sessions, async (req, res) => {
    const all = await catalogue.list()
    res.json((req.session.recent ?? []).flatMap((id) => all.filter((lesson) => lesson.id === id)))
  })

  router.get('/top-ten', async (_req, res) => {
    res.json(await cache.getOrLoad('top-ten', loadTopTen, { ttl: '2s' }))
  })

  const stop = async () => {
    await refresher.stop()
    await time.stop()
  }
  return { router, stop }
}
