import { Router } from 'express'
import { type Cache, responseCache } from 'express-redis-kit'
import type { Pool } from 'pg'
import { httpError } from './errors'

interface Lesson {
  id: number
  title: string
}

export interface Catalogue {
  list(): Promise<Lesson[]>
  /** Rejects with a 404 if there is none. */
  get(id: unknown): Promise<Lesson>
}

/** The queries carry the tags that Postgres invalidates. Whatever is made from their results goes with them. */
export function cachedCatalogue(pool: Pool, cache: Cache): Catalogue {
  const selectAll = async () => (await pool.query<Lesson>('SELECT id, title FROM school.lessons ORDER BY id')).rows
  const selectOne = async (id: number) =>
    (await pool.query<Lesson>('SELECT id, title FROM school.lessons WHERE id = $1', [id])).rows[0]

  const find = cache.wrap('lesson', selectOne, { ttl: '1h', tags: (row) => [row ? `lesson:${row.id}` : 'lessons'] })
  return {
    list: cache.wrap('lessons', selectAll, { ttl: '1h', tags: ['lessons'] }),
    async get(id) {
      // Postgres answers a longer number with an error.
      const lesson = /^\d{1,9}$/.test(String(id)) && (await find(Number(id)))
      if (!lesson) throw httpError(404, 'No such lesson.')
      return lesson
    },
  }
}

export function lessons(catalogue: Catalogue, cache: Cache): Router {
  const router = Router()
  const pages = responseCache({ cache, ttl: '1h', scope: 'public' })

  router.get('/lessons', pages, async (_req, res) => {
    res.json(await catalogue.list())
  })

  router.get('/lessons/:id', pages, async (req, res) => {
    res.json(await catalogue.get(req.params.id))
  })

  return router
}
