const { sign } = require('cookie-signature')
const request = require('supertest')
const { connect, openPool, startPostgres, startRedis } = require('../support')

const secret = 'the old secret'
const signed = (id) => `connect.sid=${encodeURIComponent(`s:${sign(id, secret)}`)}`
const stored = (userId) => JSON.stringify({ cookie: { originalMaxAge: null, path: '/' }, userId })

let redis
let pool
beforeAll(async () => {
  const [server, postgres] = await Promise.all([startRedis(), startPostgres()])
  redis = await connect(server.url, { connectionName: 'recipes' })
  pool = openPool(postgres.url)
  await pool.query(`
    CREATE TABLE session (sid varchar PRIMARY KEY, sess json NOT NULL, expire timestamp(6) NOT NULL);
    CREATE TABLE sessions (id text PRIMARY KEY, user_id integer NOT NULL, expires_at timestamptz NOT NULL)`)
})

const create = (name, phase) =>
  require(`../../build/recipes/sessions-${name}`).createApp({ redis, pool, secret, phase })
const me = async (app, cookie) => (await request(app).get('/me').set('Cookie', cookie).expect(200)).body
const logIn = async (app, id) => (await request(app).post(`/login/${id}`)).headers['set-cookie'][0].split(';')[0]

test.each(['from-express-session', 'keep-express-session'])('%s signs in, and out everywhere', async (name) => {
  const app = create(name)
  const [phone, laptop] = [await logIn(app, 1), await logIn(app, 1)]
  expect(await me(app, phone)).toEqual({ userId: 1 })
  await request(app).post('/logout-everywhere').set('Cookie', laptop).expect(204)
  expect(await me(app, phone)).toEqual({})
})

const oldSessions = {
  'from-connect-redis': (id, user) => redis.set(`sess:${id}`, stored(user), 'EX', 3600).then(() => signed(id)),
  'from-connect-pg-simple': (id, user) =>
    pool.query("INSERT INTO session VALUES ($1, $2, now() + '1h')", [id, stored(user)]).then(() => signed(id)),
  'from-own-table': (id, user) =>
    pool.query("INSERT INTO sessions VALUES ($1, $2, now() + '1h')", [id, user]).then(() => `sid=${id}`),
}

test.each(Object.keys(oldSessions))('%s keeps people signed in through both phases', async (name) => {
  const [active, idle] = [await oldSessions[name](`${name}-1`, 2), await oldSessions[name](`${name}-2`, 3)]
  const [prepare, move] = [create(name, 'prepare'), create(name, 'move')]
  expect(await me(prepare, active)).toEqual({ userId: 2 })
  const newcomer = await logIn(prepare, 4)
  expect(await me(move, active)).toEqual({ userId: 2 })

  expect(await move.locals.moveTheRest()).toEqual({ moved: 2, expired: 0, failed: 0 })
  expect([await me(move, idle), await me(move, newcomer)]).toEqual([{ userId: 3 }, { userId: 4 }])
  await request(move).post('/logout-everywhere').set('Cookie', idle).expect(204)
  expect(await me(move, idle)).toEqual({})
})
