const { randomBytes, randomUUID } = require('node:crypto')
const PgStore = require('connect-pg-simple')(require('express-session'))
const { postgresSessions } = require('express-redis-kit/postgres')
const { migrationSuite } = require('../session/migration-suite')
const {
  Browser,
  call,
  connect,
  openPool,
  sessionKey,
  signIn,
  startApp,
  startOldApp,
  startPostgres,
  startRedis,
  until,
} = require('../support')

let server
let postgres
let redis
let pool
beforeAll(async () => {
  ;[server, postgres] = await Promise.all([startRedis(), startPostgres()])
  redis = await connect(server.url)
  pool = openPool(postgres.url, { options: '-c TimeZone=America/New_York' })
  await pool.query('CREATE SCHEMA "Old App"')
})

/** connect-pg-simple's table, under names that need quoting. */
async function createTable(db = pool) {
  const names = { schemaName: 'Old App', tableName: `log "in" ${randomBytes(4).toString('hex')}` }
  const table = `"Old App"."${names.tableName.replaceAll('"', '""')}"`
  await db.query(`CREATE TABLE ${table} (sid varchar PRIMARY KEY, sess json NOT NULL, expire timestamp(6) NOT NULL)`)
  return {
    table,
    store: new PgStore({ pool: db, ...names, pruneSessionInterval: false }),
    source: (phase) => postgresSessions({ pool: db, ...names, phase }),
  }
}

const count = async (table) => Number((await pool.query(`SELECT count(*) FROM ${table}`)).rows[0].count)

describe("connect-pg-simple's table", () => {
  migrationSuite(async () => {
    const { table, store, source } = await createTable()
    return {
      server,
      redis,
      store,
      source,
      ids: async () => (await pool.query(`SELECT sid FROM ${table}`)).rows.map(({ sid }) => sid),
      corrupt: (id, json = '[]') => pool.query(`UPDATE ${table} SET sess = $2 WHERE sid = $1`, [id, json]),
      // A logout waits for no move, so this waits for it to reach the old store.
      someoneWaits: () => until(async () => !(await count(`${table} WHERE sess::text LIKE '%userId%'`))),
    }
  })

  test.each(['UTC', 'Asia/Kolkata', 'Pacific/Honolulu'])('the expiry column is read rightly in %s', async (zone) => {
    const db = openPool(postgres.url, { options: `-c TimeZone=${zone}` })
    const { table, store, source } = await createTable(db)
    const old = await startOldApp(store, { cookie: { maxAge: 60_000 } })
    const [live, expired] = [await signIn(old, 1), await signIn(old, 2)]
    const expire = `UPDATE ${table} SET expire = now() + $2 WHERE sid = $1`
    await db.query(expire, [live.id, '30 minutes'])
    await db.query(expire, [expired.id, '-1 second'])
    const app = await startApp(redis, { migrateFrom: source('move') })

    expect(await expired.read({ app })).toEqual({})
    expect(await source('move').moveAll(app.sessions)).toEqual({ moved: 1, expired: 1, failed: 0 })
    expect(Math.round((await redis.pttl(sessionKey(app, live))) / 60_000)).toBe(30)
  })

  test('prepare slides the expiry of a row, but for a passive request', async () => {
    const { table, source } = await createTable()
    const passive = (req) => req.path === '/poll'
    const browser = await signIn(await startApp(redis, { migrateFrom: source('prepare'), passive }), 1)
    await pool.query(`UPDATE ${table} SET expire = now() + '1 minute'`)
    const slid = () => count(`${table} WHERE expire > now() + '23 hours'`)

    await browser.write({ polled: true }, { path: '/poll' })
    expect(await slid()).toBe(0)
    await browser.read()
    expect(await slid()).toBe(1)
  })

  test('a row that holds \\u0000 moves, and does not stop logoutAll', async () => {
    const { store, source } = await createTable()
    const old = await startOldApp(store)
    const [odd, ended] = [await new Browser(old).write({ userId: 1, note: 'a\0b' }), await signIn(old, 2)]
    const app = await startApp(redis, { migrateFrom: source('move') })
    await app.sessions.logoutAll(2)

    expect([await odd.read({ app }), await ended.read({ app })]).toEqual([{ userId: 1, note: 'a\0b' }, {}])
  })

  test('moveAll works through thousands of rows in batches of the size asked for', async () => {
    const { table, source } = await createTable()
    await pool.query(`INSERT INTO ${table}
      SELECT md5(n::text), json_build_object('userId', n % 100), now() + '1h' FROM generate_series(1, 2500) n`)
    const app = await startApp(redis)
    const totals = []
    await source('move').moveAll(app.sessions, { batchSize: 1000, onProgress: ({ moved }) => totals.push(moved) })

    expect(totals).toEqual([1000, 2000, 2500])
    expect([await count(table), (await app.sessions.list(7)).length]).toEqual([0, 25])
  })

  test('a missing table answers 503 and is named', async () => {
    const migrateFrom = postgresSessions({ pool, phase: 'move', tableName: 'nowhere' })
    const app = await startApp(redis, { migrateFrom })
    const stranger = (await signIn(await startApp(redis), 1)).copy(app)

    expect(await stranger.visit()).toMatchObject({ status: 503, body: { code: 'ERK_SESSION_TABLE' } })
    const moved = await signIn(app, 1)
    await expect(app.sessions.logoutAll(1)).rejects.toThrow('"nowhere" does not exist')
    expect(await moved.read()).toEqual({})
  })
})

describe.each(['uuid', 'text'])("an app's own table with %s ids", (type) => {
  let table
  let prepare
  let move
  const source = (phase) =>
    postgresSessions({
      pool,
      phase,
      tableName: table,
      columns: { id: 'token', expires: 'valid_until' },
      toSession: (row) => (row.revoked ? undefined : { userId: row.account, theme: row.theme ?? undefined }),
      toRow: ({ userId, theme }) => userId && { account: userId, theme },
    })
  beforeEach(async () => {
    table = `logins_${randomBytes(4).toString('hex')}`
    await pool.query(`CREATE TABLE ${table}
      (token ${type} PRIMARY KEY, account integer NOT NULL, theme text, revoked boolean, valid_until timestamptz)`)
    prepare = await startApp(redis, { name: 'sid', migrateFrom: source('prepare') })
    move = await startApp(redis, { name: 'sid', migrateFrom: source('move'), prefix: prepare.prefix })
  })

  async function oldSession(account, { until = 'infinity', revoked = false } = {}) {
    const token = randomUUID()
    await pool.query(`INSERT INTO ${table} VALUES ($1, $2, NULL, $3, $4)`, [token, account, revoked, until])
    return new Browser(move, `sid=${token}`)
  }

  test('a bare cookie is accepted, before and after its move, and replaced by a signed one', async () => {
    const browser = await oldSession(1)
    const bare = browser.copy()
    expect(await browser.read()).toEqual({ userId: 1 })

    expect(browser.cookie).toMatch(/^sid=s%3A/)
    expect([await browser.read(), await bare.read({ app: prepare })]).toEqual([{ userId: 1 }, { userId: 1 }])
    expect(await count(table)).toBe(0)
  })

  test('prepare writes rows and bare cookies that the old instances can read', async () => {
    const browser = await new Browser(prepare).write({ theme: 'dark' })
    expect(await count(table)).toBe(0)
    await browser.write({ userId: 5 })
    await browser.write({ theme: 'light' })

    const { rows } = await pool.query(`SELECT *, valid_until > now() AS live FROM ${table}`)
    expect(rows).toMatchObject([{ token: browser.cookie.slice(4), account: 5, theme: 'light', live: true }])
    await browser.write({ userId: undefined })
    expect([await count(table), await browser.read()]).toEqual([0, {}])
  })

  test('the id of a new session is no good without its signature', async () => {
    const browser = await signIn(move, 1)
    expect(await new Browser(move, `sid=${browser.id}`).read()).toEqual({})
  })

  test('expired, revoked and malformed ids sign nobody in', async () => {
    const browsers = [await oldSession(1, { until: '2001-01-01' }), await oldSession(1, { revoked: true })]
    for (const id of ["'", '%00', 'x'.repeat(300), randomUUID()]) browsers.push(new Browser(move, `sid=${id}`))
    for (const browser of browsers) expect(await browser.read()).toEqual({})
  })

  test('logouts reach rows, and moveAll takes those that never expire', async () => {
    const [ended, left, kept] = [await oldSession(1), await oldSession(2), await oldSession(3, { until: null })]
    await move.sessions.logoutAll(1)
    await left.visit(call('destroy'), { app: prepare })

    expect(await source('move').moveAll(move.sessions)).toEqual({ moved: 1, expired: 0, failed: 0 })
    expect([await ended.read(), await left.read(), await kept.read()]).toEqual([{}, {}, { userId: 3 }])
  })
})

test.each([
  [{ phase: undefined }, 'phase'],
  [{ pool: {} }, 'pool'],
  [{ table: 'session' }, 'no option table'],
  [{ phase: 'prepare', toSession: () => ({}) }, 'toRow'],
  [{ toRow: () => ({}) }, 'toSession'],
  [{ columns: { expire: 'at' } }, 'Did you mean expires'],
])('%j is refused by name', (options, name) => {
  expect(() => postgresSessions({ pool, phase: 'move', ...options })).toThrow(name)
})
