// A health check that never hangs, and a shutdown that loses no request and no count.
import { once } from 'node:events'
import type { AddressInfo } from 'node:net'
import { setTimeout as sleep } from 'node:timers/promises'
import express from 'express'
import { createRedis, writeBehind } from 'express-redis-kit'

const redis = createRedis()
const views = writeBehind({ redis, name: 'views', every: '5m', flush: ({ counts }) => console.log(counts) })
const app = express()

// Always 200: every instance shares one Redis, so taking them out of service would turn its outage into the app's.
app.get('/health', async (_req, res) => {
  const answer = await Promise.race([redis.ping().catch(() => {}), sleep(500)])
  res.json({ redis: answer ? 'up' : 'down' })
})

app.get('/', async (_req, res) => {
  await views.add('home')
  res.send('Hello')
})

const server = app.listen(Number(process.env.PORT ?? 3000), '127.0.0.1', () => {
  console.log(`Listening on port ${(server.address() as AddressInfo).port}`)
})

// In this order: the requests need the counter, and the counter needs Redis. Then the process ends by itself.
process.once('SIGTERM', async () => {
  await once(server.close(), 'close')
  await views.stop().catch(console.error)
  await redis.quit()
})
