import { randomBytes } from 'node:crypto'
import { once } from 'node:events'
import type { AddressInfo } from 'node:net'
import express from 'express'
import { createRedis } from 'express-redis-kit'
import { Pool } from 'pg'
import { openSchool } from './school'
import { tour } from './tour/controls'

async function serve(): Promise<void> {
  const port = Number(process.env.PORT?.trim() || 3000)
  if (!Number.isInteger(port) || port < 0 || port > 65_535) throw new Error('PORT must be a number from 0 to 65535')
  const redis = createRedis()
  const pool = new Pool({ connectionString: process.env.DATABASE_URL?.trim(), connectionTimeoutMillis: 5000 })
  pool.on('error', (error) => console.error(`Lost an idle Postgres connection: ${error.message}`))
  const controls = tour(redis, pool, process.env.REDIS_URL)
  const school = await openSchool(redis, pool, process.env.SESSION_SECRET || randomBytes(32).toString('hex'))

  // A proxy on this machine may pass on the client's address, as the tour does for its crowd.
  const app = express().set('trust proxy', 'loopback')
  const server = app.use(controls, school.router).listen(port, '127.0.0.1')
  await once(server, 'listening')
  console.log(`\nThe school is open at http://127.0.0.1:${(server.address() as AddressInfo).port}/ (Ctrl-C stops it)`)

  await new Promise((resolve) => process.on('SIGINT', resolve).on('SIGTERM', resolve))
  server.close()
  await school.close()
  await Promise.all([redis.quit(), pool.end()])
  server.closeAllConnections()
}

serve().catch((error: NodeJS.ErrnoException) => {
  const advice = error.code === 'EADDRINUSE' ? 'Set PORT to a free port.' : 'Check PORT, REDIS_URL and DATABASE_URL.'
  console.error(`The school could not open: ${error.message || error.code}. ${advice}`)
  process.exit(1)
})
