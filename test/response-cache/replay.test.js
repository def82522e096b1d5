const { randomBytes } = require('node:crypto')
const { once } = require('node:events')
const { Readable } = require('node:stream')
const { pipeline } = require('node:stream/promises')
const { gunzipSync } = require('node:zlib')
const compression = require('compression')
const cors = require('cors')
const helmet = require('helmet')
const express = require('express')
const { counting, gate, sendFile, until, useSites, waiting } = require('../support')

const world = useSites()
const BYTES = randomBytes(200_000)
const TEXT = 'héllo '.repeat(1000)

const HANDLERS = {
  send: (res) => res.send(BYTES),
  json: (res) => res.json({ TEXT }),
  'bare end': (res) => res.end(TEXT, 'latin1'),
  'end with only an encoding': (res) => res.end(undefined, 'utf8'),
  'no content': (res) => res.sendStatus(204),
  redirect: (res) => res.redirect(301, '/there'),
  sendFile: (res) => sendFile(res, __filename),
  pipe: (res) => Readable.from([BYTES, BYTES]).pipe(res),
  pipeline: (res) => pipeline(Readable.from([TEXT, TEXT]), res.type('text')),
  'write with a reused buffer': (res) => {
    const buffer = Buffer.from('one')
    res.write(buffer, () => res.end(buffer.fill('two')))
  },
  'writeHead with an object': (res) =>
    res.writeHead(203, 'As Told', { Link: ['<a>', '<b>'], 'X-N': 1 }).end('aGk=', 'base64'),
  'writeHead with a list': (res) => res.writeHead(200, ['Link', '<a>', 'Link', '<b>']).end(new Uint8Array([0, 255])),
}

/** All that must not depend on whether the cache is there. */
function essence({ status, message, distinct, body }) {
  const { date, age, 'cache-status': _, 'content-length': length, 'transfer-encoding': framing, ...headers } = distinct
  const plain = headers['content-encoding'] ? gunzipSync(body) : body
  return { status, message, headers: { ...headers }, body: plain.toString('base64') }
}

describe.each(['no', 'before', 'after'])('with %s compression, cors and helmet', (side) => {
  test.each(Object.keys(HANDLERS))('%s is the same on a miss and on a hit as without the cache', async (name) => {
    const others = { [side]: [compression(), cors({ origin: true }), helmet()] }
    const { before, after } = others
    const scope = (req) => !req.headers.bypass && 'all'
    const site = await world.site((_req, res) => void HANDLERS[name](res), { before, after, scope })
    const requests = [{ origin: 'a', 'accept-encoding': 'gzip' }, { origin: 'b' }]
    for (const headers of requests) {
      const expected = essence(await site.get('/', { ...headers, bypass: 'yes' }))
      expect(essence(await site.get('/', headers))).toEqual(expected)
      const runs = site.runs
      expect(essence(await site.get('/', headers))).toEqual(expected)
      expect(site.runs).toBe(runs)
    }
    // A redirect sets Vary, which then counts whole.
    expect(site.runs).toBe(side === 'after' || (side === 'before' && name === 'redirect') ? 4 : 3)
    expect(world.errors).toEqual([])
  })
})

test("earlier middleware's headers are each request's own, with the handler's changes on top", async () => {
  const earlier = (req, res, next) => {
    const id = req.headers['x-request-id']
    res.set({ 'X-Id': id, Link: `<${id}>`, 'X-Same': id, 'X-Gone': id }).cookie('id', id)
    next()
  }
  const handler = (_req, res) => {
    res
      .append('Link', '<handler>')
      .set({ 'X-Same': 'a', Connection: 'close, X-Hop', 'X-Hop': '1' })
      .removeHeader('X-Gone')
    res.send()
  }
  const site = await world.site(handler, { before: [earlier] })
  await site.get('/', { 'x-request-id': 'a' })
  const { distinct, cache } = await site.get('/', { 'x-request-id': 'b' })
  expect(cache).toMatch(/^hit/)
  expect(distinct).toMatchObject({
    'x-id': ['b'],
    link: ['<b>', '<handler>'],
    'x-same': ['a'],
    'set-cookie': ['id=b; Path=/'],
  })
  expect([distinct['x-gone'], distinct['x-hop']]).toEqual([undefined, undefined])
})

test('HEAD is answered from the stored GET, and stores nothing itself', async () => {
  const site = await world.site(counting())
  expect((await site.get('/', {}, 'HEAD')).cache).toBe('fwd=uri-miss; detail=head')
  expect(await site.text()).toBe('2')
  expect(await site.get('/', {}, 'HEAD')).toMatchObject({ text: '', headers: { 'content-length': '1' } })
  expect(site.runs).toBe(2)
})

test.each([10, 100_000])(
  "an unsafe request's piped answer, in pieces of %i bytes, gets through compression",
  async (size) => {
    const pieces = Array(5).fill('x'.repeat(size))
    const handler = (_req, res) => Readable.from(pieces).pipe(res.type('text'))
    const site = await world.site(handler, { before: [compression()] })
    const { body } = await site.get('/', { 'accept-encoding': 'gzip' }, 'POST')
    expect(gunzipSync(body).length).toBe(5 * size)
  },
)

test('a range of what is not stored, or a precondition, goes to the handler', async () => {
  const site = await world.site((_req, res) => sendFile(res, __filename))
  const answer = await site.get('/', { range: 'bytes=0-4' })
  await site.get()
  expect((await site.get('/', { 'if-match': '"other"' })).status).toBe(412)
  expect(answer).toMatchObject({ status: 206, text: 'const', cache: 'fwd=bypass; detail=range' })
})

test.each([
  ['an event stream', (res) => res.type('text/event-stream'), []],
  ['a body that outgrows maxSize', (res) => res, ['ERK_VALUE_TOO_LARGE']],
  ['a body that announces too great a length', (res) => res.set('Content-Length', 9000), ['ERK_VALUE_TOO_LARGE']],
])('%s flows at once, to each client', async (_, prepare, codes) => {
  const site = await world.site((_req, res) => prepare(res).write(TEXT), { maxSize: 1000 })
  const listeners = [1, 2, 3].map(async () => {
    const [response] = await once(site.open(), 'response')
    await once(
      response.on('error', () => {}),
      'data',
    )
  })
  await Promise.all(listeners)
  expect(site.runs).toBe(3)
  expect(world.codes()).toEqual(codes)
})

test('a client that does not read holds up no other', async () => {
  const piece = Buffer.alloc(1 << 20)
  const site = await world.site((_req, res) => Readable.from(Array(20).fill(piece)).pipe(res), { maxSize: 30 << 20 })
  const idle = site.open().on('error', () => {})
  await once(idle, 'response')
  expect((await site.get()).body.length).toBe(20 << 20)
  expect(site.runs).toBe(1)
  idle.destroy()
})

test('a body is whole once it has its announced length, though the client leaves before the end', async () => {
  const site = await world.site((_req, res, run) => res.set('Content-Length', 1).write(`${run}`))
  expect([await site.text(), await site.text()]).toEqual(['1', '1'])
})

test('after loadTimeout a waiter takes over from a handler that hangs', async () => {
  const onError = jest.fn()
  const site = await world.site((_req, res, run) => run > 1 && res.send('second'), { loadTimeout: 300, onError })
  const hanging = site.open().on('error', () => {})
  await until(() => site.runs)
  expect(await site.text()).toBe('second')
  expect(onError.mock.calls[0][0].code).toBe('ERK_LOAD_TOO_SLOW')
  hanging.destroy()
})

test('a response with trailers keeps them, and is not stored', async () => {
  const site = await world.site((_req, res, run) => {
    res.set('Trailer', 'X-Run').addTrailers({ 'X-Run': run })
    res.end('body')
  })
  for (const run of ['1', '2']) {
    const [response] = await once(site.open(), 'response')
    await once(response.resume(), 'end')
    expect(response.trailers['x-run']).toBe(run)
  }
})

describe('a response cut short is not stored', () => {
  test.each([
    ['destroyed', (res) => res.write('part', () => res.destroy())],
    ['destroyed and then ended', (res) => res.write('part', () => res.destroy().end())],
    ['shorter than its length', (res) => res.set({ 'Content-Length': 100, Connection: 'close' }).end('part')],
    ['ended by an error handler', (res) => res.write('part', () => res.status(500).end())],
  ])('%s', async (_, fail) => {
    const site = await world.site((_req, res, run) => (run === 1 ? fail(res) : res.send('whole')))
    await site.get().catch(() => {})
    expect([await site.text(), await site.text()]).toEqual(['whole', 'whole'])
    expect(site.runs).toBe(2)
  })

  test.each(['a route', 'middleware'])("nor when an error handler's bare end follows the part of %s", async (kind) => {
    const handler = (_req, res, next) => res.write('part', () => (++runs === 1 ? next(new Error()) : res.end(' two')))
    let runs = 0
    const router = express.Router()[kind === 'a route' ? 'get' : 'use']('/', handler)
    const site = await world.site(() => {}, { after: [router, (_error, _req, res, _next) => res.end()] })
    expect([await site.text(), await site.text(), await site.text()]).toEqual(['part', 'part two', 'part two'])
    expect(runs).toBe(2)
  })

  test('nor when middleware begins it, the route fails, and an error handler ends it', async () => {
    let runs = 0
    const begin = (_req, res, next) => next(void res.write('part'))
    const router = express.Router().get('/', (_req, res, next) => (++runs === 1 ? next(new Error()) : res.end(' two')))
    const site = await world.site(() => {}, { after: [begin, router, (_error, _req, res, _next) => res.end()] })
    expect([await site.text(), await site.text(), await site.text()]).toEqual(['part', 'part two', 'part two'])
    expect(runs).toBe(2)
  })

  test('but a page that middleware begins and a route ends is whole', async () => {
    const begin = (_req, res, next) => next(void res.write('part'))
    const site = await world.site(() => {}, { after: [begin, express.Router().get('/', (_req, res) => res.end())] })
    await site.get()
    expect(await site.get()).toMatchObject({ text: 'part', cache: expect.stringMatching(/^hit/) })
  })

  test.each([
    ['ends it early', (res) => res.on('close', () => res.end()).write('part')],
    ['ends it at the first sign', (res) => res.write('part', () => res.req.on('aborted', () => res.end()))],
    ['gives up without a word', (res) => res.on('close', () => {})],
    ['never answers', () => {}, '1s'],
  ])(
    'when the client leaves and the handler %s, a waiter gets the page of another run',
    async (...[, begin, loadTimeout = '1h']) => {
      const begun = gate()
      const handler = (_req, res, run) => (run === 1 ? begun.pass(begin(res)) : res.send('whole'))
      const site = await world.site(handler, { loadTimeout })
      const leaver = site.open().on('error', () => {})
      await begun.reached
      const waiter = await waiting(world, () => site.text())
      leaver.destroy()
      expect(await waiter.result).toBe('whole')
      await until(async () => (await site.get()).cache.startsWith('hit'))
    },
  )
})
