const { once } = require('node:events')
const { Readable } = require('node:stream')
const { gunzipSync } = require('node:zlib')
const compression = require('compression')
const onHeaders = require('on-headers')
const { addHooks } = require('../../dist/http/gate')
const { makePrivate } = require('../../dist/http/headers')
const { until } = require('../support')
const { PROTOCOLS } = require('../support/protocols')

const turn = () => new Promise(setImmediate)
const use = (action) => (req, res, next) => next(void action(res, req))
const part = (createHooks) => use((res) => addHooks(res, createHooks(res)))
const holding = part(() => ({ beforeHead: turn, beforeEnd: turn }))
const headHook = (action) => use((res) => onHeaders(res, () => action(res)))

describe.each(Object.keys(PROTOCOLS))('over %s', (protocol) => {
  async function start(stack, handler, headers) {
    const app = PROTOCOLS[protocol].createApp().use(...stack, (_req, res) => handler(res))
    app.use((error, _req, res, _next) => res.status(502).send(error.message))
    return (await PROTOCOLS[protocol].serve(app))('/', { headers })
  }
  const get = async (...args) => (await start(...args)).answer

  test.each([
    ['side by side', []],
    ['with compression between them', [compression()]],
  ])('parts %s take turns, starting with the one nearest to the handler', async (_, between) => {
    const log = []
    const logging = (name) =>
      part(() => ({
        beforeHead: () => turn().then(() => log.push(`${name} beforeHead`)),
        onHead: () => void log.push(`${name} onHead`),
        beforeEnd: () => turn().then(() => log.push(`${name} beforeEnd`)),
      }))
    const answer = await get([logging('outer'), ...between, logging('inner')], (res) => res.send('page'))
    expect(answer).toMatchObject({ text: 'page', complete: true })
    expect(log.filter((entry) => entry.endsWith('Head'))).toEqual([
      'inner beforeHead',
      'inner onHead',
      'outer beforeHead',
      'outer onHead',
    ])
    expect(log.filter((entry) => entry.endsWith('End'))).toEqual(['inner beforeEnd', 'outer beforeEnd'])
  })

  test.each([
    ['alone', () => [compression()]],
    ['with a part before compression', () => [holding, compression()]],
    ['with a part behind compression', () => [compression(), holding]],
  ])("a recorder %s gets the handler's own bytes, once it has heard what earlier hooks add", async (_, earlier) => {
    const seen = []
    const recorder = part(() => ({
      recording: true,
      onHead: (gate) => gate.watchHeaders(),
      onHeader: (name) => void (name.startsWith('x-') && seen.push(name)),
      onBody: (chunk) => turn().then(() => seen.push(`${chunk}`)),
    }))
    const cookie = part((res) => ({ onHead: () => void res.setHeader('X-Kit', '1') }))
    const stack = [headHook((res) => res.setHeader('X-Late', '1')), cookie, ...earlier(), recorder]
    const pieces = ['a'.repeat(70_000), 'b'.repeat(70_000)]
    const handler = (res) => Readable.from(pieces).pipe(res.type('text'))
    const { text, headers } = await get(stack, handler, { 'accept-encoding': 'gzip' })
    expect(seen).toEqual(['x-late', ...pieces, ''])
    expect([`${gunzipSync(Buffer.from(text, 'latin1'))}`, headers['x-kit']]).toEqual([pieces.join(''), '1'])
  })

  test("later middleware's writeHead runs once, before the hooks", async () => {
    const seen = []
    const later = use((res) => {
      const { writeHead } = res
      res.writeHead = (...args) => writeHead.apply(res.append('X-Later', '1'), args)
    })
    const reader = part((res) => ({ beforeHead: () => Promise.resolve(seen.push(res.getHeader('X-Later'))) }))
    const { headers } = await get([reader, later], (res) => res.end('page'))
    expect([...seen, headers['x-later']]).toEqual(['1', '1'])
  })

  test("earlier middleware's end may still set a header", async () => {
    const earlier = use((res) => {
      const { end } = res
      res.end = (...args) => end.apply(res.set('X-Time', '1'), args)
    })
    expect((await get([earlier, holding], (res) => res.end('page'))).headers['x-time']).toBe('1')
  })

  test("a replacement goes out at once, and beforeEnd still gets the handler's own status", async () => {
    let res
    const statuses = []
    const stale = part(() => ({
      beforeHead: (gate) =>
        turn().then(() => () => {
          gate.res.status(200)
          gate.replace(Buffer.from('stale'))
        }),
    }))
    const limit = part(() => ({ beforeEnd: (gate) => void statuses.push(gate.status) }))
    const answer = await get([limit, stale], (response) => {
      res = response
      res.status(500).write('error')
    })
    expect(answer).toMatchObject({ status: 200, text: 'stale', complete: true })
    expect([res.write('more'), statuses]).toEqual([false, []])
    res.end()
    expect(statuses).toEqual([500])
  })

  test('while a part records, the replacement waits for the end, and may change until then', async () => {
    const chunks = []
    const upperCase = part(() => ({
      recording: true,
      onHead: (gate) => gate.replace(),
      onBody(chunk, isEnd, gate) {
        chunks.push(chunk)
        if (isEnd) gate.replace(Buffer.from(chunks.join('').toUpperCase()))
      },
    }))
    expect((await get([upperCase], (res) => res.write('a', () => res.end('b')))).text).toBe('AB')
  })

  test('a status that is set in mid-stream is the final one', async () => {
    const statuses = []
    const limit = part(() => ({ beforeEnd: (gate) => void statuses.push(gate.status) }))
    const answer = await get([limit], (res) => {
      res.write('begun')
      res.status(500).write('failed')
      res.end()
    })
    expect([answer.status, ...statuses]).toEqual([200, 500])
  })

  test('beforeEnd is called after a hang-up', async () => {
    const statuses = []
    const arrived = []
    const stack = [holding, compression(), part(() => ({ beforeEnd: (gate) => void statuses.push(gate.status) }))]
    const { leave } = await start(stack, (res) => arrived.push(res), { 'accept-encoding': 'gzip' })
    const res = await until(() => arrived[0])
    leave()
    await once(res, 'close')
    res.status(201).send('x'.repeat(5000))
    expect(statuses).toEqual([201])
  })

  const down = Object.assign(new Error('down'), { status: 503 })
  const fail = () => {
    throw down
  }
  test.each([
    ['a wait rejects', [], { beforeHead: () => Promise.reject(down) }],
    ['a hook throws', [], { beforeHead: fail }],
    ['a hook throws after its wait', [], { beforeHead: turn, onHead: fail }],
    ['a wait rejects before the end', [], { beforeEnd: () => Promise.reject(down) }],
    ["earlier middleware's hook throws on release", [headHook(fail)], { beforeHead: turn }],
  ])('if %s, the client gets a plain error, and the other parts still run', async (_, earlier, hooks) => {
    const log = []
    const other = part(() => ({ beforeEnd: (gate) => void log.push(gate.status) }))
    const failing = part(() => ({ ...hooks, onError: (error) => log.push(error.message) }))
    const answer = await get([...earlier, other, failing], (res) =>
      res.status(201).set({ 'Access-Control-Allow-Origin': '*', Location: '/made' }).send('made'),
    )
    expect(answer).toMatchObject({ status: 503, text: 'Service Unavailable\n', complete: true })
    expect([answer.headers['access-control-allow-origin'], answer.headers.location]).toEqual(['*', undefined])
    expect(log.sort()).toEqual([201, 'down'])
  })

  test("without a hold, an error of earlier middleware's hook reaches the app's error handler", async () => {
    const answer = await get([headHook(fail), part(() => ({}))], (res) => res.send('page'))
    expect(answer).toMatchObject({ status: 502, text: 'down' })
  })

  test('a response that is destroyed while it is held does not look complete, though it is then ended', async () => {
    const answer = await get([holding, compression(), holding], (res) => {
      res.write('part')
      res.destroy(new Error('down'))
      res.end()
    })
    expect(answer.complete).toBe(false)
  })

  test.each([
    [{}, 'private'],
    [{ 'Cache-Control': 'Public, max-age=60, s-maxage=600', 'CDN-Cache-Control': 'max-age=9' }, 'private, max-age=60'],
    [{ 'Cache-Control': 'private="Set-Cookie, X-A", no-cache="X-B, public"' }, 'private, no-cache="X-B, public"'],
    [{ 'Cache-Control': ['private', 'no-store'], 'Surrogate-Control': 'max-age=9' }, 'private, no-store'],
  ])('makePrivate turns %j into %s', async (set, expected) => {
    const { headers } = await get([], (res) => res.end(makePrivate(res.set(set))))
    const controls = Object.entries(headers).filter(([name]) => name.endsWith('-control'))
    expect(controls).toEqual([['cache-control', expected]])
  })
})
