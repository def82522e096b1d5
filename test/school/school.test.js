const request = require('supertest')
const { until } = require('../support')
const { startSchool } = require('./serve')

let a
let b
let sql
beforeAll(async () => {
  const school = await startSchool()
  sql = school.sql
  a = await school.instance()
  b = await school.instance()
})

const askForLink = (email) => request(a).post('/magic-link').send({ email })

async function signIn(email) {
  const { link } = (await askForLink(email).expect(200)).body
  const { headers } = await request(b).get(link).expect(302)
  await request(a).get(link).expect(410)
  return headers['set-cookie'][0].split(';')[0]
}

test('a link signs in once, and "log out everywhere" ends every device on every instance', async () => {
  const [laptop, phone] = [await signIn('ada@example.com'), await signIn(' Ada@Example.com')]
  const { body } = await request(a).get('/me').set('Cookie', laptop).expect(200)
  expect([body.email, body.devices.length]).toEqual(['ada@example.com', 2])

  await request(a).post('/logout-everywhere').set('Cookie', laptop).expect(200, { email: 'ada@example.com', ended: 2 })
  for (const cookie of [laptop, phone]) await request(b).get('/me').set('Cookie', cookie).expect(401)
})

test('links are limited by email and by address', async () => {
  const passes = async (emails) => (await Promise.all(emails.map(askForLink))).filter(({ ok }) => ok).length
  const earlier =
    Number((await askForLink('first@example.com')).ok) + (await sql.query('SELECT FROM school.students')).rowCount * 2
  expect(await passes(Array.from({ length: 15 }, (_, index) => `${index % 2 ? 'BOB' : 'bob'}@example.com`))).toBe(10)
  expect(await passes(Array.from({ length: 30 }, (_, index) => `student${index}@example.com`))).toBe(20 - earlier)
  await askForLink('last@example.com').expect(429, /30 sign-in links an hour for this IP address/)
  await askForLink({ not: 'text' }).expect(400)
})

test('an unknown lesson is a cached 404, until plain SQL creates it', async () => {
  await request(a).get('/lessons/77').expect(404)
  await until(() =>
    request(a)
      .get('/lessons/77')
      .expect(404)
      .expect('Cache-Status', /; ?hit/),
  )
  await request(a).get('/lessons').expect(200)

  await sql.query(`INSERT INTO school.lessons VALUES (77, 'Streams')`)
  await until(() => request(a).get('/lessons/77').expect(200, { id: 77, title: 'Streams' }))
  await until(() =>
    request(a)
      .get('/lessons')
      .expect(/Streams/),
  )
})

test('study time reaches Postgres and the top ten, with unique visitors', async () => {
  await request(a).post('/study').send({ lesson: 3, seconds: 60 }).expect(204)
  await request(b).post('/study').send({ lesson: 3, seconds: 60 }).expect(204)
  await request(b).post('/study').send({ lesson: 1, seconds: 90 }).expect(204)
  await request(b).post('/study').send({ lesson: '1; DROP', seconds: 90 }).expect(400)
  await request(b).post('/study').send({ lesson: 99, seconds: 90 }).expect(404)
  await until(() =>
    request(a)
      .get('/top-ten')
      .expect([
        { id: 3, title: 'Sorted sets', seconds: 120, visitors: 1 },
        { id: 1, title: 'Strings and expiry', seconds: 90, visitors: 1 },
      ]),
  )
})

test("a page goes with its row, however the lesson's id is spelled", async () => {
  const paths = ['/lessons/9', '/lessons/009']
  for (const path of paths)
    await until(() =>
      request(a)
        .get(path)
        .expect(200)
        .expect('Cache-Status', /; ?hit/),
    )
  await sql.query(`UPDATE school.lessons SET title = 'Leaky buckets' WHERE id = 9`)
  for (const path of paths) await until(() => request(b).get(path).expect(200, { id: 9, title: 'Leaky buckets' }))
  for (const id of ['x', '-1', '99999999999']) await request(a).get(`/lessons/${id}`).expect(404)
})

test('a title must show something, and is stored without the space around it', async () => {
  const retitle = (title) => request(a).post('/tour/title').send({ title })
  const blanks = ['', '   ', '\t\n', '\u00a0\u3000', '\u200b \u200d', '\u3164']
  for (const title of [...blanks, 'a\0b', 'a\nb', 'x'.repeat(81), 7, null, undefined, ['a']]) {
    await retitle(title).expect(400, /Give a title/)
  }
  await request(a).get('/lessons/1').expect(200, { id: 1, title: 'Strings and expiry' })
  await retitle('  Cadenas y más 🧵 ').expect(200, { title: 'Cadenas y más 🧵' })
})
