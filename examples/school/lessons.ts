import { Router } from 'express'
import { type createCache, responseCache } from 'express-redis-kit'
import type { Pool } from 'pg'

export function lessons(pool: Pool, cache: ReturnType<typeof createCache>): Router {
  const router = Router()

  // One spelling for each id, so that the route and the database name the same tag.
  router.param('id', (_req, res, next, id: string) => {
    if (/^[1-9]\d{0,8}$/.test(id)) next()
    else res.status(404).json({ error: 'No such lesson.' })
  })

  const pages = responseCache({
    cache,
    ttl: '1h',
    negativeTtl: '30s',
    scope: 'public',
    tags: (req) => [req.params.id ? `lesson:${req.params.id}` : 'lessons'],
  })

  router.get('/lessons', pages, async (_req, res) => {
    res.json((await pool.query('SELECT id, title FROM school.lessons ORDER BY id')).rows)
  })

  router.get('/lessons/:id', pages, async (req, res) => {
    const { rows } = await pool.query('SELECT id, title FROM school.lessons WHERE id = $1', [req.params.id])
    if (rows[0]) res.json(rows[0])
    else res.status(404).json({ error: 'No such lesson.' })
  })

  return router
}
