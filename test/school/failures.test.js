const request = require('supertest')
const { startProxy, until } = require('../support')
const { startSchool } = require('./serve')

let app
let proxy
let sql
let whileLocked
let other
beforeAll(async () => {
  const school = await startSchool()
  sql = school.sql
  whileLocked = school.whileLocked
  proxy = await startProxy(school.redisServer)
  app = request(await school.instance(proxy))
  other = request(await school.instance())
})

const getLink = async () => (await app.post('/magic-link').send({ email: 'ada@example.com' }).expect(200)).body.link
const openFiveTimes = async (link) =>
  (await Promise.all(Array.from({ length: 5 }, () => app.get(link)))).map(({ status }) => status).sort((a, b) => a - b)

async function restore() {
  proxy.restore()
  await until(() => app.get('/tour/probe/session').expect(200))
}

test.each(['cut', 'swallow'])('a link that is opened while Redis fails (%s) works afterwards, once', async (fault) => {
  const link = await getLink()
  proxy[fault]()
  expect(await openFiveTimes(link)).toEqual([503, 503, 503, 503, 503])
  await restore()
  proxy.latency = 20
  expect(await openFiveTimes(link)).toEqual([302, 410, 410, 410, 410])
  proxy.restore()
})

test('a link whose deletion cannot be committed signs nobody in, and works afterwards', async () => {
  const link = await getLink()
  await sql.query(`
    CREATE FUNCTION refuse() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN RAISE 'no commit'; END $$;
    CREATE CONSTRAINT TRIGGER refuse AFTER DELETE ON school.links INITIALLY DEFERRED FOR EACH ROW EXECUTE FUNCTION refuse()`)
  const log = jest.spyOn(console, 'error').mockImplementation(() => {})
  const { headers } = await app.get(link).expect(500)
  log.mockRestore()
  expect(headers['set-cookie']).toBeUndefined()
  await sql.query('DROP TRIGGER refuse ON school.links')
  await app.get(link).expect(302)
})

test('a link that Postgres did not store does not count against the limits', async () => {
  const log = jest.spyOn(console, 'error').mockImplementation(() => {})
  const ask = () => app.post('/magic-link').send({ email: 'bob@example.com' })
  await sql.query('ALTER TABLE school.links ADD CONSTRAINT refuse CHECK (false) NOT VALID')
  for (let index = 0; index < 3; index++) await ask().expect(500)
  await sql.query('ALTER TABLE school.links DROP CONSTRAINT refuse')
  log.mockRestore()
  await ask().expect(200).expect('X-RateLimit-Remaining', '9')
})

test('study time that got a 503 was not counted', async () => {
  const study = (seconds) => app.post('/study').send({ lesson: 5, seconds })
  proxy.cut()
  await study(300).expect(503, { error: 'Redis was unavailable.' })
  await app.get('/health').expect(200, { redis: 'down' })
  await restore()
  await until(() => app.get('/health').expect(200, { redis: 'up' }))
  await study(1).expect(204)
  await until(() => app.get('/top-ten').expect([{ id: 5, title: 'Atomic scripts', seconds: 1, visitors: 1 }]))
})

test("a crowd does not use up its sender's limit", async () => {
  const remaining = async () => Number((await app.get('/lessons')).headers['x-ratelimit-remaining'])
  const before = await remaining()
  await app.post('/tour/stampede').expect(200, { invalidated: true, answered: 200, failures: {}, queries: 1 })
  expect(await remaining()).toBeGreaterThanOrEqual(before - 1)
})

test("the tour's switch cuts the connections that the kit uses", async () => {
  await app.post('/tour/link').send({ cut: true }).expect(200, { cut: true })
  await app.get('/tour/probe/session').expect(503)
  await app.get('/tour/token-bucket/key').expect(503)
  await app.post('/tour/link').send({ cut: false }).expect(200, { cut: false })
  await until(() => app.get('/tour/probe/session').expect(200))
})

test('a write that waits for a lock is refused, and does not commit afterwards', async () => {
  const link = await getLink()
  await whileLocked('school.lessons, school.links', async () => {
    const writes = [
      app.post('/tour/title').send({ title: 'Too late' }),
      app.post('/magic-link').send({ email: 'late@example.com' }),
      app.get(link),
    ]
    await Promise.all(writes.map((write) => write.expect(503, /nothing was changed/)))
    const waiting = `SELECT FROM pg_locks WHERE NOT granted AND mode = 'RowExclusiveLock'`
    expect((await sql.query(waiting)).rowCount).toBe(0)
  })
  expect((await sql.query(`SELECT FROM school.lessons WHERE title = 'Too late'`)).rowCount).toBe(0)
  await app.get(link).expect(302)
})

test('two requests that overlap both get their lesson into the recent ones', async () => {
  const study = (instance, lesson, cookie = '') =>
    instance.post('/study').set('Cookie', cookie).send({ lesson, seconds: 1 })
  const cookie = (await study(other, 10).expect(204)).headers['set-cookie'][0].split(';')[0]
  await study(other, 12).expect(204)
  let status
  // Only lesson 11 is not cached, so its request reads the session and then waits for Postgres.
  await whileLocked('school.lessons', async () => {
    void study(app, 11, cookie).then((response) => {
      status = response.status
    })
    const waiting = `SELECT FROM pg_stat_activity WHERE wait_event_type = 'Lock' AND query LIKE '%WHERE id = $1'`
    await until(async () => (await sql.query(waiting)).rowCount)
    await study(other, 12, cookie).expect(204)
  })
  expect(await until(() => status)).toBe(204)
  const { body } = await other.get('/recent').set('Cookie', cookie).expect(200)
  expect(body.map(({ id }) => id)).toEqual([11, 12, 10])
})
