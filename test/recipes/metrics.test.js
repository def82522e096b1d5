const request = require('supertest')
const { createApp } = require('../../build/recipes/metrics')
const { connect, listen, startRedis, until } = require('../support')

test('hits, misses, denials and absorbed failures are counted', async () => {
  const server = await startRedis()
  const url = await listen(createApp({ redis: await connect(server.url) }))
  await until(async () => (await request(url).get('/news')).status === 429)
  await server.stop()

  await until(async () => {
    await request(url).get('/news')
    return request(url)
      .get('/metrics')
      .expect(/code="ERK_REDIS_UNAVAILABLE"} [1-9]/)
  })
  const { text } = await request(url).get('/metrics')
  for (const event of ['response-cache:hit', 'response-cache:miss', 'rate-limit:denied', 'redis:outage']) {
    expect(text).toMatch(new RegExp(`event="${event}"} [1-9]`))
  }
})
