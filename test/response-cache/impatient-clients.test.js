const { Readable } = require('node:stream')
const { pipeline } = require('node:stream/promises')
const { concurrencyLimit, responseCache, session } = require('express-redis-kit')
const { cacheKeys, gate, secret, until, useRedis, waiting } = require('../support')
const { isDetached } = require('../../dist/http/detached-request')
const { PROTOCOLS } = require('../support/protocols')

const world = useRedis()

describe.each(Object.keys(PROTOCOLS))('over %s, when the client of a load leaves', (protocol) => {
  /** Runs `handler(req, res, left)` for a client that leaves when `left()` is called. Later runs send 'second run'. */
  async function leaveDuring(handler) {
    const app = PROTOCOLS[protocol].createApp()
    const client = gate()
    const site = { runs: 0 }
    app.use(
      (_req, res, next) => next(void res.on('close', () => setImmediate(client.open))),
      session({ ...world.common(world.redis), secret, saveUninitialized: true }),
      responseCache({ ...world.common(world.redis), ttl: '1m', loadTimeout: '1h' }),
      (req, res, next) => void (++site.runs > 1 ? res.send('second run') : handler(req, res, client.pass).catch(next)),
    )
    const send = await PROTOCOLS[protocol].serve(app)
    const leaver = send('/')
    await client.reached
    leaver.leave()
    await client.pass()
    site.text = async () => (await send('/').answer).text
    return site
  }

  async function* pieces(left) {
    yield 'who'
    await left()
    yield 'le'
  }

  test.each([
    ['sent', async (_req, res, left) => left().then(() => res.send('whole'))],
    [
      'sent by a handler that knows',
      async (req, res, left) => left().then(() => req.destroyed !== null && res.on('close', () => {}).end('whole')),
    ],
    ['written', async (_req, res, left) => left(res.write('who')).then(() => res.write('l', () => res.end('e')))],
    ['piped', async (_req, res, left) => Readable.from(pieces(left)).pipe(res)],
    ['piped afterwards', async (_req, res, left) => left().then(() => Readable.from(['who', 'le']).pipe(res))],
    ['given to pipeline', (_req, res, left) => pipeline(Readable.from(pieces(left)), res)],
    ['cut short, with its length', async (_req, res, left) => left().then(() => res.json(['4 of 10 rows']))],
    ['ends on close', async (_req, res, left) => left(res.on('close', () => res.end()).write('part'))],
    ['ends on close, before any byte', async (_req, res, left) => left(res.on('close', () => res.end()))],
    ['checks a flag', async (req, res, left) => left(res.write('part')).then(() => req.socket.destroyed && res.end())],
    ['checks a flag, and never answers', async (req, _res, left) => left().then(() => req.aborted)],
    ['destroys it', async (_req, res, left) => left(res.write('part')).then(() => res.destroy())],
    ['throws halfway', async (_req, res, left) => left(res.write('part')).then(() => JSON.parse('{'))],
    ['misses its length', async (_req, res, left) => left().then(() => res.set('Content-Length', 9).end('part'))],
    [
      'pipes a source that fails',
      async (_req, res, left) =>
        Readable.from(pieces(() => left().then(() => JSON.parse('{'))))
          .on('error', () => res.end())
          .pipe(res),
    ],
  ])('its answer (%s) is not stored, and one detached run fills the cache', async (_, handler) => {
    const site = await leaveDuring(handler)
    await until(() => site.runs === 2)
    expect([await site.text(), await site.text(), site.runs]).toEqual(['second run', 'second run', 2])
    expect(world.errors).toEqual([])
  })

  test('clients that all give up still fill the cache, with one more run', async () => {
    const slow = gate()
    let [runs, arrived] = [0, 0]
    const app = PROTOCOLS[protocol].createApp()
    const pages = responseCache({ ...world.common(world.redis), ttl: '1m' })
    app.use(
      (req, _res, next) => next(void (isDetached(req) || arrived++)),
      pages,
      (_req, res) => slow.pass(runs++).then(() => res.send('page')),
    )
    const send = await PROTOCOLS[protocol].serve(app)
    for (let client = 1; client <= 5; client++) {
      const { leave } = send('/')
      await until(() => runs && arrived === client)
      leave()
    }
    slow.open()
    expect([(await send('/').answer).text, runs]).toEqual(['page', 2])
  })

  test('a request that waits is ended when its client leaves, and gives its slot back', async () => {
    const slow = gate()
    const app = PROTOCOLS[protocol].createApp()
    app.use(
      concurrencyLimit({ ...world.common(world.redis), name: 'pages', limit: 2 }),
      responseCache({ ...world.common(world.redis), ttl: '1m' }),
      (req, res) => (req.path === '/' ? slow.pass().then(() => res.send('page')) : res.send('other')),
    )
    const send = await PROTOCOLS[protocol].serve(app)
    const leader = send('/')
    await slow.reached
    const waiter = await waiting(world, () => send('/'))
    ;(await waiter.result).leave()
    await until(async () => (await send('/other').answer).text === 'other')
    slow.open()
    expect((await leader.answer).text).toBe('page')
  })

  test('under a concurrency limit of 1, the cache is filled once the first handler has ended', async () => {
    const slow = gate()
    let runs = 0
    const app = PROTOCOLS[protocol].createApp()
    app.use(
      concurrencyLimit({ ...world.common(world.redis), name: 'pages', limit: 1 }),
      responseCache({ ...world.common(world.redis), ttl: '1m' }),
      (_req, res) => slow.pass(runs++).then(() => res.send('page')),
    )
    const { leave } = (await PROTOCOLS[protocol].serve(app))('/')
    await slow.reached
    leave()
    await until(() => world.errors.length)
    slow.open()
    await until(async () => (await cacheKeys(world)).stored.length)
    expect(runs).toBe(2)
  })
})
