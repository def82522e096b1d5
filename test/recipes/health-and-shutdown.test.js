const { spawn } = require('node:child_process')
const { once } = require('node:events')
const request = require('supertest')
const { atEnd, plainClient, startRedis, until } = require('../support')

test('the health check follows Redis, and SIGTERM flushes the counts and ends the process', async () => {
  const server = await startRedis()
  const env = { ...process.env, REDIS_URL: server.url, PORT: '0' }
  const child = spawn(process.execPath, [require.resolve('../../build/recipes/health-and-shutdown')], { env })
  atEnd(() => child.kill('SIGKILL'))
  let output = ''
  child.stdout.on('data', (chunk) => {
    output += chunk
  })
  const url = `http://127.0.0.1:${await until(() => output.match(/port (\d+)/)[1])}`

  await until(() => request(url).get('/health').expect(200, { redis: 'up' }))
  const admin = plainClient(server.url)
  await admin.config('SET', 'maxmemory', '1')
  await request(url).get('/health').expect(200, { redis: 'degraded' })
  await admin.config('SET', 'maxmemory', '0')
  server.child.kill('SIGSTOP')
  await request(url).get('/health').expect(200, { redis: 'down' })
  server.child.kill('SIGCONT')
  await until(() => request(url).get('/').expect(200))

  child.kill('SIGTERM')
  expect(await once(child, 'close')).toEqual([0, null])
  expect(output).toMatch(/'home' => [1-9]/)
})
