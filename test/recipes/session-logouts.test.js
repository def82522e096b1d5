const request = require('supertest')
const { listen, secret, useRedis } = require('../support')

const world = useRedis()
beforeEach(() => world.redis.flushall())

const create = (name, options) =>
  require(`../../build/recipes/sessions-${name}`).createApp({ redis: world.redis, secret, ...options })

test('a back-channel logout ends one session by its sid, or all by their sub, of its own issuer', async () => {
  const finishSignIn = async ({ query }) => ({ iss: 'a', sub: 'ada', ...query })
  const url = await listen(
    create('back-channel-logout', { finishSignIn, verifyLogoutToken: async (token) => JSON.parse(token) }),
  )
  const browsers = Array.from({ length: 3 }, () => request.agent(url))
  for (const [n, query] of ['sid=1', 'sid=2', 'sid=1&iss=b'].entries()) await browsers[n].get(`/callback?${query}`)
  const logOut = (token) => request(url).post('/back-channel-logout').type('form').send({ logout_token: token })
  const users = () => Promise.all(browsers.map(async (browser) => (await browser.get('/me')).body.sub))

  for (const token of ['forged', '{"iss":"a"}']) await logOut(token).expect(400)
  await logOut('{"iss":"a","sub":"ada","sid":"1"}').expect(200)
  expect(await users()).toEqual([undefined, 'ada', 'ada'])
  await logOut('{"iss":"a","sub":"ada"}').expect(200)
  expect(await users()).toEqual([undefined, undefined, 'ada'])
})

test('a second factor allows five parallel guesses, and leaves the earlier cookie nothing', async () => {
  const checkCode = jest.fn(async (_userId, code) => code === 'right')
  const url = await listen(create('second-factor', { checkPassword: async () => ({ id: 1 }), checkCode }))
  const browser = request.agent(url)
  const [stolen] = (await browser.post('/login')).headers['set-cookie']
  await browser.get('/account').expect(401)
  await Promise.all(Array.from({ length: 20 }, () => browser.post('/code').send({ code: 'wrong' })))
  expect(checkCode).toHaveBeenCalledTimes(5)

  await browser.post('/login')
  await browser.post('/code').send({ code: 'right' }).expect(204)
  await browser.get('/account').expect(200, { userId: 1 })
  await request(url).get('/account').set('Cookie', stolen).expect(401)
})

test("two tenants' users with one id are two users", async () => {
  const { app, suspend } = create('per-tenant', { checkPassword: async () => ({ id: 7 }) })
  const url = await listen(app)
  const [acme, globex] = [request.agent(url), request.agent(url)]
  await Promise.all([acme.post('/acme/login'), globex.post('/globex/login')])
  await acme.get('/globex/me').expect(401)
  await acme.post('/acme/logout-everywhere').expect(200, { ended: 1 })
  await globex.get('/globex/me').expect(200, { userId: 7 })

  expect(await suspend('globex')).toBe(1)
  await globex.get('/globex/me').expect(401)
})
