// A health check that never hangs, and a shutdown that loses no request and no count.
import { once } from 'node:events'
import type { AddressInfo } from 'node:net'
import express from 'express'
import { createRedis, health, writeBehind } from 'express-redis-kit'

const redis = createRedis()
const views = writeBehind({ redis, name: 'views', every: '5m', flush: ({ counts }) => console.log(counts) })
const app = express()

// Always 200: every instance shares one Redis, so taking them out of service would turn its outage into the app's.
app.get('/health', async (_req, res) => {
  // 'degraded' means that Redis refuses writes, or that a shard is out. The reason may name an address, so it is only logged.
  const { status, reason } = await health(redis)
  if (reason) console.warn(reason)
  res.json({ redis: status })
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
