const request = require('supertest')
const { createApp } = require('../../build/recipes/from-apicache')
const { listen, startTestRedis } = require('../support')

const HIT = ['Cache-Status', /; hit/]

let app
beforeAll(async () => {
  app = request(await listen(createApp({ redis: (await startTestRedis()).redis })))
})

test('a new book replaces its cached 404 and the cached list', async () => {
  await app.get('/books').expect(['Middlemarch'])
  await app.get('/books/2').expect(404)
  await app
    .get('/books')
    .set('Cookie', 'a=1')
    .expect(...HIT)
  await app
    .get('/books/2')
    .expect(404)
    .expect(...HIT)

  await app.put('/books/2').type('text').send('Emma').expect(204)
  await app.get('/books').expect(['Middlemarch', 'Emma'])
  await app.get('/books/2').expect({ title: 'Emma' })
})

test('each reader has a shelf of their own', async () => {
  for (const reader of ['ada', 'bob']) await app.get('/shelf').set('X-Reader', reader).expect({ reader })
  await app
    .get('/shelf')
    .set('X-Reader', 'ada')
    .expect({ reader: 'ada' })
    .expect(...HIT)
  await app.get('/shelf').expect(401)
})
