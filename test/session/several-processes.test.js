const { startInstance, startRedis, until } = require('../support')

function createApp({ url }) {
  const { createRedis, session } = require('express-redis-kit')
  const sessions = session({ redis: createRedis(url), secret: 'shared', timeout: '10s' })
  const waiting = []
  return require('express')()
    .get('/waiting', (_req, res) => res.json(waiting.length))
    .get('/release', (_req, res) => res.json(waiting.splice(0).map((release) => release()).length))
    .use(sessions)
    .get('/login/:user', (req, res) => res.json(Object.assign(req.session, { userId: req.params.user, cart: {} })))
    .get('/me', (req, res) => res.json({ userId: req.session.userId, cart: req.session.cart }))
    .get('/logout-all', (req, res) => sessions.logoutAll(req.session.userId).then(() => res.json({})))
    .get('/logout', (req, res) => req.session.destroy(() => res.json({})))
    .get('/add/:item', (req, res) => {
      waiting.push(() => res.json(Object.assign(req.session.cart, { [req.params.item]: 1 })))
    })
}

let instances
beforeAll(async () => {
  const { url } = await startRedis()
  instances = await Promise.all([1, 2, 3].map(() => startInstance(createApp, { url })))
})

const get = async (n, path, cookie = '') => (await fetch(instances[n].url + path, { headers: { cookie } })).json()
const logIn = async (n, user) =>
  (await fetch(`${instances[n].url}/login/${user}`)).headers.get('Set-Cookie').split(';')[0]
const onAll = (path, cookie) => Promise.all(instances.map((_, n) => get(n, path, cookie)))

/** Resolves, once `count` writes over all instances have loaded the session, with the function that lets them save. */
async function beginWrites(count, cookie) {
  const writes = Array.from({ length: count }, (_, n) => get(n % 3, `/add/${n}`, cookie))
  await until(async () => (await onAll('/waiting')).reduce((sum, waiting) => sum + waiting) === count)
  return () => Promise.all([onAll('/release'), ...writes])
}

test('logoutAll on one instance takes effect on the others at once', async () => {
  const [phone, laptop, other] = [await logIn(0, 'ada'), await logIn(1, 'ada'), await logIn(2, 'bob')]
  expect(await onAll('/me', phone)).toMatchObject(Array(3).fill({ userId: 'ada' }))
  await get(2, '/logout-all', laptop)

  expect([...(await onAll('/me', phone)), ...(await onAll('/me', laptop))]).toEqual(Array(6).fill({}))
  expect(await get(0, '/me', other)).toMatchObject({ userId: 'bob' })
})

test.each([20, 150])('all of %i parallel writes to a nested object survive', async (count) => {
  const cookie = await logIn(0, 'ada')
  await (await beginWrites(count, cookie))()
  expect(Object.keys((await get(1, '/me', cookie)).cart)).toHaveLength(count)
})

test.each(['/logout', '/logout-all'])('none of 10 requests in flight undoes %s', async (path) => {
  const cookie = await logIn(0, 'ada')
  const finish = await beginWrites(10, cookie)
  await get(1, path, cookie)
  await finish()
  expect(await onAll('/me', cookie)).toEqual([{}, {}, {}])
})
