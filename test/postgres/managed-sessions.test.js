const { postgresSessions } = require('express-redis-kit/postgres')
const PgStore = require('connect-pg-simple')(require('express-session'))
const { types } = require('pg')
const { SessionTable } = require('../../dist/postgres/session-table')
const support = require('../support')

const { openPool, signIn, startApp, startOldApp, startPostgres, startTestRedis } = support

const JSONB = 3802

let server
let pool
let redis
beforeAll(async () => {
  server = await startPostgres()
  pool = openPool(server.url)
  redis = (await startTestRedis()).redis
})
beforeEach(() =>
  pool.query(`
    DROP TABLE IF EXISTS session, logins;
    CREATE TABLE session (sid varchar PRIMARY KEY, sess json NOT NULL, expire timestamp(6) NOT NULL);
    CREATE TABLE logins (id text PRIMARY KEY, data jsonb, note text, expires_at timestamptz)`),
)

test.each([
  ['leave text', { types: { getTypeParser: () => (text) => text } }],
  ['wrap every value', { types: { getTypeParser: () => (text) => ({ text }) } }],
  ['give null', { types: { getTypeParser: () => () => null } }],
  ['read binary results', { binary: true }],
])('sessions move, and expired ones do not, with type parsers that %s', async (_, options) => {
  const old = await startOldApp(new PgStore({ pool, pruneSessionInterval: false }), { cookie: { maxAge: 600_000 } })
  const [live, endless, expired] = [await signIn(old, 1), await signIn(old, 2), await signIn(old, 3)]
  await pool.query(`UPDATE session SET expire = 'infinity' WHERE sid = $1`, [endless.id])
  await pool.query(`UPDATE session SET expire = now() - interval '1 second' WHERE sid = $1`, [expired.id])
  const source = postgresSessions({ pool: openPool(server.url, options), phase: 'move' })
  const app = await startApp(redis, { migrateFrom: source })

  expect(await live.read({ app })).toMatchObject({ userId: 1 })
  expect(await source.moveAll(app.sessions)).toEqual({ moved: 1, expired: 1, failed: 0 })
  expect(await endless.read({ app })).toMatchObject({ userId: 2 })
  expect(await expired.read({ app })).toEqual({})
})

test("toSession gets what the app's parsers give, and a change that they hide is still a conflict", async () => {
  const own = openPool(server.url).on('connect', (client) =>
    client.setTypeParser(JSONB, (text) => new Map(Object.entries(types.getTypeParser(JSONB)(text)))),
  )
  const layout = { id: 'id', expires: 'expires_at', select: '*', usesTypeParsers: true }
  const table = new SessionTable(own, 'prepare', ['logins'], { ...layout, toSession: (row) => row, toRow: () => ({}) })
  await pool.query(`INSERT INTO logins VALUES ('a', '{"cart": 1}')`)
  const [{ parseData, revision, ttlMs }] = await table.get(['a'])
  expect([parseData(), ttlMs]).toEqual([{ id: 'a', data: new Map([['cart', 1]]), note: null, expires_at: null }, null])
  await pool.query(`UPDATE logins SET data = '{"cart": 2}'`)
  expect(await table.replace('a', revision, {})).toBeUndefined()
})

test('row security that keeps the role from the sessions is refused by name, until a policy lets it in', async () => {
  await signIn(await startOldApp(new PgStore({ pool, pruneSessionInterval: false })), 1)
  await pool.query('CREATE ROLE app; GRANT ALL ON session TO app; ALTER TABLE session ENABLE ROW LEVEL SECURITY')
  const source = postgresSessions({ pool: openPool(server.url, { options: '-c role=app' }), phase: 'move' })
  const { sessions } = await startApp(redis, { migrateFrom: source })
  const refusal = { code: 'ERK_SESSION_TABLE', message: expect.stringContaining('Row-level security') }
  await expect(source.moveAll(sessions)).rejects.toMatchObject(refusal)
  await pool.query('CREATE POLICY reading ON session FOR SELECT USING (true)')
  await expect(source.moveAll(sessions)).rejects.toMatchObject(refusal)
  await pool.query(`CREATE POLICY app ON session TO app USING (sid <> '')`)
  expect(await source.moveAll(sessions)).toEqual({ moved: 1, expired: 0, failed: 0 })
})
