const request = require('supertest')
const { createApp } = require('../../build/recipes/metered-api')
const { gate, listen, startTestRedis, statuses } = require('../support')

async function start(complete) {
  const redis = (await startTestRedis()).redis
  const findTenant = async (plan) => plan && { id: plan, plan }
  const app = request(await listen(createApp({ redis, findTenant, complete })))
  return {
    ask: (plan, prompt = 'Hello') => app.post('/complete').set('X-API-Key', plan).send({ prompt }),
    tokens: async (plan) => (await app.get('/usage').set('X-API-Key', plan)).body[1],
  }
}

test("a tenant pays for the tokens that it used, until its plan's month is spent", async () => {
  const { ask, tokens } = await start(async () => ({ text: 'Hi', tokens: 3000 }))
  expect(await statuses(2, () => ask('free'))).toEqual([200, 200])
  await ask('free').expect(429, { error: "Your plan's limit on tokens is reached." })
  expect(await tokens('free')).toMatchObject({ name: 'tokens', limit: 10_000, used: 6000, remaining: 4000 })
  for (const plan of ['pro', 'enterprise']) expect(await statuses(4, () => ask(plan))).toEqual([200, 200, 200, 200])
})

test('a job beyond the cap, a failed job and a bad request cost no tokens', async () => {
  const job = gate()
  const { ask, tokens } = await start(() => job.pass().then(() => Promise.reject(new Error('The model is down'))))
  const first = ask('free').then(({ status }) => status)
  await job.reached
  await ask('free').expect(429, { error: 'Too many of your jobs are running.' })
  job.open()
  expect(await first).toBe(500)
  await ask('free', 7).expect(400)
  await ask('').expect(401)
  expect(await tokens('free')).toMatchObject({ used: 0 })
})
